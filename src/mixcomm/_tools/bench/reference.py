"""A fixed piece of work that no library takes part in. Its time shows the machine's own speed.

A shared machine's speed moves by up to 2x within seconds, in two ways: a core slows down while
its hardware twin is busy, and cores are nearer to each other at one time than at another. So the
work has two parts, interpreting and reading what another rank has just written.
"""

import math
import mmap
import socket
from contextlib import closing
from functools import partial
from statistics import median

import numpy as np
from numpy.typing import NDArray

from mixcomm._bootstrap.listeners import Listeners, local_route
from mixcomm._tools.bench.coordinator import Coordinator
from mixcomm._tools.bench.timing import HostTimer
from mixcomm.backends._common.shared_memory import memfd_create

_PIECES, _PIECE_BYTES = 5, 64 << 10  # Together they stay in a core's cache.
_SLICES = 50


class Reference:
    """For ranks on one host. Making one, and timing it, is collective."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._barrier = coordinator.barrier
        self._ours, theirs = _share_with_next_rank(coordinator)
        self._private = np.ones(_PIECE_BYTES, np.uint8)
        self._reads = [partial(np.copyto, self._private, piece) for piece in theirs]

    def time_us(self) -> float:
        """The geometric mean of this rank's times for the two parts."""
        self._ours[:] = self._private
        self._barrier()
        parts = self._reads, [self._interpret] * _PIECES
        return math.sqrt(math.prod(median(HostTimer().one_by_one(p, lambda: None)) for p in parts))

    def _interpret(self) -> None:
        for _ in range(_SLICES):
            len(self._private[:8])


def _share_with_next_rank(coordinator: Coordinator) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """This rank's pieces, and those of the rank before it."""
    with (
        closing(Listeners(None)) as listeners,
        open(memfd_create("mixcomm-reference"), "r+b") as ours,
        socket.socket(socket.AF_UNIX) as outgoing,
    ):
        ours.truncate(_PIECES * _PIECE_BYTES)
        names = coordinator.all_gather_object(listeners.listen_on_host())
        outgoing.connect(local_route(names[(coordinator.rank + 1) % coordinator.size]).target)
        socket.send_fds(outgoing, [b"\0"], [ours.fileno()])
        with listeners.sockets[0].accept()[0] as incoming:
            _, (descriptor,), _, _ = socket.recv_fds(incoming, 1, 1)
        with open(descriptor, "r+b") as theirs:
            return _map(ours.fileno()), _map(theirs.fileno())


def _map(descriptor: int) -> NDArray[np.uint8]:
    return np.frombuffer(mmap.mmap(descriptor, 0), np.uint8).reshape(_PIECES, _PIECE_BYTES)
