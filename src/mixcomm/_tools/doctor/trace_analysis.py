"""Reduces the trace of a real run to `Facts`, in memory that does not grow with its length."""

from collections.abc import Iterator

import numpy as np

from mixcomm._tools.doctor.attribution import Attribution
from mixcomm._tools.doctor.bursts import BurstCounter
from mixcomm._tools.doctor.facts import Facts, RankInfo
from mixcomm._tools.doctor.findings.base import MOST_OF_A_KIND
from mixcomm._tools.doctor.series import SeriesCollector
from mixcomm._tools.doctor.shares import ShareCounter
from mixcomm._tools.doctor.stalls import find_stalls, first_failure
from mixcomm._tools.doctor.steps import find_steps
from mixcomm._tools.doctor.windows import Channels, windows
from mixcomm._tracing.arrivals import match_calls
from mixcomm._tracing.rank_trace import RankTrace
from mixcomm._tracing.trace import Trace
from mixcomm.errors import name_ranks


def examine(trace: Trace) -> Facts:
    changes = trace.changes()
    # Ranks that replaced each other did not share the cores.
    present = trace.communicators.get(changes[-1].communicator, ()) if changes else ()
    ranks = [trace.ranks[rank] for rank in present if rank in trace.ranks] or trace.ranks.values()
    backends = sorted(set[int]().union(*(own.backends for own in trace.ranks.values())) - {0})
    facts = Facts(
        "trace",
        list(map(_place, ranks)),
        [trace.names["backend"][index] for index in backends],
        "cuda" if any(own.used_gpu for own in trace.ranks.values()) else "cpu",
        complete=len(trace.ranks) == trace.size,
        tcp_streams=next((own.link.streams for own in ranks if own.link), None),
        stalls=find_stalls(trace),
    )
    _measure(trace, facts)
    facts.notes += [f"the members changed: {change.text}" for change in changes]
    facts.notes += _notes(trace, facts)
    return facts


def _measure(trace: Trace, facts: Facts) -> None:
    # The first rank among those that saw most of the run.
    most = max(own.count for own in trace.ranks.values())
    steps = find_steps(next(own for own in trace.ranks.values() if own.count >= 0.99 * most))
    channels = Channels(trace)
    shares, series = ShareCounter(trace, steps), SeriesCollector(trace, channels, steps)
    attribution, bursts = Attribution(trace.names["op"]), BurstCounter(trace.names["op"])
    first, last = np.inf, -np.inf
    for window in windows(trace, channels):
        arrivals, waited_until = match_calls(window.records_of)
        shares.add(window, waited_until)
        began = arrivals.calls["entered"]
        arrivals = arrivals.select((window.start < began) & (began <= window.end))
        if len(began := arrivals.calls["entered"]):
            first, last = min(first, began.min()), max(last, (began + arrivals.transfer).max())
            series.add(attribution.own_lateness(arrivals, window.records_of, waited_until))
            bursts.add(arrivals)
    facts.run = shares.run()
    facts.span_us = float(max(last - first, 1)) / 1e3
    facts.series = series.series(shares.start, shares.end)
    facts.rivals = list(series.rivals())
    facts.bursts = bursts.costliest()
    facts.notes += attribution.held_by_messages(facts.span_us)


def _place(own: RankTrace) -> RankInfo:
    header = own.header
    return RankInfo(
        header.rank,
        header.host_index,
        header.host,
        header.machine or str(header.host_index),
        header.cores,
        header.torch_threads or 1,
        interface=own.link.interface if own.link else None,
        nic_GBps=own.link.nic_GBps if own.link else None,
        rdma_card=own.link.rdma_card if own.link else None,
        starved_share=own.starved_share,
    )


def _notes(trace: Trace, facts: Facts) -> Iterator[str]:
    if not facts.stalls and (failure := first_failure(trace)):
        yield f"no call was stuck, but the run met an error: {failure.error}"
    if missing := set(range(trace.size)) - set(trace.ranks):
        yield (
            f"there is no {'sound ' * bool(trace.damage)}file of {name_ranks(missing)}, so waiting "
            "cannot be told from communication"
            + ": copy every host's files into one directory"
            * (len(missing) > len(trace.damage))
        )
    elif not facts.series:
        yield "the trace has no call that all its ranks finished"
    yield from trace.damage[:MOST_OF_A_KIND]
    if facts.series and any(own.header.version == 1 for own in trace.ranks.values()):
        yield "this trace is from an older mixcomm, so all its communication counts as exposed"
    if facts.device == "cuda" and any(
        s.traffic and s.traffic.wrapper == "fsdp2" for s in facts.series
    ):
        yield (
            "FSDP2 overlaps its calls on streams of its own, which a trace cannot see, so the "
            "exposed share and the predicted gains are upper bounds"
        )
    if trace.other_runs:
        yield f"this is run {trace.run}; name one of its files to read another run"
