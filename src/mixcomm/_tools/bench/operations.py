"""The operations that can be measured, one entry each, and a `Case`: one call of one of them.

The *message* is the larger of a rank's two buffers. A *part* is one rank's share of it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:  # The command line lists the operations, and should not wait for NumPy.
    from mixcomm._tools.bench.dtypes import DType

Extent = Literal["message", "part", "nothing"]
Role = Callable[[int, int], bool]
# How much of a part uneven counts move between neighbouring parts, call by call. They cancel out,
# so that a whole cycle sends as many bytes as equal parts would.
_SKEWS = (0.25, -0.25, 0.5, -0.5)


class Piece(NamedTuple):
    """A stretch of output: the inputs of `ranks`, from their part `part` on, reduced."""

    ranks: Sequence[int]
    part: int = 0


def _every_rank(_rank: int, _root: int) -> bool:
    return True


def _the_root(rank: int, root: int) -> bool:
    return rank == root


@dataclass(frozen=True)
class OpSpec:
    """What a call reads, writes and must deliver. Adapters derive their arguments from this."""

    name: str  # The Communicator's method.
    # From (rank, every rank, root): the equally long pieces that make up that rank's output.
    expect: Callable[[int, range, int], list[Piece]]
    mpi: str  # mpi4py's method.
    torch: tuple[str, ...] = ()  # Newest first, where torch.distributed does not use `name`.
    input: Extent = "message"
    output: Extent = "message"
    senders: Role = _every_rank
    receivers: Role = _every_rank
    in_place: bool = False  # It takes one tensor, which is both input and output.
    in_parts: bool = False  # The message must divide among the ranks.
    reduces: bool = False
    rooted: bool = False
    counted: bool = False  # It is passed counts, as for uneven parts. Only the tuner sets this.
    uneven: bool = False  # Its parts differ in size, and change from call to call.
    echoed: bool = False  # Ranks pair up, and each odd one sends back what it receives.

    @property
    def moves_data(self) -> bool:
        return self.input != "nothing"

    @property
    def can_be_in_place(self) -> bool:
        return self.in_place or self.input != self.output


OPERATIONS = {
    operation.name: operation
    for operation in (
        OpSpec(
            "all_reduce",
            lambda _rank, ranks, _root: [Piece(ranks)],
            mpi="Allreduce",
            in_place=True,
            reduces=True,
        ),
        OpSpec(
            "all_gather",
            lambda _rank, ranks, _root: [Piece([peer]) for peer in ranks],
            mpi="Allgather",
            torch=("all_gather_single", "all_gather_into_tensor"),
            input="part",
            in_parts=True,
        ),
        OpSpec(
            "all_to_all",
            lambda rank, ranks, _root: [Piece([peer], part=rank) for peer in ranks],
            mpi="Alltoall",
            torch=("all_to_all_single",),
            in_parts=True,
        ),
        OpSpec(
            "broadcast",
            lambda _rank, _ranks, root: [Piece([root])],
            mpi="Bcast",
            senders=_the_root,
            in_place=True,
            rooted=True,
        ),
        OpSpec(
            "pt2pt",
            lambda _rank, _ranks, _root: [Piece([0])],
            mpi="Send",
            senders=lambda rank, _root: rank == 0,
            receivers=lambda rank, _root: rank == 1,
        ),
        OpSpec(
            "reduce_scatter",
            lambda rank, ranks, _root: [Piece(ranks, part=rank)],
            mpi="Reduce_scatter_block",
            torch=("reduce_scatter_single", "reduce_scatter_tensor"),
            output="part",
            in_parts=True,
            reduces=True,
        ),
        OpSpec(
            "reduce",
            lambda _rank, ranks, _root: [Piece(ranks)],
            mpi="Reduce",
            receivers=_the_root,
            in_place=True,
            reduces=True,
            rooted=True,
        ),
        OpSpec(
            "gather",
            lambda _rank, ranks, _root: [Piece([peer]) for peer in ranks],
            mpi="Gather",
            input="part",
            receivers=_the_root,
            in_parts=True,
            rooted=True,
        ),
        OpSpec(
            "scatter",
            lambda rank, _ranks, root: [Piece([root], part=rank)],
            mpi="Scatter",
            output="part",
            senders=_the_root,
            in_parts=True,
            rooted=True,
        ),
        OpSpec("barrier", lambda *_: [], mpi="Barrier", input="nothing", output="nothing"),
    )
}
# Other ways to make those calls, which only the adapters of mixcomm and mpi4py bind.
UNEVEN_ALL_TO_ALL = replace(OPERATIONS["all_to_all"], mpi="Alltoallv", uneven=True)
ROUND_TRIP = OpSpec(
    "round_trip",
    lambda rank, _ranks, _root: [Piece([rank - rank % 2])],
    mpi="Send",
    senders=lambda rank, _root: rank % 2 == 0,
    echoed=True,
)


@dataclass(frozen=True)
class Case:
    """One call at one size. It is equal on all ranks."""

    operation: OpSpec
    dtype: "DType"
    ranks: int
    elements: int  # Of the message.
    in_place: bool
    reduction: str = "sum"
    root: int = 0
    async_op: bool = False
    rewritten: bool = False  # The input, in host memory, is written anew before each timed call.
    skew: float = 0.0  # Of an uneven operation's parts.

    def variants(self) -> list["Case"]:
        """The calls that take turns when this case is timed."""
        return [replace(self, skew=skew) for skew in _SKEWS] if self.operation.uneven else [self]

    def send_counts(self, rank: int) -> list[int]:
        """The elements that `rank` has for each rank. Every rank sends and receives a message."""
        part = self.elements // self.ranks
        shift = math.ceil(abs(self.skew) * part) * (1 if self.skew > 0 else -1)
        edges = [index * part + index % 2 * shift for index in range(self.ranks)] + [self.elements]
        counts = [end - start for start, end in pairwise(edges)]
        return [counts[(peer - rank) % self.ranks] for peer in range(self.ranks)]

    def recv_counts(self, rank: int) -> list[int]:
        return [self.send_counts(peer)[rank] for peer in range(self.ranks)]

    @property
    def message_bytes(self) -> int:
        return self.elements * self.dtype.itemsize

    def bytes_of(self, extent: Extent) -> int:
        return self.message_bytes // self.ranks if extent == "part" else self.message_bytes

    @property
    def footprint(self) -> int:
        """The bytes that one rank's input and output take together."""
        if self.in_place:
            return self.message_bytes
        return self.bytes_of(self.operation.input) + self.bytes_of(self.operation.output)
