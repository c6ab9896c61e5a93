"""0/1 Adam (Lu et al., 2022): ever rarer variance updates, then steps with no communication."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim.optimizer import ParamsT

from mixcomm.communicator import Communicator
from mixcomm.optim import _callers, _ranks
from mixcomm.optim._flat import FlatParam, ParamRange, State, contiguous_ranges, quotient
from mixcomm.optim._state_format import Saved
from mixcomm.optim._stepping import SteppingOptimizer

# A stretch is the local steps from one synchronization to the next. Each tensor notes the sum of
# their learning rates, the product of their weight decays, and whether this rank has moved it.
_NEW_STRETCH: State = {"lr_sum": 0.0, "decay": 1.0, "moved": False}
# What a parameter's state has that differs between the ranks within a stretch.
_LOCAL = ("momentum", "drift", "moved", "remainder")


class ZeroOneAdam(SteppingOptimizer):
    """Adam on 1-bit gradients; after `var_freeze_step`, ranks communicate only every few steps.

    It averages the gradients over `comm` itself, also if the model is wrapped in DDP.
    """

    _ALGORITHM = "ZeroOneAdam"
    # The sum of this rank's updates since the start of the stretch, where "anchor" was the weights.
    _BUFFERS = (*SteppingOptimizer._BUFFERS, "drift")
    _SCALARS: ClassVar[State] = SteppingOptimizer._SCALARS | _NEW_STRETCH
    _PROGRESS: ClassVar[State] = {"step": 0, "stretch": 0}
    _SHARED = (
        *SteppingOptimizer._SHARED,
        "var_freeze_step",
        "var_update_scaler",
        "local_step_scaler",
        "local_step_clipper",
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        comm: Communicator | None = None,
        *,
        var_freeze_step: int = 100_000,
        var_update_scaler: int = 16,
        local_step_scaler: int = 32_678,
        local_step_clipper: int = 16,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        bias_correction: bool = True,
        eps_inside_sqrt: bool = False,
        max_grad_norm: float = 0.0,
        amsgrad: bool = False,
        scaler: GradScaler | None = None,
    ) -> None:
        super().__init__(params, comm, scaler, self._options(locals()))

    @torch.no_grad()
    def synchronize(self) -> None:
        """Make the ranks' weights equal now, as before evaluating. Every rank must call it."""
        if self._progress["stretch"]:
            entries = self._flat.entries
            moved = _ranks.on_any(self._comm, [e.state["moved"] for e in entries], self._device)
            self._end_stretch([entry for entry, flag in zip(entries, moved, strict=True) if flag])

    def _take_step(self) -> None:
        gradients = self._read_gradients()
        step, options = self._progress["step"] + 1, self.param_groups[0]
        late = step - options["var_freeze_step"]
        if late <= 0:
            if (used := self._agree_on_step(gradients)) is None:
                return
            exact = step % _variance_interval(step, options["var_update_scaler"]) == 0
            self._synchronous_step(contiguous_ranges(used), exact)
            if late == 0:
                self._reset_errors()  # They are of gradients, and updates travel from here on.
        elif step % _stretch_length(late, options):
            if gradients.sparse:
                self._refuse_sparse()
            if not gradients.finite:
                self._skip()
            self._local_step([used and gradients.finite for used in gradients.present])
        else:
            entries = self._flat.entries
            moved = [e.state["moved"] or p for e, p in zip(entries, gradients.present, strict=True)]
            if self._progress["stretch"] and hasattr(self, "found_inf"):
                _callers.align_scalers(self._scaler, self._comm, self._device)
            if (used := self._agree_on_step(dataclasses.replace(gradients, present=moved))) is None:
                return
            self._local_step(gradients.present, last=True)
            self._end_stretch(used)
        self._progress["step"] = step

    def _synchronous_step(self, ranges: Sequence[ParamRange], exact: bool) -> None:
        def alpha(part: ParamRange) -> float:
            return part.sample_weight(0, part.state["step"])

        if exact:
            self._update_moments_exactly(ranges)
        else:
            self._variance.initialize_late(self._flat.scratch)
            for part in ranges:
                part.increment("step")
                self._passes.normalize(part, self._comm.size / alpha(part))
            self._average_in_one_bit()
        for part in ranges:
            self._passes.clipped_step(part, None if exact else alpha(part))

    def _local_step(self, moving: Sequence[bool], *, last: bool = False) -> None:
        """The last step of a stretch leaves the weights to `_end_stretch`."""
        entries = self._flat.entries
        if not self._progress["stretch"]:
            self._passes.set_anchors()
        for entry in entries:
            # Also where this rank does not move, since all ranks must agree on these.
            entry.state["lr_sum"] += (lr := float(entry.group["lr"]))
            entry.state["decay"] *= 1 - lr * entry.group["weight_decay"]
        self._progress["stretch"] += 1
        for part in contiguous_ranges(e for e, moves in zip(entries, moving, strict=True) if moves):
            alpha = part.sample_weight(0, part.state["step"] + self._progress["stretch"])
            self._passes.local_step(part, alpha, descend=not last)
            for entry in part.entries:
                entry.state["moved"] = True

    def _end_stretch(self, moved: Sequence[FlatParam]) -> None:
        """Replace each rank's own updates by their average, which is also the new momentum."""
        flat, ranges = self._flat, contiguous_ranges(moved)
        scratch, momentum, drift = flat.scratch, flat["momentum"], flat["drift"]
        flat.zero_outside(ranges)
        for part in ranges:  # For a weight's first gradient, this is about that gradient.
            quotient(momentum[part.span], 1 - float(part.group["betas"][0]), out=scratch[part.span])
        self._variance.initialize_late(scratch)
        for part in ranges:
            if part.state["lr_sum"]:
                quotient(drift[part.span], part.state["lr_sum"], out=scratch[part.span])
            else:
                scratch[part.span] = momentum[part.span]
                self._passes.normalize(part, 1)
        self._average_in_one_bit()
        for part in ranges:
            part.increment("step", self._progress["stretch"])
            self._passes.sync_step(part)
        drift.zero_()
        for entry in flat.entries:
            entry.state.update(_NEW_STRETCH)
        self._progress["stretch"] = 0

    def _before_new_layout(self) -> None:
        self.synchronize()

    def _has_own_weights(self) -> bool:
        return bool(self._progress["stretch"])

    def _new_state(self, param: Tensor) -> State:
        dtype = torch.promote_types(param.dtype, torch.float32)
        return super()._new_state(param) | {"anchor": param.new_zeros(param.shape, dtype=dtype)}

    def _per_rank_state(self) -> State:
        # Within a stretch the weights are this rank's own, and a model's file is usually rank 0's.
        own = self._flat.entries if self._has_own_weights() else []
        return super()._per_rank_state() | {
            "weights": [entry.param.detach() for entry in own],
            "states": [{k: v for k, v in entry.state.items() if k in _LOCAL} for entry in own],
        }

    def _restore(self, saved: Saved) -> None:
        for index, local in zip(saved.states, saved.per_rank.get("states", ()), strict=False):
            saved.states[index] |= local
        super()._restore(saved)
        if own := saved.per_rank.get("weights"):
            for entry, weights in zip(self._flat.entries, own, strict=True):
                entry.param.copy_(weights)

    def _take_over_from_adam(self) -> None:
        self._progress["step"] = max(entry.state["step"] for entry in self._flat.entries)


def _variance_interval(step: int, updates_per_doubling: int) -> int:
    interval, last = 1, updates_per_doubling
    while step > last:
        interval *= 2
        last = (last // interval + updates_per_doubling) * interval
    return interval


def _stretch_length(steps_since_freeze: int, options: dict[str, Any]) -> int:
    longest = int(options["local_step_clipper"])
    doublings = (steps_since_freeze - 1) // options["local_step_scaler"]
    return min(1 << int(min(doublings, longest.bit_length())), longest)
