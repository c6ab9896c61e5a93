"""The step of 1-bit Adam and LAMB: exact until the variance freezes, and then compressed."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mixcomm.optim._flat import FlatParam, ParamRange, contiguous_ranges
from mixcomm.optim._stepping import SteppingOptimizer


class TwoStageOptimizer(SteppingOptimizer):
    """Each parameter warms up for its own first `freeze_step` steps, however late it joins."""

    # A subclass that needs a tensor's whole update before it moves a weight defines these two.
    # Otherwise the pass that makes the update also descends.
    _descend_warming: Callable[[Sequence[ParamRange]], None]
    _descend_frozen: Callable[[Sequence[ParamRange]], None]

    def _take_step(self) -> None:
        # Nothing but `scratch` changes until the ranks agree on the step, so the pass that checks
        # the gradients also makes the local updates, except where a variance may yet be missing.
        ready = self._variance.settled([*filter(_is_frozen, self._flat.entries)])
        if (used := self._agree_on_step(self._read_gradients(contiguous_ranges(ready)))) is None:
            return
        frozen = [*filter(_is_frozen, used)]
        if warming := contiguous_ranges(entry for entry in used if not _is_frozen(entry)):
            self._warm_up(warming)
        if ranges := contiguous_ranges(frozen):
            self._flat.zero_outside(ranges)
            self._variance.initialize_late(self._flat.scratch)
            done = set(ready)
            waiting = contiguous_ranges(entry for entry in frozen if entry not in done)
            self._passes.local_updates(waiting, self._local_limit)
            for part in ranges:
                part.increment("step")
            self._follow_mean_update(ranges)

    def _warm_up(self, ranges: Sequence[ParamRange]) -> None:
        if hasattr(self, "_descend_warming"):
            self._update_moments_exactly(ranges)
            self._descend_warming(ranges)
        else:
            self._update_moments_exactly(ranges, descend=True)

    def _follow_mean_update(self, ranges: Sequence[ParamRange]) -> None:
        if not hasattr(self, "_descend_frozen"):
            if self._comm.size > 1:
                self._one_bit(self._flat.scratch)
            self._passes.frozen_step(ranges)
            return
        self._average_in_one_bit()
        divisors = self._variance.divisors(ranges)
        for part in ranges:
            update = self._flat.scratch[part.span].clamp_(-1, 1)
            self._set_momentum(part, update, divisors[part.span])
        self._descend_frozen(ranges)

    def _set_momentum(self, part: ParamRange, update: Tensor, divisors: Tensor) -> None:
        torch.mul(update, divisors, out=self._flat["momentum"][part.span])


def _is_frozen(entry: FlatParam) -> bool:
    return entry.state["step"] >= entry.group["freeze_step"] and not entry.group.get("non_freeze")
