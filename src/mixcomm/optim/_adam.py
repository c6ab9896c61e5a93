"""1-bit Adam (Tang et al., 2021): Adam until the variance freezes, then a compressed momentum."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from mixcomm.communicator import Communicator
from mixcomm.optim._base import AveragingOptimizer, Gradients
from mixcomm.optim._flat import ParamRange, contiguous_ranges


class TwoStageOptimizer(AveragingOptimizer):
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


class OneBitAdam(TwoStageOptimizer):
    """AdamW for `freeze_step` steps; after that ranks exchange one bit for each weight.

    It averages the gradients over `comm` itself, so the model must not be wrapped in DDP.
    """

    _ALGORITHM = "OneBitAdam"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        comm: Communicator | None = None,
        *,
        freeze_step: int = 100_000,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        bias_correction: bool = True,
        eps_inside_sqrt: bool = False,
        max_grad_norm: float = 0.0,
        amsgrad: bool = False,
    ) -> None:
        super().__init__(params, comm, self._options(locals()))
