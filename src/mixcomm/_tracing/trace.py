"""The trace of a run, which is a file for each rank. See docs/traces.md."""

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from mixcomm._tracing.header import read_header
from mixcomm._tracing.notes import Note
from mixcomm._tracing.rank_trace import RankTrace

FILE_NAME = re.compile(r"(?P<run>.+)\.rank[0-9]+\.trace")


@dataclass(frozen=True)
class Trace:
    run: str
    size: int
    ranks: dict[int, RankTrace]
    """By world rank. A rank whose file is absent or damaged is missing."""
    communicators: dict[int, tuple[int, ...]]
    """The world ranks of each. The world is 0."""
    names: dict[str, list[str]]
    """What the numbers in the calls' op, backend, dtype, reduction and codec stand for."""
    other_runs: list[str]
    """The directory's other runs."""
    damage: list[str]
    """What is wrong with each of the run's files that was left out."""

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
            chosen = read_header(path).run
            runs.setdefault(chosen, [path])
        elif runs:
            chosen = max(runs, key=lambda run: _started(runs[run]))
        else:
            raise ValueError(
                f"{path} holds no RUN.rankN.trace files: MIXCOMM_TRACE=DIR writes them"
            )
        ranks, damage = _read_ranks(runs.pop(chosen))
    except OSError as error:
        raise ValueError(f"cannot read {error.filename or path}: {error.strerror}") from None
    headers = [own.header for own in ranks.values()]
    members = {key: each for own in ranks.values() for key, each in own.members.items()}
    size = max(header.size for header in headers)  # An elastic job gains world ranks.
    return Trace(chosen, size, ranks, members, headers[0].names, list(runs), damage)


def _find_runs(directory: Path) -> dict[str, list[Path]]:
    runs: dict[str, list[Path]] = {}
    for file in sorted(directory.iterdir()):
        if name := FILE_NAME.fullmatch(file.name):
            runs.setdefault(name["run"], []).append(file)
    return runs


def _started(files: list[Path]) -> float:
    for file in files:
        with contextlib.suppress(ValueError):
            return read_header(file).started
    return files[0].stat().st_mtime  # So that an older run is not mistaken for a damaged one.


def _read_ranks(files: list[Path]) -> tuple[dict[int, RankTrace], list[str]]:
    """Those that can be read, and what is wrong with the others."""
    ranks: list[RankTrace] = []
    damage = []
    for file in files:
        try:
            own = RankTrace(file)
            if ranks and own.header.names != ranks[0].header.names:
                raise ValueError(f"{file} does not name its calls as the other ranks do")
            ranks.append(own)
        except ValueError as error:
            damage.append(str(error))
    if not ranks:
        raise ValueError(damage[0])
    ranks.sort(key=lambda own: own.header.rank)
    return {own.header.rank: own for own in ranks}, damage
