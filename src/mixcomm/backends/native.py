"""Starts `native` and `tcp`, whose data path is in C++."""

import secrets
import socket
from contextlib import ExitStack
from typing import Any

from mixcomm import _core
from mixcomm._control import ControlPlane
from mixcomm.backends._common.shared_memory import share_files

_LOOPBACK = ("127.0.0.1", "127.0.0.1")
_TOKEN_BYTES = 16


def start(name: str, control: ControlPlane, engine: _core.Engine) -> _core.Native:
    hosts = control.hosts if name == "native" else range(control.group.size)
    with ExitStack() as opened:
        known = control.transports.setdefault(name, {})
        common = _common_transport(known, control, opened)
        sizes = [_core.Native.bytes_for] + ([] if common else [_core.Transport.bytes_for])
        files = iter(share_files(control, sizes, opened) if name == "native" else [])
        segment, rings = next(files, None), next(files, None)
        needs_tcp = not common and len(set(hosts)) > 1
        listeners, addresses = _listen(control, opened) if needs_tcp else ([], [])

        def create() -> _core.Native:
            transport = common or _core.Transport.create(
                control.group, hosts, rings, listeners, addresses, control.tcp_streams
            )
            backend = _core.Native.start(
                engine, name, hosts, segment, control.oversubscribed, transport
            )
            known[transport.id] = transport
            return backend

        return control.run_on_all(f"starting {name}", create)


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


def _common_transport(
    known: dict[int, _core.Transport], control: ControlPlane, opened: ExitStack
) -> _core.Transport | None:
    """One that another communicator has made, and that is still open on all these ranks."""
    mine = []
    for transport in list(known.values()):
        if transport.acquire():
            opened.callback(transport.release)
            mine.append(transport.id)
        else:
            known.pop(transport.id, None)
    common = set(mine).intersection(*control.all_gather(mine))
    return known[min(common)] if common else None


def _listen(
    control: ControlPlane, opened: ExitStack
) -> tuple[list[int], list[tuple[str, str, int, bytes]]]:
    """Streams take the routes that the control mesh found. Nothing is connected yet."""
    routes = [route or _LOOPBACK for route in control.routes]
    rank = control.group.rank
    peers = [peer for peer in range(len(routes)) if peer != rank]

    def listen() -> dict[str, socket.socket]:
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
