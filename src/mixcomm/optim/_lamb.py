"""1-bit LAMB (Li et al., 2021): 1-bit Adam's momentum, with a learning rate for each tensor."""

from collections.abc import Callable, Sequence
from typing import ClassVar

from torch import Tensor
from torch.amp import GradScaler
from torch.optim.optimizer import ParamsT

from mixcomm.communicator import Communicator
from mixcomm.optim._flat import FlatParam, ParamRange, State, entries_of
from mixcomm.optim._two_stage import TwoStageOptimizer


class OneBitLamb(TwoStageOptimizer):
    """LAMB for `freeze_step` steps; after that ranks exchange one bit for each weight.

    It averages the gradients over `comm` itself, also if the model is wrapped in DDP.
    """

    _ALGORITHM = "OneBitLamb"
    _BUFFERS = (*TwoStageOptimizer._BUFFERS, "fresh_variance")
    _SCALARS: ClassVar[State] = TwoStageOptimizer._SCALARS | {
        "coeff": 1.0,
        "coeff_step": 0,
        "factor": 1.0,
    }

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
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
        coeff_beta: float = 0.9,
        factor_max: float = 4.0,
        factor_min: float = 0.5,
        factor_threshold: float = 0.1,
        bias_correction: bool = True,
        eps_inside_sqrt: bool = False,
        max_grad_norm: float = 0.0,
        amsgrad: bool = False,
        scaler: GradScaler | None = None,
    ) -> None:
        super().__init__(params, comm, scaler, self._options(locals()))

    def _take_over_from_adam(self) -> None:
        """Past the freeze, the trust ratios stay at 1 and so the steps keep Adam's size."""
        self._flat["fresh_variance"].copy_(self._flat["variance"])

    def _warm_up(self, ranges: Sequence[ParamRange]) -> None:
        self._update_moments_exactly(ranges)
        self._descend_by(_exact_rate, ranges, self._passes.measure_exact_updates(ranges))

    def _follow_mean_update(self, ranges: Sequence[ParamRange]) -> None:
        """A trust ratio needs a tensor's whole update, so no pass can also move the weights."""
        self._average_in_one_bit()
        self._descend_by(_frozen_rate, ranges, self._passes.measure_frozen_updates(ranges))

    def _descend_by(
        self, rate: Callable[..., float], ranges: Sequence[ParamRange], figures: Tensor
    ) -> None:
        """`rate(entry, *row)` is a tensor's learning rate, given its row of `figures`."""
        # The last bits of a norm depend on the number of threads, and ranks must not drift.
        self._comm.broadcast(figures, 0)
        rows = zip(entries_of(ranges), figures.tolist(), strict=True)
        self._passes.descend_at({e: rate(e, *row) for e, row in rows if e.param.numel()})


def _exact_rate(entry: FlatParam, weights: float, update: float) -> float:
    group, state, coeff = entry.group, entry.state, 1.0
    if weights and update:
        coeff = _clip(weights / update, group["min_coeff"], group["max_coeff"])
        state["coeff_step"] += 1
        beta = group["coeff_beta"]
        alpha = (1 - beta) / (1 - beta ** state["coeff_step"])
        state["coeff"] += alpha * (coeff - state["coeff"])
    return float(group["lr"]) * coeff


def _frozen_rate(entry: FlatParam, plain: float, decayed: float, factor: float) -> float:
    group, state = entry.group, entry.state
    if decayed > plain:  # Weight decay's part of the update does not depend on variance.
        factor = 1 + (factor - 1) * plain / decayed
    factor = _clip(factor, group["factor_min"], group["factor_max"])
    leeway = state["factor"] * group["factor_threshold"]
    state["factor"] = factor = _clip(factor, state["factor"] - leeway, state["factor"] + leeway)
    return float(group["lr"]) * float(state["coeff"]) * factor


def _clip(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)
