"""This host's network addresses, the `interface` setting, and the order in which to try routes."""

import ctypes
import ipaddress
import os
import socket
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mixcomm._bootstrap.links import NetworkRoute
from mixcomm._nic import nic_GBps

_IFF_UP, _IFF_POINTOPOINT, _IFF_RUNNING = 0x1, 0x10, 0x40
# Where the address lies in a sockaddr_in and a sockaddr_in6, and its length.
_ADDRESS_FIELDS: dict[int, tuple[int, int]] = {socket.AF_INET: (4, 4), socket.AF_INET6: (8, 16)}
# These come last, whatever rate they claim: bridges of containers and virtual machines, which
# seldom lead to another host, networks that are laid over another, and Wi-Fi.
_LAST_RESORTS = (
    *("docker", "br-", "virbr", "lxcbr", "lxdbr", "cni", "podman"),
    *("flannel", "cilium", "vxlan", "tunl", "tap", "zt", "wl"),
)
# What NCCL's own sockets assume of an interface that does not say: 10 Gbit/s.
_USUAL_GBPS = 1.25


class Address(NamedTuple):
    interface: str
    subnet: ipaddress.IPv4Interface | ipaddress.IPv6Interface
    is_last_resort: bool = False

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
    """The addresses of the interfaces that are up, the fastest first and last resorts last."""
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
                is_card = entry.flags & (_IFF_RUNNING | _IFF_POINTOPOINT) == _IFF_RUNNING
                found.append(Address(name, subnet, not is_card or name.startswith(_LAST_RESORTS)))
    libc.freeifaddrs(head)
    return sorted(
        found, key=lambda a: (a.is_last_resort, -rate_GBps(a.interface), a.subnet.version)
    )


def rate_GBps(interface: str) -> float:
    return nic_GBps(interface) or _USUAL_GBPS


def is_ordered(setting: str | None) -> bool:
    """Whether it lists what to use, rather than what to leave out."""
    return bool(setting and not setting.lstrip().startswith("^"))


def select(addresses: Sequence[Address], setting: str | None) -> list[Address]:
    """Keep what a list such as "ib0,eth", "10.1.0.0/16" or "^docker,lo" allows, in its order."""
    patterns = [part.strip().lstrip("^") for part in (setting or "^").split(",")]
    matched = [address for p in patterns if p for address in _matching(addresses, p)]
    if not is_ordered(setting):
        chosen = [a for a in addresses if a not in matched and not a.subnet.ip.is_loopback]
    elif "^" in str(setting):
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


def fastest_to_all(own: Sequence[Address], hosts: Sequence[Mapping[str, float]]) -> str | None:
    """Of our interfaces with a route to every host, the one whose slowest link is fastest.

    `hosts` has the rate of each address of each other host. A tie goes to a shared subnet.
    It is None if there is no such interface.
    """
    cards = [address for address in own if not address.is_last_resort]
    slowest = {a.interface: (rate_GBps(a.interface), True) for a in cards}
    for rates in hosts:
        best: dict[str, tuple[float, bool]] = {}
        for ip, rate in rates.items():
            if source := _source_for(ip, cards):
                is_neighbour = ipaddress.ip_address(ip) in source.subnet.network
                link = min(rate, rate_GBps(source.interface)), is_neighbour
                best[source.interface] = max(link, best.get(source.interface, link))
        slowest = {name: min(link, best[name]) for name, link in slowest.items() if name in best}
    return max(slowest, key=slowest.__getitem__, default=None)


def _source_for(ip: str, own: Sequence[Address]) -> Address | None:
    """The one from which the kernel would send to another host's `ip`. Nothing is sent."""
    if not own:
        return None
    try:
        with socket.socket(
            socket.AF_INET6 if ":" in ip else socket.AF_INET, socket.SOCK_DGRAM
        ) as s:
            s.connect((ip, 1))
            source = s.getsockname()[0]
    except OSError:
        return None
    return next((address for address in own if address.ip == source != ip), None)


def routes_to(
    endpoints: Sequence[tuple[str, int]],
    own: Sequence[Address],
    preferred: str | None,
    *,
    pin_source: bool,
) -> list[NetworkRoute]:
    """The ways to a peer's `endpoints`: through the `preferred` interface, then in our subnets."""
    on_preferred = [address for address in own if address.interface == preferred]
    ranked = []
    for host, port in endpoints:
        ip = ipaddress.ip_address(host)
        sources = [a for a in own if a.subnet.version == ip.version]
        # An address that both hosts have, as docker0's often is, leads back to this one.
        if sources and all(a.subnet.ip != ip for a in sources):
            neighbours = [a for a in sources if ip in a.subnet.network]
            favourite = _source_for(host, on_preferred)
            source = favourite or (neighbours or sources)[0]
            route = NetworkRoute(source.family, (host, port), source.ip if pin_source else None)
            ranked.append(((not favourite, not neighbours), route))
    return [route for _, route in sorted(ranked, key=lambda item: item[0])]
