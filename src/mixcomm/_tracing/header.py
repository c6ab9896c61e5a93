"""The line of JSON with which a trace file begins."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mixcomm._tracing.records import FORMAT, VERSION

NAMED_FIELDS = ("op", "backend", "dtype", "reduction", "codec")

_LONGEST_HEADER = _MOST_RANKS = 1 << 20


@dataclass(frozen=True)
class Header:
    length: int
    """In bytes. The records follow."""
    version: int
    run: str
    started: float
    rank: int
    size: int
    host: str
    host_index: int
    machine: str
    """Equal for hosts that share their cores; empty if that is not known."""
    cores: list[int]
    torch_threads: int | None
    names: dict[str, list[str]]
    """What the numbers in the calls' `NAMED_FIELDS` stand for."""


def _is_count(value: Any) -> bool:
    return isinstance(value, int) and 0 <= value <= _MOST_RANKS


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_list(value: Any, is_element: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and all(map(is_element, value))


def _is_names(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and all(_is_list(value.get(field), _is_text) and value[field] for field in NAMED_FIELDS)
        and {"send", "recv", "all_reduce"} <= set(value["op"])
    )


_CHECKS: dict[str, Callable[[Any], bool]] = {
    "version": lambda value: _is_count(value) and value > 0,
    "run": _is_text,
    "started": lambda value: isinstance(value, float),
    "rank": _is_count,
    "size": _is_count,
    "host": _is_text,
    "host_index": _is_count,
    "machine": _is_text,
    "cores": lambda value: _is_list(value, _is_count),
    "torch_threads": lambda value: value is None or _is_count(value),
    "names": _is_names,
}


def read_header(path: Path) -> Header:
    with path.open("rb") as file:
        line = file.readline(_LONGEST_HEADER)
    if not line:
        raise ValueError(f"{path} is empty")
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise ValueError(
            f"{path} is not a mixcomm trace, or has lost its start: MIXCOMM_TRACE=DIR writes one"
        )
    if isinstance(version := fields.get("version"), int) and version > VERSION:
        raise ValueError(
            f"{path} is a trace of version {version}, and this mixcomm reads up to version "
            f"{VERSION}: upgrade mixcomm"
        )
    fields.setdefault("machine", "")
    if version == 1 and isinstance(fields.get("names"), dict):
        fields["names"]["codec"] = [""]
    wrong = [key for key, is_proper in _CHECKS.items() if not is_proper(fields.get(key, ...))]
    if wrong or fields["rank"] >= fields["size"]:
        raise ValueError(f"{path} is damaged: its header has no proper {(wrong or ['size'])[0]!r}")
    return Header(len(line), **{key: fields[key] for key in _CHECKS})
