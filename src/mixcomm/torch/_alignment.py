"""Keeping the parameters of a flat buffer out of each other's blocks.

In a shared block, a large value would round away its neighbour's small ones. And under tensor
parallelism, a replicated parameter beside a shard would be rounded differently on each rank.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from mixcomm.compress._codecs import BLOCK


class BlockAlignment:
    """For buffers whose rows hold parameters of these `sizes`, end to end.

    Where every parameter starts a block already, nothing is copied.
    """

    def __init__(self, sizes: Iterable[int]) -> None:
        self._runs = [0]
        """The lengths of the stretches that need no gap within them."""
        for size in sizes:
            if self._runs[-1] % BLOCK:
                self._runs.append(0)
            self._runs[-1] += size
        self._gaps = [-run % BLOCK for run in self._runs[:-1]] + [0]
        self.length = sum(self._runs)

    def pad(self, x: Tensor) -> Tensor:
        """`x` with zeros after each parameter, up to the start of a block."""
        if len(self._runs) == 1:
            return x
        rows = x.view(-1, self.length)
        zeros = x.new_zeros(len(rows), BLOCK)
        pieces: list[Tensor] = []
        for run, gap in zip(torch.split(rows, self._runs, 1), self._gaps, strict=True):
            pieces += run, zeros[:, :gap]
        return torch.cat(pieces, 1).view(-1)

    def empty_like(self, x: Tensor) -> Tensor:
        """What `pad` would give, for an output."""
        if len(self._runs) == 1:
            return x
        return x.new_empty(len(x) // self.length * (self.length + sum(self._gaps)))

    def unpad(self, padded: Tensor, out: Tensor) -> None:
        if len(self._runs) == 1:
            return
        rows = out.view(-1, self.length)
        lengths = [length for pair in zip(self._runs, self._gaps, strict=True) for length in pair]
        torch.cat(torch.split(padded.view(len(rows), -1), lengths, 1)[::2], 1, out=rows)
        if padded.is_cuda:  # It may have been made on another stream.
            padded.record_stream(torch.cuda.current_stream(padded.device))
