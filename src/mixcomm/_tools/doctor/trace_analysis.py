"""Reduces the trace of a real run to `Facts`."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mixcomm._tools.doctor import attribution
from mixcomm._tools.doctor.facts import Bursts, CallSeries, Facts, RankInfo, VariantTimes
from mixcomm._tools.doctor.stalls import find_stalls, first_failure
from mixcomm._tracing.arrivals import Arrivals, compare_arrivals
from mixcomm._tracing.rank_trace import RankTrace
from mixcomm._tracing.trace import Trace
from mixcomm.errors import name_ranks

_LEAST_CALLS_TO_COMPARE = 5
_SMALL_BYTES, _LONG_BYTES, _LEAST_BURST = 16 << 10, 256 << 10, 4
_PAUSE_NS = 100_000  # A longer one between two calls is work, which fusing might have to wait for.
# What `all_reduce_many` adds for each tensor; see `benchmarks/doctor.py fusion`.
_PACKING_NS = 1_500
_ASSUMED_BYTES_PER_NS = 1.0  # Where the trace has no long call to take a rate from.


def examine(trace: Trace) -> Facts:
    calls_of = {rank: own.calls for rank, own in trace.ranks.items()}
    everything = np.concatenate(list(calls_of.values()))
    used = np.unique(everything["backend"])
    changes = trace.changes()
    # Ranks that replaced each other did not share the cores.
    present = trace.communicators.get(changes[-1].communicator, ()) if changes else ()
    ranks = {rank: trace.ranks[rank] for rank in present if rank in trace.ranks} or trace.ranks
    facts = Facts(
        "trace",
        [_place(rank, own) for rank, own in ranks.items()],
        [trace.names["backend"][index] for index in used if index],
        "cuda" if everything["on_gpu"].any() else "cpu",
        stalls=find_stalls(trace),
        complete=len(trace.ranks) == trace.size,
    )
    arrivals = compare_arrivals(calls_of, trace.names["op"])
    if len(arrivals.calls):
        began, ended = arrivals.calls["entered"], arrivals.calls["entered"] + arrivals.transfer
        facts.span_us = max(int(ended.max() - began.min()), 1) / 1e3
        in_messages = attribution.in_messages(arrivals, trace)
        facts.notes += attribution.held_by_messages(arrivals, in_messages, trace, facts.span_us)
        own_wait = arrivals.wait - attribution.in_collectives(arrivals, trace) - in_messages
        arrivals = replace(arrivals, wait=own_wait.clip(0))
        facts.series = [_series(each, trace) for each in _alike(arrivals, "backend", rough=True)]
        facts.rivals = list(_backend_comparisons(arrivals, trace))
        facts.bursts = _bursts(arrivals, trace)
    facts.notes += [f"the members changed: {change.text}" for change in changes]
    facts.notes += _notes(trace, facts)
    return facts


def _place(rank: int, own: RankTrace) -> RankInfo:
    header = own.header
    return RankInfo(
        rank,
        header.host_index,
        header.host,
        str(header.host_index),
        header.cores,
        header.torch_threads or 1,
    )


def _notes(trace: Trace, facts: Facts) -> Iterator[str]:
    if not facts.stalls and (failure := first_failure(trace)):
        yield f"no call was stuck, but the run met an error: {failure.text}"
    if missing := set(range(trace.size)) - set(trace.ranks):
        yield (
            f"there is no file of {name_ranks(missing)}, so calls with them cannot be compared: "
            "copy every host's files into one directory"
        )
    elif not facts.series:
        yield "the trace has no collective that all its ranks finished"
    if trace.other_runs:
        yield f"this is run {trace.run}; name one of its files to read another run"
    if len(facts.hosts) > 1:
        yield "to judge links, streams and compression, run `mixcomm doctor` on these hosts"


def _alike(arrivals: Arrivals, *fields: str, rough: bool) -> Iterator[Arrivals]:
    """Calls of one communicator, op, size and `fields`. `rough` sizes are within a factor of 2."""
    calls = arrivals.calls
    size = np.frexp(calls["bytes"].astype(float) - 0.5)[1] if rough else calls["bytes"]
    keys = [size, *(calls[name] for name in ("op", "on_gpu", "communicator", *fields))]
    order = np.lexsort(keys)
    changes = np.any([key[order][1:] != key[order][:-1] for key in keys], axis=0)
    return map(arrivals.select, np.split(order, np.flatnonzero(changes) + 1))


def _series(arrivals: Arrivals, trace: Trace) -> CallSeries:
    calls = arrivals.calls
    return CallSeries(
        trace.names["op"][calls["op"][0]],
        trace.names["backend"][calls["backend"][0]],
        int(np.median(calls["bytes"])),
        arrivals.late_rank,
        arrivals.wait / 1e3,
        np.maximum(arrivals.transfer, 1) / 1e3,
    )


def _backend_comparisons(arrivals: Arrivals, trace: Trace) -> Iterator[VariantTimes]:
    """Where the program itself made the same call on several backends."""
    if len(np.unique(arrivals.calls["backend"])) == 1:
        return
    for same in _alike(arrivals, "dtype", rough=False):
        backends, counts = np.unique(same.calls["backend"], return_counts=True)
        if len(backends := backends[counts >= _LEAST_CALLS_TO_COMPARE]) > 1:
            each = [_series(same.select(same.calls["backend"] == b), trace) for b in backends]
            costliest = max(each, key=lambda series: series.transfer_us.sum())
            quartiles = {
                s.backend: np.percentile(s.transfer_us, [25, 50, 75]).tolist() for s in each
            }
            yield VariantTimes(costliest.op, costliest.bytes, costliest.backend, quartiles)


def _bursts(arrivals: Arrivals, trace: Trace) -> Bursts | None:
    """On the communicator that fusing would help most, since several may run side by side."""
    communicators = arrivals.calls["communicator"]
    found = (
        _bursts_of_one(
            arrivals.select(communicators == each), trace.names["op"].index("all_reduce")
        )
        for each in np.unique(communicators)
    )
    return max(filter(None, found), key=lambda each: each.time_us - each.fused_us, default=None)


def _bursts_of_one(arrivals: Arrivals, all_reduce: int) -> Bursts | None:
    calls, transfer = arrivals.calls, np.maximum(arrivals.transfer, 1)
    sizes, began = calls["bytes"].astype(np.int64), calls["entered"]
    small = (calls["op"] == all_reduce) & (sizes <= _SMALL_BYTES)
    ended = began + transfer
    kinds = calls[["dtype", "reduction", "backend"]]
    follows = small[1:] & small[:-1] & (kinds[1:] == kinds[:-1])
    follows &= began[1:] - ended[:-1] < _PAUSE_NS
    firsts = np.flatnonzero(np.r_[True, ~follows])
    lengths = np.diff(firsts, append=len(calls))
    long_enough = lengths >= _LEAST_BURST
    if not long_enough.any():
        return None
    nbytes = int(np.add.reduceat(sizes, firsts)[long_enough].sum())
    firsts, lengths = firsts[long_enough], lengths[long_enough]
    long = (calls["op"] == all_reduce) & (sizes >= _LONG_BYTES)
    pace = np.median(sizes[long] / transfer[long]) if long.any() else _ASSUMED_BYTES_PER_NS
    fused = len(firsts) * np.median(transfer[small]) + nbytes / pace + lengths.sum() * _PACKING_NS
    took = (ended[firsts + lengths - 1] - began[firsts]).sum()
    return Bursts(len(firsts), int(lengths.sum()), nbytes, float(took) / 1e3, float(fused) / 1e3)
