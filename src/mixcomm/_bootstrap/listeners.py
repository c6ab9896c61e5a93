"""The sockets on which a rank waits for its peers' links."""

import contextlib
import os
import socket
from collections.abc import Mapping, Sequence

from mixcomm._bootstrap import interfaces
from mixcomm._bootstrap.links import NetworkRoute

Endpoints = Sequence[tuple[str, int]]

# How long the kernel keeps a silent caller to itself. Otherwise ranks that are slow to send their
# hello are dropped as too many pending connections, as 4% of the links were among 128 ranks.
_SILENT_SECONDS = 30


class Listeners:
    def __init__(self, interface: str | None) -> None:
        self.sockets: list[socket.socket] = []
        self._interface = interface
        self._addresses: list[interfaces.Address] = []
        self._preferred: str | None = None

    def listen_on_host(self) -> str:
        """Return the name of a new abstract Unix socket, which anyone on the host can list."""
        if self._interface:  # A wrong setting should not wait for the second host.
            interfaces.select(interfaces.local_addresses(), self._interface)
        name = f"mixcomm-{os.urandom(16).hex()}"
        self._listen(socket.AF_UNIX, "\0" + name)
        return name

    def listen_on_network(self) -> Endpoints:
        endpoints = []
        for address in interfaces.select(interfaces.local_addresses(), self._interface):
            with contextlib.suppress(OSError):  # An IPv6 address may still be tentative.
                endpoints.append(self._listen(address.family, (address.ip, 0)).getsockname()[:2])
                self._addresses.append(address)
        if not endpoints:
            raise OSError("it cannot listen on any network address")
        return endpoints

    def rates(self) -> dict[str, float]:
        return {address.ip: interfaces.rate_GBps(address.interface) for address in self._addresses}

    def prefer_fastest(self, hosts: Sequence[Mapping[str, float]]) -> None:
        """`hosts` has the `rates` of each other host. A list of interfaces keeps its own order."""
        if not interfaces.is_ordered(self._interface):
            self._preferred = interfaces.fastest_to_all(self._addresses, hosts)

    def routes_to(self, endpoints: Endpoints) -> list[NetworkRoute]:
        return interfaces.routes_to(
            endpoints, self._addresses, self._preferred, pin_source=bool(self._interface)
        )

    def interface_of(self, ip: str | None) -> str | None:
        return next((a.interface for a in self._addresses if a.ip == ip), None)

    def close(self) -> None:
        for listener in self.sockets:
            listener.close()

    def _listen(self, family: int, address: str | tuple[str, int]) -> socket.socket:
        listener = socket.socket(family)
        try:
            listener.bind(address)
            if family != socket.AF_UNIX:
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, _SILENT_SECONDS)
            listener.listen(socket.SOMAXCONN)
        except OSError:
            listener.close()
            raise
        self.sockets.append(listener)
        return listener


def local_route(name: str) -> NetworkRoute:
    return NetworkRoute(socket.AF_UNIX, "\0" + name)


def route_of(link: socket.socket | None) -> tuple[str, str] | None:
    """Our address and the peer's, or None within a host."""
    if link is None or link.family == socket.AF_UNIX:
        return None
    try:
        return link.getsockname()[0], link.getpeername()[0]
    except OSError:  # The peer has just died, as the first call will say.
        return None
