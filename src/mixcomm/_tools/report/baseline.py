"""Whether runs are slower than earlier ones, by more than their noise."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from statistics import median

from mixcomm._tools.bench.sizes import format_size
from mixcomm._tools.report.model import BenchmarkRun, LibraryId, ReportFinding, Row
from mixcomm._tools.report.series import (
    STATISTICS,
    CallKey,
    SizeSeries,
    series_of,
    shared_statistic,
)
from mixcomm._tools.report.text import count, duration, some

_SIGMAS = 3
_SIGMAS_TO_P99 = 2.33  # Of a normal distribution, as are the next two.
_MEDIAN_ERROR = 1.25  # The standard error of a median, over that of a mean.
_MEDIAN_STEP = 0.954  # The median distance between two draws, in sigmas.
_FEWEST_FOR_SCATTER = 6
# Chosen on 36 pairs of identical runs on a shared virtual machine. A doubling clears the limit.
_DRIFT_SIGMAS, _MOST_DRIFT, _LONGEST_STRIDE = 5, 0.6, 3
_RESOLUTION_US = 0.1
_MOST_ALIKE = 100  # Keeps the search linear.
_CALL_FIELDS = ("op", "dtype", "reduction", "root", "async_op", "ranks", "in_place", "sized")

_Key = tuple[object, ...]


@dataclass(frozen=True)
class _Change:
    size: int
    before_us: float
    now_us: float
    noise: float  # As a share of the earlier time.

    def exceeds(self, noises: float) -> bool:
        return self.now_us > self.before_us * (1 + noises * self.noise) + _RESOLUTION_US


class _Pair:
    """A series and its counterpart, at the sizes that both have."""

    def __init__(self, old: SizeSeries, new: SizeSeries, sizes: list[int]) -> None:
        self.old, self.new, self.sizes = old, new, sizes
        self.rows = [(old.points[size], new.points[size]) for size in sizes]
        self.statistic = shared_statistic(row for both in self.rows for row in both)
        self.times = [(a.time_us[self.statistic], b.time_us[self.statistic]) for a, b in self.rows]

    def steps(self, stride: int) -> list[float]:
        """How far the change at each size is from that `stride` sizes on, as a logarithm."""
        logs = [math.log(now / before) for before, now in self.times]
        return [b - a for a, b in zip(logs, logs[stride:], strict=False)]


def find_regressions(
    runs: Sequence[BenchmarkRun], baseline: Sequence[BenchmarkRun], tolerance: float
) -> list[ReportFinding]:
    """Each regression, then a summary. `tolerance` is the least noise assumed, as a share."""
    earlier = _Index(
        [series for run in baseline for series in series_of(run) if series.points],
        libraries_now={row.library for run in runs for row in run.rows},
    )
    findings: list[ReportFinding] = []
    compared = unmatched = 0
    reached: dict[int, set[int]] = defaultdict(set)
    noises: list[float] = []
    for run in runs:
        pairs = []
        for series in series_of(run):
            old = earlier.counterpart(series)
            sizes = [size for size in series.points if old and size in old.points]
            compared, unmatched = compared + len(sizes), unmatched + len(series.points) - len(sizes)
            if old and sizes:
                reached[id(old)].update(sizes)
                pairs.append(_Pair(old, series, sizes))
        drift = _drift(pairs)
        changes = {
            pair.new.call: (pair, _changes(pair, max(tolerance, drift, _drift([pair]))))
            for pair in pairs
        }
        for call, (pair, own) in changes.items():
            other_placement = changes.get(call._replace(in_place=not call.in_place))
            if slower := list(
                _regressions(list(own.values()), other_placement[1] if other_placement else {})
            ):
                findings.append(_finding(pair.new, pair.statistic, slower))
            noises += (change.noise for change in own.values())
    if not compared:
        raise ValueError(
            "the baseline shares no measurement with these results; they must agree in operation, "
            "type, ranks, size and kind of tensor, and in library where the baseline has several"
        )
    missing = sum(len(old.points) - len(reached[id(old)]) for old in earlier.series)
    headline = "Slower than the baseline" if findings else "Nothing is slower than the baseline"
    summary = f"{headline}: {count(compared, 'measurement')} compared"
    if unmatched or missing:
        summary += f", {unmatched} only here, {missing} only in the baseline"
    advice = ""
    if (usual := median(noises)) > tolerance:
        advice = f"The runs are noisy: at most sizes, a slowdown under {usual:.0%} would not show."
    return [*findings, ReportFinding("baseline", "note", baseline[0].file, f"{summary}.", advice)]


class _Index:
    """Finds a series' counterpart. What either side does not state matches anything."""

    def __init__(self, every: list[SizeSeries], libraries_now: Set[LibraryId]) -> None:
        self._libraries_now = libraries_now
        pooled: dict[tuple[CallKey, str | None], SizeSeries] = {}
        for series in every:  # Several runs of one call are repeats, and show its noise.
            pool = pooled.setdefault(
                (series.call, series.run.test), SizeSeries(series.run, series.call, {})
            )
            for size, rows in series.repeats.items():
                pool.repeats.setdefault(size, []).extend(rows)
        self.series = list(pooled.values())
        self._by_stated: dict[tuple[str, ...], list[SizeSeries]] = defaultdict(list)
        for series in self.series:
            self._by_stated[_stated(series.call, _CALL_FIELDS)].append(series)
        self._exact = pooled
        self._tables: dict[_Key, dict[_Key, list[SizeSeries]]] = {}

    def counterpart(self, series: SizeSeries) -> SizeSeries | None:
        call = series.call
        if exact := self._exact.get((call, series.run.test)):
            return exact
        candidates: list[SizeSeries] = []
        for stated in self._by_stated:
            shared = _stated(call, stated)
            candidates += self._table(stated, shared).get(_values(call, shared), [])[:_MOST_ALIKE]
        candidates = [
            old
            for old in candidates
            if _same_test(old.run, series.run)
            and old.call.library.shared_tensors == call.library.shared_tensors
        ]
        # Another library stands in only if it was replaced, and not merely joined, by this one.
        alike = [old for old in candidates if old.call.library == call.library] or [
            old for old in candidates if old.call.library not in self._libraries_now
        ]
        # Two placements of one call are no reason to give up: take the first.
        calls = {old.call._replace(in_place=None) for old in alike}
        return alike[0] if len(calls) == 1 else None

    def _table(
        self, stated: tuple[str, ...], shared: tuple[str, ...]
    ) -> dict[_Key, list[SizeSeries]]:
        if (stated, shared) not in self._tables:
            table = self._tables[stated, shared] = {}
            for series in self._by_stated[stated]:
                table.setdefault(_values(series.call, shared), []).append(series)
        return self._tables[stated, shared]


def _stated(call: CallKey, names: Sequence[str]) -> tuple[str, ...]:
    return tuple(name for name in names if getattr(call, name) is not None)


def _values(call: CallKey, names: Sequence[str]) -> _Key:
    return tuple(getattr(call, name) for name in names)


def _same_test(one: BenchmarkRun, other: BenchmarkRun) -> bool:
    return one.tool != other.tool or one.test == other.test


def _changes(pair: _Pair, least_noise: float) -> dict[int, _Change]:
    if len(pair.sizes) >= _FEWEST_FOR_SCATTER:
        # A real change moves neighbouring sizes together. How far they move apart is noise.
        least_noise = max(least_noise, _SIGMAS * median(map(abs, pair.steps(1))) / _MEDIAN_STEP)
    changes = {}
    for size, rows, (before, now) in zip(pair.sizes, pair.rows, pair.times, strict=True):
        sampling = math.hypot(*map(_standard_error, rows))
        ranges = (_range(series.repeats[size], pair.statistic) for series in (pair.old, pair.new))
        changes[size] = _Change(size, before, now, max(least_noise, _SIGMAS * sampling, *ranges))
    return changes


def _drift(pairs: Sequence[_Pair]) -> float:
    """How far the machine's own speed may have moved, which shifts whole stretches of a sweep.

    It takes two signs: single calls have a long tail, and the change wanders from size to size.
    """
    tails = [_tail(row) for pair in pairs for both in pair.rows for row in both]
    wander: list[float] = []
    for pair in pairs:
        # Strides stay short enough that a few sizes which really changed spoil under half.
        strides = min((len(pair.sizes) - 2) // 3, _LONGEST_STRIDE)
        for steps in map(pair.steps, range(1, strides + 1)):
            trend = median(steps)
            wander += (abs(step - trend) for step in steps)
    if not wander:
        return 0
    sigma = min(median(wander) / _MEDIAN_STEP, 1)
    return min(median(tails), math.expm1(_DRIFT_SIGMAS * sigma), _MOST_DRIFT)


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


def _regressions(changes: list[_Change], other_placement: dict[int, _Change]) -> Iterator[_Change]:
    """Among many sizes one is often slow by chance, so a size on its own needs more proof."""
    for at, change in enumerate(changes):
        neighbours = changes[max(at - 1, 0) : at] + changes[at + 1 : at + 2]
        if not neighbours or any(each.exceeds(1) for each in neighbours):
            if change.exceeds(1):
                yield change
        elif change.exceeds(2) and other_placement.get(change.size, change).exceeds(1):
            yield change


def _finding(series: SizeSeries, statistic: str, slower: list[_Change]) -> ReportFinding:
    worst = max(slower, key=lambda change: change.now_us / change.before_us)
    return ReportFinding(
        "regression",
        "error",
        series.run.name,
        f"Slower at {some([format_size(change.size) for change in slower])} ({series.describe()}). "
        f"At {format_size(worst.size)} the {STATISTICS[statistic]} went from "
        f"{duration(worst.before_us)} to {duration(worst.now_us)}: "
        f"{worst.now_us / worst.before_us - 1:+.0%}, with noise of {worst.noise:.0%}.",
    )
