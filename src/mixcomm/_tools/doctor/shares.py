"""Divides each rank's time among computing, communication and waiting for other ranks."""

import numpy as np

from mixcomm._tools.doctor.facts import Run, Shares, Timeline
from mixcomm._tools.doctor.steps import Steps
from mixcomm._tools.doctor.windows import Window
from mixcomm._tracing.records import IS_CALL, Records
from mixcomm._tracing.trace import Trace

_COMPUTING, _HIDDEN, _EXPOSED, _WAITING = range(4)
# The open intervals of each sort are counted side by side in one integer.
_BLOCKED, _EARLY, _MOVING = 1, 1 << 20, 1 << 40
_DRAWN_STEPS, _DRAWN_SLICES = 4, 720


class ShareCounter:
    """Counts from the first step's mark to the last one's, which leaves out start-up."""

    def __init__(self, trace: Trace, steps: Steps | None) -> None:
        self._trace, self._steps = trace, steps
        self._born = min(own.first_seen for own in trace.ranks.values())
        self._ended = max(own.last_seen for own in trace.ranks.values())
        self.start = int(steps.marks[0]) if steps else self._born
        self.end = int(steps.marks[-1]) if steps else self._ended
        self._drawn = self._choose_drawn()
        self._edges = np.linspace(0, self._drawn[-1] - self._drawn[0], _DRAWN_SLICES + 1)
        self._totals = {rank: np.zeros(4) for rank in trace.ranks}
        self._slices = {rank: np.zeros((3, _DRAWN_SLICES), np.float32) for rank in trace.ranks}

    def add(self, window: Window, waited_until: dict[int, Records]) -> None:
        for rank, records in window.records_of.items():
            times, states = _states(records, waited_until[rank])
            times = times.clip(window.start, window.end)
            self._totals[rank] += np.bincount(states, np.diff(times.clip(self.start, self.end)), 4)
            if len(times) and times[0] < self._drawn[-1] and times[-1] > self._drawn[0]:
                for row, state in enumerate((_HIDDEN, _EXPOSED, _WAITING)):
                    spent = np.r_[0, np.cumsum(np.diff(times) * (states == state))]
                    by_slice = np.diff(np.interp(self._edges, times - self._drawn[0], spent))
                    self._slices[rank][row] += by_slice / max(self._edges[1], 1)

    def run(self) -> Run:
        shares = {}
        for rank, own in self._trace.ranks.items():
            # In an elastic job, a rank may have had only a part of the run.
            if (lived := min(own.last_seen, self.end) - max(own.first_seen, self.start)) > 0:
                _, hidden, exposed, waiting = (self._totals[rank] / lived).tolist()
                shares[rank] = Shares(max(1 - exposed - waiting, 0), exposed, hidden, waiting)
        ticks_us = ((self._drawn - self._drawn[0]) / 1e3).tolist()
        timeline = Timeline(self._first_drawn() + 1, ticks_us, self._slices)
        run = Run((self._ended - self._born) / 1e3, (self.end - self.start) / 1e3, shares, timeline)
        if steps := self._steps:
            run.steps, run.step_us = steps.count, run.counted_us / int(steps.numbers[-1])
            times_us = np.diff(steps.marks) / np.diff(steps.numbers) / 1e3
            uncounted = steps.count - int(steps.numbers[-1])
            numbers = (steps.numbers[1:] + uncounted).tolist()
            run.step_times_us = dict(zip(numbers, times_us.tolist(), strict=True))
        return run

    def _first_drawn(self) -> int:
        steps = self._steps
        return (
            steps.count - int(steps.numbers[-1]) + int(steps.numbers[self._middle()])
            if steps
            else 0
        )

    def _middle(self) -> int:
        return max(len(self._steps.numbers) - _DRAWN_STEPS, 0) // 2 if self._steps else 0

    def _choose_drawn(self) -> Records:
        """The times at which the timeline's steps begin and end."""
        if not (steps := self._steps):
            return np.array([self.start, self.end])
        first = steps.numbers[self._middle()]
        numbers = np.arange(first, min(first + _DRAWN_STEPS, steps.numbers[-1]) + 1)
        return np.interp(numbers, steps.numbers, steps.marks).astype(np.int64) + steps.offset


def _states(records: Records, waited_until: Records) -> tuple[Records, Records]:
    """The times at which one rank's state may change, and its state between each two."""
    blocks = ~records["is_async"] * _BLOCKED
    is_call = records["kind"] == IS_CALL
    times = np.column_stack([records["entered"], waited_until, records["ended"]]).ravel()
    changes = np.column_stack(
        [blocks + is_call * _EARLY, is_call * (_MOVING - _EARLY), -blocks - is_call * _MOVING]
    ).ravel()
    order = times.argsort(kind="stable")
    counts = np.cumsum(changes[order])[:-1]
    blocked, moving = counts & (_EARLY - 1) != 0, counts >= _MOVING
    # Blocked with no call under way is communication too: encoding, or waking up.
    waiting = (counts >= _EARLY) & ~moving
    return times[order], np.where(blocked, _EXPOSED + waiting, moving)
