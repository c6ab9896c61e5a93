"""The dumps of one job, found among the files of a directory."""

import re
from dataclasses import dataclass
from pathlib import Path

from mixcomm._tools.doctor.flight_recorder.dump import MOST_RANKS, Dump, State, read_dump

# torch appends the rank to a prefix, such as comm_lib_trace_rank_. People may add an extension.
_FILE_NAME = re.compile(r"(?P<prefix>.*?)(?P<rank>[0-9]+)(?P<extension>\.[A-Za-z]+)?")
# Enough to leave checkpoints, logs and other pickles unread.
_HEAD = re.compile(rb"(\x80|(\xef\xbb\xbf)?\s*\{).*?(pg_config|pg_status|entries)", re.DOTALL)
_HEAD_BYTES = 512


@dataclass(frozen=True)
class Job:
    dumps: dict[int, Dump]
    """By world rank."""
    size: int
    is_size_known: bool
    """Gloo forgets it on a rank that is in a subgroup, so higher ranks may have left no dump."""
    problems: list[str]
    """Why files were left out."""


def is_dump(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return bool(_HEAD.match(file.read(_HEAD_BYTES)))
    except PermissionError:  # Somebody else's file, as in /tmp.
        return False


def find_dumps(directory: Path) -> dict[str, dict[int, Path]]:
    """Each series of files that has a dump in it, by its pattern and then by rank."""
    series: dict[str, dict[int, Path]] = {}
    for file in sorted(directory.iterdir()):
        if (name := _FILE_NAME.fullmatch(file.name)) and int(name["rank"]) < MOST_RANKS:
            pattern = f"{name['prefix']}N{name['extension'] or ''}"
            series.setdefault(pattern, {})[int(name["rank"])] = file
    return {
        pattern: files for pattern, files in series.items() if any(map(is_dump, files.values()))
    }


def read_job(path: Path) -> Job:
    """A directory's latest dumps, or those named like one file. Raises `ValueError` if it can't."""
    series = find_dumps(path if path.is_dir() else path.parent)
    if not path.is_dir() and not any(path in files.values() for files in series.values()):
        raise ValueError(f"the name of {path} must end in its rank, as in comm_lib_trace_rank_3")

    def preference(pattern: str) -> tuple[bool, bool, float]:
        files = series[pattern].values()
        has_pickled_twin = pattern.endswith(".json") and any(
            other != pattern and other.startswith(pattern.removesuffix(".json")) for other in series
        )
        latest = max(file.lstat().st_mtime for file in files)
        return path in files, not has_pickled_twin, latest  # Only a pickle has source lines.

    files: dict[int, Path] = {}
    others, problems = [], []
    for pattern in sorted(series, key=preference, reverse=True):
        if files.keys().isdisjoint(series[pattern]):  # Each host may have its own prefix.
            files |= series[pattern]
        else:
            others.append(pattern)
    if others:
        problems.append(f"the dumps {', '.join(others)} were left out; name a file to read them")
    dumps, damage = {}, []
    for rank, file in sorted(files.items()):
        try:
            dumps[rank] = read_dump(file)
        except ValueError as error:
            damage.append(str(error))
    if not dumps:
        raise ValueError(damage[0])
    newest = max(dumps.values(), key=lambda dump: dump.calls[0].created if dump.calls else 0)
    for rank in [rank for rank, dump in dumps.items() if _is_of_an_earlier_run(dump, newest)]:
        problems.append(f"{files.pop(rank)} was left out, since an earlier run wrote it")
        del dumps[rank]
    groups = (members for dump in dumps.values() for members in dump.members.values())
    highest = max((max(members) for members in groups if members), default=-1)
    return Job(dumps, max(highest, *files) + 1, highest >= max(files), damage + problems)


def _is_of_an_earlier_run(dump: Dump, newest: Dump) -> bool:
    """A rank that dies writes no dump, so the last run's stays. That is past the newest's start."""
    if not newest.calls or not dump.written < (first := newest.calls[0]).created <= newest.written:
        return False
    return any(
        call.group == first.group and call.number > first.number and call.state is not State.OPEN
        for call in dump.calls
    )
