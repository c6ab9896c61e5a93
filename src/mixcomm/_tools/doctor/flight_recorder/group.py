"""What a job's dumps say of one process group."""

from collections.abc import Iterable

from mixcomm._tools.doctor.blame import IN_FLIGHT_SECONDS, at
from mixcomm._tools.doctor.facts import StalledCall
from mixcomm._tools.doctor.flight_recorder.dump import Call, Dump, State
from mixcomm._tools.doctor.flight_recorder.job import Job
from mixcomm.errors import name_ranks

_WORLD, _NO_DESCRIPTION = "default_pg", "undefined"


def find_groups(job: Job) -> list["Group"]:
    calls: dict[str, dict[int, list[Call]]] = {}
    for rank, dump in job.dumps.items():
        for call in dump.calls:
            calls.setdefault(call.group, {}).setdefault(rank, []).append(call)
    return [Group(job, name, own) for name, own in calls.items()]


def in_flight(calls: Iterable[Call]) -> bool:
    """Whether the calls were so new when they were dumped that they may have finished since."""
    return all(
        call.state is not State.TIMED_OUT
        and call.waited_s is not None
        and call.waited_s < IN_FLIGHT_SECONDS
        for call in calls
    )


class Group:
    def __init__(self, job: Job, name: str, calls: dict[int, list[Call]]) -> None:
        self.job, self.name, self.calls = job, name, calls
        dumps = [job.dumps[rank] for rank in calls]
        listed = next(filter(None, (dump.members.get(name) for dump in dumps)), None)
        self._is_world = dumps[0].groups[name] == _WORLD
        if self._is_world:
            listed = list(range(job.size))
        self.is_listed = listed is not None
        """Gloo does not list a subgroup's members, so only those with calls are known."""
        self.members = list(dict.fromkeys([*(listed or ()), *calls]))
        if dumps[0].backends == {"gloo"}:
            self._retire_finished()

    def __str__(self) -> str:
        return _name(self.job.dumps[next(iter(self.calls))], self.name)

    def ends_evenly(self) -> bool:
        """Whether all the dumps end in the same collective, and it is over."""
        last = [calls[-1] for calls in self.calls.values()]
        is_over = any(call.state is not State.OPEN for call in last)
        return is_over and len({call.number for call in last}) == 1

    def timed_out_last(self) -> Call | None:
        """Its last call, if that seems to have timed out and no rank went on from it."""
        last = [calls[-1] for calls in self.calls.values()]
        if any(call.state is State.FINISHED for call in last):
            return None
        return next((call for call in last if call.state is State.TIMED_OUT), None)

    def possible_members(self) -> list[int]:
        """The other ranks that could belong to an unlisted group."""
        if self.is_listed:
            return []
        others = [rank for rank in range(self.job.size) if rank not in self.members]
        likely = [rank for rank in others if self._has_a_group_without_calls(rank)]
        if likely:
            return likely
        # The ranks of most jobs use equally many groups.
        usual = min(len(self.job.dumps[rank].groups) for rank in self.members)
        in_subgroups = [rank for rank in others if self._is_in_a_subgroup(rank)]
        fewer = [rank for rank in in_subgroups if len(self.job.dumps[rank].groups) < usual]
        if fewer or len(self.members) > 1:
            return fewer
        return (in_subgroups or others) if self.job.is_size_known else [self.job.size]

    def last_state(self, rank: int) -> str:
        """What became of a rank, as the rest of a sentence about it."""
        if (dump := self.job.dumps.get(rank)) is None:
            return "left no sound dump, so it may have crashed or been killed"
        if not dump.calls:
            return "has no call on record"
        call = dump.first_open() or dump.calls[-1]
        verb = "was still in" if call.state is State.OPEN else "last made"
        number = f"call {call.number}" if call.peer is None else "a call"
        return f"{verb} {number} of {_name(dump, call.group)} ({call}){at(call.site)}"

    def stall(
        self, name: str, waiting: dict[int, Call], absent: Iterable[int], doubt: str = ""
    ) -> StalledCall:
        stopped = (c for c in waiting.values() if c.state in (State.OPEN, State.TIMED_OUT))
        return StalledCall(
            name,
            sorted(waiting),
            max((call.waited_s or 0.0 for call in stopped), default=0.0),
            {rank: self.last_state(rank) for rank in absent},
            lost=[],
            error=None,
            sites={rank: call.site for rank, call in waiting.items()},
            doubt=doubt,
        )

    def _retire_finished(self) -> None:
        """Gloo retires a call a moment after it returns, so a dump may show it open still."""
        every = [call for calls in self.calls.values() for call in calls]
        finished = {call.number for call in every if call.state is State.FINISHED}
        for call in every:
            is_over_elsewhere = call.state is State.OPEN and call.number in finished
            if is_over_elsewhere and (call.needs_all or in_flight([call])):
                call.state = State.FINISHED

    def _is_in_a_subgroup(self, rank: int) -> bool:
        return len(self.job.dumps[rank].members.get("", ())) < self.job.size

    def _has_a_group_without_calls(self, rank: int) -> bool:
        if (dump := self.job.dumps.get(rank)) is None or dump.skips_a_group:
            return True
        return self._is_in_a_subgroup(rank) and set(dump.groups.values()) <= {_WORLD}


def _name(dump: Dump, group: str) -> str:
    if (description := dump.groups[group]) == _WORLD:
        return "the world"
    name = f"group {group if description == _NO_DESCRIPTION else description}"
    return f"{name} of {name_ranks(members)}" if (members := dump.members.get(group)) else name
