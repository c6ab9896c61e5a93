"""Starts `native` and `tcp`, whose data path is in C++."""

import ctypes
import errno
import os
import secrets
import socket
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from mixcomm import _core
from mixcomm._bootstrap.joining import reserve_descriptors
from mixcomm._control import ControlPlane

_LOOPBACK = ("127.0.0.1", "127.0.0.1")
_TOKEN_BYTES = 16
_MFD_CLOEXEC = 1


def start(name: str, control: ControlPlane, engine: _core.Engine) -> _core.Native:
    group = control.group
    hosts = control.hosts if name == "native" else range(group.size)
    neighbours = [rank for rank, host in enumerate(hosts) if host == hosts[group.rank]]
    with ExitStack() as opened:
        memory = _share_memory(control, neighbours, opened) if name == "native" else None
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


def _share_memory(
    control: ControlPlane, neighbours: Sequence[int], opened: ExitStack
) -> int | None:
    """A host's first rank makes anonymous memory and hands it round: there is no name to leak."""
    group = control.group
    first, *others = neighbours

    def create() -> int | None:
        if group.rank != first or not others:
            return None
        try:
            fd = _memfd_create("mixcomm")
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.EACCES, errno.ENOSYS):
                raise
            remedy = "allow it in the container's seccomp profile, or set MIXCOMM_BACKEND=tcp"
            raise RuntimeError(f"memfd_create is denied ({error.strerror}): {remedy}") from None
        opened.callback(os.close, fd)
        os.ftruncate(fd, _core.Native.bytes_for(len(neighbours)))
        return fd

    def hand_round(fd: int | None) -> int | None:
        if group.rank == first:
            for peer in others:
                group.send_message(peer, b"", fd)
            return fd
        if (fd := group.receive_message(first)[1]) is None:
            raise OSError(errno.EMFILE, "Too many open files: raise the limit (ulimit -n)")
        opened.callback(os.close, fd)
        return fd

    created = control.run_on_all("creating shared memory", create)
    return control.run_on_all("sharing memory", lambda: hand_round(created))


def _memfd_create(name: str) -> int:
    if hasattr(os, "memfd_create"):  # conda's Python lacks it, being built against an old glibc.
        return os.memfd_create(name)
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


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
