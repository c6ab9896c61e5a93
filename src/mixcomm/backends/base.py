"""What mixcomm asks of a communication library."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import ClassVar, Protocol

from mixcomm._control import ControlPlane
from mixcomm.backends._common.memory import HOST, Bytes, Memory

MAX_TAG = 2**31 - 1
# Seconds. A waiter looks up this often, for failures and signals.
CHECK_INTERVAL = 0.02

Parts = Sequence[int]
"""Bytes for each rank."""
Letter = tuple[Bytes, int | None, int]
"""The data of a send or receive, its peer (None for any) and its tag."""


class Request(Protocol):
    """Sends and receives in flight together. One thread uses it at a time."""

    sender: int | None
    """Who filled the first receive, once all have ended."""

    def wait(self, seconds: float) -> bool:
        """Whether all have ended within `seconds`. It raises if one failed."""

    def cancel(self) -> None:
        """Give up as much as the library can."""


class Collectives(ABC):
    """One group's connection through a library. All ranks construct it together.

    Strides, overlaps, `avg` and the reductions that it lacks are dealt with above. Only
    `all_reduce`, `reduce` and `broadcast` work in place.
    """

    name: ClassVar[str]
    cancellable: ClassVar[bool] = True
    """Whether a collective ends by itself when the group fails."""
    memory: Memory = HOST

    def __init__(self, control: ControlPlane) -> None:
        self.group = control.group
        self.rank = control.group.rank
        self.size = control.group.size
        self.checking = control.checking

    @classmethod
    @abstractmethod
    def check(cls, control: ControlPlane) -> None:
        """Raise the reason why this rank cannot connect, without waiting for other ranks."""

    def can_reduce(self, dtype: str, op: str) -> bool:
        """Whether it gives the same answers as `native`.

        Most libraries round 16-bit floats at every step, let NaN lose a `min` or `max`, and may
        saturate narrow integers.
        """
        if dtype in ("float32", "float64"):
            return op in ("sum", "prod")
        return dtype in ("int32", "int64") or (dtype == "uint8" and op in ("band", "bor", "bxor"))

    @abstractmethod
    def barrier(self) -> None: ...

    @abstractmethod
    def broadcast(self, x: Bytes, root: int) -> None: ...

    @abstractmethod
    def all_reduce(self, x: Bytes, dtype: str, op: str) -> None: ...

    @abstractmethod
    def reduce(self, x: Bytes, root: int, dtype: str, op: str) -> None:
        """`x` must change on the root alone."""

    @abstractmethod
    def all_to_all(self, out: Bytes, x: Bytes, received: Parts, sent: Parts, even: bool) -> None:
        """`even` is the same on all ranks, and says that all parts on all ranks are equal."""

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

    def _only(self, rank: int, length: int) -> Parts:
        return [length if other == rank else 0 for other in range(self.size)]


class Library(Collectives):
    """A library that runs on the host: its collectives have ended when they return."""

    @classmethod
    def load(cls, control: ControlPlane) -> None:
        """Whatever else may fail before connecting. All ranks have passed `check`."""

    def check_letter(self, peer: int | None, tag: int) -> None:
        """Raise `ValueError` for a send or receive of a kind that the library lacks."""

    @abstractmethod
    def post(self, sends: Sequence[Letter], receives: Sequence[Letter]) -> Request: ...

    def break_off(self) -> None:
        """Let go of a collective's memory, wherever in it a signal handler has raised."""

    def flush(self) -> None:
        """Stay for as long as peers may need this rank to finish a call that it has left."""

    @abstractmethod
    def close(self) -> None:
        """Let go of threads and connections, without waiting for other ranks."""


def is_even(parts: Parts) -> bool:
    return parts.count(parts[0]) == len(parts)


def split(whole: Bytes, parts: Parts) -> Iterator[Bytes]:
    for end, length in zip(accumulate(parts), parts, strict=True):
        yield whole[end - length : end]
