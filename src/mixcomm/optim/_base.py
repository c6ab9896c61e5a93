"""What surrounds a step in all the optimizers: its closure, its checks and the loss scaler."""

import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from mixcomm.optim import _callers, _checks, _ddp, _ranks
from mixcomm.optim._saving import SavingOptimizer


class AveragingOptimizer(SavingOptimizer):
    """Making one, `add_param_group`, `step` and `load_state_dict` are collective."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Average the gradients and update the weights. `grad` is left as it is."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            if self._lay_out(_trains) and not self._is_only_initializing():
                self._require_replicas()
                self._take_step()
        _ddp.renew_claim(self)
        return loss

    def _take_step(self) -> None:
        raise NotImplementedError

    def _is_only_initializing(self) -> bool:
        """torch.distributed.checkpoint makes a new optimizer's state by a step of zeros."""
        entries = self._flat.entries
        if any(group["lr"] for group in self.param_groups) or any(e.state["step"] for e in entries):
            return False
        gradients = (entry.param.grad for entry in entries)
        is_real = any(grad is None or grad.is_sparse or grad.any() for grad in gradients)
        return not _ranks.on_any(self._comm, [is_real], self._device)[0]

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Otherwise GradScaler leaves out `step` on a rank that overflowed, and the others wait.

        If all ranks see the overflow they had better leave it out: only then does Lightning clip,
        and Accelerate hold back its scheduler. But GradScaler cannot unscale float16.
        """
        has_half = any(p.dtype == torch.float16 for p in _checks.members(self.param_groups))
        return has_half or not _ddp.has_shared_overflows(self)

    def _scaling(self) -> tuple[Tensor | None, bool]:
        """What the gradients must be divided by, and whether a scaler has seen them overflow."""
        return getattr(self, "grad_scale", None), bool(getattr(self, "found_inf", False))

    def _refuse_sparse(self) -> NoReturn:
        raise ValueError(
            f"{self._ALGORITHM} cannot take sparse gradients, since it sends a bit for every "
            "weight: make the embedding with sparse=False; its unused rows still stay as they are"
        )

    def _skip(self) -> None:
        if hasattr(self, "found_inf"):
            _callers.report_overflow(self._scaler, self)
        else:
            warn(f"{self._ALGORITHM} skipped a step: a rank has an inf or NaN gradient")


def _trains(param: Tensor) -> bool:
    return param.requires_grad or param.grad is not None


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
