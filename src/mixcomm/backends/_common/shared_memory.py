"""Makes anonymous memory and hands it round a host, so there is no name to leak.

The functions are for a collective's turn.
"""

import ctypes
import errno
import functools
import itertools
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from mixcomm import _core
from mixcomm._control import ControlPlane

_MFD_CLOEXEC = 1


def share_files(
    control: ControlPlane, sizes: Sequence[Callable[[int], int]], opened: ExitStack
) -> list[int]:
    """A file for each of `sizes`, which take the host's count of ranks. A lone rank gets none."""
    group = control.group
    first, *others = neighbours = _neighbours(control)

    def create(size: Callable[[int], int]) -> int:
        fd = _create("mixcomm", opened, "set MIXCOMM_BACKEND=tcp")
        os.ftruncate(fd, size(len(neighbours)))
        return fd

    def hand_round(fds: list[int]) -> list[int]:
        if group.rank != first:
            return [_required(fd) for fd in [_receive(group, first, opened) for _ in sizes]]
        for peer, fd in itertools.product(others, fds):
            _send(group, peer, fd)
        return fds

    mine = sizes if group.rank == first and others else []
    created = control.run_on_all("creating shared memory", lambda: list(map(create, mine)))
    return control.run_on_all("sharing memory", lambda: hand_round(created))


def allocate(control: ControlPlane, heaps: _core.HostHeaps, nbytes: int) -> Any:
    """An array of bytes in this rank's heap, which the host's other ranks have mapped."""
    if not heaps.is_in_use:
        _open_heaps(control, heaps)
    memory = control.run_on_all("allocating a shared tensor", lambda: heaps.allocate(nbytes))
    control.run_on_all("mapping a shared tensor", heaps.map_peers)
    return memory


def _open_heaps(control: ControlPlane, heaps: _core.HostHeaps) -> None:
    group, neighbours = control.group, _neighbours(control)
    place, count = neighbours.index(group.rank), len(neighbours)

    def swap(mine: int) -> list[int]:
        fds: list[int | None] = [mine] * count
        # One peer at a time, because the kernel limits the descriptors that are on their way.
        for distance in range(1, count):
            _send(group, neighbours[(place + distance) % count], mine)
            fds[place - distance] = _receive(group, neighbours[place - distance], opened)
        return [_required(fd) for fd in fds]

    with ExitStack() as opened:
        create = functools.partial(_create, "mixcomm-heap", opened, "use ordinary tensors")
        mine = control.run_on_all("creating shared memory", create)
        control.run_on_all("sharing memory", lambda: heaps.open(swap(mine)))


def _neighbours(control: ControlPlane) -> list[int]:
    mine = control.hosts[control.group.rank]
    return [rank for rank, host in enumerate(control.hosts) if host == mine]


def _create(name: str, opened: ExitStack, alternative: str) -> int:
    try:
        fd = memfd_create(name)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.EACCES, errno.ENOSYS):
            raise
        remedy = f"allow it in the container's seccomp profile, or {alternative}"
        raise RuntimeError(f"memfd_create is denied ({error.strerror}): {remedy}") from None
    opened.callback(os.close, fd)
    return fd


def memfd_create(name: str) -> int:
    if hasattr(os, "memfd_create"):  # conda's Python lacks it, being built against an old glibc.
        return os.memfd_create(name)
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def _send(group: _core.Group, peer: int, fd: int | None) -> None:
    try:
        group.send_message(peer, b"", fd)
    except OSError:  # The peer still expects a message, and reports that it came empty.
        group.send_message(peer, b"")


def _receive(group: _core.Group, peer: int, opened: ExitStack) -> int | None:
    if (fd := group.receive_message(peer)[1]) is not None:
        opened.callback(os.close, fd)
    return fd


def _required(fd: int | None) -> int:
    if fd is None:
        raise OSError(errno.EMFILE, "Too many open files: raise the limit (ulimit -n)")
    return fd
