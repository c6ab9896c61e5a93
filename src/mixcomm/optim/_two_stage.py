"""The step of 1-bit Adam and LAMB: exact until the variance freezes, and then compressed."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mixcomm.optim._flat import ParamRange, contiguous_ranges
from mixcomm.optim._stepping import Gradients, SteppingOptimizer


class TwoStageOptimizer(SteppingOptimizer):
    """Each parameter warms up for its own first `freeze_step` steps, however late it joins."""

    def _advance(self, gradients: Gradients) -> None:
        if (used := self._agree_on_step(gradients)) is None:
            return
        warming: list[ParamRange] = []
        frozen: list[ParamRange] = []
        for part in contiguous_ranges(used):
            is_frozen = part.state["step"] >= part.group["freeze_step"]
            (frozen if is_frozen and not part.group.get("non_freeze") else warming).append(part)
        if warming:
            self._update_moments_exactly(warming)
            self._normalize_momentum(warming)
            self._descend_warming(warming)
        if frozen:
            self._average_momentum(frozen)
            self._descend_frozen(frozen)

    def _average_momentum(self, ranges: Sequence[ParamRange]) -> None:
        scratch, momentum = self._flat.scratch, self._flat["momentum"]
        self._flat.zero_outside(ranges)
        self._variance.initialize_late(scratch)
        divisors = self._variance.divisors(ranges)
        limit = self._comm.size  # What one rank must send to make a full step by itself.
        for part in ranges:
            part.increment("step")
            local = scratch[part.span].lerp_(
                momentum[part.span], 1 - part.sample_weight(0, part.state["step"])
            )
            local.div_(divisors[part.span]).clamp_(-limit, limit)
        self._average_in_one_bit()
        for part in ranges:
            self._set_momentum(part, scratch[part.span].clamp_(-1, 1), divisors[part.span])

    def _set_momentum(self, part: ParamRange, update: Tensor, divisors: Tensor) -> None:
        torch.mul(update, divisors, out=self._flat["momentum"][part.span])

    def _descend_warming(self, ranges: Sequence[ParamRange]) -> None:
        self._descend(ranges)

    def _descend_frozen(self, ranges: Sequence[ParamRange]) -> None:
        self._descend(ranges)
