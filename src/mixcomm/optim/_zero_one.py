"""0/1 Adam (Lu et al., 2022): ever rarer variance updates, then steps with no communication."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import ParamsT

from mixcomm.communicator import Communicator
from mixcomm.optim import _callers, _ranks
from mixcomm.optim._base import AveragingOptimizer, Gradients
from mixcomm.optim._flat import Run, Slot, State, join

# A stretch is the local steps from one synchronization to the next. Each tensor notes the sum of
# their learning rates, the product of their weight decays, and whether this rank has moved it.
_NEW_STRETCH: State = {"lr_sum": 0.0, "decay": 1.0, "moved": False}


class ZeroOneAdam(AveragingOptimizer):
    """Adam on 1-bit gradients; after `var_freeze_step`, ranks meet only every few steps.

    It averages the gradients over `comm` itself, so the model must not be wrapped in DDP.
    """

    _ALGORITHM = "ZeroOneAdam"
    # The sum of this rank's updates since the start of the stretch, where "anchor" was the weights.
    _BUFFERS = (*AveragingOptimizer._BUFFERS, "drift")
    _SCALARS: ClassVar[State] = AveragingOptimizer._SCALARS | _NEW_STRETCH
    _PROGRESS: ClassVar[State] = {"step": 0, "stretch": 0}
    _SHARED = (
        *AveragingOptimizer._SHARED,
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
    ) -> None:
        super().__init__(params, comm, self._options(locals()))

    @torch.no_grad()
    def synchronize(self) -> None:
        """Make the ranks' weights equal now, as before evaluating. Every rank must call it."""
        if self._progress["stretch"]:
            slots = self._flat.slots
            moved = _ranks.on_any(self._comm, [s.state["moved"] for s in slots], self._device)
            self._end_stretch([slot for slot, flag in zip(slots, moved, strict=True) if flag])

    def _advance(self, gradients: Gradients) -> None:
        step, options = self._progress["step"] + 1, self.param_groups[0]
        late = step - options["var_freeze_step"]
        if late <= 0:
            if (used := self._agree(gradients)) is None:
                return
            exact = step % _variance_interval(step, options["var_update_scaler"]) == 0
            self._step_together(join(used), exact)
            if late == 0:
                self._forget_errors()  # They are of gradients, and updates travel from here on.
        elif step % _stretch_length(late, options):
            if gradients.sparse:
                self._refuse_sparse()
            if not gradients.finite:
                self._skip()
            self._step_alone([used and gradients.finite for used in gradients.present])
        else:
            slots = self._flat.slots
            moved = [s.state["moved"] or p for s, p in zip(slots, gradients.present, strict=True)]
            if self._progress["stretch"] and hasattr(self, "found_inf"):
                _callers.align_scalers(self._comm, self._device)
            if (used := self._agree(dataclasses.replace(gradients, present=moved))) is None:
                return
            self._step_alone(gradients.present, last=True)
            self._end_stretch(used)
        self._progress["step"] = step

    def _step_together(self, runs: Sequence[Run], exact: bool) -> None:
        if exact:
            self._update_moments_exactly(runs)
        else:
            wire, momentum = self._flat.wire, self._flat["momentum"]
            self._variance.admit(wire)
            divisors = self._variance.divisors(runs)
            for run in runs:
                run.count("step")
                limit = self._comm.size / run.share(0, run.state["step"])
                wire[run.span].div_(divisors[run.span]).clamp_(-limit, limit)
            self._average_in_one_bit()
            for run in runs:
                gradient = wire[run.span].mul_(divisors[run.span])
                momentum[run.span].lerp_(gradient, run.share(0, run.state["step"]))
        self._normalize_momentum(runs)
        self._flat.wire.clamp_(-1, 1)
        self._descend(runs)

    def _step_alone(self, moving: Sequence[bool], *, last: bool = False) -> None:
        """The last step of a stretch leaves the weights to `_end_stretch`."""
        flat = self._flat
        for slot in flat.slots:
            if not self._progress["stretch"]:
                with slot.weights() as weights:
                    if "anchor" not in slot.state:
                        slot.state["anchor"] = torch.empty_like(weights)
                    slot.state["anchor"].copy_(weights)
            # Also where this rank does not move, since all ranks must agree on these.
            slot.state["lr_sum"] += (lr := float(slot.group["lr"]))
            slot.state["decay"] *= 1 - lr * slot.group["weight_decay"]
        self._progress["stretch"] += 1
        runs = join(slot for slot, moves in zip(flat.slots, moving, strict=True) if moves)
        for run in runs:
            share = run.share(0, run.state["step"] + self._progress["stretch"])
            flat["momentum"][run.span].lerp_(flat.wire[run.span], share)
        self._normalize_momentum(runs)
        for run in runs:
            update = flat.wire[run.span].clamp_(-1, 1)
            flat["drift"][run.span].add_(update, alpha=float(run.group["lr"]))
            for slot in run.slots:
                slot.state["moved"] = True
        if not last:
            self._descend(runs)

    def _end_stretch(self, moved: Sequence[Slot]) -> None:
        """Replace each rank's own updates by their average, which is also the new momentum."""
        flat, runs = self._flat, join(moved)
        wire, momentum, drift = flat.wire, flat["momentum"], flat["drift"]
        flat.clear_around(runs)
        for run in runs:  # For a weight's first gradient, this is about that gradient.
            torch.div(momentum[run.span], 1 - run.group["betas"][0], out=wire[run.span])
        self._variance.admit(wire)
        divisors = self._variance.divisors(runs)
        for run in runs:
            if run.state["lr_sum"]:
                torch.div(drift[run.span], run.state["lr_sum"], out=wire[run.span])
            else:
                torch.div(momentum[run.span], divisors[run.span], out=wire[run.span]).clamp_(-1, 1)
        self._average_in_one_bit()
        for run in runs:
            run.count("step", self._progress["stretch"])
            torch.mul(wire[run.span].clamp_(-1, 1), divisors[run.span], out=momentum[run.span])
        for slot in moved:
            with slot.weights() as weights:
                torch.mul(slot.state["anchor"], slot.state["decay"], out=weights)
                weights.sub_(slot.wire, alpha=slot.state["lr_sum"])
        drift.zero_()
        for slot in flat.slots:
            slot.state.update(_NEW_STRETCH)
        self._progress["stretch"] = 0

    def _before_new_layout(self) -> None:
        self.synchronize()

    def _saved_extras(self) -> dict[str, Any]:
        # Within a stretch the weights are this rank's own, and a model's file is usually rank 0's.
        own = self._flat.slots if self._progress["stretch"] else []
        return super()._saved_extras() | {"weights": [slot.param.detach() for slot in own]}

    def _restore(self, saved: dict[str, Any]) -> None:
        super()._restore(saved)
        if saved["weights"]:
            for slot, weights in zip(self._flat.slots, saved["weights"], strict=True):
                slot.param.copy_(weights)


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
