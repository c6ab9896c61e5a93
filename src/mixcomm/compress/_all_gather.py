"""`CompressedAllGather`: encode, gather, decode."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from mixcomm._buffers import Tensor
from mixcomm.communicator import Communicator
from mixcomm.compress._codecs import stateless_codec_named
from mixcomm.compress._coder import Array, Coder
from mixcomm.compress._collective import CompressedCollective
from mixcomm.compress._pipeline import Pipeline, Segment
from mixcomm.work import Work


class CompressedAllGather(CompressedCollective):
    """A lossy all-gather. It rounds to nearest, so equal inputs always give equal results.

    `codec` is "int4", "int8", "bf16" or "fp16". Making the first compressed collective on a
    communicator is a collective.
    """

    _NAME = "all_gather"

    def __init__(self, comm: Communicator, codec: str) -> None:
        super().__init__(comm, stateless_codec_named(codec), op=None, seed=None)

    def __call__(
        self, out: Tensor, x: Tensor, *, backend: str | None = None, async_op: bool = False
    ) -> Any:
        """Fill `out` with every rank's `x`. This rank's is rounded too, so all agree."""
        return self._issue(partial(self._check_pair, out, x, gathers=True), backend, async_op)

    def _run(self, coder: Coder[Array], flats: Sequence[Array], backend: str | None) -> None:
        # Payloads are only passed on, so hosts need no stage of their own.
        (out, x), ranks = flats, self._executor.everyone
        if ranks.size == 1:
            out[:] = x
            return
        pipeline = Pipeline(coder, ranks, len(x), out.itemsize, backend)

        def encode(segment: Segment[Array]) -> Work | None:
            pipeline.encode(x[segment.span], 1, None, segment.payload(ranks.rank))
            return pipeline.gather(segment)

        def decode(segment: Segment[Array]) -> None:
            for rank, part in enumerate(out.reshape(ranks.size, -1)):
                coder.decode(segment.payload(rank), 1, part[segment.span])

        pipeline.run(encode, decode)
