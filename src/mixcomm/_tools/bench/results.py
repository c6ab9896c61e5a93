"""What a measurement yields, and the files that keep it."""

import csv
import io
import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from statistics import fmean, median
from typing import Any

from mixcomm._files import replace_file

FORMAT = "mixcomm-bench"
VERSION = 1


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

    @property
    def label(self) -> str:
        return label(self.dist, self.backend, self.tcp_streams, self.codec)


@dataclass(frozen=True)
class Result(Subject):
    time_us: Times
    algbw_GBps: float | None  # From the mean.
    busbw_GBps: float | None
    wrong: int | None  # Elements, over all ranks and checks. None where nothing was checked.
    samples: int
    back_to_back_calls: int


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


def label(dist: str, backend: str, tcp_streams: int | None, codec: str | None = None) -> str:
    streams = f":{tcp_streams}" if tcp_streams else ""
    return f"{dist}/{backend}{streams}" + (f"+{codec}" if codec else "")


def write_json(path: Path, meta: dict[str, Any], outcomes: Sequence[Outcome]) -> None:
    document = {
        "format": FORMAT,
        "version": VERSION,
        "meta": meta,
        "results": [asdict(outcome) for outcome in outcomes if isinstance(outcome, Result)],
        "skipped": [asdict(outcome) for outcome in outcomes if isinstance(outcome, Skipped)],
    }
    replace_file(path, json.dumps(document, indent=1) + "\n")


def write_csv(path: Path, outcomes: Sequence[Outcome]) -> None:
    """One row a result, with the JSON's keys; `time_us` spreads over `mean_us` and so on."""
    kind = next((type(each) for each in outcomes if isinstance(each, Result)), Result)
    columns = [each.name for each in sorted(fields(kind), key=lambda each: each.kw_only is True)]
    at = columns.index("time_us")
    columns[at : at + 1] = [f"{each.name}_us" for each in fields(Times)]
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    for outcome in outcomes:
        if isinstance(outcome, Result):
            row = asdict(outcome)
            times = {f"{name}_us": time for name, time in row.pop("time_us").items()}
            writer.writerow(row | times)
    replace_file(path, text.getvalue())
