"""Starts `native` and `tcp`, whose data path is in C++."""

import secrets
import socket
from contextlib import ExitStack
from typing import Any

from mixcomm import _core
from mixcomm._bootstrap.joining import reserve_descriptors
from mixcomm._control import ControlPlane
from mixcomm.backends._common.shared_memory import share_segment

_LOOPBACK = ("127.0.0.1", "127.0.0.1")
_TOKEN_BYTES = 16


def start(name: str, control: ControlPlane, engine: _core.Engine) -> _core.Native:
    hosts = control.hosts if name == "native" else range(control.group.size)
    with ExitStack() as opened:
        memory = share_segment(control, opened) if name == "native" else None
        listeners, addresses = _listen(control, opened) if len(set(hosts)) > 1 else ([], [])
        return control.run_on_all(
            f"starting {name}",
            lambda: _core.Native.start(
                engine,
                name,
                hosts,
                memory,
                control.oversubscribed,
                listeners,
                addresses,
                control.tcp_streams,
            ),
        )


def describe(backend: _core.Native, name: str, control: ControlPlane) -> dict[str, Any]:
    """The transports in use, and what each TCP stream has carried to and from all peers."""
    streams = [
        {"sockets": sockets, "sent_bytes": sent, "received_bytes": received}
        for sockets, sent, received in backend.traffic()
    ]
    if not streams:
        return {"transport": "shared memory", "interface": None, "streams": []}
    shares_memory = name == "native" and len(set(control.hosts)) < len(control.hosts)
    return {
        "transport": "shared memory and TCP" if shares_memory else "TCP",
        "interface": control.interface if len(set(control.hosts)) > 1 else "lo",
        "streams": streams,
    }


def _listen(
    control: ControlPlane, opened: ExitStack
) -> tuple[list[int], list[tuple[str, str, int, bytes]]]:
    """Streams take the routes that the control mesh found. Nothing is connected yet."""
    routes = [route or _LOOPBACK for route in control.routes]
    rank = control.group.rank
    peers = [peer for peer in range(len(routes)) if peer != rank]

    def listen() -> dict[str, socket.socket]:
        # A stream each for collectives, sends and receives; more for the busiest peers.
        reserve_descriptors(0, wanted=3 * (len(routes) + 4 * control.tcp_streams))
        return {ip: opened.enter_context(_listener(ip)) for ip in {routes[p][0] for p in peers}}

    listeners = control.run_on_all("listening for TCP streams", listen)
    ports = {ip: listener.getsockname()[1] for ip, listener in listeners.items()}
    infos = control.all_gather([ports, secrets.token_hex(_TOKEN_BYTES)])
    addresses = []
    for (ours, theirs), (ports, token) in zip(routes, infos, strict=True):
        # Behind address translation, a peer does not know the address at which we reach it.
        port = ports.get(theirs) or next(iter(ports.values()))
        addresses.append((theirs, ours, port, bytes.fromhex(token)))
    return [listener.fileno() for listener in listeners.values()], addresses


def _listener(ip: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in ip else socket.AF_INET
    listener = socket.create_server((ip, 0), family=family, backlog=socket.SOMAXCONN)
    listener.setblocking(False)
    return listener
