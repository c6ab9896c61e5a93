"""Blame attribution: the part of a rank's lateness that an earlier call caused."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mixcomm._tools.units import duration
from mixcomm._tracing.arrivals import Arrivals
from mixcomm._tracing.records import IS_CALL, Records, is_message

_NOTABLE_SHARE = 0.05  # Of the run.


class Attribution:
    def __init__(self, op_names: list[str]) -> None:
        self._ops = op_names
        self._held_ns = Counter[int]()
        """How long collectives waited for each rank while it was in sends and receives."""
        self._message_ns: dict[int, Counter[int]] = defaultdict(Counter)
        """How long each rank was in sends and receives, by peer."""

    def own_lateness(
        self, arrivals: Arrivals, records_of: dict[int, Records], waited_until: dict[int, Records]
    ) -> Arrivals:
        """With only that part of each wait in which the late rank did work of its own."""
        in_calls, in_messages = np.zeros((2, len(arrivals.wait)), np.int64)
        is_collective, last_in = ~is_message(arrivals.calls, self._ops), arrivals.calls["entered"]
        follows = np.r_[False, np.diff(arrivals.calls["communicator"]) == 0]
        last_met = np.where(follows, np.roll(last_in, 1), last_in - arrivals.wait)
        for rank, records in records_of.items():
            late = np.flatnonzero((arrivals.late_rank == rank) & is_collective)
            waits = last_in[late] - arrivals.wait[late], last_in[late]
            messages, entered, ended = (
                is_message(records, self._ops),
                records["entered"],
                records["ended"],
            )
            blocking = ~records["is_async"] & ~messages
            in_calls[late] = np.maximum(
                _time_in(entered[blocking], ended[blocking], *waits),
                # What it has waited in other groups since these ranks last met is not its fault.
                _time_in(entered[blocking], waited_until[rank][blocking], last_met[late], waits[1]),
            )
            if (messages := _blocking(records, messages)).any():
                in_messages[late] = _time_in(entered[messages], ended[messages], *waits)
                self._held_ns[rank] += int(in_messages[late].sum())
                peers, which = np.unique(records["peer"][messages], return_inverse=True)
                spent = np.bincount(which, (ended - entered)[messages])
                self._message_ns[rank].update(dict(zip(peers.tolist(), spent, strict=True)))
        wait = arrivals.wait - np.maximum(in_calls, arrivals.inherited) - in_messages
        return replace(arrivals, wait=wait.clip(0))

    def held_by_messages(self, span_us: float) -> Iterator[str]:
        """Only a note, since in a pipeline such waits are by design."""
        for rank, held_ns in self._held_ns.most_common(1):
            if held_ns / 1e3 >= _NOTABLE_SHARE * span_us:
                ((peer, _),) = self._message_ns[rank].most_common(1)
                partner = f"rank {peer}" if peer >= 0 else "its peer"
                yield (
                    f"collectives waited {duration(held_ns / 1e3)} in all for rank {rank} while it "
                    f"was in sends and receives: unless this is a pipeline, look at {partner} or "
                    "the link to it"
                )


def _blocking(records: Records, messages: Records) -> Records:
    """The messages, but for those that stayed open as their rank entered a collective."""
    if not messages.any():
        return messages
    entries = np.sort(records["entered"][~messages & (records["kind"] == IS_CALL)])
    before, after = (np.searchsorted(entries, records[end]) for end in ("entered", "ended"))
    blocking: Records = messages & (before == after)
    return blocking


def _time_in(entered: Records, ended: Records, starts: Records, ends: Records) -> Records:
    """How much of each interval one rank spent inside any of its calls, which may overlap."""
    if not (len(entered) and len(starts)):
        return np.zeros_like(starts)
    order = entered.argsort(kind="stable")
    left = np.maximum.accumulate(ended[order])
    entered = np.maximum(entered[order], np.r_[entered[order[0]], left[:-1]])
    inside = np.cumsum(left - entered)
    times = np.column_stack([entered, left]).ravel()
    totals = np.column_stack([inside - (left - entered), inside]).ravel()
    spent: Records = np.interp(ends, times, totals) - np.interp(starts, times, totals)
    return spent.astype(np.int64)
