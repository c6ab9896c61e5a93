"""What a trace file holds besides calls: members, call sites, failures and samples."""

import json
import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mixcomm._tracing.records import CALL, READING, Clock, Records

_LONGEST_NOTE = 16 << 20  # The members of a million ranks take half of this.
_MOST_READINGS = 1 << 10

# Version 1 kept only the words of an error.
_CAUSE_IN_WORDS = {
    "mismatch": "^MismatchError",
    "timeout": "^CommTimeoutError",
    "died": r"\d died",
    "exited": r"\d exited",
    "aborted": r"\d aborted",
    "network": "a TCP stream",
    "library": "(mpi|gloo|nccl) failed on",
}
_RANKS_IN_WORDS = re.compile(r"ranks? (\d{1,9}(?:, \d{1,9})*) (?:died|exited|aborted|out of line)")


class Note(NamedTuple):
    topic: str
    """"change", "failure" or "closed"."""
    communicator: int
    time: int
    text: str


class Failure(NamedTuple):
    """The error that ended a communicator, as one rank saw it."""

    communicator: int
    time: int
    cause: str
    ranks: list[int]
    """The world ranks at fault."""
    sites: dict[int, str]
    """Where in the program ranks were, as far as the diagnosis learned."""
    error: str


class Site(NamedTuple):
    """A line of the user's program that made calls."""

    place: str = ""
    """"file:line"."""
    wrapper: str = ""
    """"ddp", "fsdp2" or "elastic", if one of them made the call for that line."""


class Link(NamedTuple):
    interface: str
    nic_GBps: float | None
    streams: int
    rdma_card: str | None


@dataclass
class Notes:
    """One rank's. Those that recur as time passes are thinned out, so that memory stays bounded."""

    version: int
    events: list[Note] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    members: dict[int, tuple[int, ...]] = field(default_factory=dict)
    sites: dict[int, Site] = field(default_factory=dict)
    link: Link | None = None
    first_time: int | None = None
    last_time: int = 0
    _readings: list[tuple[int, int, int]] = field(default_factory=list)
    _loads: list[tuple[int, int]] = field(default_factory=list)
    _unfinished: bytes = b""

    def read(self, records: Records) -> None:
        """Take the file's next note records. Raises `ValueError` if they are damaged."""
        text = records.view(np.uint8).reshape(-1, CALL.itemsize)[:, 1:].tobytes()
        *whole, self._unfinished = (self._unfinished + text).split(b"\0")
        if len(self._unfinished) > _LONGEST_NOTE:
            raise ValueError("a note has no end")
        for words in filter(None, whole):
            try:
                topic, communicator, at, rest = words.decode(errors="replace").split(" ", 3)
                self._add(Note(topic, int(communicator), int(np.int64(at)), rest))
            except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
                raise ValueError(f"a note is garbled: {words[:40]!r}") from None

    def _add(self, note: Note) -> None:
        if self.first_time is None:
            self.first_time = note.time
        self.last_time = max(self.last_time, note.time)
        match note.topic:
            case "members":
                self.members[note.communicator] = tuple(map(int, note.text.split()))
            case "clock":
                offset, round_trip = map(int, np.array(note.text.split(), np.int64))
                self._readings.append((note.time, offset, abs(round_trip)))
                if len(self._readings) > _MOST_READINGS:
                    self._readings = _thin_out(self._readings)
            case "load":
                _ran, waited = map(int, np.array(note.text.split(), np.int64))
                self._loads[1:] = [(note.time, waited)]  # The first and the latest.
            case "site":
                site = json.loads(note.text)
                place = f"{site['file']}:{site['line']}"
                self.sites[int(site["id"])] = Site(place, str(site["wrapper"]))
            case "link":
                link = json.loads(note.text)
                speed = float(link["nic_GBps"] or 0) or None
                card = str(link.get("rdma_card") or "") or None
                self.link = Link(str(link["interface"]), speed, int(link["streams"]), card)
            case "failure":
                self.failures.append(
                    _failure(note) if self.version > 1 else _failure_in_words(note)
                )
                self.events.append(note._replace(text=self.failures[-1].error))
            case "change" | "closed":
                self.events.append(note)

    def clock(self) -> Clock:
        return Clock(np.array(self._readings, READING))

    def starved_share(self) -> float | None:
        """The share of the run in which the rank's main thread waited for a core."""
        if len(self._loads) < 2:
            return None
        elapsed, waited = (last - first for first, last in zip(*self._loads, strict=True))
        return min(max(waited, 0) / max(elapsed, 1), 1)


def _thin_out(readings: list[tuple[int, int, int]]) -> list[tuple[int, int, int]]:
    """The quickest in each of equal spans of time, which leaves half of them at most."""
    first, span = readings[0][0], abs(readings[-1][0] - readings[0][0]) + 1
    slowest_first = sorted(readings, key=lambda reading: -reading[2])
    return sorted(
        {(r[0] - first) * (_MOST_READINGS // 2) // span: r for r in slowest_first}.values()
    )


def _failure(note: Note) -> Failure:
    fields = json.loads(note.text)
    ranks = list(map(int, fields["ranks"]))
    sites = {int(rank): str(place) for rank, place in fields["sites"].items()}
    cause, error = str(fields["cause"]), str(fields["error"])
    return Failure(note.communicator, note.time, cause, ranks, sites, error)


def _failure_in_words(note: Note) -> Failure:
    causes = (cause for cause, words in _CAUSE_IN_WORDS.items() if re.search(words, note.text))
    named = _RANKS_IN_WORDS.search(note.text)
    ranks = [int(rank) for rank in named[1].split(", ")] if named else []
    return Failure(note.communicator, note.time, next(causes, "other"), ranks, {}, note.text)
