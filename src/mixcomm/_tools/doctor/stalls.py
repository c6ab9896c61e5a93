"""Finds the calls of a trace that did not finish, and who was missing from them."""

import re
from collections.abc import Iterator

import numpy as np

from mixcomm._tools.bench.sizes import format_size
from mixcomm._tools.doctor.facts import StalledCall
from mixcomm._tracing.records import DONE, FAILED, REJECTED, UNFINISHED, Records
from mixcomm._tracing.trace import Note, Trace
from mixcomm.errors import name_ranks

# A rank that is alive writes to its trace about every 5 s.
_SILENT_NS = 12_000_000_000
# A job that is running, or was stopped, has calls in flight that are merely not over yet.
_IN_FLIGHT_NS = 1_000_000_000
# How the runtime's errors name the ranks at fault.
_RANKS_AT_FAULT = re.compile(
    r"ranks? ([0-9]{1,9}(?:, [0-9]{1,9})*) (?:died|exited|aborted|out of line)"
)


def find_stalls(trace: Trace) -> list[StalledCall]:
    """Each communicator's first, in order of time: later ones may only follow from it."""
    found: list[tuple[int, StalledCall]] = []
    replaced = trace.replaced()  # The job has got over whatever went wrong on these.
    for communicator, members in trace.communicators.items():
        if communicator in replaced:
            continue
        traced = [rank for rank in members if rank in trace.ranks]
        calls_of = {rank: _calls_on(trace, rank, communicator) for rank in traced}
        found += _stalled_collective(trace, communicator, calls_of)
        found += _stalled_transfers(trace, communicator, calls_of)
    found = found or list(_unmatched_receives(trace))
    return [stall for _, stall in sorted(found, key=lambda each: each[0])]


def first_failure(trace: Trace, communicator: int | None = None) -> Note | None:
    """The earliest error that any rank noted, on this communicator or on any that still counts."""
    notes = (note for own in trace.ranks.values() for note in own.notes if note.topic == "failure")
    if communicator is None:
        replaced = trace.replaced()
        wanted = (note for note in notes if note.communicator not in replaced)
    else:
        wanted = (note for note in notes if note.communicator == communicator)
    return min(wanted, key=lambda note: note.time, default=None)


def is_collective(calls: Records, trace: Trace) -> Records:
    transfers = [trace.names["op"].index(op) for op in ("send", "recv")]
    return ~np.isin(calls["op"], transfers)


def _calls_on(trace: Trace, rank: int, communicator: int) -> Records:
    calls = trace.ranks[rank].calls
    own: Records = calls[calls["communicator"] == communicator]
    return own


def _incomplete(calls: Records) -> Records:
    incomplete: Records = calls[np.isin(calls["outcome"], [UNFINISHED, FAILED])]
    return incomplete


def _stalled_collective(
    trace: Trace, communicator: int, calls_of: dict[int, Records]
) -> Iterator[tuple[int, StalledCall]]:
    calls_of = {rank: own[is_collective(own, trace)] for rank, own in calls_of.items()}
    numbers = [int(n.min()) for own in calls_of.values() if len(n := _incomplete(own)["number"])]
    if not numbers:
        return
    found = {rank: own[own["number"] == min(numbers)] for rank, own in calls_of.items()}
    entries = {rank: own[0] for rank, own in found.items() if len(own)}
    waiting = {r: call for r, call in entries.items() if call["outcome"] in (UNFINISHED, FAILED)}
    since = min(int(call["entered"]) for call in waiting.values())
    # A rank that turns up once the others have given up was absent all the same.
    failed = [call for call in waiting.values() if call["outcome"] == FAILED]
    gave_up = min((max(call["entered"], call["ended"]) for call in failed), default=None)
    absent = {rank: _last_state(trace, rank, communicator) for rank in found if rank not in entries}
    for rank, call in entries.items():
        if call["outcome"] == REJECTED:
            absent[rank] = "had the call refused for a bad argument"
        elif gave_up is not None and call["entered"] > gave_up:
            absent[rank] = "came only after the others had given up"
            waiting.pop(rank, None)
    lost = [r for r, c in waiting.items() if c["outcome"] == UNFINISHED and gave_up is not None]
    lost += [r for r in waiting if r not in lost and _stopped_writing(trace, r)]
    failure = first_failure(trace, communicator)
    at_fault = _ranks_at_fault(_early_failure(trace, communicator, since))
    if at_fault and not set(at_fault) & set(trace.communicators[communicator]):
        return  # It only follows from an error on another communicator.
    for rank in _only_busy(trace, communicator, set(absent), at_fault):
        if rank not in entries or entries[rank]["outcome"] != REJECTED:
            del absent[rank]
    lost = [r for r in at_fault if r in waiting and waiting[r]["outcome"] == UNFINISHED] or lost
    waiting = {rank: call for rank, call in waiting.items() if rank not in lost} or waiting
    waited = max(_waited_ns(trace, rank, call) for rank, call in waiting.items())
    if absent or lost or gave_up is not None or waited >= _IN_FLIGHT_NS:
        kinds: dict[str, list[int]] = {}
        for rank, call in waiting.items():
            kinds.setdefault(_describe(trace, call), []).append(rank)
        what = " but ".join(
            kind + f" on {name_ranks(ranks)}" * (len(kinds) > 1) for kind, ranks in kinds.items()
        )
        call_name = f"call {min(numbers)} of {_group(trace, communicator)} ({what})"
        error = _error(trace, communicator, list(waiting))
        odd = _ranks_at_fault(failure) if _is_mismatch(failure) else None
        yield since, StalledCall(call_name, list(waiting), waited / 1e9, absent, lost, error, odd)


def _only_busy(trace: Trace, communicator: int, absent: set[int], at_fault: list[int]) -> set[int]:
    """Those of the absent ranks that an error overtook on their way to the call."""
    if _is_mismatch(first_failure(trace, communicator)):
        return absent
    if absent.intersection(at_fault):
        return absent.difference(at_fault)
    # A death inside the call looks like the kill of a job that hangs, unless the absent went on.
    return {rank for rank in absent if at_fault and _closed(trace, rank, communicator)}


def _stalled_transfers(
    trace: Trace, communicator: int, calls_of: dict[int, Records]
) -> Iterator[tuple[int, StalledCall]]:
    """Each rank's first send or receive whose other half was never posted, or in which it died."""
    members, ops = trace.communicators[communicator], trace.names["op"]
    for rank, own in calls_of.items():
        for call in _incomplete(own[~is_collective(own, trace)]):
            waited = _waited_ns(trace, rank, call)
            error = _error(trace, communicator, [rank])
            # Closing gives up a receive that was posted just in case, and that is no error.
            if not 0 <= call["peer"] < len(members) or (call["outcome"] == FAILED and not error):
                continue
            if (peer := members[call["peer"]]) not in calls_of:
                continue
            other = "recv" if ops[call["op"]] == "send" else "send"
            theirs = calls_of[peer]
            same = own[(own["op"] == call["op"]) & (own["peer"] == call["peer"])]
            halves = theirs[theirs["op"] == ops.index(other)]
            halves = halves[np.isin(halves["peer"], [members.index(rank), -1])]
            halves = halves[halves["tag"] == call["tag"]]
            since, name = int(call["entered"]), _describe_transfer(trace, rank, call)
            died = rank in _ranks_at_fault(_early_failure(trace, communicator, since))
            if died and call["outcome"] == UNFINISHED and _closed(trace, peer, communicator):
                error = _error(trace, communicator, [peer])
                yield since, StalledCall(name, [rank], waited / 1e9, {}, [rank], error)
                break
            if len(halves) < (same["tag"] == call["tag"]).sum():
                name, absent = (
                    f"the {other} for {name}",
                    {peer: _last_state(trace, peer, communicator)},
                )
                yield since, StalledCall(name, [rank], waited / 1e9, absent, [], error)
                break


def _unmatched_receives(trace: Trace) -> Iterator[tuple[int, StalledCall]]:
    """From any rank. Only a rank's last call counts, as one may be left open just in case."""
    for rank, own in trace.ranks.items():
        for call in _incomplete(own.calls[-1:]):
            communicator, waited = int(call["communicator"]), _waited_ns(trace, rank, call)
            error = _error(trace, communicator, [rank])
            from_any = trace.names["op"][call["op"]] == "recv" and call["peer"] < 0
            if from_any and (error or (call["outcome"] == UNFINISHED and waited >= _IN_FLIGHT_NS)):
                peers = set(trace.communicators.get(communicator, ())) & set(trace.ranks) - {rank}
                absent = {peer: _last_state(trace, peer, communicator) for peer in peers}
                name = f"a send for {_describe_transfer(trace, rank, call)}"
                yield (
                    int(call["entered"]),
                    StalledCall(name, [rank], waited / 1e9, absent, [], error),
                )


def _early_failure(trace: Trace, communicator: int, since: int) -> Note | None:
    """An error that came before anybody had waited long, when an absent rank may just be busy."""
    failure = first_failure(trace, communicator)
    return failure if failure and failure.time - since < _IN_FLIGHT_NS else None


def _ranks_at_fault(failure: Note | None) -> list[int]:
    named = _RANKS_AT_FAULT.search(failure.text) if failure else None
    return [int(rank) for rank in named[1].split(", ")] if named else []


def _is_mismatch(failure: Note | None) -> bool:
    return failure is not None and failure.text.startswith("MismatchError")


def _closed(trace: Trace, rank: int, communicator: int) -> bool:
    notes = trace.ranks[rank].notes
    return any((note.topic, note.communicator) == ("closed", communicator) for note in notes)


def _waited_ns(trace: Trace, rank: int, call: Records) -> int:
    until = call["ended"] if call["outcome"] == FAILED else trace.ranks[rank].last_seen
    return max(int(until - call["entered"]), 0)


def _stopped_writing(trace: Trace, rank: int) -> bool:
    end = max(own.last_seen for own in trace.ranks.values())
    return end - trace.ranks[rank].last_seen > _SILENT_NS


def _last_state(trace: Trace, rank: int, communicator: int) -> str:
    own = trace.ranks[rank]
    if len(elsewhere := _incomplete(own.calls)):
        call = elsewhere[0]
        return f"was in {_describe(trace, call)} of {_group(trace, int(call['communicator']))}"
    done = own.calls[(own.calls["outcome"] == DONE) & (own.calls["backend"] != 0)]
    last = f"finished {_describe(trace, done[-1])} last" if len(done) else "made no call"
    if _closed(trace, rank, communicator):
        return f"{last}, and later closed the communicator or exited"
    if _stopped_writing(trace, rank) or rank in _ranks_at_fault(first_failure(trace, communicator)):
        return f"{last}, and then died or froze"
    return f"{last}, and entered no other"


def _describe(trace: Trace, call: Records) -> str:
    op, backend = (trace.names[field][call[field]] for field in ("op", "backend"))
    size = f" of {format_size(int(call['bytes']))}" if call["bytes"] and not call["uneven"] else ""
    return f"{op}{size} with {backend}" if call["backend"] else op


def _describe_transfer(trace: Trace, rank: int, call: Records) -> str:
    return f"rank {rank}'s {_describe(trace, call)}, tag {call['tag']}"


def _group(trace: Trace, communicator: int) -> str:
    members = trace.communicators.get(communicator, ())
    return f"the group of {name_ranks(members)}" if communicator else "the world"


def _error(trace: Trace, communicator: int, ranks: list[int]) -> str | None:
    notes = (note for rank in ranks for note in trace.ranks[rank].notes)
    return next(
        (n.text for n in notes if (n.topic, n.communicator) == ("failure", communicator)), None
    )
