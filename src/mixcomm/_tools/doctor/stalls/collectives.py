"""Who is at fault for a traced collective that did not finish."""

from collections.abc import Callable, Iterator

from mixcomm._tools.doctor.blame import IN_FLIGHT_SECONDS, outside_majority
from mixcomm._tools.doctor.facts import StalledCall
from mixcomm._tools.doctor.stalls.group import Group, began, latest
from mixcomm._tracing.records import FAILED, REJECTED, UNFINISHED, Records, is_message

_LOOK_BACK = 8  # Calls. Each costs a read of the end of every file.


def stalled_collective(group: Group) -> Iterator[tuple[int, StalledCall]]:
    """The group's first, since later ones only follow from it, and the time when it began."""
    numbers = [n for rank in group.ranks for n in group.incomplete(rank, collective=True)["number"]]
    if not numbers:
        return
    number = int(min(numbers))
    calls = _calls_numbered(group, number)
    waiting = {r: call for r, call in calls.items() if call["outcome"] in (UNFINISHED, FAILED)}
    if not waiting:
        return  # The job is running, and the call has finished since its file was opened.
    if (gone := group.gone_early(waiting)) and set(gone).isdisjoint(group.members):
        return  # It only follows from an error on another communicator.
    if group.is_mismatched and (first := _first_to_differ(group, number)) < number:
        number, calls = first, _calls_numbered(group, first)
    stall = _mismatch(group, number, calls) or _absence(group, number, calls, waiting)
    if stall.blamed or stall.error or stall.waited_s >= IN_FLIGHT_SECONDS:
        yield began(waiting), stall


def _calls_numbered(group: Group, number: int) -> dict[int, Records]:
    def is_up_to_it(calls: Records) -> Records:
        is_here = (calls["communicator"] == group.communicator) & (calls["number"] <= number)
        found: Records = is_here & ~is_message(calls, group.trace.names["op"])
        return found

    latest_of = {rank: latest(own, is_up_to_it) for rank, own in group.ranks.items()}
    return {r: call for r, calls in latest_of.items() for call in calls[calls["number"] == number]}


def _mismatch(group: Group, number: int, calls: dict[int, Records]) -> StalledCall | None:
    made = _tell_apart(group, calls)
    odd = [rank for rank, call in calls.items() if call["outcome"] == REJECTED]
    if group.failure and group.is_mismatched:
        odd = odd or group.failure.ranks or outside_majority(made) or list(calls)
    odd = odd or outside_majority(made)
    return group.mismatch(f"call {number} of {group}", calls, made, odd) if odd else None


def _first_to_differ(group: Group, number: int) -> int:
    """Ranks that only send return at once, and so fail later than the call that differs."""
    recent = range(max(number - _LOOK_BACK, 0), number)
    made = {each: _tell_apart(group, _calls_numbered(group, each)) for each in recent}
    return next((each for each in recent if outside_majority(made[each])), number)


def _tell_apart(group: Group, calls: dict[int, Records]) -> dict[int, str]:
    """Describe each rank's call, with as many of its arguments as it takes to show a difference."""
    names = group.trace.names
    made = {rank: group.describe(call) for rank, call in calls.items()}
    arguments: dict[str, Callable[[Records], object]] = {
        "in {}": lambda call: names["dtype"][call["dtype"]],
        "and op={}": lambda call: names["reduction"][call["reduction"]],
        "and root {}": lambda call: call["peer"],
        "({:,} bytes)": lambda call: 0 if call["uneven"] else call["bytes"],
    }
    for rank, call in calls.items():
        if call["outcome"] == REJECTED:
            made[rank] += " with a bad argument"
    for words, argument in arguments.items():
        if len(set(made.values())) == 1 and len(set(map(argument, calls.values()))) > 1:
            made = {r: f"{made[r]} {words.format(argument(call))}" for r, call in calls.items()}
    return made


def _absence(
    group: Group, number: int, calls: dict[int, Records], waiting: dict[int, Records]
) -> StalledCall:
    failed = [int(call["ended"]) for call in waiting.values() if call["outcome"] == FAILED]
    # A rank that turns up once the others have given up was absent all the same.
    late = {rank for rank, call in calls.items() if failed and call["entered"] > min(failed)}
    waiting = {rank: call for rank, call in waiting.items() if rank not in late} or waiting
    absent = {
        rank: "came only after the others had given up" if rank in late else group.last_state(rank)
        for rank in group.not_just_busy(set(group.ranks) - set(calls) | late, waiting)
    }
    inside = [rank for rank, call in waiting.items() if call["outcome"] == UNFINISHED]
    lost = [rank for rank in inside if rank in group.gone]
    lost = lost or [rank for rank in inside if failed or group.stopped_writing(rank)]
    name = f"call {number} of {group} ({group.describe(next(iter(waiting.values())))})"
    return group.stall(name, waiting, absent, lost)
