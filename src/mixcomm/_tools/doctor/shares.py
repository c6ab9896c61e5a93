"""Divides each rank's time among computing, communication and waiting for other ranks."""

from dataclasses import replace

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
_AS_MANY_CALLS = 0.9


class ShareCounter:
    """Counts from the first step's mark to the last one's, which leaves out start-up."""

    def __init__(self, trace: Trace, steps: Steps | None) -> None:
        self._trace, self._steps = trace, steps
        self._born = min(own.first_seen for own in trace.ranks.values())
        self._ended = max(own.last_seen for own in trace.ranks.values())
        self.start = int(steps.marks[0]) if steps else self._born
        self.end = int(steps.marks[-1]) if steps else self._ended
        self._drawn = np.array([self.start, self.end])
        """The times at which the timeline's steps begin and end."""
        if steps:
            marks = np.interp(_drawn_steps(steps), steps.numbers, steps.marks)
            self._drawn = marks.astype(np.int64) + steps.offset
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

    def run(self) -> Run | None:
        if not (shares := self._shares()):
            return None
        steps, counted_us = self._steps, (self.end - self.start) / 1e3
        ticks_us = ((self._drawn - self._drawn[0]) / 1e3).tolist()
        wall_us = (self._ended - self._born) / 1e3
        if not steps:
            return Run(wall_us, counted_us, shares, Timeline(1, ticks_us, self._slices))
        uncounted = steps.count - int(steps.numbers[-1])
        timeline = Timeline(uncounted + int(_drawn_steps(steps)[1]), ticks_us, self._slices)
        times_us = np.diff(steps.marks) / np.diff(steps.numbers) / 1e3
        by_step = dict(
            zip((steps.numbers[1:] + uncounted).tolist(), times_us.tolist(), strict=True)
        )
        step_us = counted_us / int(steps.numbers[-1])
        return Run(wall_us, counted_us, shares, timeline, steps.count, step_us, by_step)

    def _shares(self) -> dict[int, Shares]:
        ranks, seen = self._trace.ranks, {}
        for rank, own in ranks.items():
            # In an elastic job, a rank may have had only a part of the run.
            if (lived := min(own.last_seen, self.end) - max(own.first_seen, self.start)) > 0:
                _, hidden, exposed, waiting = (self._totals[rank] / lived).tolist()
                seen[rank] = Shares(max(1 - exposed - waiting, 0), exposed, hidden, waiting)
        # A late rank's data is late too, and the wait for it looks like transfer. But no link could
        # save a rank the time by which another, which makes as many calls, computes for longer.
        most = max(own.count for own in ranks.values())
        alike = {rank for rank in seen if ranks[rank].count >= _AS_MANY_CALLS * most}
        least_blocked = min((1 - seen[rank].computing for rank in alike), default=1)
        # Nor can a rank wait for computing for longer than the others compute. Beyond that, it
        # waits for a rank that a transfer holds up.
        computing = sum(shares.computing for shares in seen.values())
        for rank, shares in seen.items():
            blocked = 1 - shares.computing
            waiting = min(shares.waiting, computing - shares.computing)
            waiting = max(waiting, blocked - least_blocked if rank in alike else 0)
            seen[rank] = replace(shares, exposed=blocked - waiting, waiting=waiting)
        return seen


def _drawn_steps(steps: Steps) -> Records:
    """The numbers of the marks between which the timeline lies."""
    first = steps.numbers[max(len(steps.numbers) - _DRAWN_STEPS, 0) // 2]
    return np.arange(first, min(first + _DRAWN_STEPS, steps.numbers[-1]) + 1)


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
