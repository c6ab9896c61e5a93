"""One compressed all-reduce: encode, scatter, merge, gather, decode."""

from dataclasses import dataclass
from typing import Generic

import numpy as np

from mixcomm.communicator import Communicator
from mixcomm.compress._codecs import blocks_in
from mixcomm.compress._coder import AnyArray, Array, Coder, Feedback, Flag, Rounding
from mixcomm.compress._executor import Executor
from mixcomm.compress._layout import padded
from mixcomm.compress._pipeline import Pipeline, Segment
from mixcomm.work import Work

_LARGEST_FLOAT16 = 65504


@dataclass
class AllReduceCall(Generic[Array]):
    executor: Executor
    coder: Coder[Array]
    rounding: Rounding[Array]
    """Of both stages, as `ShardLayout.stages` has them."""
    op: str
    backend: str | None

    def run(self, x: Array) -> Flag:
        """Reduce `x` in place, and say whether all of the result is finite."""
        if self.executor.intra_host is None:
            finite = self._among_peers(x, x, as_means=False)
        else:
            finite = self._hierarchical(self.executor.intra_host, x)
        if (
            isinstance(self.rounding, Feedback)
            and _is_float16(x)
            and self.coder.may_be_false(finite)
        ):
            self._clip_errors(self.rounding, finite)
        return finite

    def _clip_errors(self, feedback: Feedback[Array], finite: Flag) -> None:
        """Errors can grow to overflow float16 by themselves, which no loss scale would cure.

        So if finite inputs gave a result that is not, they are cut to fill half the range at most.
        """
        inputs_finite = self._true_on_all(
            self.executor.everyone, self.coder.is_finite(feedback.updated)
        )
        terms = 2 if self.op == "avg" else self.executor.layout.peers + 1
        self.coder.clip(feedback.errors, _LARGEST_FLOAT16 / 2 / terms, when=inputs_finite > finite)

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
        as_means = self.op == "avg" and self.rounding is None
        finite = self._among_peers(wide[mine], x[mine], as_means=as_means)
        whole = self.coder.as_bytes(x)
        size = len(whole) // len(x)
        part = whole[mine.start * size : mine.stop * size]
        intra_host.all_gather(whole, part, counts=[n * size for n in counts], backend=self.backend)
        has_errors = isinstance(self.rounding, Feedback)
        return self._true_on_all(intra_host, finite) if has_errors else finite

    def _among_peers(self, x: Array, out: Array, *, as_means: bool) -> Flag:
        peers, coder, layout = self.executor.peers, self.coder, self.executor.layout
        if peers is None or len(x) == 0:
            return True
        weight = 1 / self.executor.host_sizes[peers.rank] if as_means else 1
        divisor = peers.size if as_means else self.executor.everyone.size if self.op == "avg" else 1
        pipeline = Pipeline(coder, peers, -(-len(x) // peers.size), out.itemsize, self.backend)
        finite: Flag = True

        def span_of(segment: Segment[Array]) -> slice:
            """The tensor's blocks go to the peers in turn."""
            return slice(segment.span.start * peers.size, segment.span.stop * peers.size)

        def encode(segment: Segment[Array]) -> Work | None:
            values = x[span := span_of(segment)]
            rounding = self._part(span.start, len(values))
            coder.encode(values, weight, rounding, segment.outgoing, peers.size)
            return pipeline.scatter(segment)

        def merge(segment: Segment[Array]) -> Work | None:
            owned, merged = layout.owns(len(x[span_of(segment)])), segment.payload(peers.rank)
            rounding = self._part(padded(len(x)) + segment.span.start, owned)
            if as_means and owned and len(set(self.executor.host_sizes)) > 1:
                pipeline.encode(self._weighted_mean(segment, owned), 1, None, merged)
            else:
                coder.merge(segment.incoming, owned, divisor, rounding, merged)
            return pipeline.gather(segment)

        def decode(segment: Segment[Array]) -> None:
            nonlocal finite
            finite = coder.decode(segment.outgoing, peers.size, out[span_of(segment)]) & finite

        pipeline.run(encode, merge, decode)
        return finite

    def _weighted_mean(self, segment: Segment[Array], count: int) -> Array:
        """The mean over all ranks, from the means of hosts that differ in size."""
        coder, used = self.coder, blocks_in(count) * self.coder.codec.block_bytes
        total, term = (coder.scratch(purpose, count, "float32") for purpose in ("total", "term"))
        total[:] = 0
        for host, size in enumerate(self.executor.host_sizes):
            coder.decode(segment.incoming[host * segment.width :][:used], 1, term)
            term *= size / self.executor.everyone.size
            with np.errstate(invalid="ignore"):  # Infinities of both signs make a NaN.
                total += term
        return total

    def _part(self, start: int, count: int) -> Rounding[Array]:
        return self.rounding and self.rounding.part(start, count)


def _is_float16(x: AnyArray) -> bool:
    return str(x.dtype).removeprefix("torch.") == "float16"
