"""Compares the same collective across ranks, to tell waiting from transfer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mixcomm._tracing.records import CALL, DONE, Records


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

    def select(self, which: Records) -> "Arrivals":
        return Arrivals(*(array[which] for array in vars(self).values()))

    def latest_rank(self) -> tuple[int | None, float]:
        """The rank that was waited for longest, and its share of all the waiting."""
        if not self.wait.any():
            return None, 0.0
        waits = np.bincount(self.late_rank, self.wait)
        return int(waits.argmax()), float(waits.max() / waits.sum())


def compare_arrivals(calls_of: Mapping[int, Records], op_names: Sequence[str]) -> Arrivals:
    """`calls_of` has each world rank's calls, on one clock. Each communicator's stay in order."""
    calls = np.concatenate([np.empty(0, CALL), *calls_of.values()])
    ranks = np.repeat(np.array(list(calls_of), int), [len(own) for own in calls_of.values()])
    transfers = [op_names.index("send"), op_names.index("recv")]
    usable = (calls["outcome"] == DONE) & (calls["backend"] != 0) & ~np.isin(calls["op"], transfers)
    calls, ranks = calls[usable], ranks[usable]
    if not len(calls):
        return Arrivals(calls, ranks, ranks, ranks)

    order = np.lexsort((calls["entered"], calls["number"], calls["communicator"]))
    calls, ranks = calls[order], ranks[order]
    names = calls[["communicator", "number"]]
    firsts = np.flatnonzero(np.r_[True, names[1:] != names[:-1]])
    present = np.diff(firsts, append=len(calls))
    lasts = firsts + present - 1

    latest = calls[lasts]
    latest["bytes"] = np.maximum.reduceat(calls["bytes"], firsts)
    # A rank that only sends may have left before the last one came.
    waited = np.minimum(calls["ended"], np.repeat(latest["entered"], present)) - calls["entered"]
    wait = np.maximum.reduceat(waited, firsts)
    transfer = np.maximum.reduceat(calls["ended"], firsts) - latest["entered"]
    return Arrivals(latest, ranks[lasts], wait, transfer).select(present == latest["ranks"])
