"""Who is at fault for a recorded collective that differs by rank or did not finish."""

import re
from collections.abc import Iterator
from dataclasses import replace

from mixcomm._tools.doctor.blame import outside_majority
from mixcomm._tools.doctor.facts import StalledCall
from mixcomm._tools.doctor.flight_recorder.dump import Call, State
from mixcomm._tools.doctor.flight_recorder.group import Group, in_flight
from mixcomm.errors import name_ranks

_UNEVEN = re.compile(r"all_?to_?all|^gather$|^scatter$|_v$")

# Each rank's collectives, by their number.
_Calls = dict[int, dict[int, Call]]


def stalled_collective(group: Group) -> Iterator[tuple[float, StalledCall]]:
    """The group's first, since later ones only follow from it, and the time when it began."""
    calls = {
        rank: {call.number: call for call in group.calls.get(rank, ()) if call.peer is None}
        for rank in group.members
        if rank in group.job.dumps
    }
    if found := _mismatch(group, calls) or _hang(group, calls):
        yield found


def _mismatch(group: Group, calls: _Calls) -> tuple[float, StalledCall] | None:
    for number in sorted(set[int]().union(*calls.values())):
        made = {rank: own[number] for rank, own in calls.items() if number in own}
        if odd := outside_majority({rank: _signature(call) for rank, call in made.items()}):
            waiting = {r: call for r, call in made.items() if call.state is not State.FINISHED}
            # One wording for a side, although uneven calls and equal counts may differ in shape.
            words = {_signature(call): str(call) for call in made.values()}
            return min(call.created for call in made.values()), replace(
                group.stall(f"call {number} of {group}", waiting, ()),
                out_of_line=odd,
                made={rank: words[_signature(call)] for rank, call in made.items()},
                sites={rank: call.site for rank, call in made.items()},
            )
    return None


def _signature(call: Call) -> tuple[str, str, int]:
    """What must be equal on all ranks."""
    if uneven := _UNEVEN.search(call.op):
        return call.op[: uneven.end()], call.dtype, 0
    return call.op, call.dtype, call.count


def _hang(group: Group, calls: _Calls) -> tuple[float, StalledCall] | None:
    every = [call for own in calls.values() for call in own.values()]
    # All members entered this one, so a dump that ends before it was written too early to tell.
    passed = max(
        (call.number for call in every if call.needs_all and call.state is State.FINISHED),
        default=0,
    )
    last = {
        rank: max(own, default=0)
        for rank, own in calls.items()
        if own or not group.job.dumps[rank].wrapped
    }
    outdated = [rank for rank in last if last[rank] < passed]
    unfinished = {call.number for call in every if call.state is not State.FINISHED}
    for number in sorted(number for number in unfinished if number > passed):
        entered = {rank: own[number] for rank, own in calls.items() if number in own}
        waiting = {rank: call for rank, call in entered.items() if call.state is not State.FINISHED}
        name = f"call {number} of {group} ({next(iter(waiting.values()))})"
        if absent := [rank for rank in last if passed <= last[rank] < number]:
            stall = _with_absent(group, name, waiting, absent, outdated)
        elif _surely_stopped(entered):
            unseen = [rank for rank in group.members if rank not in last]
            stall = _without_absent(group, name, waiting, unseen, outdated)
        else:
            stall = None
        if stall:
            return min(call.created for call in waiting.values()), stall
    return None


def _surely_stopped(entered: dict[int, Call]) -> bool:
    states = {call.state for call in entered.values()}
    if State.TIMED_OUT in states:  # A rank that idles after a call looks like that too.
        return State.FINISHED not in states
    still_open = [call for call in entered.values() if call.state is State.OPEN]
    return bool(still_open) and not (State.LAST in states and in_flight(still_open))


def _with_absent(
    group: Group, name: str, waiting: dict[int, Call], absent: list[int], outdated: list[int]
) -> StalledCall | None:
    if all(call.state is State.LAST for call in waiting.values()):
        doubt = (
            "Gloo does not record whether a call failed, so this holds unless the job was sound "
            f"and the dump of {name_ranks(absent)} was only written earlier."
        )
        return None if outdated else group.stall(name, waiting, absent, doubt)
    if in_flight(waiting.values()) and all(group.name == _open_in(group, r) for r in absent):
        return None  # They are still in the call before.
    return group.stall(name, waiting, absent)


def _without_absent(
    group: Group, name: str, waiting: dict[int, Call], unseen: list[int], outdated: list[int]
) -> StalledCall | None:
    """No dump shows a rank that is missing from the call."""
    # The ranks that have just entered it may be the whole group, and the call over.
    may_be_whole = len(waiting) > 1 and in_flight(waiting.values())
    if suspects := unseen or ([] if may_be_whole else group.possible_members()):
        doubt = "That is inferred, since every other rank entered the call."
        if not group.is_listed:
            doubt = "That is inferred, since Gloo does not record the members of a subgroup."
        return group.stall(name, waiting, suspects, doubt)
    if in_flight(waiting.values()):
        return None
    if outdated:
        doubt = (
            "That is inferred, since its dump ends earlier and every other rank entered the call."
        )
        return group.stall(name, waiting, outdated, doubt)
    if any(call.state is not State.OPEN for call in waiting.values()):
        return None
    # NCCL records a call when it is queued, perhaps behind one that never ends.
    running = {r: call for r, call in waiting.items() if not _is_queued(group, r, call)}
    if running and (queued := [rank for rank in waiting if rank not in running]):
        return group.stall(name, running, queued)
    doubt = f"But a rank above {group.job.size - 1} may have left no dump, which Gloo cannot show."
    return group.stall(name, waiting, (), "" if group.job.is_size_known else doubt)


def _open_in(group: Group, rank: int) -> str | None:
    call = group.job.dumps[rank].first_open()
    return call.group if call else None


def _is_queued(group: Group, rank: int, call: Call) -> bool:
    first = group.job.dumps[rank].first_open() or call
    return (first.group, first.number, first.peer) != (call.group, call.number, None)
