"""The parts of a step that the optimizers share: reading gradients, agreeing and averaging."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from mixcomm.optim import _ranks
from mixcomm.optim._base import AveragingOptimizer, warn
from mixcomm.optim._flat import FlatParam, ParamRange


@dataclass(frozen=True)
class Gradients:
    """What this rank has found in its own gradients, which are in the `scratch` buffer."""

    present: list[bool]
    finite: bool
    sparse: bool


class SteppingOptimizer(AveragingOptimizer):
    def _take_step(self) -> None:
        self._advance(self._read_gradients())

    def _advance(self, gradients: Gradients) -> None:
        raise NotImplementedError

    def _read_gradients(self) -> Gradients:
        scratch, present = self._flat.scratch, self._flat.gather_gradients()
        scale, overflowed = self._scaling()
        if scale is not None:
            scratch.div_(scale.to(scratch.device))
        norm = math.sqrt(scratch.dot(scratch))
        # Clipping by value can hide an overflow that the scaler saw.
        finite = math.isfinite(norm) and not overflowed
        if finite and norm > (limit := self.param_groups[0]["max_grad_norm"]) > 0:
            scratch.mul_(limit / norm)
        given = (entry.param.grad for entry in self._flat.entries)
        sparse = any(grad is not None and grad.layout != torch.strided for grad in given)
        return Gradients(present, finite, sparse)

    def _agree_on_step(self, gradients: Gradients) -> list[FlatParam] | None:
        """The parameters with a gradient on some rank, or None if all ranks skip the step."""
        flags = [gradients.sparse, not gradients.finite, *gradients.present]
        sparse, overflow, *present = _ranks.on_any(self._comm, flags, self._device)
        if sparse:
            self._refuse_sparse()
        if overflow:
            self._skip()
            return None
        if not self._ranks_compared:
            self._warn_if_gradients_equal()
        return [entry for entry, used in zip(self._flat.entries, present, strict=True) if used]

    def _warn_if_gradients_equal(self) -> None:
        self._ranks_compared = True
        values = self._flat.scratch.cpu().numpy()
        if _ranks.same_on_all(self._comm, values.data, self._device) and values.any():
            warn(
                "all ranks have the same gradients. If the model is wrapped in "
                f"DistributedDataParallel, unwrap it: {self._ALGORITHM} averages them itself, and "
                "saves nothing if DDP has sent them in full. Otherwise the ranks read the same data"
            )

    def _update_moments_exactly(self, ranges: Sequence[ParamRange]) -> None:
        scratch, spans = self._flat.scratch, [part.span for part in ranges]
        self._comm.all_reduce_many([scratch[span] for span in spans], op="avg")
        for part in ranges:
            part.increment("step")
            self._flat["momentum"][part.span].lerp_(
                scratch[part.span], part.sample_weight(0, part.state["step"])
            )
            self._variance.update(part, scratch[part.span])

    def _normalize_momentum(self, ranges: Sequence[ParamRange]) -> None:
        """Put Adam's update in `scratch`."""
        momentum, divisors = self._flat["momentum"], self._variance.divisors(ranges)
        for part in ranges:
            torch.div(momentum[part.span], divisors[part.span], out=self._flat.scratch[part.span])

    def _average_in_one_bit(self) -> None:
        """Average `scratch`. It holds values over Adam's divisor, so that all are of a size."""
        if self._comm.size > 1:
            self._one_bit(self._flat.scratch)
            self._variance.mask_unused(self._flat.scratch)

    def _descend(self, ranges: Sequence[ParamRange]) -> None:
        for part in ranges:
            for entry in part.entries:
                entry.descend(float(part.group["lr"]), part.group["weight_decay"])
