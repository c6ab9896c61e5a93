"""What a trace says of one communicator's ranks when their calls stop."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mixcomm._tools.bench.sizes import format_size
from mixcomm._tools.doctor.blame import IN_FLIGHT_SECONDS, at
from mixcomm._tools.doctor.facts import StalledCall
from mixcomm._tracing.rank_trace import RankTrace
from mixcomm._tracing.records import CALL, DONE, UNFINISHED, Records, is_message
from mixcomm._tracing.trace import Trace
from mixcomm.errors import name_ranks

# A rank that is alive writes to its trace about every 5 s.
_SILENT_NS = 12_000_000_000
_CRASHES = ("died", "exited", "aborted")
_TAIL = 1 << 14  # The records read at a time, from the end of a file backwards.


class Group:
    def __init__(self, trace: Trace, communicator: int) -> None:
        self.trace, self.communicator = trace, communicator
        self.members = trace.communicators.get(communicator, ())
        self.ranks = {rank: trace.ranks[rank] for rank in self.members if rank in trace.ranks}
        self.failures = {
            rank: failure
            for rank, own in self.ranks.items()
            for failure in own.failures
            if failure.communicator == communicator
        }
        self.failure = min(self.failures.values(), key=lambda each: each.time, default=None)
        self.is_mismatched = bool(self.failure and self.failure.cause == "mismatch")
        self.gone = self.failure.ranks if self.failure and self.failure.cause in _CRASHES else []
        """The ranks whose end failed the communicator. They may be another one's members."""

    def __str__(self) -> str:
        return f"the group of {name_ranks(self.members)}" if self.communicator else "the world"

    def incomplete(self, rank: int, collective: bool) -> Records:
        calls = self.ranks[rank].incomplete
        is_here = calls["communicator"] == self.communicator
        return calls.compress(is_here & (is_message(calls, self.trace.names["op"]) != collective))

    def stall(
        self, name: str, calls: dict[int, Records], absent: dict[int, str], lost: list[int]
    ) -> StalledCall:
        """`calls` has the call of each rank that waits or is lost."""
        waiting = [rank for rank in calls if rank not in lost] or lost
        waited_s = max(self._waited_ns(rank, calls[rank]) for rank in waiting) / 1e9
        failure = next(filter(None, map(self.failures.get, waiting)), self.failure)
        sites = {r: site for each in self.failures.values() for r, site in each.sites.items()}
        sites |= {r: site for r, call in calls.items() if (site := self.ranks[r].site(call))}
        error = failure.error if failure else None
        stall = StalledCall(name, waiting, waited_s, absent, lost, error, sites=sites)
        if self.failure and stall.blamed and set(stall.blamed) <= set(self._crashed(calls)):
            return replace(stall, crash=self.failure.cause)
        return stall

    def mismatch(
        self, name: str, calls: dict[int, Records], made: dict[int, str], odd: list[int]
    ) -> StalledCall:
        """`made` describes each rank's call."""
        sites = {rank: self.ranks[rank].site(call) for rank, call in calls.items()}
        return replace(self.stall(name, calls, {}, []), out_of_line=odd, made=made, sites=sites)

    def gone_early(self, calls: dict[int, Records]) -> list[int]:
        """The ranks that crashed before these calls had waited long."""
        if self.failure and self.failure.time - began(calls) < IN_FLIGHT_SECONDS * 1e9:
            return self.gone
        return []

    def not_just_busy(self, absent: set[int], calls: dict[int, Records]) -> list[int]:
        """Leave out the ranks that a crash overtook on their way to these calls."""
        untraced = set(self.members) - set(self.ranks)
        if at_fault := (absent | untraced).intersection(self._crashed(calls)):
            return sorted(at_fault)
        # A death inside the call looks like the kill of a job that hangs, unless they went on.
        overtaken = bool(self.gone_early(calls))
        return [rank for rank in sorted(absent) if not (overtaken and self.has_closed(rank))]

    def last_state(self, rank: int) -> str:
        """What became of a rank, as the rest of a sentence about it."""
        if (own := self.trace.ranks.get(rank)) is None:
            return "left no trace file"
        if len(own.incomplete):
            call = own.incomplete[0]
            group = Group(self.trace, int(call["communicator"]))
            return f"was in a call of {group} ({self.describe(call)}){at(own.site(call))}"
        last = "made no call"
        if len(done := latest(own, lambda c: (c["outcome"] == DONE) & (c["backend"] != 0))):
            last = f"finished {self.describe(done[-1])} last{at(own.site(done[-1]), ',')}"
        if self.failure and rank in self.gone:
            return f"{last}, and then {self.failure.cause}"
        if self.has_closed(rank):
            return f"{last}, and later closed the communicator or exited"
        if self.stopped_writing(rank):
            return f"{last}, and then died, was stopped or got no CPU"
        return f"{last}, and entered no other"

    def describe(self, call: Records) -> str:
        op, backend = (self.trace.names[field][call[field]] for field in ("op", "backend"))
        if call["bytes"] and not call["uneven"]:
            op += f" of {format_size(int(call['bytes']))}"
        return f"{op} with {backend}" if call["backend"] else op

    def has_closed(self, rank: int, before: float = math.inf) -> bool:
        return any(
            (note.topic, note.communicator) == ("closed", self.communicator) and note.time < before
            for note in self.trace.ranks[rank].notes
        )

    def stopped_writing(self, rank: int) -> bool:
        end = max(own.last_seen for own in self.trace.ranks.values())
        return end - self.trace.ranks[rank].last_seen > _SILENT_NS

    def _crashed(self, calls: dict[int, Records]) -> list[int]:
        """When a job that hangs is killed, one rank dies first too, but no other lives to close."""
        survived = any(self.has_closed(rank) for rank in self.ranks if rank not in self.gone)
        return self.gone if survived else self.gone_early(calls)

    def _waited_ns(self, rank: int, call: Records) -> int:
        until = self.ranks[rank].last_seen if call["outcome"] == UNFINISHED else call["ended"]
        return max(int(until - call["entered"]), 0)


def began(calls: dict[int, Records]) -> int:
    return min(int(call["entered"]) for call in calls.values())


def latest(own: RankTrace, wanted: Callable[[Records], Records]) -> Records:
    """The wanted calls in the last piece of the file that has any."""
    for start in reversed(range(0, own.length, _TAIL)):
        calls = next(own.chunks(_TAIL, start))
        if len(found := calls.compress(wanted(calls))):
            return found
    return np.empty(0, CALL)
