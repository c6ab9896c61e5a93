"""1-bit LAMB (Li et al., 2021): 1-bit Adam's momentum, with a learning rate for each tensor."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim.optimizer import ParamsT

from mixcomm.communicator import Communicator
from mixcomm.optim._flat import FlatParam, ParamRange, State
from mixcomm.optim._two_stage import TwoStageOptimizer
from mixcomm.optim._variance import root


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
        entries = [entry for part in ranges for entry in part.entries]
        norms = self._from_rank_0(
            [[_norm(entry.param), _norm(_decayed(entry))] for entry in entries]
        )
        for entry, (weights, update) in zip(entries, norms, strict=True):
            group, state, coeff = entry.group, entry.state, 1.0
            if weights and update:
                coeff = _clip(weights / update, group["min_coeff"], group["max_coeff"])
                state["coeff_step"] += 1
                beta = group["coeff_beta"]
                alpha = (1 - beta) / (1 - beta ** state["coeff_step"])
                state["coeff"] += alpha * (coeff - state["coeff"])
            # Any step may be the last of the warm-up, since the program can lower `freeze_step`.
            state["fresh_variance"].copy_(state["variance"])
            entry.descend(float(group["lr"]) * coeff)

    def _follow_mean_update(self, ranges: Sequence[ParamRange]) -> None:
        """A trust ratio needs a tensor's whole update, so no pass can also move the weights."""
        self._average_in_one_bit()
        divisors = self._variance.divisors(ranges)
        for part in ranges:
            update = self._flat.scratch[part.span].clamp_(-1, 1)
            self._set_momentum(part, update, divisors[part.span])
        self._descend_frozen(ranges)

    def _set_momentum(self, part: ParamRange, update: Tensor, divisors: Tensor) -> None:
        """First track the variance of the gradients that would have led to the new momentum."""
        alpha, beta2 = part.sample_weight(0, part.state["step"]), part.group["betas"][1]
        implied = self._flat["momentum"][part.span].mul_(alpha - 1).addcmul_(update, divisors)
        fresh = self._flat["fresh_variance"][part.span]
        fresh.mul_(beta2).addcmul_(implied, implied, value=(1 - beta2) / alpha**2)
        torch.mul(update, divisors, out=self._flat["momentum"][part.span])

    def _descend_frozen(self, ranges: Sequence[ParamRange]) -> None:
        entries, figures = [], []
        divisors = self._variance.divisors(ranges)
        for part in ranges:
            for entry in filter(lambda entry: entry.param.numel(), part.entries):
                fresh = self._flat["fresh_variance"][entry.span]
                ratios = root(fresh, part, out=torch.empty_like(fresh))
                torch.div(divisors[entry.span], ratios, out=ratios)
                entries.append(entry)
                figures.append([ratios.amax(), _norm(entry.scratch), _norm(_decayed(entry))])
        for entry, (factor, plain, decayed) in zip(
            entries, self._from_rank_0(figures), strict=True
        ):
            group, state = entry.group, entry.state
            if decayed > plain:  # Weight decay's part of the update does not depend on variance.
                factor = 1 + (factor - 1) * plain / decayed
            factor = _clip(factor, group["factor_min"], group["factor_max"])
            leeway = state["factor"] * group["factor_threshold"]
            state["factor"] = _clip(factor, state["factor"] - leeway, state["factor"] + leeway)
            entry.descend(float(group["lr"]) * state["coeff"] * state["factor"])

    def _from_rank_0(self, rows: list[list[Tensor]]) -> list[list[float]]:
        """The last bits of a norm depend on the number of threads, and ranks must not drift."""
        if not rows:
            return []
        table = torch.stack([figure for row in rows for figure in row]).view(len(rows), -1)
        self._comm.broadcast(table, 0)
        return table.tolist()


def _decayed(entry: FlatParam) -> Tensor:
    """Add weight decay to the parameter's update."""
    weight_decay = entry.group["weight_decay"]
    return entry.scratch.add_(entry.param, alpha=weight_decay) if weight_decay else entry.scratch


def _norm(values: Tensor) -> Tensor:
    flat = values.reshape(-1).float()
    return flat.dot(flat).sqrt()


def _clip(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)
