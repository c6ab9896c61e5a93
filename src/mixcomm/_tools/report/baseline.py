"""Whether runs are slower than earlier ones, by more than their noise."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import median

from mixcomm._tools.bench.sizes import format_size
from mixcomm._tools.report.model import BenchmarkRun, ReportFinding
from mixcomm._tools.report.noise import (
    SHORT_US,
    Change,
    Pair,
    changes_of,
    noise_of_median,
    residual_scatter,
)
from mixcomm._tools.report.pairing import BaselineIndex
from mixcomm._tools.report.series import STATISTICS, series_of
from mixcomm._tools.report.text import count, duration, some

_FEWEST_FOR_A_MEDIAN = 5
_HARMLESS_SHARE = 0.1  # Of the measurements. Even a quiet machine disturbs a few.
# Beyond this share, the load has touched the other measurements too.
_SPOILING_SHARE = 0.5
# In 264 pairs of identical runs on a shared virtual machine, the median change from this size up
# reached 56%, as the memory's speed moved. So it is told, but is no verdict.
_LONG_BYTES = 64 << 10

_Changes = Mapping[Pair, Mapping[int, Change]]


def find_regressions(
    runs: Sequence[BenchmarkRun], baseline: Sequence[BenchmarkRun], tolerance: float
) -> list[ReportFinding]:
    """Each regression, then a summary. `tolerance` is the least noise assumed, as a share."""
    earlier = BaselineIndex(
        [series for run in baseline for series in series_of(run) if series.points],
        libraries_now={row.library for run in runs for row in run.rows},
    )
    findings: list[ReportFinding] = []
    compared = unmatched = disturbed = 0
    reached: dict[int, set[int]] = defaultdict(set)
    judged: list[Change] = []
    lacks_reference = False
    for run in runs:
        pairs = []
        for series in series_of(run):
            old = earlier.counterpart(series)
            sizes = [size for size in series.points if old and size in old.points]
            compared, unmatched = compared + len(sizes), unmatched + len(series.points) - len(sizes)
            if old and sizes:
                reached[id(old)].update(sizes)
                pairs.append(Pair(old, series, sizes))
        spoiled, sound = sum(p.disturbed for p in pairs), sum(len(p.sizes) for p in pairs)
        if spoiled > _SPOILING_SHARE * (spoiled + sound):
            disturbed += spoiled + sound
            continue
        disturbed += spoiled
        changes = dict(zip(pairs, changes_of(pairs, tolerance), strict=True))
        findings += _judge(run, changes, tolerance)
        judged += (change for own in changes.values() for change in own.values())
        lacks_reference |= any(
            new.reference_us and not old.reference_us for p in pairs for old, new in p.rows
        )
    if not compared:
        raise ValueError(
            "the baseline shares no measurement with these results; they must agree in operation, "
            "type, ranks, size and kind of tensor, and in library where the baseline has several"
        )
    missing = sum(len(old.points) - len(reached[id(old)]) for old in earlier.series)
    headline = "Slower than the baseline" if findings else "Nothing is slower than the baseline"
    if disturbed == compared:
        headline = "Nothing could be judged"
    summary = f"{headline}: {count(compared - disturbed, 'measurement')} compared"
    summary += f", {disturbed} disturbed" * (disturbed > 0)
    if unmatched or missing:
        summary += f", {unmatched} only here, {missing} only in the baseline"
    advice = list(_caveats(judged, tolerance, is_slower=bool(findings)))
    if findings and lacks_reference:
        advice.append("The baseline does not tell how fast its machine was then, so make it again.")
    if disturbed > _HARMLESS_SHARE * compared:
        findings.append(_busy_machine([*runs, *baseline], disturbed, is_all=disturbed == compared))
    note = ReportFinding("baseline", "note", baseline[0].file, f"{summary}.", " ".join(advice))
    return [*findings, note]


def _caveats(changes: Sequence[Change], tolerance: float, is_slower: bool) -> Iterator[str]:
    if changes and (usual := median(change.noise for change in changes)) > tolerance:
        yield f"The runs are noisy: a slowdown under {usual:.0%} at a few sizes would not show."
    long = [change.ratio for change in changes if change.size >= _LONG_BYTES]
    if not is_slower and len(long) >= _FEWEST_FOR_A_MEDIAN and median(long) > 1 + 2 * tolerance:
        yield (
            f"Calls from {format_size(_LONG_BYTES)} up took {median(long) - 1:.0%} longer at the "
            "median. A shared machine can do that by itself, so see whether another run does too."
        )


def _busy_machine(runs: Sequence[BenchmarkRun], disturbed: int, is_all: bool) -> ReportFinding:
    busiest = max(runs, key=lambda run: sum(bool(row.starved_share) for row in run.rows))
    summary = (
        f"Other work took the ranks' cores, which leaves {count(disturbed, 'measurement')} "
        "that cannot be judged."
    )
    advice = "Measure this again on a quiet machine."
    return ReportFinding(
        "busy-machine", "error" if is_all else "warning", busiest.file, summary, advice
    )


def _judge(run: BenchmarkRun, changes: _Changes, tolerance: float) -> Iterator[ReportFinding]:
    """By sizes, then by whole series, then by all short calls: each can tell a smaller slowdown."""
    by_call = {pair.new.call: own for pair, own in changes.items()}
    scatter = residual_scatter(list(changes))

    def slower_at_the_median(subject: str, groups: list[list[Change]]) -> Iterator[ReportFinding]:
        ratios = [change.ratio for group in groups for change in group]
        if len(ratios) < _FEWEST_FOR_A_MEDIAN:
            return
        noise = max(noise_of_median(scatter, series=sum(map(bool, groups))), tolerance)
        if (slowdown := median(ratios) - 1) > noise:
            summary = (
                f"Slower at most {subject}: {slowdown:+.0%} at the median, beyond what the "
                f"machine's own speed explains, with noise of {noise:.0%}."
            )
            yield ReportFinding("regression", "error", run.name, summary)

    short = []
    for pair, own in changes.items():
        call = pair.new.call
        other_placement = by_call.get(call._replace(in_place=not call.in_place), {})
        if slower := list(_regressions(list(own.values()), other_placement)):
            yield _finding(pair, slower)
        elif pair.has_reference:
            yield from slower_at_the_median(f"sizes ({pair.new.describe()})", [[*own.values()]])
            short.append([change for change in own.values() if change.before_us < SHORT_US])
    yield from slower_at_the_median(f"of the calls under {duration(SHORT_US)}", short)


def _regressions(changes: list[Change], other_placement: Mapping[int, Change]) -> Iterator[Change]:
    """Among many sizes one is often slow by chance, so a size on its own needs more proof."""
    for at, change in enumerate(changes):
        neighbours = changes[max(at - 1, 0) : at] + changes[at + 1 : at + 2]
        if not neighbours or any(each.exceeds(1) for each in neighbours):
            if change.exceeds(1):
                yield change
        elif change.exceeds(2) and other_placement.get(change.size, change).exceeds(1):
            yield change


def _finding(pair: Pair, slower: list[Change]) -> ReportFinding:
    series, statistic = pair.new, pair.statistic
    worst = max(slower, key=lambda change: change.ratio)
    machine = f" The machine's own speed explains {worst.slowness - 1:+.0%}." * pair.has_reference
    return ReportFinding(
        "regression",
        "error",
        series.run.name,
        f"Slower at {some([format_size(change.size) for change in slower])} ({series.describe()}). "
        f"At {format_size(worst.size)} the {STATISTICS[statistic]} went from "
        f"{duration(worst.before_us)} to {duration(worst.now_us)}: "
        f"{worst.now_us / worst.before_us - 1:+.0%}, with noise of {worst.noise:.0%}.{machine}",
    )
