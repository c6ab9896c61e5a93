"""The backend protocol: what mixcomm asks of a communication library."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, zip_longest
from typing import Any, ClassVar, Generic

from mixcomm._control import ControlPlane
from mixcomm.backends._common.memory import ITEMSIZES, Bytes, Memory, OtherBytes

MAX_TAG = 2**31 - 1
# The fallbacks of the in-place collectives take this much at a time, to bound their buffers.
_PIECE_BYTES = 64 << 20

Parts = Sequence[int]
"""Bytes for each rank."""


@dataclass(slots=True)
class Transfer(Generic[Bytes]):
    """One send or receive."""

    data: Bytes
    peer: int | None
    """None for a receive from any rank."""
    tag: int = 0
    eager: bool = True
    """False if the receiver has no room: the send must then not end before it is matched."""


class Operation(ABC):
    """A library's side of a send or receive in flight. One thread at a time polls it."""

    source: int | None = None
    """The rank that filled a receive from any rank, once it has ended."""

    @abstractmethod
    def wait(self, timeout: float) -> bool:
        """Whether it has ended within `timeout` seconds, at most 0.02. It raises if it failed."""

    def test(self) -> bool:
        """The same for the progress thread, which may be told late."""
        return self.wait(0)

    @abstractmethod
    def cancel(self) -> None:
        """Give up as much as the library can. The memory stays valid."""


class Backend(ABC, Generic[Bytes]):
    """One group's connection through a library. All ranks construct it together.

    It sees only contiguous bytes. Order, strides, overlaps, `avg`, timeouts and lost peers are
    dealt with above it, and so is an exception from any method. Every collective has a fallback
    on `all_to_all`. Only `all_reduce`, `reduce` and `broadcast` work in place.
    """

    # What it can do. An instance may lower these.
    cancellable: ClassVar[bool] = True
    """Whether a collective ends by itself when `group.failed`. If not, the process is ended."""
    cancellable_start: ClassVar[bool] = False
    """The same for its constructor."""
    max_tag = MAX_TAG
    any_source = True
    self_send = True
    gpu_platforms: frozenset[str] = frozenset()
    """Which of "cuda" and "rocm" it takes pointers of, alike on all ranks. Others are staged."""

    def __init__(self, control: ControlPlane, memory: Memory[Bytes]) -> None:
        self.group = control.group
        self.rank = control.group.rank
        self.size = control.group.size
        self.memory: Memory[Bytes] = memory

    @classmethod
    def check(cls, control: ControlPlane) -> None:
        """Raise the reason why this rank cannot connect, without waiting for other ranks."""

    @classmethod
    def load(cls, control: ControlPlane) -> None:
        """Whatever else may fail before connecting. All ranks have passed `check`."""

    @abstractmethod
    def all_to_all(self, out: Bytes, x: Bytes, received: Parts, sent: Parts, even: bool) -> None:
        """`even` is the same on all ranks, and says that all parts on all ranks are equal."""

    @abstractmethod
    def post(
        self, sends: Sequence[Transfer[Bytes]], receives: Sequence[Transfer[Bytes]]
    ) -> Sequence[Operation]:
        """Start them all, apart from the collectives. Return the receives' operations first.

        A stream-ordered backend returns none.
        """

    @abstractmethod
    def close(self) -> None:
        """Let go of threads and connections, without waiting for other ranks."""

    def post_send(self, data: Bytes, peer: int, tag: int, eager: bool) -> Operation | None:
        """`post` for one send, or None if it has ended. The core may call either for a message."""
        return _only(self.post([Transfer(data, peer, tag, eager)], []))

    def post_receive(self, data: Bytes, peer: int | None, tag: int) -> Operation:
        """`post` for one receive."""
        return _only(self.post([], [Transfer(data, peer, tag)]))

    def flush(self) -> None:
        """Stay for as long as peers may need this rank to finish a call that it has left."""

    def abort(self) -> None:
        """Break off the collective in flight and let go of its memory. The group has failed."""

    def check_async_error(self) -> None:
        """For a stream-ordered backend: raise what has gone wrong since a call returned."""

    def can_reduce(self, dtype: str, op: str) -> bool:  # noqa: ARG002
        """Whether its own reductions give the same answers as `native`."""
        return False

    def barrier(self) -> None:
        ones = [1] * self.size
        self.all_to_all(
            self.memory.empty(self.size), self.memory.empty(self.size), ones, ones, True
        )

    def broadcast(self, x: Bytes, root: int) -> None:
        for piece in pieces(x, _PIECE_BYTES):
            parts = [len(piece)] * self.size
            copies = self.memory.empty(sum(parts)) if self.rank == root else None
            for part in () if copies is None else split(copies, parts):
                self.memory.copy(part, piece)
            out = piece if copies is None else self.memory.empty(len(piece))
            self.scatter(out, copies, parts, root)

    def all_reduce(self, x: Bytes, dtype: str, op: str) -> None:
        reduce_by_parts(self, x, x, None, dtype, op)

    def reduce(self, x: Bytes, root: int, dtype: str, op: str) -> None:
        """`x` must change on the root alone."""
        reduce_by_parts(self, x if self.rank == root else None, x, root, dtype, op)

    def reduce_scatter(self, out: Bytes, x: Bytes, parts: Parts, dtype: str, op: str) -> None:
        """This form takes every dtype and op, and reduces in rank order."""
        inputs = self.memory.empty(len(out) * self.size)
        self.all_to_all(inputs, x, [len(out)] * self.size, parts, is_even(parts))
        self.memory.reduce(out, inputs, self.size, dtype, op)

    def all_gather(self, out: Bytes, x: Bytes, parts: Parts) -> None:
        for rank, part in enumerate(split(out, parts)):
            if rank == self.rank:
                self.memory.copy(part, x)
            if len(part):
                self.broadcast(part, rank)

    def gather(self, out: Bytes | None, x: Bytes, parts: Parts, root: int) -> None:
        received = [0] * self.size if out is None else parts
        sent = self._only(root, len(x))
        self.all_to_all(x[:0] if out is None else out, x, received, sent, even=False)

    def scatter(self, out: Bytes, x: Bytes | None, parts: Parts, root: int) -> None:
        sent = [0] * self.size if x is None else parts
        received = self._only(root, len(out))
        self.all_to_all(out, out[:0] if x is None else x, received, sent, even=False)

    def on_memory(self, memory: Memory[OtherBytes]) -> "Backend[OtherBytes]":
        """The same connection, for pointers of one of its `gpu_platforms`."""
        view: Backend[Any] = copy.copy(self)
        view.memory = memory
        return view

    def _only(self, rank: int, length: int) -> Parts:
        return [length if other == rank else 0 for other in range(self.size)]


def reduce_by_parts(
    backend: Backend[Bytes], out: Bytes | None, x: Bytes, root: int | None, dtype: str, op: str
) -> None:
    """The fallback reduction: the library only moves data, and each rank reduces one part."""
    results = () if out is None else pieces(out, _PIECE_BYTES)
    for piece, result in zip_longest(pieces(x, _PIECE_BYTES), results):
        parts = even_parts(len(piece), ITEMSIZES[dtype], backend.size)
        mine = backend.memory.empty(parts[backend.rank])
        Backend.reduce_scatter(backend, mine, piece, parts, dtype, op)
        if root is not None:
            backend.gather(result, mine, parts, root)
        elif result is not None:
            backend.all_gather(result, mine, parts)


def reduces_like_native(dtype: str, op: str) -> bool:
    """For most libraries on the host. The rest of their reductions round 16-bit floats at every
    step, let NaN lose a `min` or `max`, or may saturate narrow integers.
    """
    if dtype in ("float32", "float64"):
        return op in ("sum", "prod")
    return dtype in ("int32", "int64") or (dtype == "uint8" and op in ("band", "bor", "bxor"))


def even_parts(length: int, itemsize: int, size: int) -> Parts:
    each, left_over = divmod(length // itemsize, size)
    return [(each + (rank < left_over)) * itemsize for rank in range(size)]


def is_even(parts: Parts) -> bool:
    return parts.count(parts[0]) == len(parts)


def pieces(x: Bytes, most_bytes: int) -> Sequence[Bytes]:
    if len(x) <= most_bytes:
        return (x,)
    return [x[start : start + most_bytes] for start in range(0, len(x), most_bytes)]


def split(whole: Bytes, parts: Parts) -> Iterator[Bytes]:
    for end, length in zip(accumulate(parts), parts, strict=True):
        yield whole[end - length : end]


def _only(operations: Sequence[Operation]) -> Operation:
    if len(operations) != 1:
        raise RuntimeError("post must return an operation for each message")
    return operations[0]
