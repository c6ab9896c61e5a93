"""The parts of a step that the optimizers share: reading gradients, agreeing and averaging."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from mixcomm.optim import _ranks
from mixcomm.optim._base import AveragingOptimizer, warn
from mixcomm.optim._flat import FlatParam, ParamRange
from mixcomm.optim._passes import Passes


@dataclass(frozen=True)
class Gradients:
    """What this rank has found in its own gradients."""

    present: list[bool]
    finite: bool
    sparse: bool
    norm: float


class SteppingOptimizer(AveragingOptimizer):
    @property
    def _passes(self) -> Passes:
        return self._variance.passes

    @property
    def _local_limit(self) -> int:
        """The update that one rank must send to make a full step by itself."""
        return self._comm.size

    def _read_gradients(self, frozen: Sequence[ParamRange] = ()) -> Gradients:
        """Put them in `scratch`, or within `frozen` the local updates that they lead to."""
        scale, overflowed = self._scaling()
        max_norm = float(self.param_groups[0]["max_grad_norm"])
        self._flat.scratch[self._flat.length :].zero_()
        norm = self._passes.read_gradients(scale, max_norm, frozen, self._local_limit)
        given = [entry.param.grad for entry in self._flat.entries]
        return Gradients(
            present=[grad is not None for grad in given],
            # Clipping by value can hide an overflow that the scaler saw.
            finite=math.isfinite(norm) and not overflowed,
            sparse=any(grad is not None and grad.layout != torch.strided for grad in given),
            norm=norm,
        )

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
            self._warn_if_gradients_equal(gradients.norm)
        return [entry for entry, used in zip(self._flat.entries, present, strict=True) if used]

    def _warn_if_gradients_equal(self, norm: float) -> None:
        self._ranks_compared = True
        if not _ranks.same_on_all(self._comm, norm.hex().encode(), self._device) or not norm:
            return
        if _ranks.same_on_all(self._comm, self._flat.scratch.cpu().numpy().data, self._device):
            warn(
                "all ranks have the same gradients. Either they read the same data, or the "
                f"gradients have been sent in full already, and {self._ALGORITHM} saves nothing"
            )

    def _update_moments_exactly(
        self, ranges: Sequence[ParamRange], *, descend: bool = False
    ) -> None:
        """Unless it descends by Adam's update, it leaves that in `scratch`."""
        self._comm.all_reduce_many([self._flat.scratch[part.span] for part in ranges], op="avg")
        for part in ranges:
            part.increment("step")
            part.increment("variance_step")
            self._variance.expire(part)
        self._passes.exact_step(ranges, descend=descend)

    def _average_in_one_bit(self) -> None:
        """Average `scratch`. It holds values over Adam's divisor, so that all are of a size."""
        if self._comm.size > 1:
            self._one_bit(self._flat.scratch)
            self._passes.mask_unused()
