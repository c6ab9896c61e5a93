"""Findings about ranks and their calls: who is late, and what varies."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixcomm._tools.doctor.facts import CallSeries, Facts
from mixcomm._tools.doctor.findings.base import MOST_OF_A_KIND, Evidence, Finding
from mixcomm._tools.doctor.findings.cores import oversubscribed_sets, starved_ranks
from mixcomm._tools.units import duration
from mixcomm.errors import name_ranks

# A rank is late beyond what waking up takes, and beyond this share of the transfer.
_LATE_US, _LATE_SHARE = 500.0, 0.05
# To tell it from scheduling noise, lateness must be frequent, or long and always one rank's.
_FREQUENT, _LONG_US, _SAME_RANK, _LEAST_LATE_CALLS = 0.25, 10_000.0, 0.8, 3
_SHARE_OF_RUN, _EVERY_STEP = 0.05, 0.9

_WARM_UP_CALLS, _OUTLIER = 5, 3.0
_LEAST_CALLS, _JITTER, _JITTER_US = 20, 2.5, 200.0


def straggler(facts: Facts) -> Iterator[Finding]:
    if facts.source == "probe" and any(oversubscribed_sets(facts)):
        return  # The probe gives all the same work, so they are only taking turns on the cores.
    named: list[list[int]] = []
    for series in sorted(_collectives(facts), key=lambda series: -series.wait_us[1:].sum()):
        finding = _lateness(series, facts)
        if finding and finding.ranks not in named and len(named) < MOST_OF_A_KIND:
            named.append(finding.ranks)
            yield finding


def _collectives(facts: Facts) -> list[CallSeries]:
    """A pipeline waits in its sends and receives by design."""
    return [series for series in facts.series if series.op != "send"]


def _lateness(series: CallSeries, facts: Facts) -> Finding | None:
    # The first call waits for whoever was slowest to start.
    start = max(warm_up_calls(series), int(series.step is None or series.step[0] == 0))
    wait, transfer = series.wait_us[start:], series.transfer_us[start:]
    if len(wait) < _LEAST_LATE_CALLS:
        return None
    late = wait > max(_LATE_US, _LATE_SHARE * float(np.median(transfer)))
    if late.sum() < _LEAST_LATE_CALLS or _share(wait[late], series, facts) < _SHARE_OF_RUN:
        return None
    blamed = series.late_rank[start:]
    shares = np.bincount(blamed[late], wait[late]) / wait[late].sum()
    if always := bool(shares.max() >= _SAME_RANK):
        ranks = [int(shares.argmax())]
        late &= blamed == ranks[0]
    else:
        ranks = np.flatnonzero(shares >= shares.max() / 4).tolist()
    typical = float(np.median(wait[late]))
    steady = always and typical >= _LONG_US and late.sum() >= _LEAST_LATE_CALLS
    late_steps, steps = _late_steps(series, start, late)
    if max(late.mean(), always * late_steps / steps) < _FREQUENT and not steady:
        return None
    if facts.source == "probe" and not (always and late.mean() >= _SAME_RANK):
        return None  # With equal work, anything less is passing load.
    share = min(_share(wait[late], series, facts), 1.0)
    # A call takes the first rank its wait and the transfer, and the last rank the transfer alone.
    explained = max(1 - transfer.var() / np.concatenate([transfer, transfer + wait]).var(), 0)
    who = name_ranks(ranks)
    if any(p.rank in ranks and (p.starved_share or 0) >= share for p in starved_ranks(facts)):
        advice = f"Free the cores of {who} first: the wait for a core may be all of this."
    elif not always:
        advice = "Even out the work before this call, such as batch lengths or tokens per expert."
    elif facts.source == "probe":
        advice = f"All ranks had the same work, so look for other load or throttling on {who}."
    else:
        advice = (
            f"Find what {who} alone does before this call: more data, logging, a slower device."
        )
    when = f"in {late.mean():.0%} of the calls"
    if series.step is not None:
        when = (
            "at every step"
            if late_steps >= _EVERY_STEP * steps
            else f"at {late_steps:,} of {steps:,} steps"
        )
    evidence: Evidence = {
        "op": series.op,
        "bytes": series.bytes,
        "pattern": "always the same" if always else "in turn",
        "calls": len(late) * series.one_in,
        "late_calls": int(late.sum()) * series.one_in,
        "wait_us": typical,
        "transfer_us": float(np.median(transfer)),
        "spread_explained": float(explained),
        "share_of_run": share,
    }
    return Finding(
        "straggler",
        ranks,
        f"{who.capitalize()} {'is late' if always else 'are late in turn'} {when}, by "
        f"{duration(typical)}.\nThe others wait in {series.located}. That explains "
        f"{explained:.0%} of the spread in its time; the transfer itself takes "
        f"{duration(float(np.median(transfer)))}.",
        evidence,
        advice,
    )


def _share(times_us: NDArray[Any], series: CallSeries, facts: Facts) -> float:
    return float(times_us.sum()) * series.one_in / facts.span_us


def _late_steps(series: CallSeries, start: int, late: NDArray[Any]) -> tuple[int, int]:
    """In how many steps a call was late, and how many steps the series spans."""
    if series.step is None:
        return 0, 1
    step = series.step[start:]
    steps = int(step.max() - step.min()) + 1
    # Calls near the end of a step may be counted into the next.
    late_steps = max(len(np.unique(step[late])) * series.one_in, round(late.mean() * steps))
    return min(late_steps, steps), steps


def warm_up_calls(series: CallSeries) -> int:
    """How many calls at the start to set apart: up to the last early one that is an outlier."""
    early, later = np.split(series.transfer_us, [min(_WARM_UP_CALLS, len(series.transfer_us) // 4)])
    outliers = np.flatnonzero(early > max(_OUTLIER * np.median(later), np.percentile(later, 90)))
    return int(outliers[-1]) + 1 if len(outliers) else 0


def jitter(facts: Facts) -> Iterator[Finding]:
    """For the series in which varying costs most."""
    if starved_ranks(facts):
        return  # The cause is known.
    for series in sorted(_collectives(facts), key=lambda series: -_excess_us(series)):
        warm_up = warm_up_calls(series)
        times = series.transfer_us[warm_up:]
        if len(times) < _LEAST_CALLS or _excess_us(series) < _SHARE_OF_RUN * facts.span_us:
            continue
        p25, p50, p95 = np.percentile(times, [25, 50, 95], method="lower").tolist()
        if p95 < max(_JITTER * p25, p25 + _JITTER_US):
            continue
        evidence: Evidence = {"op": series.op, "bytes": series.bytes, "calls": len(times)}
        evidence |= {"p25_us": p25, "p50_us": p50, "p95_us": p95, "max_us": float(times.max())}
        evidence["warm_up_calls"] = warm_up
        apart = ""
        if warm_up:
            evidence["warm_up_max_us"] = longest = float(series.transfer_us[:warm_up].max())
            apart = f" Warm-up is set apart: {warm_up} of the calls, of up to {duration(longest)}."
        yield Finding(
            "jitter",
            [],
            f"Transfers are uneven: for {series.located}, a quarter take under {duration(p25)}, "
            f"and one in twenty over {duration(p95)}.{apart}",
            evidence,
            "Look for other processes on these cores and other traffic on this network, and give "
            "each rank cores of its own.",
        )
        return


def _excess_us(series: CallSeries) -> float:
    times = series.transfer_us[warm_up_calls(series) :]
    return float(np.maximum(times - np.percentile(times, 25), 0).sum()) * series.one_in
