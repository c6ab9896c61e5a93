"""One compressed all-reduce: encode, all-to-all, merge, all-gather, decode."""

from dataclasses import dataclass, field
from typing import Generic

import numpy as np

from mixcomm.communicator import Communicator
from mixcomm.compress._codecs import BLOCK, blocks_in
from mixcomm.compress._coder import AnyArray, Array, Coder, Feedback, Flag
from mixcomm.compress._executor import Executor
from mixcomm.compress._layout import padded
from mixcomm.work import Work

# A segment is encoded while the one before it is in its all-to-all, and the one before that in
# its all-gather.
_IN_FLIGHT = 3
_LARGEST_FLOAT16 = 65504


@dataclass(frozen=True)
class _Segment(Generic[Array]):
    start: int
    stop: int
    outgoing: Array
    """The payloads for the peers, and later those of the result."""
    incoming: Array


@dataclass
class Exchange(Generic[Array]):
    executor: Executor
    coder: Coder[Array]
    feedback: Feedback[Array] | None
    """Of both stages, as `ShardLayout.stages` has them; None for a codec without error feedback."""
    op: str
    backend: str | None
    _updated: list[Feedback[Array]] = field(default_factory=list)

    def run(self, x: Array) -> Flag:
        """Reduce `x` in place. Unless all of the result is finite, the errors stay as they were."""
        finite: Flag = False
        try:
            if self.executor.intra_host is None:
                finite = self._among_peers(x, x, as_means=False)
            else:
                finite = self._hierarchical(self.executor.intra_host, x)
            if self.feedback is not None and _is_float16(x) and self.coder.may_be_false(finite):
                self._clip_errors(self.feedback, finite)
        finally:
            for feedback in self._updated:
                self.coder.restore(feedback, unless=finite)
        return finite

    def _clip_errors(self, feedback: Feedback[Array], finite: Flag) -> None:
        """Errors can grow to overflow float16 by themselves, which no loss scale would cure.

        So if finite inputs gave a result that is not, they are cut to fill half the range at most.
        """
        inputs_finite = self._true_on_all(
            self.executor.everyone, self.coder.is_finite(feedback.errors)
        )
        terms = 2 if self.op == "avg" else self.executor.layout.peers + 1
        self.coder.clip(feedback.backup, _LARGEST_FLOAT16 / 2 / terms, when=inputs_finite > finite)

    def _true_on_all(self, ranks: Communicator, flag: Flag) -> Flag:
        vote = self.coder.scratch("vote", 1, "uint8")
        vote[0] = flag
        ranks.all_reduce(vote, op="min", backend=self.backend)
        unanimous: Flag = vote[0] != 0
        return unanimous

    def _hierarchical(self, intra_host: Communicator, x: Array) -> Flag:
        layout = self.executor.layout
        counts = [layout.sends(len(x), share) for share in range(intra_host.size)]
        mine = layout.extent(len(x))
        wide = self.coder.widen(x)
        intra_host.reduce_scatter(wide[mine], wide, counts=counts, backend=self.backend)
        # A host's sum can overflow float16, and a fraction of its mean can underflow.
        as_means = self.op == "avg" and self.feedback is None
        finite = self._among_peers(wide[mine], x[mine], as_means=as_means)
        whole = self.coder.as_bytes(x)
        size = len(whole) // len(x)
        part = whole[mine.start * size : mine.stop * size]
        intra_host.all_gather(whole, part, counts=[n * size for n in counts], backend=self.backend)
        return finite if self.feedback is None else self._true_on_all(intra_host, finite)

    def _among_peers(self, x: Array, out: Array, *, as_means: bool) -> Flag:
        peers, coder, layout = self.executor.peers, self.coder, self.executor.layout
        if peers is None or len(x) == 0:
            return True
        weight = 1 / self.executor.host_sizes[peers.rank] if as_means else 1
        divisor = peers.size if as_means else self.executor.everyone.size if self.op == "avg" else 1
        segments = self._segments(len(x))
        overlap = len(segments) > 1

        def encode_and_send(segment: _Segment[Array]) -> Work | None:
            start, stop, outgoing = segment.start, segment.stop, segment.outgoing
            feedback = self._feedback(start, stop - start)
            coder.encode(x[start:stop], weight, feedback, outgoing, peers.size)
            if feedback is not None:
                self._updated.append(feedback)
            work: Work | None = peers.all_to_all(
                segment.incoming, outgoing, backend=self.backend, async_op=overlap
            )
            return work

        def merge_and_gather(segment: _Segment[Array]) -> Work | None:
            start, stop, outgoing = segment.start, segment.stop, segment.outgoing
            owned, width = layout.owns(stop - start), len(outgoing) // peers.size
            feedback = self._feedback(padded(len(x)) + start // peers.size, owned)
            merged = outgoing[peers.rank * width :][:width]
            if as_means and owned and len(set(self.executor.host_sizes)) > 1:
                self._merge_weighted(segment.incoming, owned, merged)
            else:
                coder.merge(segment.incoming, owned, divisor, feedback, merged)
            if feedback is not None:
                self._updated.append(feedback)
            work: Work | None = peers.all_gather(
                outgoing, merged, backend=self.backend, async_op=overlap
            )
            return work

        finite: Flag = True
        works: dict[int, Work | None] = {}
        for step in range(len(segments) + _IN_FLIGHT - 1):
            if step < len(segments):
                works[step] = encode_and_send(segments[step])
            if step - 1 in works:
                _wait(works[step - 1])
                works[step - 1] = merge_and_gather(segments[step - 1])
            if step - 2 in works:
                _wait(works.pop(step - 2))
                done = segments[step - 2]
                finite = (
                    coder.decode(done.outgoing, peers.size, out[done.start : done.stop]) & finite
                )
        return finite

    def _merge_weighted(self, payloads: Array, count: int, payload: Array) -> None:
        """Encode the mean over all ranks, from the means of hosts that differ in size."""
        coder, used = self.coder, blocks_in(count) * self.coder.codec.block_bytes
        total, term = (coder.scratch(purpose, count, "float32") for purpose in ("total", "term"))
        total[:] = 0
        for host, size in enumerate(self.executor.host_sizes):
            coder.decode(payloads[host * len(payload) :][:used], 1, term)
            term *= size / self.executor.everyone.size
            with np.errstate(invalid="ignore"):  # Infinities of both signs make a NaN.
                total += term
        coder.encode(total, 1, None, payload[:used], 1)
        payload[used:] = 0

    def _segments(self, count: int) -> list[_Segment[Array]]:
        parts, block_bytes = self.executor.layout.peers, self.coder.codec.block_bytes
        rounds = -(-blocks_in(count) // parts)  # of one block for each peer
        number = max(rounds // self.coder.segment_blocks(parts), 1)
        buffer_bytes = -(-rounds // number) * parts * block_bytes
        buffers = self.coder.scratch(
            "payloads", 2 * min(number, _IN_FLIGHT) * buffer_bytes, "uint8"
        )
        segments = []
        for index in range(number):
            first, last = (rounds * i // number * parts for i in (index, index + 1))
            buffer, used = (
                buffers[index % _IN_FLIGHT * 2 * buffer_bytes :],
                (last - first) * block_bytes,
            )
            stop = min(last * BLOCK, count)
            segments.append(_Segment(first * BLOCK, stop, buffer[:used], buffer[used : 2 * used]))
        return segments

    def _feedback(self, start: int, count: int) -> Feedback[Array] | None:
        if self.feedback is None:
            return None
        span = slice(start, start + padded(count))
        return Feedback(self.feedback.errors[span], self.feedback.backup[span])


def _is_float16(x: AnyArray) -> bool:
    return str(x.dtype).removeprefix("torch.") == "float16"


def _wait(work: Work | None) -> None:
    if work is not None:
        work.wait()
