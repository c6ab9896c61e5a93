"""The sentences that the doctor's report has beside its findings, on a terminal or on a page."""

from collections.abc import Iterator, Sequence

import numpy as np

from mixcomm._runtime.routing.router import describe_layout
from mixcomm._runtime.routing.table import layout_of
from mixcomm._tools.bench.sizes import format_size
from mixcomm._tools.doctor.facts import CallSeries, Facts, Run
from mixcomm._tools.doctor.findings.base import Evidence, Finding
from mixcomm._tools.doctor.findings.bound import BOUND
from mixcomm._tools.doctor.findings.calls import warm_up_calls
from mixcomm._tools.units import duration, rate, significant

SHARE_NAMES = {
    "computing": "computing",
    "exposed": "exposed communication",
    "waiting": "waiting for other ranks",
    "hidden": "communication hidden behind the computing",
}

_MOST_SERIES = 5
_NOTABLE = 0.1  # Of the run.


def describe_job(facts: Facts) -> str:
    if facts.size:
        layout = f"{facts.size} rank{'s' * (facts.size > 1)}"
    else:
        layout = describe_layout(layout_of([place.host for place in facts.places]))
    return ", ".join(filter(None, [layout, "+".join(facts.backends), facts.device]))


def describe_pace(run: Run) -> str:
    wall = f"The run took {duration(run.wall_us)}"
    if not run.step_us:
        return f"{wall}, and its calls do not repeat as steps."
    pace = f"{wall}, with {run.steps:,} steps of {duration(run.step_us)}."
    if (rest_us := run.wall_us - (run.steps or 0) * run.step_us) >= _NOTABLE * run.wall_us:
        pace += f" The shares leave out {duration(rest_us)} before and after the steps."
    return pace


def heading(finding: Finding) -> str:
    """Such as "stuck: hang"."""
    cause = f": {finding.evidence['cause']}" if "cause" in finding.evidence else ""
    return finding.kind + cause


def describe_evidence(evidence: Evidence) -> str:
    return ", ".join(
        f"{key}={significant(value).replace(',', '') if isinstance(value, float) else value}"
        for key, value in evidence.items()
    )


def all_clear(facts: Facts) -> str:
    """For a report in which no finding calls for a change."""
    if not (facts.run and facts.complete and facts.series):
        return "No fault shows in what was measured."
    mean, subject = facts.run.mean, "The steps are" if facts.run.steps else "The run is"
    if mean.exposed >= BOUND:
        return "The run is too short to judge its communication. Trace more steps."
    if mean.waiting < BOUND:
        return (
            f"{subject} bound by computing. Faster communication could save "
            f"{mean.exposed:.0%} at most."
        )
    most = max(facts.series, key=lambda series: series.wait_us.sum())
    rank = np.bincount(most.late_rank, most.wait_us).argmax()
    return (
        f"Ranks wait for each other {mean.waiting:.0%} of the time, longest for rank {rank} in "
        f"{most.located}. Even out their work; in a pipeline, use more micro-batches."
    )


def describe_links(facts: Facts) -> Iterator[str]:
    host_of = {place.rank: place.host for place in facts.places}
    for title, hosts in (("between hosts", 2), ("within a host", 1)):
        links = [k for k in facts.links if len({host_of[rank] for rank in k.ranks}) == hosts]
        if links:
            rates = _range([rate(x) for x in sorted(link.bandwidth_GBps for link in links)])
            delays = _range([duration(x) for x in sorted(link.latency_us for link in links)])
            yield f"links {title}: {rates}, latency {delays}"


def describe_calls(facts: Facts) -> list[str]:
    """A trace's costliest series."""
    traced = [series for series in facts.series if series.traffic]
    traced.sort(key=lambda series: -(series.wait_us + series.transfer_us).sum())
    return list(map(_describe_series, traced[:_MOST_SERIES]))


def _describe_series(series: CallSeries) -> str:
    start, count = warm_up_calls(series), len(series.wait_us) * series.one_in
    wait, transfer = series.wait_us[start:].mean(), series.transfer_us[start:].mean()
    line = f"{count:,}" if series.one_in == 1 else f"about {round(count, 2 - len(str(count))):,}"
    line += f" x {series.located} on {series.backend}: "
    line += f"on average {duration(wait)} of waiting and {duration(transfer)} of transfer"
    if start:
        line += f", after a warm-up of up to {duration(series.transfer_us[:start].max())}"
    if series.traffic and series.traffic.codec:
        saved = count * series.bytes * (series.traffic.compression - 1)
        line += f"; {series.traffic.codec} saved {format_size(saved)}"
    return line


def _range(ordered: Sequence[str]) -> str:
    return " to ".join(dict.fromkeys([ordered[0], ordered[-1]]))
