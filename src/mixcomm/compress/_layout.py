"""Which elements a rank compresses, and which of those it reduces."""

from dataclasses import dataclass

import numpy as np

from mixcomm.compress._codecs import BLOCK, blocks_in
from mixcomm.compress._coder import HostArray


@dataclass(frozen=True)
class ShardLayout:
    """A rank's part in any call.

    The tensor is cut into `shares`. The ranks of a host reduce it exactly, each getting one share,
    which it then reduces, compressed, with a rank of every other host: its `peers`. Where hosts
    are not shared, or there is only one, the share is the whole tensor and all ranks are peers.
    """

    share: int
    """`shares` or more for a rank that has none, since its host has more ranks than another."""
    shares: int
    peer: int
    peers: int

    def extent(self, count: int, share: int | None = None) -> slice:
        """The elements of a share, by default this rank's."""
        share = self.share if share is None else share
        start, stop = (blocks_in(count) * i // self.shares * BLOCK for i in (share, share + 1))
        return slice(min(start, count), min(stop, count))

    def sends(self, count: int, share: int | None = None) -> int:
        extent = self.extent(count, share)
        return int(extent.stop - extent.start)

    def owns(self, sent: int) -> int:
        """How many of `sent` elements this rank reduces. Blocks go to the peers round-robin."""
        rounds, rest = divmod(sent, self.peers * BLOCK)
        return rounds * BLOCK + min(max(rest - self.peer * BLOCK, 0), BLOCK)

    def errors_needed(self, count: int) -> int:
        sent = self.sends(count)
        return padded(sent) + padded(self.owns(sent))

    def stages(self, count: int, errors: HostArray) -> tuple[HostArray, HostArray]:
        """The errors of what this rank sent and of what it reduced, which lie in one array."""
        sent = self.sends(count)
        return errors[:sent], errors[padded(sent) :][: self.owns(sent)]

    def residual(self, count: int, errors: HostArray, divisor: float) -> HostArray:
        """What each element of the results lacks because of this rank's errors."""
        sent, reduced = self.stages(count, errors)
        residual = np.zeros(count, np.float32)
        share = residual[self.extent(count)]
        share[:] = sent / divisor
        mine = np.arange(blocks_in(len(share))) % self.peers == self.peer
        share[mine.repeat(BLOCK)[: len(share)]] += reduced
        return residual


def padded(count: int) -> int:
    return blocks_in(count) * BLOCK
