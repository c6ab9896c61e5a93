"""`CompressedReduceScatter`: encode, scatter, sum."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

from mixcomm._buffers import Tensor
from mixcomm.communicator import Communicator
from mixcomm.compress._codecs import stateless_codec_named
from mixcomm.compress._coder import Array, Coder
from mixcomm.compress._collective import CompressedCollective, checked_op, checked_seed
from mixcomm.compress._layout import padded
from mixcomm.compress._pipeline import Pipeline, Segment
from mixcomm.work import Work


class CompressedReduceScatter(CompressedCollective):
    """A lossy reduce-scatter. "int4" and "int8" round stochastically, as `seed` determines.

    `codec` may also be "bf16" or "fp16". Making the first compressed collective on a communicator
    is a collective.
    """

    _NAME = "reduce_scatter"

    def __init__(self, comm: Communicator, codec: str, op: str = "sum", *, seed: int = 0) -> None:
        super().__init__(comm, stateless_codec_named(codec), checked_op(op), checked_seed(seed))

    def __call__(
        self, out: Tensor, x: Tensor, *, backend: str | None = None, async_op: bool = False
    ) -> Any:
        """Put an estimate of part r of the reduction of all ranks' `x` in rank r's `out`."""
        return self._issue(partial(self._check_pair, out, x, gathers=False), backend, async_op)

    def _run(self, coder: Coder[Array], flats: Sequence[Array], backend: str | None) -> None:
        out, x = flats
        parts: list[Array] = list(x.reshape(self._comm.size, -1))
        if self._executor.intra_host is None:
            self._among_peers(coder, parts, out, backend)
        else:
            self._hierarchical(self._executor.intra_host, coder, parts, out, backend)

    def _hierarchical(
        self,
        intra_host: Communicator,
        coder: Coder[Array],
        parts: Sequence[Array],
        out: Array,
        backend: str | None,
    ) -> None:
        """A rank sums its share of every part over the host, and then over the hosts."""
        executor, layout, size = self._executor, self._executor.layout, self._comm.size
        shares = [layout.extent(len(out), share) for share in range(intra_host.size)]
        widths = [share.stop - share.start for share in shares]
        by_host = sorted(range(size), key=executor.hosts.__getitem__)
        wide = coder.scratch("shares", size * len(out), "float32")
        pieces = [parts[rank][share] for share in shares for rank in by_host]
        for piece, place in zip(pieces, _split(wide, list(map(len, pieces))), strict=True):
            place[:] = coder.widen(piece)
        counts, width = [size * each for each in widths], widths[intra_host.rank]
        mine = _split(wide, counts)[intra_host.rank]
        intra_host.reduce_scatter(mine, wide, counts=counts, backend=backend)
        sums = coder.scratch_like("sums", intra_host.size * width, out)
        if width:
            for_hosts = _split(mine, [ranks * width for ranks in executor.host_sizes])
            self._among_peers(coder, for_hosts, sums, backend)
        sent = [width] * intra_host.size
        intra_host.all_to_all(out, sums, send_counts=sent, recv_counts=widths, backend=backend)

    def _among_peers(
        self, coder: Coder[Array], parts: Sequence[Array], out: Array, backend: str | None
    ) -> None:
        """This rank's own part is not sent, and so not rounded."""
        peers, longest, dither = self._executor.peers, max(map(len, parts)), self._dither()
        assert peers is not None
        pipeline = Pipeline(coder, peers, longest, out.itemsize, backend)
        # A host's sum could overflow the fp16 codec. Scaling by a power of two is exact.
        terms = max(self._executor.host_sizes) if self._executor.intra_host else 1
        weight = 0.5 ** (terms - 1).bit_length()
        divisor = weight * (self._comm.size if self._op == "avg" else 1)

        def encode(segment: Segment[Array]) -> Work | None:
            for peer, part in enumerate(parts):
                if peer != peers.rank:
                    x = part[segment.span]
                    rounding = dither.part(peer * padded(longest) + segment.span.start, len(x))
                    pipeline.encode(x, weight, rounding, segment.payload(peer))
            return pipeline.scatter(segment)

        def add_up(segment: Segment[Array]) -> None:
            own, result = parts[peers.rank][segment.span], out[segment.span]
            coder.sum(segment.incoming, peers.size, peers.rank, own, weight, divisor, result)

        pipeline.run(encode, add_up)


def _split(x: Array, counts: Sequence[int]) -> list[Array]:
    bounds = itertools.accumulate(counts, initial=0)
    return [x[start:stop] for start, stop in itertools.pairwise(bounds)]
