"""The passes that a step makes over the weights, in torch operations, which suit any device."""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from mixcomm.optim._flat import BLOCK, FlatBuffers, FlatParam, ParamRange, entries_of

_LARGEST_FLOAT32 = torch.finfo(torch.float32).max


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

    # 0/1 Adam's own passes. Its update is the momentum over the divisor, clipped to 1.

    def normalize(self, part: ParamRange, limit: float) -> None:
        """Divide `scratch` by Adam's divisor, to within `limit` of zero."""
        divisors = self._divisors([part])[part.span]
        self._flat.scratch[part.span].div_(divisors).clamp_(-limit, limit)

    def clipped_step(self, part: ParamRange, alpha: float | None) -> None:
        """With a weight `alpha`, first add the mean normalized gradient to the momentum."""
        if alpha is not None:
            gradient = self._flat.scratch[part.span].mul_(self._divisors([part])[part.span])
            self._flat["momentum"][part.span].lerp_(gradient, alpha)
        self._clipped_update(part)
        self.descend([part])

    def local_step(self, part: ParamRange, alpha: float, *, descend: bool) -> None:
        """Add this rank's gradient to the momentum, and the update to the drift."""
        self._flat["momentum"][part.span].lerp_(self._flat.scratch[part.span], alpha)
        update = self._clipped_update(part)
        self._flat["drift"][part.span].add_(update, alpha=float(part.group["lr"]))
        if descend:
            self.descend([part])

    def set_anchors(self) -> None:
        """Note all weights at the start of a stretch of local steps."""
        for entry in self._flat.entries:
            with entry.weights() as weights:
                entry.state["anchor"].copy_(weights)

    def sync_step(self, part: ParamRange) -> None:
        """Clip the stretch's mean update, take the momentum from it, and step from the anchors."""
        update = self._flat.scratch[part.span].clamp_(-1, 1)
        torch.mul(update, self._divisors([part])[part.span], out=self._flat["momentum"][part.span])
        for entry in part.entries:
            with entry.weights() as weights:
                torch.mul(entry.state["anchor"], entry.state["decay"], out=weights)
                weights.sub_(entry.scratch, alpha=entry.state["lr_sum"])

    # LAMB's own passes. The first two add weight decay to the updates, and measure each tensor.

    def measure_exact_updates(self, ranges: Sequence[ParamRange]) -> Tensor:
        """A row for each tensor: the norms of its weights and of its decayed update."""
        for part in ranges:  # Any warm-up step may be the last, if `freeze_step` is lowered.
            self._flat["fresh_variance"][part.span].copy_(self._flat["variance"][part.span])
        return _table([[_norm(e.param), _norm(_decayed(e))] for e in entries_of(ranges)])

    def measure_frozen_updates(self, ranges: Sequence[ParamRange]) -> Tensor:
        """Clip the mean update, and take the momentum and the fresh variance from it.

        Returns a row for each tensor: the norms of its update before and after weight decay, and
        the largest ratio of the frozen divisor to the fresh one.
        """
        rows = []
        for part in ranges:
            update = self._flat.scratch[part.span].clamp_(-1, 1)
            divisors, momentum = self._divisors([part]), self._flat["momentum"][part.span]
            alpha, beta2, weight = implied_gradient_weights(part)
            implied = momentum.mul_(alpha - 1).addcmul_(update, divisors[part.span])
            fresh = self._flat["fresh_variance"]
            fresh[part.span].mul_(beta2).addcmul_(implied, implied, value=weight)
            torch.mul(update, divisors[part.span], out=momentum)
            for entry in part.entries:
                ratios = root(fresh[entry.span], part, out=torch.empty_like(fresh[entry.span]))
                torch.div(divisors[entry.span], ratios, out=ratios)
                largest = ratios.amax() if len(ratios) else ratios.new_zeros(())
                rows.append([_norm(entry.scratch), _norm(_decayed(entry)), largest])
        return _table(rows)

    def descend_at(self, rates: Mapping[FlatParam, float]) -> None:
        """Step against the updates, at each tensor's own rate and with no further decay."""
        for entry, rate in rates.items():
            entry.descend(rate)

    def _clipped_update(self, part: ParamRange) -> Tensor:
        momentum, divisors = self._flat["momentum"][part.span], self._divisors([part])[part.span]
        return torch.div(momentum, divisors, out=self._flat.scratch[part.span]).clamp_(-1, 1)

    def _masked_blocks(self, values: Tensor, *, keep_unused: bool) -> Tensor:
        blocks = self._unused_blocks()
        variance = self._flat["variance"].view(-1, BLOCK)[blocks]
        dropped = variance != 0 if keep_unused else variance == 0
        return values.view(-1, BLOCK)[blocks].masked_fill_(dropped, 0)


def clip_factor(norm: float, max_norm: float) -> float:
    return max_norm / norm if math.inf > norm > max_norm > 0 else 1


def norm_from(squares: float) -> float:
    """Infinite if its square is too large for the variance."""
    return math.inf if squares > _LARGEST_FLOAT32 else math.sqrt(squares)


def root(variance: Tensor, part: ParamRange, *, out: Tensor) -> Tensor:
    if part.group["eps_inside_sqrt"]:
        return torch.add(variance, part.group["eps"], out=out).sqrt_()
    return torch.sqrt(variance, out=out).add_(part.group["eps"])


def implied_gradient_weights(part: ParamRange) -> tuple[float, float, float]:
    """LAMB's fresh variance is that of the gradients that would have led to each new momentum.

    These are the weights of such a gradient in the momentum, of the old variance in the new, and
    of the square of the gradient's share of the momentum.
    """
    alpha, beta2 = part.sample_weight(0, part.state["step"]), float(part.group["betas"][1])
    return alpha, beta2, (1 - beta2) / alpha**2


def _decayed(entry: FlatParam) -> Tensor:
    """Add weight decay to the parameter's update."""
    weight_decay = entry.group["weight_decay"]
    return entry.scratch.add_(entry.param, alpha=weight_decay) if weight_decay else entry.scratch


def _norm(values: Tensor) -> Tensor:
    flat = values.reshape(-1).float()
    return flat.dot(flat).sqrt()


def _table(rows: Sequence[Sequence[Tensor]]) -> Tensor:
    return torch.stack([figure for row in rows for figure in row]).view(len(rows), -1)
