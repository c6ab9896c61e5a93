"""The plugin's handle and wire format, for tests that play a faulty peer on loopback."""

import socket
import struct


def token_of(handle):
    return bytes.fromhex(handle)[4:20]


def call(handle, first_bytes=b""):
    """A connection to the listener's first address, which must be of IPv4."""
    ip, port = struct.unpack_from("=x4s13xH", bytes.fromhex(handle), 24)
    caller = socket.create_connection((socket.inet_ntoa(ip), port), timeout=30)
    caller.sendall(first_bytes)
    return caller


def hello(token, stream=0, streams=1):
    return struct.pack("=16sHH", token, stream, streams)


def chunk(total, offset, length, message=0):
    """A header, without its data."""
    return struct.pack("=32xQQQII8x", total, offset, length, message, 1)
