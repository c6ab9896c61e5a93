"""1-bit Adam (Tang et al., 2021): Adam until the variance freezes, then a compressed momentum."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from mixcomm.communicator import Communicator
from mixcomm.optim._base import AveragingOptimizer, Gradients
from mixcomm.optim._flat import Run, join


class TwoStageOptimizer(AveragingOptimizer):
    """Each parameter warms up for its own first `freeze_step` steps, however late it joins."""

    def _advance(self, gradients: Gradients) -> None:
        if (used := self._agree(gradients)) is None:
            return
        warming: list[Run] = []
        frozen: list[Run] = []
        for run in join(used):
            is_frozen = run.state["step"] >= run.group["freeze_step"]
            (frozen if is_frozen and not run.group.get("non_freeze") else warming).append(run)
        if warming:
            self._update_moments_exactly(warming)
            self._normalize_momentum(warming)
            self._descend_warming(warming)
        if frozen:
            self._average_momentum(frozen)
            self._descend_frozen(frozen)

    def _average_momentum(self, runs: Sequence[Run]) -> None:
        wire, momentum = self._flat.wire, self._flat["momentum"]
        self._flat.clear_around(runs)
        self._variance.admit(wire)
        divisors = self._variance.divisors(runs)
        limit = self._comm.size  # What one rank must send to make a full step by itself.
        for run in runs:
            run.count("step")
            local = wire[run.span].lerp_(momentum[run.span], 1 - run.share(0, run.state["step"]))
            local.div_(divisors[run.span]).clamp_(-limit, limit)
        self._average_in_one_bit()
        for run in runs:
            self._set_momentum(run, wire[run.span].clamp_(-1, 1), divisors[run.span])

    def _set_momentum(self, run: Run, update: Tensor, divisors: Tensor) -> None:
        torch.mul(update, divisors, out=self._flat["momentum"][run.span])

    def _descend_warming(self, runs: Sequence[Run]) -> None:
        self._descend(runs)

    def _descend_frozen(self, runs: Sequence[Run]) -> None:
        self._descend(runs)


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
