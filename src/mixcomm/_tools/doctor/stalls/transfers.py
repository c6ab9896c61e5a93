"""Who is at fault for a traced send or receive that did not finish."""

from collections import Counter
from collections.abc import Iterator
from functools import cache

import numpy as np

from mixcomm._tools.doctor.blame import IN_FLIGHT_SECONDS
from mixcomm._tools.doctor.facts import StalledCall
from mixcomm._tools.doctor.stalls.group import Group, latest
from mixcomm._tracing.records import UNFINISHED, Records

_ANY_PEER = -1
_OTHER_HALF = {"send": "recv", "recv": "send"}


class Transfers:
    """A group's open sends and receives. Each stall comes with the time when it began."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._open = {rank: group.incomplete(rank, collective=False) for rank in group.ranks}
        # Closing gives up a receive that was posted just in case, and that is no error.
        for rank, calls in self._open.items():
            if rank not in group.failures:
                self._open[rank] = calls.compress(calls["outcome"] == UNFINISHED)
        self._posted = cache(self._count_posted)

    def mismatched(self) -> Iterator[tuple[int, StalledCall]]:
        """The receive that failed over the size or dtype of its message, if one did."""
        group = self._group
        for rank, calls in self._open.items() if group.is_mismatched else ():
            for recv in calls[calls["op"] == group.trace.names["op"].index("recv")][:1]:
                for sender, send in self._latest_sends(rank, recv):
                    if (send["bytes"], send["dtype"]) != (recv["bytes"], recv["dtype"]):
                        pair = {sender: send, rank: recv}
                        dtypes = group.trace.names["dtype"]
                        made = {
                            r: f"{group.describe(call)} in {dtypes[call['dtype']]}"
                            for r, call in pair.items()
                        }
                        name = f"the size or dtype of {self._name(rank, recv)}"
                        yield int(recv["entered"]), group.mismatch(name, pair, made, list(pair))
                        return

    def awaited(self) -> Iterator[tuple[int, StalledCall]]:
        """Each rank's first whose other half was never posted, or in which the rank died."""
        for rank, calls in self._open.items():
            is_waiting = self._group.ranks[rank].open_wait is not None
            for call in calls[calls["peer"] != _ANY_PEER]:
                is_awaited = is_waiting or not call["is_async"] or call["outcome"] != UNFINISHED
                if is_awaited and (stall := self._with_peer(rank, call)):
                    yield int(call["entered"]), stall
                    break

    def left_open(self) -> Iterator[tuple[int, StalledCall]]:
        """Of the others only a rank's last call counts, as one may be posted just in case."""
        for rank, calls in self._open.items():
            last = self._group.ranks[rank].last_call
            if last is not None and last["entered"] in calls["entered"]:
                explain = self._with_anyone if last["peer"] == _ANY_PEER else self._with_peer
                if stall := explain(rank, last):
                    yield int(last["entered"]), stall

    def _with_anyone(self, rank: int, call: Records) -> StalledCall | None:
        group = self._group
        peers = group.not_just_busy(set(group.ranks) - {rank}, {rank: call})
        absent = {peer: group.last_state(peer) for peer in peers}
        stall = group.stall(f"a send for {self._name(rank, call)}", {rank: call}, absent, [])
        return stall if absent and (stall.error or stall.waited_s >= IN_FLIGHT_SECONDS) else None

    def _with_peer(self, rank: int, call: Records) -> StalledCall | None:
        group, name = self._group, self._name(rank, call)
        if not 0 <= call["peer"] < len(group.members):
            return None
        if (peer := group.members[call["peer"]]) not in group.ranks:
            return None
        if group.gone_early({rank: call}) and peer not in group.gone and group.has_closed(peer):
            # The peer was only busy when a crash overtook it.
            died_here = rank in group.gone and call["outcome"] == UNFINISHED
            return group.stall(name, {rank: call}, {}, [rank]) if died_here else None
        op, tag = group.trace.names["op"][call["op"]], int(call["tag"])
        other, theirs = _OTHER_HALF[op], self._posted(peer)
        halves = theirs[other, group.members.index(rank), tag] + theirs[other, _ANY_PEER, tag]
        if halves >= self._posted(rank)[op, int(call["peer"]), tag]:
            return None
        absent = {peer: group.last_state(peer)}
        return group.stall(f"the {other} for {name}", {rank: call}, absent, [])

    def _latest_sends(self, rank: int, recv: Records) -> Iterator[tuple[int, Records]]:
        """From each rank that the receive accepts."""
        group = self._group

        def is_for_it(calls: Records) -> Records:
            found: Records = (
                (calls["communicator"] == group.communicator)
                & (calls["op"] == group.trace.names["op"].index("send"))
                & (calls["peer"] == group.members.index(rank))
                & (calls["tag"] == recv["tag"])
            )
            return found

        for sender, own in group.ranks.items():
            if recv["peer"] in (_ANY_PEER, group.members.index(sender)):
                yield from ((sender, send) for send in latest(own, is_for_it)[-1:])

    def _name(self, rank: int, call: Records) -> str:
        return f"rank {rank}'s {self._group.describe(call)}, tag {call['tag']}"

    def _count_posted(self, rank: int) -> Counter[tuple[str, int, int]]:
        """By op, peer and tag. Only the tags of open calls, since each message may have its own."""
        group = self._group
        tags = np.unique(np.concatenate([calls["tag"] for calls in self._open.values()]))
        posted = Counter[tuple[str, int, int]]()
        for calls in group.ranks[rank].chunks():
            wanted = (calls["communicator"] == group.communicator) & np.isin(calls["tag"], tags)
            for op in _OTHER_HALF:
                alike = wanted & (calls["op"] == group.trace.names["op"].index(op))
                # One number for the pair, since NumPy is slow to count rows.
                pairs = calls["tag"][alike].astype(np.int64) << 32 | calls["peer"][alike] + 1
                for pair, count in zip(*np.unique(pairs, return_counts=True), strict=True):
                    tag, peer = divmod(int(pair), 1 << 32)
                    posted[op, peer - 1, tag] += int(count)
        return posted
