"""What stands out in a run. Each kind of finding is one function."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, pairwise

from mixcomm._tools.bench.sizes import format_size
from mixcomm._tools.report.model import BenchmarkRun, ReportFinding
from mixcomm._tools.report.normalize import OPS, bus_factor, bus_factor_fits
from mixcomm._tools.report.series import SizeSeries, series_of, shared_statistic
from mixcomm._tools.report.text import count, duration, some
from mixcomm._tools.units import significant

# Bandwidth should rise with size. Leaving a cache costs about a third, so only more is a cliff.
_CLIFF = 0.6
_RECOVERED = 0.8
_SPIKE = 2.0
_MOST_CLIFFS = 3  # For one series.


def examine(runs: Sequence[BenchmarkRun]) -> list[ReportFinding]:
    found: dict[tuple[str, str], ReportFinding] = {}
    for run in runs:
        for check in _RUN_CHECKS:
            for finding in check(run):
                found.setdefault((finding.source, finding.summary), finding)
        for series in series_of(run):
            for finding in (*_wrong_results(series), *_cliffs(series)):
                found[finding.source, finding.summary] = finding
    return [*found.values(), *_ranks_not_stated(runs)]


def by_severity(findings: Sequence[ReportFinding]) -> list[ReportFinding]:
    return sorted(findings, key=lambda each: ("error", "warning", "note").index(each.severity))


_WRONG_ADVICE = (
    "Do not train on this set-up. Repeat the run without one host or device at a time, to find "
    "the one at fault."
)


def _wrong_results(series: SizeSeries) -> Iterator[ReportFinding]:
    repeats = sorted(series.repeats.items())
    if sizes := [format_size(size) for size, rows in repeats if any(row.wrong for row in rows)]:
        summary = f"Wrong results at {some(sizes)} ({series.describe()})."
        yield ReportFinding("wrong-results", "error", series.run.name, summary, _WRONG_ADVICE)


def _failed_checks(run: BenchmarkRun) -> Iterator[ReportFinding]:
    if run.failed_checks and not any(row.wrong for row in run.rows):
        summary = f"Wrong results: the log ends with {count(run.failed_checks, 'failed check')}."
        yield ReportFinding("wrong-results", "error", run.name, summary, _WRONG_ADVICE)


def _several_jobs(run: BenchmarkRun) -> Iterator[ReportFinding]:
    ranks = run.rows[0].ranks
    fix = (
        "build nccl-tests with MPI=1, against the MPI whose launcher starts it"
        if run.tool == "nccl-tests"
        else "start it with the launcher of the MPI that it was built with"
    )
    if run.jobs > 1:
        each = f" of {count(ranks, 'rank')} each" if ranks else ""
        yield ReportFinding(
            "several-jobs",
            "error",
            run.file,
            f"These are {run.jobs} separate jobs{each}, not one: no data moved between them.",
            f"If they were meant as one job, {fix}. Under srun, also check --mpi.",
            {"jobs": run.jobs},
        )
    elif ranks == 1:
        summary = "The job has one rank, so this times a local copy and no communication."
        yield ReportFinding(
            "one-rank", "warning", run.name, summary, f"If you started more, {fix}."
        )


def _network(run: BenchmarkRun) -> Iterator[ReportFinding]:
    if run.network is None:
        return
    networks = run.network.networks
    over_sockets = any(each.startswith("NET/Socket") for each in run.network.transports)
    if len(networks) > 1:
        summary = f"NCCL did not choose the same network on all ranks: {some(networks)}."
        advice = "Give every host the same drivers, plugin and NCCL_* variables."
        yield ReportFinding("mixed-networks", "warning", run.name, summary, advice)
    elif over_sockets or (networks == ["Socket"] and len(run.hosts) > 1):
        yield ReportFinding(
            "tcp-sockets",
            "warning",
            run.name,
            "NCCL sent its data over TCP sockets, and not by RDMA.",
            "If the hosts have InfiniBand, RoCE or EFA, check that the job can see those devices "
            "and NCCL's plugin for them.",
        )


def _op_not_stated(run: BenchmarkRun) -> Iterator[ReportFinding]:
    if any(row.op is None for row in run.rows):
        summary = "The log does not name the operation."
        yield ReportFinding(
            "not-stated", "note", run.name, summary, f"Give it with --op.{_hint(run)}"
        )


def _ranks_not_stated(runs: Sequence[BenchmarkRun]) -> Iterator[ReportFinding]:
    """Once for a file, which may have a run for every operation."""
    lacking = (run for run in runs if any(row.ranks is None for row in run.rows))
    for file, group in groupby(lacking, lambda run: run.file):
        first, *others = group
        rows = [row for run in (first, *others) for row in run.rows if row.ranks is None]
        summary = "The log does not give the number of ranks"
        if any(row.op and row.bytes is None for row in rows):
            summary += ", so some sizes are one rank's part and their bandwidths are unknown"
        elif any(row.op not in (None, "barrier") and row.busbw_GBps is None for row in rows):
            summary += ", so busbw is unknown"
        source = file if others else first.name
        yield ReportFinding("not-stated", "note", source, f"{summary}.", "Give it with --ranks.")


def _hint(run: BenchmarkRun) -> str:
    row = max(run.rows, key=lambda each: each.algbw_GBps or 0)
    factors = {op: bus_factor(op, row.ranks) for op in OPS if op not in ("barrier", "exchange")}
    fitting = [op for op, factor in factors.items() if factor and bus_factor_fits(row, factor)]
    return f" Its busbw fits {some(fitting)}." if row.ranks and fitting else ""


def _damage(run: BenchmarkRun) -> Iterator[ReportFinding]:
    if lines := run.unread_lines:
        summary = f"Left out {count(len(lines), 'damaged row')}, at line {some(lines)}."
        advice = "Use the original log, if this one was cut, wrapped or edited."
        yield ReportFinding("damaged-rows", "warning", run.name, summary, advice)
    if sizes := [format_size(row.size) for row in run.rows if "mean" not in row.time_us]:
        summary = f"No usable time at {some(list(dict.fromkeys(sizes)))}, so the tables omit them."
        yield ReportFinding("damaged-rows", "warning", run.name, summary)
    if run.complete is False:
        summary = f"The results break off after {format_size(run.rows[-1].size)}."
        advice = "The run failed, hung or was stopped there, or else the log was cut."
        yield ReportFinding("incomplete", "warning", run.name, summary, advice)
    for note in run.notes:
        yield ReportFinding("note", "note", run.name, note)


def _cliffs(series: SizeSeries) -> Iterator[ReportFinding]:
    # A training job's times include waiting for other ranks, and a lone rank's are of a copy.
    if series.run.tool == "DeepSpeed" or series.call.ranks == 1:
        return
    statistic = shared_statistic(series.points.values())
    times = {size: row.time_us[statistic] for size, row in series.points.items() if size}
    rates = {size: size / time / 1e3 for size, time in times.items()}
    following = dict(pairwise(times))
    best = previous = next(iter(times), 0)
    cliffs = 0
    for size, time in times.items():
        after = following.get(size)
        if rates[size] < _CLIFF * rates[best]:
            recovers = after and rates[after] >= _RECOVERED * rates[best]
            yield _cliff(series, (best, rates[best]), (size, rates[size]), recovers=bool(recovers))
            if (cliffs := cliffs + 1) == _MOST_CLIFFS:
                return
            best = size
        elif after and time >= _SPIKE * max(times[previous], times[after]):
            yield ReportFinding(
                "spike",
                "note",
                series.run.name,
                f"{format_size(size)} takes {duration(time)}, against {duration(times[after])} "
                f"for {format_size(after)} ({series.describe()}).",
                "Repeat the run: it is noise, unless it comes back at the same size.",
            )
        best, previous = max(best, size, key=rates.__getitem__), size


def _cliff(
    series: SizeSeries, before: tuple[int, float], at: tuple[int, float], *, recovers: bool
) -> ReportFinding:
    if series.call.library.backend in ("nccl", "torch-nccl"):
        fix = "Compare runs with NCCL_ALGO and NCCL_PROTO fixed."
    elif series.call.library.dist == "mixcomm":
        fix = "`mixcomm tune` shows whether another backend does better there."
    else:
        fix = "Look at the library's thresholds near that size."
    fall = " to ".join(f"{_rate(rate)} at {format_size(size)}" for size, rate in (before, at))
    return ReportFinding(
        "cliff",
        "warning",
        series.run.name,
        f"algbw falls from {fall}{', then recovers' * recovers} ({series.describe()}).",
        "Repeat the run, since one slow size may be noise."
        if recovers
        else f"The algorithm or protocol changes there, or the data outgrows a cache. {fix}",
    )


def _rate(gigabytes_per_second: float) -> str:
    if gigabytes_per_second < 0.01:
        return f"{significant(gigabytes_per_second * 1e3)} MB/s"
    return f"{significant(gigabytes_per_second)} GB/s"


_RUN_CHECKS: tuple[Callable[[BenchmarkRun], Iterator[ReportFinding]], ...] = (
    _failed_checks,
    _several_jobs,
    _network,
    _damage,
    _op_not_stated,
)
