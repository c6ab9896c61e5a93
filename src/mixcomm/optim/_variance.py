"""Adam's second moment, and the weights that have none because they never had a gradient."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mixcomm.communicator import Communicator
from mixcomm.optim._flat import BLOCK, FlatBuffers, ParamRange

# A weight's first gradient, if it comes while the variance is frozen, counts as one of a hundred
# samples, the others zero. With the usual beta1 of 0.9, its first step is then of full size.
_LATE_SAMPLE_WEIGHT = 0.01


class Variance:
    """It is the same on all ranks, and zero for just those weights that no rank has used.

    A sign cannot say zero, so those weights must be left out of every compressed update.
    """

    def __init__(self, flat: FlatBuffers, comm: Communicator) -> None:
        self._values, self._comm = flat["variance"], comm
        self._values[flat.length :] = 1  # The padding is not waiting for a gradient.
        self._blocks = self._values.view(-1, BLOCK)
        self._divisors = torch.ones_like(self._values)
        self._divisors_for: object = None
        self._unused_cache: tuple[Tensor, Tensor] | None = None

    def update(self, part: ParamRange, gradient: Tensor) -> None:
        part.increment("variance_step")
        alpha = part.sample_weight(1, part.state["variance_step"])
        self._values[part.span].mul_(1 - alpha).addcmul_(gradient, gradient, value=alpha)
        self._divisors_for = self._unused_cache = None

    def divisors(self, ranges: Sequence[ParamRange]) -> Tensor:
        """What Adam divides by, valid within `ranges`."""
        wanted = [(part.span, part.group["eps"], part.group["eps_inside_sqrt"]) for part in ranges]
        if wanted != self._divisors_for:
            for part in ranges:
                root(self._values[part.span], part, out=self._divisors[part.span])
            self._divisors_for = wanted
        return self._divisors

    def initialize_late(self, gradients: Tensor) -> None:
        """Give a variance to the weights that get their first gradient now, on any rank.

        That costs a byte for each block with unused weights, and the blocks concerned in full.
        """
        blocks, unused = self._unused()
        if not len(blocks):
            return
        first = gradients.view(-1, BLOCK).index_select(0, blocks).mul_(unused)
        touched = (first.square().amax(1) > 0).to(torch.uint8)
        self._comm.all_reduce(touched, op="max")
        if not len(chosen := touched.nonzero().flatten()):
            return
        first = first[chosen]
        self._comm.all_reduce(first, op="avg")
        # One sample says little about one weight, so the new weights of a block pool theirs.
        new = first.square_() > 0
        pooled = first.sum(1, keepdim=True) / new.sum(1, keepdim=True).clamp_(min=1)
        self._blocks[blocks[chosen]] += new * pooled * _LATE_SAMPLE_WEIGHT
        self._divisors_for = self._unused_cache = None

    def mask_unused(self, updates: Tensor) -> None:
        blocks, unused = self._unused()
        if len(blocks):
            rows = updates.view(-1, BLOCK)
            rows.index_copy_(0, blocks, rows.index_select(0, blocks).masked_fill_(unused, 0))

    def _unused(self) -> tuple[Tensor, Tensor]:
        """The blocks that hold unused weights, and a mask of those weights within them."""
        if self._unused_cache is None:
            blocks = (self._blocks.amin(1) == 0).nonzero().flatten()
            self._unused_cache = blocks, self._blocks[blocks] == 0
        return self._unused_cache


def root(variance: Tensor, part: ParamRange, *, out: Tensor) -> Tensor:
    if part.group["eps_inside_sqrt"]:
        return torch.add(variance, part.group["eps"], out=out).sqrt_()
    return torch.sqrt(variance, out=out).add_(part.group["eps"])
