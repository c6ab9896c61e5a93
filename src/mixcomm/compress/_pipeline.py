"""The two transfers that the compressed collectives are made of, and their overlap.

A reduce-scatter is a `scatter` and a sum. An all-gather is a `gather` and a decoding. An all-reduce
is one after the other, where one pass sums and encodes, so that the sums are never stored.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeAlias

from mixcomm.communicator import Communicator, context_of
from mixcomm.compress._codecs import BLOCK, blocks_in
from mixcomm.compress._coder import Array, Coder, Rounding
from mixcomm.work import Work

# A segment is encoded while the one before it is in its all-to-all, and the one before that in
# its all-gather.
_IN_FLIGHT = 3


@dataclass(frozen=True)
class Segment(Generic[Array]):
    span: slice
    """The elements of each rank's part that it covers. They are whole blocks."""
    width: int
    """The bytes of one payload."""
    outgoing: Array
    """A payload for each rank, and after a gather one from each."""
    incoming: Array
    """After a scatter, a payload from each rank."""

    def payload(self, rank: int) -> Array:
        return self.outgoing[rank * self.width :][: self.width]


Stage: TypeAlias = Callable[[Segment[Array]], Work | None]


class Pipeline(Generic[Array]):
    """For a tensor of one part for each of `ranks`, the longest of which has `count` elements.

    Each would take `itemsize` bytes if it were not compressed.
    """

    def __init__(
        self,
        coder: Coder[Array],
        ranks: Communicator,
        count: int,
        itemsize: int,
        backend: str | None,
    ) -> None:
        self._coder: Coder[Array] = coder
        self._ranks, self._backend = ranks, backend
        blocks, block_bytes = blocks_in(count), coder.codec.block_bytes
        self._compression = count * itemsize / (blocks * block_bytes)
        number = max(blocks // coder.segment_blocks(ranks.size), 1)
        longest = -(-blocks // number) * ranks.size * block_bytes
        buffers = coder.scratch("payloads", 2 * min(number, _IN_FLIGHT) * longest, "uint8")
        self._segments: list[Segment[Array]] = []
        for index in range(number):
            first, last = (blocks * i // number for i in (index, index + 1))
            width = (last - first) * block_bytes
            buffer, used = buffers[index % _IN_FLIGHT * 2 * longest :], ranks.size * width
            span = slice(first * BLOCK, last * BLOCK)
            self._segments.append(Segment(span, width, buffer[:used], buffer[used : 2 * used]))
        self._overlap = number > 1

    def scatter(self, segment: Segment[Array]) -> Work | None:
        """Send each rank its payload."""
        return self._transfer(self._ranks.all_to_all, segment.incoming, segment.outgoing)

    def gather(self, segment: Segment[Array]) -> Work | None:
        """Send all ranks this one's payload."""
        own = segment.payload(self._ranks.rank)
        return self._transfer(self._ranks.all_gather, segment.outgoing, own)

    def encode(self, x: Array, weight: float, rounding: Rounding[Array], payload: Array) -> None:
        """Fill one payload, which may have room for more than `x`."""
        used = blocks_in(len(x)) * self._coder.codec.block_bytes
        if used:
            self._coder.encode(x, weight, rounding, payload[:used], 1)
        payload[used:] = 0

    def run(self, *stages: Stage[Array]) -> None:
        """Take each segment through the stages. Each waits for the transfer that the last began."""
        works: dict[int, Work | None] = {}
        for step in range(len(self._segments) + len(stages) - 1):
            for depth, stage in enumerate(stages):
                if 0 <= (index := step - depth) < len(self._segments):
                    if (work := works.pop(index, None)) is not None:
                        work.wait()
                    works[index] = stage(self._segments[index])

    def _transfer(self, call: Callable[..., Work | None], out: Array, x: Array) -> Work | None:
        return context_of(self._ranks).group.recorder.run_as_async(
            lambda: call(out, x, backend=self._backend, async_op=self._overlap),
            self._coder.codec.name,
            self._compression,
        )
