"""Finds a run's steps in the calls that one rank repeats.

Every step reduces its gradients, so it makes the heaviest calls of the run from one line. The
rarest size among those marks the step. If even that comes several times a step, as with layers of
one size, what lies between the marks tells how many times.
"""

from dataclasses import dataclass

import numpy as np

from mixcomm._tools.doctor.bursts import NO_WORK_NS
from mixcomm._tracing.rank_trace import RankTrace
from mixcomm._tracing.records import DONE, IS_CALL, IS_WAIT, Records

REDUCTIONS = ("all_reduce", "reduce_scatter")

_SAMPLE = 1 << 17  # The records, from the middle of the run, in which the pattern is sought.
_MOST_KEPT = 1 << 12
_LEAST_STEPS = 3
_REGULAR = 0.6  # The share of steps that must follow the pattern; warm-up and evaluation do not.
_OF_THE_BYTES = 0.01  # Rare reductions that carry less are metrics, and not gradients.
_OF_THE_SIZE = 1 / 64  # So are single calls that are smaller than this beside the usual one.
# What sets a step's end apart must be this much of the step, or it is only an evaluation or a
# checkpoint. FSDP's forward pass has a third of the bytes, and a loop over gradients has no pauses.
_EXTRA_BYTES, _EXTRA_PAUSE = 0.2, 2 / 3


@dataclass(frozen=True)
class Steps:
    count: int
    numbers: Records
    """Of the steps in `marks`, which in a long run are only every n-th and the last."""
    marks: Records
    """The time of the same point in each step."""
    offset: int
    """From a mark to the end of its step's communication."""

    def at(self, times: Records) -> Records:
        """The number of the step that each time falls into."""
        return np.ceil(np.interp(times, self.marks + self.offset, self.numbers)).astype(int)


def find_steps(own: RankTrace) -> Steps | None:
    ops = own.header.names["op"]
    sample = next(own.chunks(_SAMPLE, max(own.length - _SAMPLE, 0) // 2, waits=True), None)
    if sample is None or (line := _gradient_line(sample, ops)) is None:
        return None
    size = _rarest_size(sample.compress(_from_line(sample, line)))
    every = _marks_per_step(sample, np.flatnonzero(_is_mark(sample, line, size)), ops)

    numbers, marks, sent = np.empty((3, 0), np.int64)
    seen, total, stride = 0, 0, 1
    for chunk in own.chunks():
        calls = chunk.compress(_from_line(chunk, line))
        totals = total + np.cumsum(_weights(calls))
        total = int(totals[-1]) if len(calls) else total
        rows = np.flatnonzero(_is_mark(calls, line, size))
        counts = seen + 1 + np.arange(len(rows))
        seen += len(rows)
        rows, counts = rows[counts % every == 0], counts[counts % every == 0]
        numbers = np.r_[numbers, counts // every - 1]
        marks, sent = np.r_[marks, calls["ended"][rows]], np.r_[sent, totals[rows]]
        while len(numbers) > _MOST_KEPT:
            stride *= 1 + (numbers[-1] > stride * _MOST_KEPT // 2)
            keep = np.r_[numbers[:-1] % stride == 0, True]
            numbers, marks, sent = numbers[keep], marks[keep], sent[keep]
    marks = np.maximum.accumulate(marks)
    if len(numbers) < _LEAST_STEPS or marks[-1] == marks[0] or sent[-1] <= sent[0]:
        return None
    # By bytes, since a first step may have other calls, as it has under DDP.
    count = round(int(numbers[-1]) * total / int(sent[-1] - sent[0]))
    return Steps(count, numbers, marks, _offset(sample.compress(_from_line(sample, line)), marks))


def _lines(records: Records) -> Records:
    """A number for each pair of call site and operation; -1 for anything but a finished call."""
    usable = (records["kind"] == IS_CALL) & (records["outcome"] == DONE) & (records["backend"] != 0)
    return np.where(usable, records["site"].astype(int) << 8 | records["op"], -1)


def _from_line(records: Records, line: int) -> Records:
    found: Records = _lines(records) == line
    return found


def _is_mark(records: Records, line: int, size: int | None) -> Records:
    return _from_line(records, line) & (size is None or records["bytes"] == size)


def _is_reduction(calls: Records, ops: list[str]) -> Records:
    """A compressed one appears as other operations."""
    found: Records = np.isin(ops, REDUCTIONS)[calls["op"]]
    found |= calls["codec"] != 0
    return found


def _weights(calls: Records) -> Records:
    weights: Records = calls["bytes"].clip(1, 1 << 40).astype(np.int64)
    return weights


def _gradient_line(sample: Records, ops: list[str]) -> int | None:
    calls = sample.compress(_lines(sample) >= 0)
    lines, firsts, which, counts = np.unique(
        _lines(calls), return_index=True, return_inverse=True, return_counts=True
    )
    weights = np.bincount(which, _weights(calls)) * (counts >= _LEAST_STEPS)
    if not weights.any():
        return None
    reducing = _is_reduction(calls[firsts], ops)
    heavy = np.flatnonzero(which == weights.argmax())
    is_frequent = reducing[which[heavy[0] : heavy[-1]]].sum() > len(heavy)
    if weights[reducing].sum() >= (1 if is_frequent else _OF_THE_BYTES * weights.sum()):
        weights *= reducing
    return int(lines[weights.argmax()])


def _rarest_size(calls: Records) -> int | None:
    """Among the sizes that come at regular places. None if the sizes vary freely."""
    sizes, counts = np.unique(calls["bytes"], return_counts=True)
    usual = sizes[(sizes.astype(float) * counts).argmax()]
    notable = (counts >= _LEAST_STEPS) & (sizes >= _OF_THE_SIZE * usual)
    for size in sizes[notable][counts[notable].argsort(kind="stable")][:64]:
        rows = np.flatnonzero(calls["bytes"] == size)
        if _spacing(rows, len(calls)) or len(rows) >= len(calls) / sizes.size >= 4 * _LEAST_STEPS:
            return int(size)
    return None


def _spacing(rows: Records, length: int) -> int | None:
    """The distance at which `rows` recur through most of `length`, if they do."""
    if len(rows) < _LEAST_STEPS - 1:
        return None
    distances, counts = np.unique(np.diff(rows), return_counts=True)
    spacing, times = int(distances[counts.argmax()]), int(counts.max())
    return spacing if times >= _REGULAR * max(len(rows) - 1, length / spacing - 2) else None


def _marks_per_step(sample: Records, marks: Records, ops: list[str]) -> int:
    def between_marks(amounts: Records) -> Records:
        return np.diff(np.cumsum(amounts)[marks])

    is_call, size = sample["kind"] == IS_CALL, np.median(_weights(sample)[marks])
    busy_until = np.maximum.accumulate(sample["ended"] * is_call)
    pauses = between_marks(np.r_[0, sample["entered"][1:] - busy_until[:-1]].clip(0) * is_call)
    # A long pause that does not delay the next mark is only this rank's turn to be late.
    periods = np.diff(sample["ended"][marks])
    delays = (periods - np.percentile(periods, 25)).clip(0)
    pauses = np.minimum(pauses, np.percentile(pauses, 25) + delays)

    others = is_call & (_lines(sample) != _lines(sample[marks[:1]]))
    # Where marks come back to back, with no work between them, any pause or call ends a step.
    back_to_back = np.median(pauses) < NO_WORK_NS
    # So does another large reduction, as data parallelism's does after tensor parallelism's.
    gradients = _is_reduction(sample, ops) & (sample["bytes"] >= size / 4)
    gradients &= not sample["is_async"][marks].any()  # Then the waits tell.
    for amounts, extra in (
        (between_marks(sample["kind"] == IS_WAIT), 1.0),
        (between_marks(np.minimum(_weights(sample), size) * is_call), _EXTRA_BYTES),
        (pauses, _EXTRA_PAUSE / (4 if back_to_back else 1)),
        (between_marks(others & (back_to_back | gradients)), 1.0),
    ):
        if every := _peak_spacing(amounts, extra):
            return every
    return 1


def _peak_spacing(amounts: Records, extra: float) -> int | None:
    """The distance between regular peaks that each stand out by `extra` of their period's sum."""
    for level in amounts.max(initial=0) * 2.0 ** np.arange(-12, 0, 0.25):
        peaks = amounts > level
        if not peaks.all() and (every := _spacing(np.flatnonzero(peaks), len(amounts)) or 0) > 1:
            high, low = np.median(amounts[peaks]), np.median(amounts[~peaks])
            if high - low >= extra * (high + (every - 1) * low):
                return every
    return None


def _offset(calls: Records, marks: Records) -> int:
    """The communication of a step ends where its longest pause begins."""
    middle = marks[min(marks.searchsorted(calls["ended"][len(calls) // 2]), len(marks) - 2) :][:2]
    rows = np.flatnonzero((calls["ended"] >= middle[0]) & (calls["ended"] < middle[1]))
    if not len(rows := rows[rows < len(calls) - 1]):
        return 0
    pauses = calls["entered"][rows + 1] - calls["ended"][rows]
    return int(calls["ended"][rows[pauses.argmax()]] - middle[0])
