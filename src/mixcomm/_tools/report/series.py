"""Rows as curves over size, and curves set side by side."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median
from typing import NamedTuple

from mixcomm._tools.bench.results import label
from mixcomm._tools.report.model import TIMES, BenchmarkRun, LibraryId, Row
from mixcomm._tools.report.text import count

# Times that mean the same in every tool that has them, the steadiest first.
STATISTICS = {"p50": "median time", "back_to_back": "time back to back", "mean": "mean time"}
_MOST_COLUMNS = 6


class CallKey(NamedTuple):
    """All that tells a run's rows apart, but for their size."""

    op: str | None
    library: LibraryId
    dtype: str | None
    reduction: str | None
    root: int | None
    async_op: bool | None
    ranks: int | None
    in_place: bool | None
    sized: bool  # Its sizes are true ones, and not a tool's that wait for the op or the ranks.


@dataclass
class SizeSeries:
    run: BenchmarkRun
    call: CallKey
    repeats: dict[int, list[Row]]  # By size.

    @cached_property
    def points(self) -> dict[int, Row]:
        """A row for each size that has a time, smallest first. Of repeats, the median."""
        return {
            size: _merge(timed)
            for size, rows in sorted(self.repeats.items())
            if (timed := [row for row in rows if "mean" in row.time_us])
        }

    def traits(self) -> dict[str, str]:
        call = self.call
        dist, backend, streams, codec, shared_tensors = call.library
        library = label(dist or "?", backend or "?", streams, codec, shared_tensors)
        tool = self.run.tool.lower()
        traits = {
            "run": self.run.name,
            "test": self.run.test,
            "library": None if (dist or tool).lower() == tool else library,
            "dtype": call.dtype,
            "reduction": call.reduction,
            "root": None if call.root is None else f"root {call.root}",
            "async": "async" if call.async_op else None,
            "ranks": count(call.ranks, "rank") if call.ranks else None,
            "placement": {True: "in place", False: "out of place", None: None}[call.in_place],
        }
        return {name: trait or "" for name, trait in traits.items()}

    def describe(self) -> str:
        """Such as "all_reduce mixcomm/auto float32 sum, in place"."""
        traits = self.traits()
        words = [traits[name] for name in ("library", "dtype", "reduction", "root", "async")]
        call = " ".join(filter(None, [self.call.op, *words]))
        return ", ".join(filter(None, (call, traits["placement"])))


def series_of(run: BenchmarkRun) -> list[SizeSeries]:
    found: dict[CallKey, dict[int, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in run.rows:
        call = CallKey(
            *(row.op, row.library, row.dtype, row.reduction, row.root, row.async_op),
            *(row.ranks, row.in_place, row.bytes is not None),
        )
        found[call][row.size].append(row)
    return [SizeSeries(run, call, dict(repeats)) for call, repeats in found.items()]


def shared_statistic(rows: Iterable[Row]) -> str:
    known = set(STATISTICS).intersection(*(row.time_us for row in rows))
    return next(name for name in STATISTICS if name in known)


def at_time(bandwidth: float | None, row: Row, statistic: str) -> float | None:
    """A row's bandwidth, which is at its mean time, at another of its times."""
    return bandwidth and bandwidth * row.time_us["mean"] / row.time_us[statistic]


def _merge(rows: list[Row]) -> Row:
    if len(rows) == 1:
        return rows[0]

    def middle(values: Iterable[float | None]) -> float | None:
        known = [value for value in values if value is not None]
        return median(known) if known else None

    times = {name: middle(row.time_us.get(name) for row in rows) for name in TIMES}
    checks = [row.wrong for row in rows if row.wrong is not None]
    return replace(
        rows[0],
        time_us={name: time for name, time in times.items() if time},
        algbw_GBps=middle(row.algbw_GBps for row in rows),
        busbw_GBps=middle(row.busbw_GBps for row in rows),
        reference_us=middle(row.reference_us for row in rows),
        starved_share=middle(row.starved_share or 0 for row in rows) or None,
        wrong=sum(checks) if checks else None,
    )


@dataclass
class Comparison:
    """A few series of one operation, for one table or one set of charts."""

    op: str
    shared: str  # What they all have in common.
    statistic: str
    columns: list[tuple[str, SizeSeries]]  # With what sets each apart.
    reference: tuple[str, SizeSeries]  # What ratios are taken to: the operation's first series.

    @property
    def sizes(self) -> list[int]:
        return sorted({size for _, series in self.columns for size in series.points})

    @cached_property
    def bandwidth_name(self) -> str:
        """busbw, unless only algbw can be given for every series."""
        rows = [row for _, series in self.columns for row in series.points.values()]
        lacking = any(row.busbw_GBps is None and row.algbw_GBps is not None for row in rows)
        return "algbw" if lacking or all(row.ranks == 1 for row in rows) else "busbw"

    def bandwidth(self, row: Row) -> float | None:
        at_mean = row.busbw_GBps if self.bandwidth_name == "busbw" else row.algbw_GBps
        return at_time(at_mean, row, self.statistic)

    def ratio(self, row: Row) -> float | None:
        base = self.reference[1].points.get(row.size)
        return row.time_us[self.statistic] / base.time_us[self.statistic] if base else None


def compare(runs: Sequence[BenchmarkRun]) -> Iterator[Comparison]:
    by_op: dict[tuple[str | None, bool], list[SizeSeries]] = defaultdict(list)
    for run in runs:
        for series in series_of(run):
            if series.points:
                by_op[series.call.op, series.call.sized].append(series)
    for (op, sized), every in by_op.items():
        shown = _one_placement_each(every)
        traits = [series.traits() for series in shown]
        differing = [name for name in traits[0] if len({each[name] for each in traits}) > 1]
        # Traits that only some tools state would lengthen every label and tell nothing apart.
        telling = [name for name in differing if len({each[name] for each in traits} - {""}) > 1]
        labels = [", ".join(filter(None, (each[name] for name in telling))) for each in traits]
        if len(set(labels) - {""}) < len(labels):
            labels = [", ".join(filter(None, (each[n] for n in differing))) for each in traits]
        shared = [trait for name, trait in traits[0].items() if trait and name not in differing]
        if not sized:
            shared.append("sizes as the tool lists them")
        columns = [(name or s.run.name, s) for name, s in zip(labels, shown, strict=True)]
        statistic = shared_statistic(row for series in shown for row in series.points.values())
        for start in range(0, len(columns), _MOST_COLUMNS):
            some = columns[start : start + _MOST_COLUMNS]
            yield Comparison(
                op or "unnamed operation", ", ".join(shared), statistic, some, columns[0]
            )


def _one_placement_each(every: list[SizeSeries]) -> list[SizeSeries]:
    """Both placements of a lone call; else the one that the others were measured in."""
    placements: dict[tuple[int, CallKey], list[SizeSeries]] = defaultdict(list)
    for series in every:
        placements[id(series.run), series.call._replace(in_place=None)].append(series)
    if len(placements) == 1:
        return every
    in_place = any(len(pair) == 1 and pair[0].call.in_place for pair in placements.values())
    return [
        max(pair, key=lambda each: each.call.in_place == in_place) for pair in placements.values()
    ]
