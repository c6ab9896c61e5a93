"""This host's network addresses, the `interface` setting, and the order in which to try routes."""

import ctypes
import ipaddress
import os
import socket
from collections.abc import Sequence
from typing import NamedTuple

from mixcomm._bootstrap.links import NetworkRoute

_IFF_UP, _IFF_RUNNING = 0x1, 0x40
# Where the address lies in a sockaddr_in and a sockaddr_in6, and its length.
_ADDRESS_FIELDS: dict[int, tuple[int, int]] = {socket.AF_INET: (4, 4), socket.AF_INET6: (8, 16)}
# Bridges of containers and virtual machines. They seldom lead to another host, so they come last.
_LOCAL_BRIDGES = ("docker", "br-", "virbr", "lxcbr", "lxdbr", "cni", "podman")


class Address(NamedTuple):
    interface: str
    subnet: ipaddress.IPv4Interface | ipaddress.IPv6Interface

    @property
    def ip(self) -> str:
        return str(self.subnet.ip)

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET if self.subnet.version == 4 else socket.AF_INET6


class _IfAddrs(ctypes.Structure):
    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
        ("netmask", ctypes.c_void_p),
    )


def local_addresses() -> list[Address]:
    """The addresses of the interfaces that are up, the likeliest to reach another host first."""
    libc = ctypes.CDLL(None, use_errno=True)
    head = ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(head)):
        raise OSError(ctypes.get_errno(), f"getifaddrs: {os.strerror(ctypes.get_errno())}")
    found = []
    position = head.value
    while position:
        entry = _IfAddrs.from_address(position)
        position = entry.next
        family = ctypes.c_ushort.from_address(entry.address).value if entry.address else 0
        if family in _ADDRESS_FIELDS and entry.flags & _IFF_UP:
            offset, length = _ADDRESS_FIELDS[family]
            mask = ctypes.string_at(entry.netmask + offset, length)
            ip = ctypes.string_at(entry.address + offset, length)
            subnet = ipaddress.ip_interface((ip, int.from_bytes(mask, "big").bit_count()))
            name = os.fsdecode(entry.name)
            # An IPv6 link-local address means nothing without the other host's interface.
            if not (subnet.version == 6 and subnet.is_link_local):
                unlikely = not entry.flags & _IFF_RUNNING or name.startswith(_LOCAL_BRIDGES)
                found.append((unlikely, subnet.version, Address(name, subnet)))
    libc.freeifaddrs(head)
    return [address for *_, address in sorted(found, key=lambda item: item[:2])]


def select(addresses: Sequence[Address], setting: str | None) -> list[Address]:
    """Keep what a list such as "ib0,eth", "10.1.0.0/16" or "^docker,lo" allows, in its order."""
    patterns = [part.strip().lstrip("^") for part in (setting or "^").split(",")]
    matched = [address for p in patterns if p for address in _matching(addresses, p)]
    if not setting or setting.lstrip().startswith("^"):
        chosen = [a for a in addresses if a not in matched and not a.subnet.ip.is_loopback]
    elif "^" in setting:
        raise ValueError(f"interface={setting!r}: a ^ goes first, and excludes the whole list")
    else:
        chosen = list(dict.fromkeys(matched))
    if not chosen:
        wanted = f"interface={setting!r} matches no" if setting else "there is no usable"
        listing = ", ".join(f"{a.interface} ({a.subnet})" for a in addresses) or "none"
        raise ValueError(f"{wanted} network interface; those that are up: {listing}")
    return chosen


def _matching(addresses: Sequence[Address], pattern: str) -> list[Address]:
    try:
        network = ipaddress.ip_network(pattern, strict=False)
    except ValueError:
        exact = [a for a in addresses if a.interface == pattern]
        return exact or [a for a in addresses if a.interface.startswith(pattern)]
    return [a for a in addresses if a.subnet.ip in network]


def routes_to(
    endpoints: Sequence[tuple[str, int]], own: Sequence[Address], *, pin_source: bool
) -> list[NetworkRoute]:
    """The ways to a peer that listens at `endpoints`, those within one of our subnets first."""
    ranked = []
    for host, port in endpoints:
        ip = ipaddress.ip_address(host)
        sources = [a for a in own if a.subnet.version == ip.version]
        # An address that both hosts have, as docker0's often is, leads back to this one.
        if sources and all(a.subnet.ip != ip for a in sources):
            neighbours = [a for a in sources if ip in a.subnet.network]
            source = (neighbours or sources)[0]
            route = NetworkRoute(source.family, (host, port), source.ip if pin_source else None)
            ranked.append((not neighbours, route))
    return [route for _, route in sorted(ranked, key=lambda item: item[0])]
