"""Finds the calls of a trace that did not finish, and who is at fault."""

from dataclasses import replace

from mixcomm._tools.doctor.blame import root_causes
from mixcomm._tools.doctor.facts import StalledCall
from mixcomm._tools.doctor.stalls.collectives import stalled_collective
from mixcomm._tools.doctor.stalls.group import Group
from mixcomm._tools.doctor.stalls.transfers import Transfers
from mixcomm._tracing.notes import Failure
from mixcomm._tracing.trace import Trace
from mixcomm.errors import name_ranks


def find_stalls(trace: Trace) -> list[StalledCall]:
    """The root causes. The files are read again only if a call failed or did not finish."""
    replaced = trace.replaced()  # The job has got over whatever went wrong on these.
    groups = [Group(trace, each) for each in trace.communicators if each not in replaced]
    transfers = list(map(Transfers, groups))
    found = []
    for group, messages in zip(groups, transfers, strict=True):
        found += list(messages.mismatched()) or [*stalled_collective(group), *messages.awaited()]
    found = found or [stall for each in transfers for stall in each.left_open()]
    stalls = [stall for _, stall in sorted(found, key=lambda each: each[0])]
    return _outside_cause(trace, stalls) or root_causes(stalls) or _crash_between_calls(trace)


def first_failure(trace: Trace) -> Failure | None:
    """The earliest error that any rank noted, on a communicator that still counts."""
    replaced = trace.replaced()
    failures = (failure for own in trace.ranks.values() for failure in own.failures)
    counted = (failure for failure in failures if failure.communicator not in replaced)
    return min(counted, key=lambda failure: failure.time, default=None)


def _outside_cause(trace: Trace, stalls: list[StalledCall]) -> list[StalledCall]:
    """The records of calls cannot show a fault of the network or a lack of CPU. An error can."""
    failure = first_failure(trace)
    if not failure or failure.cause not in ("network", "starved"):
        return []
    first = stalls[0] if stalls else StalledCall("", [], 0, {}, [], None)
    stall = StalledCall(
        first.call, first.waiting, first.waited_s, {}, [], failure.error, sites=first.sites
    )
    if failure.cause == "network":
        return [replace(stall, network=failure.ranks)]
    return [replace(stall, starved=failure.ranks)]


def _crash_between_calls(trace: Trace) -> list[StalledCall]:
    if not (failure := first_failure(trace)):
        return []
    group = Group(trace, failure.communicator)
    gone, crash, doubt = group.gone, failure.cause, ""
    # A rank that raises closes in good order, and then its launcher kills the others.
    left = [rank for rank in group.ranks if group.has_closed(rank, before=failure.time)]
    if crash == "died" and 0 < len(left) <= len(group.ranks) / 2:
        doubt = f"Later {name_ranks(gone)} died, perhaps because the launcher ended the job."
        gone, crash = left, "exited"
    absent = {rank: group.last_state(rank) for rank in gone}
    return (
        [StalledCall("", [], 0, absent, [], failure.error, crash=crash, doubt=doubt)]
        if gone
        else []
    )
