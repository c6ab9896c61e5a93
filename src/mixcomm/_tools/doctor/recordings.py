"""Chooses between the two records that a job may have left: a trace, and torch's dumps."""

import time
from pathlib import Path

from mixcomm._tools.doctor.blame import IN_FLIGHT_SECONDS
from mixcomm._tools.doctor.facts import Facts
from mixcomm._tools.doctor.flight_recorder import examine_dumps
from mixcomm._tools.doctor.flight_recorder.job import find_dumps, is_dump, read_job
from mixcomm._tools.doctor.trace_analysis import examine
from mixcomm._tracing.trace import FILE_NAME, Trace, read_trace


def examine_path(path: Path) -> Facts:
    """A directory, or one rank's file. Raises `ValueError` for bad input."""
    try:
        if path.is_dir():
            return _examine_directory(path)
        return _examine_dumps(path) if is_of_dumps(path) else _examine_trace(path)
    except OSError as error:
        raise ValueError(f"cannot read {error.filename or path}: {error.strerror}") from None


def is_of_dumps(file: Path) -> bool:
    """Whether the file is a dump, or stands among dumps as a damaged one would."""
    if not file.is_file():
        return False
    return is_dump(file) or any(file in each.values() for each in find_dumps(file.parent).values())


def _examine_directory(path: Path) -> Facts:
    has_trace = any(FILE_NAME.fullmatch(file.name) for file in path.iterdir())
    if not find_dumps(path):
        if not has_trace:
            raise ValueError(
                f"{path} holds no RUN.rankN.trace files, which MIXCOMM_TRACE=DIR writes, and no "
                "dumps of torch's flight recorder, whose names end in the rank"
            )
        return _examine_trace(path)
    if not has_trace:
        return _examine_dumps(path)
    return _choose(path)


def _choose(path: Path) -> Facts:
    """The trace tells more, unless only the dumps show a stuck call."""
    found, damage = [], []
    for read in (_examine_trace, _examine_dumps):
        try:
            found.append(read(path))
        except ValueError as error:
            damage.append(str(error))
    if not found:
        raise ValueError(damage[0])
    facts = max(found, key=lambda facts: bool(facts.stalls))
    other = "flight-recorder dumps" if facts.source == "trace" else "a mixcomm trace"
    facts.notes += damage or [f"{path} also holds {other}; name one of those files to read them"]
    return facts


def _examine_trace(path: Path) -> Facts:
    return examine_trace(read_trace(path))


def examine_trace(trace: Trace) -> Facts:
    """With a second look at an open call, since the job may be running."""
    facts = examine(trace)
    if facts.stalls and all(stall.cause == "hang" and not stall.error for stall in facts.stalls):
        time.sleep(IN_FLIGHT_SECONDS)
        waiting = {rank for stall in facts.stalls for rank in stall.waiting}
        if all(trace.ranks[rank].has_grown() for rank in waiting):
            facts.stalls = []
            facts.notes.append("the job is running, and this is its trace so far")
    return facts


def _examine_dumps(path: Path) -> Facts:
    return examine_dumps(read_job(path))
