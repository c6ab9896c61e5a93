"""The tuning table, and its file."""

import difflib
import json
import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from mixcomm._files import replace_file
from mixcomm.backends.registry import BACKENDS, is_registered
from mixcomm.settings import MOST_TCP_STREAMS

FORMAT, VERSION = "mixcomm-tuning", 1
DEVICES = ("cpu", "cuda")
SIZED_OPS = (
    "all_reduce",
    "reduce",
    "broadcast",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "gather",
    "scatter",
)
UNSIZED_OPS = ("barrier", "uneven_all_to_all", "pt2pt")
"""These have no size that all ranks know, so each takes one backend."""

_KEYS = ("format", "version", "ranks_per_host", "routes", "tcp_streams", "meta")
_MOST_BYTES = 1 << 20

Layout = tuple[int, ...]
"""The ranks on each host, largest first."""


class _NewerVersionError(ValueError):
    pass


class Range(NamedTuple):
    up_to_bytes: int | None
    """Inclusive. The last range of a route has no end."""
    backend: str


@dataclass(frozen=True)
class Table:
    layout: Layout
    routes: Mapping[str, Mapping[str, Sequence[Range]]]
    """By device type, then by op."""
    meta: Mapping[str, Any] = field(default_factory=dict)
    """How it was measured. Nothing depends on it."""
    tcp_streams: int | None = None

    def backends(self) -> set[str]:
        return {r.backend for ops in self.routes.values() for rs in ops.values() for r in rs}

    def to_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "version": VERSION,
            "ranks_per_host": list(self.layout),
            "routes": routes_to_json(self.routes),
            "tcp_streams": self.tcp_streams,
            "meta": dict(self.meta),
        }

    def write(self, path: Path) -> None:
        replace_file(path, json.dumps(self.to_json(), indent=1) + "\n")

    @classmethod
    def read(cls, path: str) -> "Table":
        """Raises `ValueError`, naming the file, for whatever is wrong with it."""
        try:
            with Path(path).open("rb") as file:
                text = file.read(_MOST_BYTES + 1)
            _expect(len(text) <= _MOST_BYTES, "it is too large to be one")
            return cls.from_json(json.loads(text))
        except OSError as error:
            raise ValueError(f"cannot read the tuning table {path}: {error.strerror}") from None
        except _NewerVersionError as error:
            raise ValueError(f"cannot read the tuning table {path}: {error}") from None
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"the tuning table {path} is damaged: {error}. Run `mixcomm tune` for a new one"
            ) from None

    @classmethod
    def from_json(cls, document: Any) -> "Table":
        not_a_table = f'its "format" is not "{FORMAT}"'
        _expect(
            isinstance(document, dict) and document.get("format", FORMAT) == FORMAT, not_a_table
        )
        version = document.get("version")
        stated = f"it has version {version!r}, and this mixcomm reads {VERSION}"
        if _is_count(version) and version > VERSION:
            raise _NewerVersionError(f"{stated}. Upgrade mixcomm, or run `mixcomm tune` again")
        _check_spelling(document, _KEYS, "key")
        _expect("format" in document, not_a_table)
        _expect(version == VERSION, stated)
        _warn_of_unread(document, _KEYS)
        layout, routes = document.get("ranks_per_host"), document.get("routes")
        is_layout = isinstance(layout, list) and layout and all(_is_count(n) and n for n in layout)
        _expect(is_layout, '"ranks_per_host" is not a list of counts')
        _expect(isinstance(routes, dict), 'it has no "routes"')
        _check_spelling(routes, DEVICES, "device")
        for device, ops in routes.items():
            _expect(device in DEVICES, f"unknown device {device!r}")
            _expect(isinstance(ops, dict), f"the routes of {device} are not listed by op")
            _check_spelling(ops, SIZED_OPS + UNSIZED_OPS, "op")
        meta, streams = document.get("meta"), document.get("tcp_streams")
        is_streams = streams is None or (_is_count(streams) and 1 <= streams <= MOST_TCP_STREAMS)
        _expect(is_streams, f'"tcp_streams" is not a count from 1 to {MOST_TCP_STREAMS}')
        return cls(
            tuple(sorted(layout, reverse=True)),
            {d: {op: _ranges(d, op, rs) for op, rs in ops.items()} for d, ops in routes.items()},
            meta if isinstance(meta, dict) else {},
            streams,
        )


def layout_of(hosts: Sequence[int]) -> Layout:
    return tuple(sorted(Counter(hosts).values(), reverse=True))


def routes_to_json(routes: Mapping[str, Mapping[str, Sequence[Range]]]) -> dict[str, Any]:
    return {
        device: {op: [r._asdict() for r in ranges] for op, ranges in ops.items()}
        for device, ops in routes.items()
    }


def _ranges(device: str, op: str, entries: Any) -> list[Range]:
    _expect(op in SIZED_OPS + UNSIZED_OPS, f"unknown op {op!r}")
    are_objects = isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)
    _expect(are_objects and entries, f"{op} has no list of ranges")
    for entry in entries:
        _check_spelling(entry, Range._fields, f"key in the ranges of {op},")
        _warn_of_unread(entry, Range._fields)
    ranges = [Range(entry.get("up_to_bytes"), entry.get("backend")) for entry in entries]
    for entry in ranges:
        _expect(is_registered(entry.backend), f"{op} has the unknown backend {entry.backend!r}")
        suits = device != "cpu" or not BACKENDS[entry.backend].stream_ordered
        _expect(suits, f"{op} gives host tensors to {entry.backend}")
    ends: list[Any] = [entry.up_to_bytes for entry in ranges]
    rise = ends.pop() is None and all(map(_is_count, ends)) and ends == sorted(set(ends))
    _expect(rise, f'the "up_to_bytes" of {op} must rise, and end with null')
    _expect(op in SIZED_OPS or not ends, f"{op} cannot be routed by size")
    return ranges


def _check_spelling(keys: Collection[str], known: Sequence[str], what: str) -> None:
    """Refuse an unknown key that resembles a missing one."""
    missing = [key for key in known if key not in keys]
    for key in keys:
        if key not in known and (meant := difflib.get_close_matches(key.lower(), missing, n=1)):
            raise ValueError(f"unknown {what} {key!r} (did you mean {meant[0]!r}?)")


def _warn_of_unread(keys: Collection[str], known: Sequence[str]) -> None:
    """No error, since people leave comments in a table."""
    for key in keys:
        if key not in known:
            message = f"the tuning table's key {key!r} has no effect; expected {', '.join(known)}"
            warnings.warn(message, stacklevel=1)


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def _expect(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
