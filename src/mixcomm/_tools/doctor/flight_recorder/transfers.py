"""Who is at fault for a recorded send or receive that did not finish. Gloo records none."""

from collections.abc import Iterator
from dataclasses import replace

from mixcomm._tools.doctor.facts import StalledCall
from mixcomm._tools.doctor.flight_recorder.dump import Call, State
from mixcomm._tools.doctor.flight_recorder.group import Group, in_flight

_OTHER_HALF = {"send": "recv", "recv": "send"}


def stalled_transfers(group: Group) -> Iterator[tuple[float, StalledCall]]:
    """Each rank's first whose other half is missing or differs, and the time when it began."""
    for rank in group.calls if group.is_listed else ():
        found = [(call, _explain(group, rank, call, peer)) for call, peer in _open(group, rank)]
        stalls = [(call.created, stall) for call, stall in found if stall]
        yield from sorted(stalls, key=lambda each: not each[1].blamed)[:1]


def _open(group: Group, rank: int) -> list[tuple[Call, int]]:
    """With their peers. A batch is open as a whole, so its longest-silent peer goes first."""

    def order(transfer: tuple[Call, int]) -> tuple[int, float]:
        call, peer = transfer
        halves = _between(group, peer, _OTHER_HALF[call.op], rank)
        return call.batch, halves[-1].created if halves else 0

    found = [
        (call, group.members[call.peer])
        for call in group.calls[rank]
        if call.state is State.OPEN and call.peer is not None and call.peer < len(group.members)
    ]
    return sorted(found, key=order)


def _explain(group: Group, rank: int, call: Call, peer: int) -> StalledCall | None:
    other = _OTHER_HALF[call.op]
    name = f"rank {rank}'s {call} {'to' if call.op == 'send' else 'from'} rank {peer}"
    missing = f"the {other} for {name}"
    if peer not in group.job.dumps:
        return group.stall(missing, {rank: call}, [peer], "That is inferred from the open call.")
    ours, theirs = _between(group, rank, call.op, peer), _between(group, peer, other, rank)
    if group.job.dumps[rank].wrapped or group.job.dumps[peer].wrapped:
        # The messages cannot be counted from the first, but the open ones still pair up.
        ours, theirs = ([c for c in each if c.state is State.OPEN] for each in (ours, theirs))
    if (index := ours.index(call)) >= len(theirs):
        return group.stall(missing, {rank: call}, [peer])
    half = theirs[index]
    if (half.dtype, half.count) != (call.dtype, call.count):
        stall = group.stall(f"the size or dtype of {name}", {rank: call, peer: half}, ())
        return replace(stall, out_of_line=stall.waiting, made={rank: str(call), peer: str(half)})
    if half.state is State.OPEN and not in_flight([call, half]):
        return group.stall(name, {rank: call, peer: half}, ())
    return None


def _between(group: Group, rank: int, op: str, peer: int) -> list[Call]:
    local = group.members.index(peer)
    return [call for call in group.calls.get(rank, ()) if (call.op, call.peer) == (op, local)]
