"""The step of 1-bit Adam and LAMB: exact until the variance freezes, and then compressed."""

from collections.abc import Sequence

from mixcomm.optim._flat import FlatParam, ParamRange, contiguous_ranges
from mixcomm.optim._stepping import SteppingOptimizer


class TwoStageOptimizer(SteppingOptimizer):
    """Each parameter warms up for its own first `freeze_step` steps, however late it joins."""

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
        self._update_moments_exactly(ranges, descend=True)

    def _follow_mean_update(self, ranges: Sequence[ParamRange]) -> None:
        """Average the local updates, and take the step and the new momentum from the result."""
        if self._comm.size > 1:
            self._one_bit(self._flat.scratch)
        self._passes.frozen_step(ranges)


def _is_frozen(entry: FlatParam) -> bool:
    return entry.state["step"] >= entry.group["freeze_step"] and not entry.group.get("non_freeze")
