"""How both ends of a new connection prove that they hold the job's key.

    client:   its rank, a nonce, a proof    (without a valid proof, it gets no reply)
    listener: a nonce, a proof
    client:   a proof                       (on the one route that it keeps)

A proof is an HMAC of its step, both ranks and the nonces so far. Every message has a fixed size.
The functions are generators that yield the selector event they wait for.
"""

import hmac
import os
import selectors
import socket
import struct
from collections.abc import Generator
from typing import TypeVar

_T = TypeVar("_T")
Steps = Generator[int, None, _T]

_NONCE_BYTES, _PROOF_BYTES = 16, 32
_HELLO = struct.Struct(f"!I{_NONCE_BYTES}s{_PROOF_BYTES}s")
_LENGTH = struct.Struct("!I")
_MAX_MESSAGE_BYTES = 16 << 20


def initiate(link: socket.socket, key: bytes, rank: int, peer: int) -> Steps[None]:
    ours = os.urandom(_NONCE_BYTES)
    send(link, _HELLO.pack(rank, ours, _proof(key, 1, rank, peer, ours)))
    reply = yield from receive(link, _NONCE_BYTES + _PROOF_BYTES)
    nonces = ours + reply[:_NONCE_BYTES]
    _verify(reply[_NONCE_BYTES:], _proof(key, 2, rank, peer, nonces))
    send(link, _proof(key, 3, rank, peer, nonces))


def receive_hello(link: socket.socket, key: bytes, rank: int) -> Steps[tuple[int, bytes]]:
    """Return the client's rank and nonce."""
    peer, theirs, proof = _HELLO.unpack((yield from receive(link, _HELLO.size)))
    _verify(proof, _proof(key, 1, peer, rank, theirs))
    return peer, theirs


def challenge(link: socket.socket, key: bytes, rank: int, peer: int, theirs: bytes) -> Steps[None]:
    ours = os.urandom(_NONCE_BYTES)
    send(link, ours + _proof(key, 2, peer, rank, theirs + ours))
    proof = yield from receive(link, _PROOF_BYTES)
    _verify(proof, _proof(key, 3, peer, rank, theirs + ours))


def send(link: socket.socket, data: bytes) -> None:
    """Start-up's messages are too small to fill a socket's buffer, so this never waits."""
    link.sendall(data, socket.MSG_NOSIGNAL)


def receive(link: socket.socket, count: int) -> Steps[bytes]:
    """Read `count` bytes and not one more."""
    data = b""
    while len(data) < count:
        yield selectors.EVENT_READ
        piece = link.recv(count - len(data))
        if not piece:
            raise ConnectionError("the other end hung up")
        data += piece
    return data


def send_message(link: socket.socket, message: bytes) -> None:
    """For after the handshake. A long one needs a socket that blocks."""
    send(link, _LENGTH.pack(len(message)) + message)


def receive_message(link: socket.socket) -> Steps[bytes]:
    (length,) = _LENGTH.unpack((yield from receive(link, _LENGTH.size)))
    if length > _MAX_MESSAGE_BYTES:
        raise ConnectionError(f"the other end announced a message of {length} bytes")
    return (yield from receive(link, length))


def _proof(key: bytes, step: int, client: int, listener: int, nonces: bytes) -> bytes:
    return hmac.digest(key, struct.pack("!BII", step, client, listener) + nonces, "sha256")


def _verify(given: bytes, expected: bytes) -> None:
    if not hmac.compare_digest(given, expected):
        raise ConnectionError("the other end is not this job's")
