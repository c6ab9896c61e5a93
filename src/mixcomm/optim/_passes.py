"""The passes that a step makes over the weights, in torch operations, which suit any device."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mixcomm.optim._flat import BLOCK, FlatBuffers, ParamRange


class Passes:
    """They work on `scratch`, and never communicate. A subclass fuses them for one device.

    A step is counted after its local updates, and before `exact_step` or `frozen_step`.
    """

    def __init__(
        self,
        flat: FlatBuffers,
        divisors: Callable[[Sequence[ParamRange]], Tensor],
        unused_blocks: Callable[[], Tensor],
    ) -> None:
        self._flat, self._divisors, self._unused_blocks = flat, divisors, unused_blocks

    def read_gradients(
        self, scale: Tensor | None, max_norm: float, frozen: Sequence[ParamRange], limit: float
    ) -> float:
        """Store the gradients over `scale`, clipped, and go on to `local_updates` in `frozen`.

        Returns their norm before clipping.
        """
        scratch = self._flat.scratch[: self._flat.length]
        for entry in self._flat.entries:
            entry.copy_gradient()
        if scale is not None:
            scratch.div_(scale.to(scratch.device))
        norm = math.sqrt(scratch.dot(scratch))
        if (factor := clip_factor(norm, max_norm)) != 1:
            scratch.mul_(factor)
        self.local_updates(frozen, limit)
        return norm

    def local_updates(self, ranges: Sequence[ParamRange], limit: float) -> None:
        """Replace gradients with Adam's update for this rank alone, within `limit` of zero."""
        for part in ranges:
            local = self._flat.scratch[part.span]
            local.lerp_(self._flat["momentum"][part.span], part.next_beta1())
            local.div_(self._divisors([part])[part.span]).clamp_(-limit, limit)

    def exact_step(self, ranges: Sequence[ParamRange], *, descend: bool) -> None:
        """Add the mean gradient to both moments. Then descend, or else store Adam's update."""
        for part in ranges:
            values, (alpha1, alpha2) = self._flat.scratch[part.span], part.sample_weights()
            momentum = self._flat["momentum"][part.span].lerp_(values, alpha1)
            variance = self._flat["variance"][part.span]
            variance.mul_(1 - alpha2).addcmul_(values, values, value=alpha2)
            torch.div(momentum, self._divisors([part])[part.span], out=values)
        if descend:
            self.descend(ranges)

    def frozen_step(self, ranges: Sequence[ParamRange]) -> None:
        """Mask and clip the mean of the local updates, take the momentum from it, and descend."""
        self.mask_unused()
        for part in ranges:
            update = self._flat.scratch[part.span].clamp_(-1, 1)
            divisors = self._divisors([part])[part.span]
            torch.mul(update, divisors, out=self._flat["momentum"][part.span])
        self.descend(ranges)

    def descend(self, ranges: Sequence[ParamRange]) -> None:
        """Decay the weights, and step against the updates."""
        for part in ranges:
            for entry in part.entries:
                entry.descend(float(part.group["lr"]), part.group["weight_decay"])

    def find_first_gradients(self, gradients: Tensor) -> Tensor:
        """A byte for each block with unused weights: whether one of them has a gradient."""
        first = self._masked_blocks(gradients, keep_unused=True)
        return (first.square_().amax(1) > 0).to(torch.uint8)

    def mask_unused(self) -> None:
        """Zero the updates of the weights that have no variance."""
        if len(blocks := self._unused_blocks()):
            masked = self._masked_blocks(self._flat.scratch, keep_unused=False)
            self._flat.scratch.view(-1, BLOCK).index_copy_(0, blocks, masked)

    def _masked_blocks(self, values: Tensor, *, keep_unused: bool) -> Tensor:
        blocks = self._unused_blocks()
        variance = self._flat["variance"].view(-1, BLOCK)[blocks]
        dropped = variance != 0 if keep_unused else variance == 0
        return values.view(-1, BLOCK)[blocks].masked_fill_(dropped, 0)


def clip_factor(norm: float, max_norm: float) -> float:
    return max_norm / norm if math.inf > norm > max_norm > 0 else 1
