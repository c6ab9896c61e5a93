"""How much each measurement has changed from its baseline, and how much of that may be chance."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median, pstdev

from mixcomm._tools.report.model import Row
from mixcomm._tools.report.series import SizeSeries, shared_statistic

_SIGMAS = 3
_SIGMAS_TO_P99 = 2.33  # Of a normal distribution, as are the next two.
_MEDIAN_ERROR = 1.25  # The standard error of a median, over that of a mean.
_MEDIAN_STEP = 0.954  # The median distance between two draws, in sigmas.
_FEWEST_FOR_SCATTER = 6
# Chosen on 36 pairs of identical runs on a shared virtual machine. A doubling clears the limit.
_DRIFT_SIGMAS, _MOST_DRIFT, _LONGEST_STRIDE = 5, 0.6, 3
_RESOLUTION_US = 0.1
# Short calls slow down as the reference does. Longer ones, which the memory's speed holds back,
# followed between these powers of it, of which the one that excuses more is taken.
SHORT_US, _LONG_CALL_POWERS = 5.0, (0.3, 0.7)
# With a reference, the noise of one size in sigmas of the scatter: stalls give that a long tail.
_SIZE_SIGMAS = 5
# The noise of a median has a part for each series, whose sizes are measured one after another and
# share their luck, and a part for the whole run. Chosen on 54 runs on a shared virtual machine.
_SERIES_SIGMAS, _RUN_SIGMAS = 2.8, 0.5
_UNEXPLAINED = 0.6  # What the reference misses, beside how much it moves itself.


@dataclass(frozen=True)
class Change:
    size: int
    before_us: float
    now_us: float
    slowness: float
    """How many times as long the machine's own speed would have made the call."""
    noise: float  # As a share of the time to expect.

    @property
    def ratio(self) -> float:
        return self.now_us / (self.before_us * self.slowness)

    def exceeds(self, noises: float) -> bool:
        expected_us = self.before_us * max(self.slowness, 1)  # One reference time may be lucky.
        return self.now_us > expected_us * (1 + noises * self.noise) + _RESOLUTION_US


class Pair:
    """A series and its counterpart, at those of their common `sizes` that no load disturbed."""

    def __init__(self, old: SizeSeries, new: SizeSeries, sizes: list[int]) -> None:
        self.old, self.new = old, new
        self.sizes = [
            size
            for size in sizes
            if not (old.points[size].starved_share or new.points[size].starved_share)
        ]
        self.disturbed = len(sizes) - len(self.sizes)
        self.rows = [(old.points[size], new.points[size]) for size in self.sizes]
        self.statistic = shared_statistic(row for both in self.rows for row in both)
        self.times = [(a.time_us[self.statistic], b.time_us[self.statistic]) for a, b in self.rows]
        self.has_reference = all(row.reference_us for both in self.rows for row in both)
        self.slowness = [
            _slowness(_reference_ratio(*rows), before)
            for rows, (before, _) in zip(self.rows, self.times, strict=True)
        ]

    def steps(self, stride: int) -> list[float]:
        """How far the change at each size is from that `stride` sizes on, as a logarithm."""
        logs = [
            math.log(now / (before * slowness))
            for (before, now), slowness in zip(self.times, self.slowness, strict=True)
        ]
        return [b - a for a, b in zip(logs, logs[stride:], strict=False)]


def changes_of(pairs: Sequence[Pair], tolerance: float) -> list[dict[int, Change]]:
    """For each of one run's pairs, by size."""
    sigma, drift = residual_scatter(pairs), _drift(pairs)
    return [
        _changes(pair, max(tolerance, math.expm1(_SIZE_SIGMAS * sigma)))
        if pair.has_reference
        else _changes(pair, max(tolerance, drift, _drift([pair])))
        for pair in pairs
    ]


def noise_of_median(scatter: float, series: int) -> float:
    """Of the median change in so many series, given the `residual_scatter` of their run."""
    sigmas = math.hypot(_SERIES_SIGMAS / math.sqrt(series), _RUN_SIGMAS)
    return math.expm1(sigmas * scatter)


def residual_scatter(pairs: Sequence[Pair]) -> float:
    """Few sizes may agree by chance, but then a restless reference still gives the noise away."""
    logs = [math.log(_reference_ratio(*rows)) for pair in pairs for rows in pair.rows]
    return max(_scatter(pairs), min(_UNEXPLAINED * pstdev(logs or [0]), 1))


def _scatter(pairs: Sequence[Pair]) -> float:
    """The standard deviation of the changes' logarithms, from how they wander from size to size."""
    wander: list[float] = []
    for pair in pairs:
        # Strides stay short enough that a few sizes which really changed spoil under half.
        strides = min((len(pair.sizes) - 2) // 3, _LONGEST_STRIDE)
        for steps in map(pair.steps, range(1, strides + 1)):
            trend = median(steps)
            wander += (abs(step - trend) for step in steps)
    return min(median(wander) / _MEDIAN_STEP, 1) if wander else 0


def _reference_ratio(old: Row, new: Row) -> float:
    return new.reference_us / old.reference_us if old.reference_us and new.reference_us else 1.0


def _slowness(ratio: float, before_us: float) -> float:
    return ratio if before_us < SHORT_US else max(ratio**power for power in _LONG_CALL_POWERS)


def _changes(pair: Pair, least_noise: float) -> dict[int, Change]:
    if len(pair.sizes) >= _FEWEST_FOR_SCATTER:
        # A real change moves neighbouring sizes together. How far they move apart is noise.
        least_noise = max(least_noise, _SIGMAS * median(map(abs, pair.steps(1))) / _MEDIAN_STEP)
    if pair.disturbed:  # Load that passes also brushes sizes that it is not noticed at.
        least_noise *= 2
    changes = {}
    for at, size in enumerate(pair.sizes):
        sampling = math.hypot(*map(_standard_error, pair.rows[at]))
        ranges = (_range(series.repeats[size], pair.statistic) for series in (pair.old, pair.new))
        noise = max(least_noise, _SIGMAS * sampling, *ranges)
        changes[size] = Change(size, *pair.times[at], pair.slowness[at], noise)
    return changes


def _drift(pairs: Sequence[Pair]) -> float:
    """With no reference: how far the machine's speed may have moved, over stretches of a sweep.

    It takes two signs: single calls have a long tail, and the change wanders from size to size.
    """
    tails = [_tail(row) for pair in pairs for both in pair.rows for row in both]
    return min(median(tails or [0]), math.expm1(_DRIFT_SIGMAS * _scatter(pairs)), _MOST_DRIFT)


def _tail(row: Row) -> float:
    """How far p99 lies above the median, as a share of it; 0 if the row does not say."""
    known = {"p50", "p99"} <= row.time_us.keys()
    return max(row.time_us["p99"] / row.time_us["p50"] - 1, 0) if known else 0


def _standard_error(row: Row) -> float:
    """Of the row's time, as a share of it, as far as its percentiles show."""
    # A few stalls can lift p99 without limit, and barely move the median.
    sigma = min(_tail(row), 1) / _SIGMAS_TO_P99
    return _MEDIAN_ERROR * sigma / math.sqrt(row.samples or 20)


def _range(rows: list[Row], statistic: str) -> float:
    times = [row.time_us[statistic] for row in rows if statistic in row.time_us]
    return max(times) / min(times) - 1
