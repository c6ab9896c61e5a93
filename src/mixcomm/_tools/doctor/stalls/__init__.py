"""Finds the calls of a trace that did not finish, and who is at fault."""

from mixcomm._tools.doctor.blame import root_causes
from mixcomm._tools.doctor.facts import StalledCall
from mixcomm._tools.doctor.stalls.collectives import stalled_collective
from mixcomm._tools.doctor.stalls.group import Group
from mixcomm._tools.doctor.stalls.transfers import Transfers
from mixcomm._tracing.notes import Failure
from mixcomm._tracing.trace import Trace


def find_stalls(trace: Trace) -> list[StalledCall]:
    """The root causes. The files are read again only if a call failed or did not finish."""
    replaced = trace.replaced()  # The job has got over whatever went wrong on these.
    groups = [Group(trace, each) for each in trace.communicators if each not in replaced]
    transfers = list(map(Transfers, groups))
    found = [stall for group in groups for stall in stalled_collective(group)]
    found += [stall for each in transfers for stall in each.awaited()]
    found = found or [stall for each in transfers for stall in each.left_open()]
    stalls = root_causes([stall for _, stall in sorted(found, key=lambda each: each[0])])
    if not stalls and (failure := first_failure(trace)):
        group = Group(trace, failure.communicator)
        if absent := {rank: group.last_state(rank) for rank in group.gone}:
            return [StalledCall("", [], 0.0, absent, [], failure.error, crash=failure.cause)]
    return stalls


def first_failure(trace: Trace) -> Failure | None:
    """The earliest error that any rank noted, on a communicator that still counts."""
    replaced = trace.replaced()
    failures = (failure for own in trace.ranks.values() for failure in own.failures)
    counted = (failure for failure in failures if failure.communicator not in replaced)
    return min(counted, key=lambda failure: failure.time, default=None)
