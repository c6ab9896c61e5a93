"""Compares the same collective across ranks, to tell waiting from transfer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mixcomm._tracing.records import DONE, IS_CALL, Records, is_message, join


@dataclass(frozen=True)
class Arrivals:
    """Arrays with an element for each collective that all its ranks finished. Times are in ns."""

    calls: Records
    """As the last rank to arrive noted it, but with the largest `bytes` of any rank."""
    late_rank: Records
    """The world rank that arrived last."""
    wait: Records
    """The longest that a rank spent in the call before the last one arrived."""
    transfer: Records
    """From the last arrival until the last rank was done."""
    inherited: Records
    """The part of `wait` by which the late rank left the call before this one later."""

    def select(self, which: Records) -> "Arrivals":
        """By a mask, or by indices."""
        rows = np.flatnonzero(which) if which.dtype == bool else which
        return Arrivals(*(array.take(rows) for array in vars(self).values()))

    @staticmethod
    def join(parts: Sequence["Arrivals"]) -> "Arrivals":
        calls, *others = zip(*(vars(part).values() for part in parts), strict=True)
        return Arrivals(join(calls), *map(np.concatenate, others))

    def latest_rank(self) -> tuple[int | None, float]:
        """The rank that was waited for longest, and its share of all the waiting."""
        if not self.wait.any():
            return None, 0.0
        waits = np.bincount(self.late_rank, self.wait)
        return int(waits.argmax()), float(waits.max() / waits.sum())


def compare_arrivals(calls_of: Mapping[int, Records], op_names: Sequence[str]) -> Arrivals:
    """`calls_of` has each world rank's calls, on one clock. Sends and receives are left out."""
    collectives = {rank: own.compress(~is_message(own, op_names)) for rank, own in calls_of.items()}
    return match_calls(collectives)[0]


def match_calls(calls_of: Mapping[int, Records]) -> tuple[Arrivals, dict[int, Records]]:
    """Matches calls by communicator and number, and leaves them in that order.

    Also gives, for each record of each rank, the time until which it waited for another rank.
    """
    calls, lengths = join(calls_of.values()), [len(own) for own in calls_of.values()]
    ranks = np.repeat(np.array(list(calls_of), int), lengths)
    waited_until = calls["entered"].copy()
    of_each_rank = dict(zip(calls_of, np.split(waited_until, np.cumsum(lengths)), strict=False))
    usable = (calls["kind"] == IS_CALL) & (calls["outcome"] == DONE) & (calls["backend"] != 0)
    if not len(rows := np.flatnonzero(usable)):
        return Arrivals(calls[:0], rows, rows, rows, rows), of_each_rank

    communicator, number = calls["communicator"][rows], calls["number"][rows]
    order = np.lexsort((number, communicator))
    rows, communicator, number = rows[order], communicator[order], number[order]
    entered, ended = waited_until[rows], calls["ended"][rows]
    is_first = np.r_[True, (number[1:] != number[:-1]) | (communicator[1:] != communicator[:-1])]
    firsts = np.flatnonzero(is_first)
    present = np.diff(firsts, append=len(rows))

    last_in = np.maximum.reduceat(entered, firsts)
    is_last = entered == np.repeat(last_in, present)
    lasts = np.maximum.reduceat(np.arange(len(rows)) * is_last, firsts)
    latest = calls.take(rows[lasts])
    latest["bytes"] = np.maximum.reduceat(calls["bytes"][rows], firsts)
    complete = present == latest["ranks"]
    # A rank that only sends may have left before the last one came.
    wait = np.maximum.reduceat(np.minimum(ended, np.repeat(last_in, present)) - entered, firsts)
    transfer = np.maximum.reduceat(ended, firsts) - last_in

    # On a slow link one rank leaves a call well after another, and is as late for the next.
    # The sort was stable, so a rank has the same place in each call of a communicator.
    follows = complete[1:] & complete[:-1] & (np.diff(latest["communicator"]) == 0)
    before = np.where(np.r_[False, follows], lasts - present, -1)
    first_out = np.roll(np.minimum.reduceat(ended, firsts), 1)
    # An asynchronous call holds up only the calls that are queued behind it.
    since = np.where(calls["is_async"][rows[before]], last_in - wait, first_out)
    inherited = (ended[before] - np.maximum(since, entered[before])).clip(0, wait) * (before >= 0)

    waited_until[rows] = np.repeat((last_in - inherited) * complete, present).clip(entered, ended)
    arrivals = Arrivals(latest, ranks[rows[lasts]], wait, transfer, inherited)
    return arrivals.select(complete), of_each_rank
