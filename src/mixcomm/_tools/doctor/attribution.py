"""Blame attribution: the part of a rank's lateness that an earlier call caused."""

from collections.abc import Iterator

import numpy as np

from mixcomm._tools.doctor.findings.base import duration
from mixcomm._tools.doctor.stalls import is_collective
from mixcomm._tracing.arrivals import Arrivals
from mixcomm._tracing.records import DONE, Records
from mixcomm._tracing.trace import Trace

_NOTABLE_SHARE = 0.05  # Of the run.


def in_collectives(arrivals: Arrivals, trace: Trace) -> Records:
    """The part of each wait that the late rank spent in an earlier collective."""
    calls = arrivals.calls
    first_out = np.full(len(calls), np.iinfo(np.int64).max)
    in_other_calls, late_in, late_out = np.zeros((3, len(calls)), np.int64)
    # Arrivals are in order of communicator and number.
    communicators, starts = np.unique(calls["communicator"], return_index=True)
    rows_of = dict(zip(communicators, np.split(np.arange(len(calls)), starts[1:]), strict=True))
    for rank, rank_trace in trace.ranks.items():
        own = rank_trace.calls
        own = own[is_collective(own, trace) & (own["outcome"] == DONE)]
        late = arrivals.late_rank == rank
        if late.any():
            arrived = calls["entered"][late]
            in_other_calls[late] = _time_in(own, arrived - arrivals.wait[late], arrived)
        for communicator in np.intersect1d(own["communicator"], communicators):
            rows, mine = rows_of[communicator], own[own["communicator"] == communicator]
            mine = mine[np.argsort(mine["number"])]
            mine = mine[
                np.searchsorted(mine["number"], calls["number"][rows]).clip(max=len(mine) - 1)
            ]
            rows, before = rows[1:], mine[:-1]
            first_out[rows] = np.minimum(first_out[rows], before["ended"])
            rows, before = rows[late[rows]], before[late[rows]]
            late_in[rows], late_out[rows] = before["entered"], before["ended"]
    # On a slow link one rank leaves a call well after another, and is as late for the next.
    left_later = late_out - np.maximum(first_out, late_in)
    inherited: Records = np.maximum(in_other_calls, left_later).clip(0, arrivals.wait)
    return inherited


def _blocking_messages(calls: Records, trace: Trace) -> Records:
    """One rank's sends and receives, but for those that stayed open as it entered a collective."""
    collective = is_collective(calls, trace)
    entries = np.sort(calls["entered"][collective])
    messages = calls[~collective & (calls["outcome"] == DONE)]
    before, after = (np.searchsorted(entries, messages[end]) for end in ("entered", "ended"))
    blocking: Records = messages[before == after]
    return blocking


def in_messages(arrivals: Arrivals, trace: Trace) -> Records:
    """The part of each wait that the late rank spent in a send or a receive."""
    spent = np.zeros_like(arrivals.wait)
    for rank, own in trace.ranks.items():
        if len(messages := _blocking_messages(own.calls, trace)):
            late = arrivals.late_rank == rank
            arrived = arrivals.calls["entered"][late]
            spent[late] = _time_in(messages, arrived - arrivals.wait[late], arrived)
    return spent


def held_by_messages(
    arrivals: Arrivals, spent: Records, trace: Trace, span_us: float
) -> Iterator[str]:
    """Only a note, since in a pipeline such waits are by design."""
    totals_us = np.bincount(arrivals.late_rank, spent) / 1e3
    if totals_us[rank := int(totals_us.argmax())] < _NOTABLE_SHARE * span_us:
        return
    messages = _blocking_messages(trace.ranks[rank].calls, trace)
    partners, which = np.unique(messages[["communicator", "peer"]], return_inverse=True)
    longest = np.bincount(which, messages["ended"] - messages["entered"]).argmax()
    communicator, peer = partners[longest].tolist()
    members = trace.communicators.get(communicator, ())
    partner = f"rank {members[peer]}" if 0 <= peer < len(members) else "its peer"
    yield (
        f"collectives waited {duration(totals_us[rank])} in all for rank {rank} while it was in "
        f"sends and receives: unless this is a pipeline, look at {partner} or the link to it"
    )


def _time_in(calls: Records, starts: Records, ends: Records) -> Records:
    """How much of each interval one rank spent inside any of `calls`, which may overlap."""
    calls = calls[np.argsort(calls["entered"])]
    left = np.maximum.accumulate(calls["ended"])
    entered = np.maximum(calls["entered"], np.r_[calls["entered"][0], left[:-1]])
    inside = np.cumsum(left - entered)
    times = np.column_stack([entered, left]).ravel()
    totals = np.column_stack([inside - (left - entered), inside]).ravel()
    spent: Records = np.interp(ends, times, totals) - np.interp(starts, times, totals)
    return spent.astype(np.int64)
