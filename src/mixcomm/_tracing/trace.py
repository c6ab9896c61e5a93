"""Trace files: starting one, and reading those of a run. See docs/troubleshooting.md."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from mixcomm._tracing.records import CALL, FORMAT, IS_CALL, IS_NOTE, READING, Clock, Records

VERSION = 1

_FILE_NAME = re.compile(r"(?P<run>.+)\.rank[0-9]+\.trace")
_RANKS = re.compile(r"[0-9 ]+")
_LONGEST_HEADER = _MOST_RANKS = 1 << 20
_NAMED_FIELDS = ("op", "backend", "dtype", "reduction")


class Note(NamedTuple):
    topic: str
    """"members", "change", "failure", "closed" or "clock"."""
    communicator: int
    time: int
    text: str


@dataclass(frozen=True)
class RankTrace:
    """Times are nanoseconds on world rank 0's clock."""

    header: dict[str, Any]
    calls: Records
    """`records.CALL`, in the order entered. `peer` is a rank within the call's communicator."""
    notes: list[Note]
    clock_error: int | None
    last_seen: int
    """A rank that is alive notes the time every few seconds, even within a call."""


@dataclass(frozen=True)
class Trace:
    run: str
    size: int
    ranks: dict[int, RankTrace]
    """By world rank. A rank whose file is not in the directory is missing."""
    communicators: dict[int, tuple[int, ...]]
    """The world ranks of each. The world is 0."""
    names: dict[str, list[str]]
    """What the numbers in the calls' op, backend, dtype and reduction stand for."""
    other_runs: list[str]
    """The directory's other runs."""

    def changes(self) -> list[Note]:
        """One note for each change of members, in order. Its communicator is the new one."""
        notes = [
            note for own in self.ranks.values() for note in own.notes if note.topic == "change"
        ]
        notes.sort(key=lambda note: note.time)
        return list({note.communicator: note for note in notes}.values())

    def replaced(self) -> set[int]:
        """The communicators that some rank had closed by its last change of members."""
        found: set[int] = set()
        for own in self.ranks.values():
            last = max((note.time for note in own.notes if note.topic == "change"), default=None)
            closed = (note for note in own.notes if note.topic == "closed")
            found |= {note.communicator for note in closed if last is not None and note.time < last}
        return found


def read_trace(path: str | os.PathLike[str]) -> Trace:
    """Read a directory's latest run, or the run of one file. Raises `ValueError` for bad input."""
    path = Path(path)
    try:
        runs = _find_runs(path if path.is_dir() else path.parent)
        if not path.is_dir():
            chosen = _peek(path)["run"]
            runs.setdefault(chosen, [path])
        elif runs:
            chosen = max(runs, key=lambda run: _peek(runs[run][0])["started"])
        else:
            raise ValueError(
                f"{path} holds no RUN.rankN.trace files: MIXCOMM_TRACE=DIR writes them"
            )
        traces = sorted(map(_read_rank, runs.pop(chosen)), key=lambda own: own.header["rank"])
    except OSError as error:
        raise ValueError(f"cannot read {error.filename or path}: {error.strerror}") from None
    first = traces[0].header
    members = {
        note.communicator: tuple(map(int, note.text.split()))
        for own in traces
        for note in own.notes
        if note.topic == "members"
    }
    ranks = {own.header["rank"]: own for own in traces}
    size = max(own.header["size"] for own in traces)  # An elastic job gains world ranks.
    return Trace(chosen, size, ranks, members, first["names"], list(runs))


def _find_runs(directory: Path) -> dict[str, list[Path]]:
    """An empty file is that of a rank that was killed as it made it."""
    runs: dict[str, list[Path]] = {}
    for file in sorted(directory.iterdir()):
        if (name := _FILE_NAME.fullmatch(file.name)) and file.stat().st_size:
            runs.setdefault(name["run"], []).append(file)
    return runs


def _peek(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return _read_header(file)


def _read_header(file: BinaryIO) -> dict[str, Any]:
    try:
        header = json.loads(file.readline(_LONGEST_HEADER))
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise ValueError(f"{file.name} is not a mixcomm trace: MIXCOMM_TRACE=DIR writes those")
    if header.get("version") != VERSION:
        raise ValueError(
            f"{file.name} is a trace of version {header.get('version')}, and this mixcomm reads "
            f"version {VERSION}: upgrade mixcomm"
        )
    kinds = {"run": str, "started": float, "rank": int, "size": int, "host": str, "names": dict}
    wrong = [key for key, kind in kinds.items() if not isinstance(header.get(key), kind)]
    if not wrong and not 0 <= header["rank"] < header["size"] <= _MOST_RANKS:
        wrong = ["size" if header["rank"] >= 0 else "rank"]
    if not wrong and not all(_is_names(header["names"].get(field)) for field in _NAMED_FIELDS):
        wrong = ["names"]
    if wrong:
        raise ValueError(f"{file.name} is damaged: its header has no proper {wrong[0]!r}")
    return header


def _is_names(names: object) -> bool:
    return isinstance(names, list) and all(isinstance(name, str) for name in names)


def _read_rank(path: Path) -> RankTrace:
    with path.open("rb") as file:
        header = _read_header(file)
        records = np.fromfile(file, CALL)  # This drops a record that a copy has cut short.
    calls = records[records["kind"] == IS_CALL]
    try:
        notes = list(_parse_notes(records[records["kind"] == IS_NOTE]))
        readings = [(n.time, *map(int, n.text.split())) for n in notes if n.topic == "clock"]
        clock = Clock(np.array(readings, READING))
        if not all(_RANKS.fullmatch(note.text) for note in notes if note.topic == "members"):
            raise ValueError("a communicator's members are not ranks")
        for field in _NAMED_FIELDS:
            if calls[field].max(initial=0) >= len(header["names"][field]):
                raise ValueError(f"a call has an unknown {field}")
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    clock.align_calls(calls)
    notes = [note._replace(time=int(clock.align(note.time))) for note in notes]
    times = [note.time for note in notes] + ([int(calls["ended"].max())] if len(calls) else [])
    return RankTrace(header, calls, notes, clock.error, max(times, default=0))


def _parse_notes(records: Records) -> Iterator[Note]:
    text = records.view(np.uint8).reshape(-1, CALL.itemsize)[:, 1:].tobytes()
    *whole, _cut_short = text.split(b"\0")
    for words in filter(None, whole):
        topic, communicator, at, rest = words.decode(errors="replace").split(" ", 3)
        yield Note(topic, int(communicator), int(at), rest)
