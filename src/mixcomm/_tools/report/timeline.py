"""Merges the ranks' traces into one file in Chrome's trace format, which Perfetto opens."""

import heapq
import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, TextIO

from mixcomm._tools.report.text import count, duration, plain, some
from mixcomm._tracing.header import NAMED_FIELDS
from mixcomm._tracing.rank_trace import RankTrace
from mixcomm._tracing.records import DONE, FAILED, REJECTED, UNFINISHED
from mixcomm._tracing.trace import Trace

_MARKS = {DONE: "", UNFINISHED: " (unfinished)", FAILED: " (failed)", REJECTED: " (rejected)"}
_MESSAGES = ("send", "recv")
_REDUCING = ("all_reduce", "reduce", "reduce_scatter")
_OWN_TRACKS = 16  # Further communicators share tracks.
_MOST_DAMAGE = 3


def write_timeline(trace: Trace, file: TextIO) -> None:
    """A process for each rank, in microseconds from the first event on rank 0's clock."""
    origin = min((own.first_seen for own in trace.ranks.values() if own.length), default=0)
    file.write('{"displayTimeUnit":"ns","traceEvents":[')
    separator = "\n"
    for rank in trace.ranks:
        for event in _RankEvents(trace, rank, origin):
            file.write(separator + event)
            separator = ",\n"
    file.write("\n]}\n")


def summarise(trace: Trace) -> Iterator[str]:
    ranks = trace.ranks
    calls = sum(own.count for own in ranks.values())
    yield f"Run {plain(trace.run)}: {count(calls, 'call')} on {count(len(ranks), 'rank')}."
    if errors := [own.clock_error for own in ranks.values() if own.clock_error]:
        yield f"Clocks are aligned to within {duration(max(errors) / 1e3)}."
    if unaligned := [rank for rank, own in ranks.items() if rank and own.clock_error is None]:
        yield f"Ranks whose clocks were never compared with rank 0's: {some(unaligned)}."
    if (missing := trace.size - len(ranks)) > 0:
        first = [rank for rank in range(min(trace.size, len(ranks) + 6)) if rank not in ranks][:6]
        more = f" and {missing - len(first)} more" * (missing > len(first))
        yield f"Ranks with no file here: {some(first)}{more}."
    yield from (f"Left out: {plain(damage, 400)}." for damage in trace.damage[:_MOST_DAMAGE])
    if stuck := [rank for rank, own in ranks.items() if UNFINISHED in own.incomplete["outcome"]]:
        yield f"Ranks with unfinished calls: {some(stuck)}. `mixcomm doctor` says why."
    if trace.other_runs:
        yield f"The directory has {count(len(trace.other_runs), 'other run')}; name a file of one."


class _Tracks:
    """Slices on one track must nest, so a call that overlaps another gets a further track."""

    def __init__(self) -> None:
        self.idle: list[int] = []
        self.busy: list[tuple[float, int]] = []  # With the time at which each is free again.

    def take(self, start: int) -> int | None:
        while self.busy and self.busy[0][0] <= start:
            heapq.heappush(self.idle, heapq.heappop(self.busy)[1])
        return heapq.heappop(self.idle) if self.idle else None

    def occupy(self, track: int, until: float) -> None:
        heapq.heappush(self.busy, (until, track))


class _RankEvents:
    def __init__(self, trace: Trace, rank: int, origin: int) -> None:
        self._trace, self._rank, self._origin = trace, rank, origin
        self._own: RankTrace = trace.ranks[rank]
        self._pid = rank + 1  # Perfetto keeps 0 for the kernel.
        self._names = {
            field: [plain(name) for name in trace.names[field]] for field in NAMED_FIELDS
        }
        self._numbers = {key: at for at, key in enumerate(dict.fromkeys([0, *trace.communicators]))}
        self._track_names: list[str] = []
        self._tracks: dict[tuple[int, bool], _Tracks] = defaultdict(_Tracks)
        self._kinds: dict[tuple[int, ...], tuple[str, str, bool]] = {}

    def __iter__(self) -> Iterator[str]:
        own = self._own
        name = f"rank {self._rank} on {plain(own.header.host)}"
        yield self._event("M", "process_name", args={"name": name})
        yield self._event("M", "process_sort_index", args={"sort_index": self._rank})
        for calls in own.chunks():
            yield from map(self._call, calls.take(calls["entered"].argsort(kind="stable")).tolist())
        for track, track_name in enumerate(self._track_names):
            yield self._event("M", "thread_name", tid=self._tid(track), args={"name": track_name})
        for note in own.notes:
            details = {"communicator": self._numbers.get(note.communicator)}
            key = "members" if note.topic == "change" else "error"
            text = {key: plain(note.text, 2000)} if note.text else {}
            yield self._instant(note.topic, note.time, details | text)
        if own.length:
            yield self._instant("last seen", own.last_seen, {})

    def _call(self, call: tuple[Any, ...]) -> str:
        _, outcome, op, backend, dtype, reduction, _, _, number, *rest = call
        _, communicator, size, entered, ended, peer, tag, site, codec, _, _ = rest
        key = (outcome, op, backend, dtype, reduction, codec, site, communicator, peer)
        head, details, is_message = self._kinds.get(key) or self._describe(key)
        group = (min(self._numbers.get(communicator, _OWN_TRACKS), _OWN_TRACKS), is_message)
        tracks = self._tracks[group]
        if (track := tracks.take(entered)) is None:
            track = self._add_track(group, further=len(tracks.busy))
        if outcome == UNFINISHED:  # A slice that begins and never ends.
            tracks.occupy(track, float("inf"))
            span = '"ph":"B"'
        else:
            tracks.occupy(track, max(ended, entered + 1))
            span = f'"ph":"X","dur":{max(ended - entered, 0) / 1e3:.3f}'
        which = f'"tag":{tag}' if is_message else f'"call":{number}'
        return (
            f'{{{head},{span},"ts":{(entered - self._origin) / 1e3:.3f},"tid":{self._tid(track)},'
            f'"args":{{"bytes":{size},{which},{details}}}}}'
        )

    def _describe(self, key: tuple[int, ...]) -> tuple[str, str, bool]:
        """What all calls of one kind share, as JSON, since there may be millions of them."""
        outcome, *indices, site, communicator, peer = key
        details: dict[str, Any] = {
            field: names[index]
            for (field, names), index in zip(self._names.items(), indices, strict=True)
        }
        op = details.pop("op")
        if op not in _REDUCING:
            del details["reduction"]
        if op == "barrier":
            del details["dtype"]
        if not details["codec"]:
            del details["codec"]
        if site in self._own.sites:
            details["source"] = plain(self._own.sites[site].place, 400)
        details["communicator"] = self._numbers.get(communicator)
        members = self._trace.communicators.get(communicator, ())
        if 0 <= peer < len(members):
            details["peer" if op in _MESSAGES else "root"] = members[peer]
        head = {"name": op + _MARKS.get(outcome, ""), "pid": self._pid}
        self._kinds[key] = _json(head)[1:-1], _json(details)[1:-1], op in _MESSAGES
        return self._kinds[key]

    def _add_track(self, group: tuple[int, bool], further: int) -> int:
        number, is_message = group
        owner = "world" if number == 0 else "other communicators"
        if 0 < number < _OWN_TRACKS:
            members = self._trace.communicators[list(self._numbers)[number]]
            owner = f"communicator {number} (ranks {some(members, 4)})"
        name = f"{owner}: {'messages' if is_message else 'collectives'}"
        self._track_names.append(f"{name} +{further}" if further else name)
        return len(self._track_names) - 1

    def _tid(self, track: int) -> int:
        """Distinct from every pid, and from the other ranks' tracks."""
        return (track + 1) * self._trace.size + self._pid

    def _instant(self, name: str, time: int, details: dict[str, Any]) -> str:
        return self._event("i", name, s="p", ts=(time - self._origin) / 1e3, args=details)

    def _event(self, phase: str, name: str, **more: Any) -> str:
        return _json({"name": name, "ph": phase, "pid": self._pid} | more)


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
