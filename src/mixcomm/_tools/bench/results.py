"""What a measurement yields, and the files that keep it."""

import csv
import io
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

from mixcomm._files import replace_file

FORMAT = "mixcomm-bench"
VERSION = 2
_OPTIONAL_KEYS = ("reference_us", "starved_share")  # A file has them if one of its results does.


@dataclass(frozen=True)
class Times:
    """Microseconds a call, on the slowest rank. All but `back_to_back` follow a barrier each."""

    mean: float
    p50: float
    p99: float
    max: float
    back_to_back: float

    @classmethod
    def summarise(cls, samples: Sequence[float], rounds: Sequence[float]) -> "Times":
        ordered = sorted(samples)
        p99 = ordered[math.ceil(0.99 * len(ordered)) - 1]  # By nearest rank.
        mean = min(fmean(ordered), ordered[-1])  # Rounding may lift it over the maximum.
        return cls(mean, median(ordered), p99, ordered[-1], median(rounds))


@dataclass(frozen=True)
class Subject:
    """Who made which call. What does not apply to the operation is None."""

    op: str
    dist: str
    backend: str
    dtype: str | None
    ranks: int
    bytes: int
    in_place: bool
    reduction: str | None
    root: int | None
    async_op: bool
    device: str
    tcp_streams: int | None = field(default=None, kw_only=True)  # As given by --tcp-streams.
    codec: str | None = field(default=None, kw_only=True)  # As given by --compress.
    shared_tensors: bool = field(default=False, kw_only=True)  # They came from `comm.empty`.

    @property
    def label(self) -> str:
        return label(self.dist, self.backend, self.tcp_streams, self.codec, self.shared_tensors)


@dataclass(frozen=True)
class Result(Subject):
    time_us: Times
    algbw_GBps: float | None  # From the mean.
    busbw_GBps: float | None
    wrong: int | None  # Elements, over all ranks and checks. None where nothing was checked.
    samples: int
    back_to_back_calls: int
    reference_us: float | None = field(default=None, kw_only=True)  # See `Reference`.
    starved_share: float | None = field(default=None, kw_only=True)  # If other work disturbed it.


@dataclass(frozen=True, kw_only=True)
class CompressionResult(Result):
    """Of a run with --compress, whether or not this adapter has a codec."""

    wire_bytes: int
    relative_error: float | None
    wins_below_Gbps: float | None  # 0 where it saves no bytes.


@dataclass(frozen=True)
class Skipped(Subject):
    reason: str


Outcome = Result | Skipped


def label(
    dist: str, backend: str, tcp_streams: int | None, codec: str | None, shared_tensors: bool
) -> str:
    streams = f":{tcp_streams}" if tcp_streams else ""
    return (
        f"{dist}/{backend}{streams}" + (f"+{codec}" if codec else "") + "@shared" * shared_tensors
    )


class FileVersion(NamedTuple):
    """A version of the files, and the keys of a result that it does not have."""

    number: int
    lacks: tuple[str, ...]

    @classmethod
    def oldest_for(cls, rows: Iterable[Any]) -> "FileVersion":
        """Version 1 where it will do. Its readers would take shared tensors for ordinary ones."""
        rows = list(rows)
        unused = [key for key in _OPTIONAL_KEYS if not any(getattr(r, key, None) for r in rows)]
        if any(row.shared_tensors for row in rows):
            return cls(VERSION, (*unused,))
        return cls(1, ("shared_tensors", *unused))

    def kept(self, values: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if key not in self.lacks}


def write_json(path: Path, meta: dict[str, Any], outcomes: Sequence[Outcome]) -> None:
    version = FileVersion.oldest_for(outcomes)
    document = {
        "format": FORMAT,
        "version": version.number,
        "meta": meta,
        "results": [version.kept(asdict(each)) for each in outcomes if isinstance(each, Result)],
        "skipped": [version.kept(asdict(each)) for each in outcomes if isinstance(each, Skipped)],
    }
    replace_file(path, json.dumps(document, indent=1) + "\n")


def write_csv(path: Path, outcomes: Sequence[Outcome]) -> None:
    """One row a result, with the JSON's keys; `time_us` spreads over `mean_us` and so on."""
    kind = next((type(each) for each in outcomes if isinstance(each, Result)), Result)
    columns = [each.name for each in sorted(fields(kind), key=lambda each: each.kw_only is True)]
    version = FileVersion.oldest_for(outcomes)
    columns = [name for name in columns if name not in version.lacks]
    at = columns.index("time_us")
    columns[at : at + 1] = [f"{each.name}_us" for each in fields(Times)]
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    for outcome in outcomes:
        if isinstance(outcome, Result):
            row = version.kept(asdict(outcome))
            times = {f"{name}_us": time for name, time in row.pop("time_us").items()}
            writer.writerow(row | times)
    replace_file(path, text.getvalue())
