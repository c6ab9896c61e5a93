"""What a report is made of. Whatever a file does not say is None."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Evidence = dict[str, float | str | None]
Severity = Literal["error", "warning", "note"]

# Of a call, in microseconds. The last three are what only some tools give: OSU's means on its
# fastest and slowest rank, and the time that nccl-tests' host took to issue the call.
TIMES = (
    *("mean", "p50", "p99", "max", "back_to_back", "min"),
    *("fastest_rank", "slowest_rank", "host_issue"),
)


# No real size, count, time or rate comes near, and below it arithmetic cannot overflow.
LARGEST = 1e19


class LibraryId(NamedTuple):
    dist: str | None = None
    backend: str | None = None
    tcp_streams: int | None = None
    codec: str | None = None
    shared_tensors: bool = False


@dataclass(slots=True)
class Row:
    """One measurement, with the keys of a result of `mixcomm bench`."""

    op: str | None = None
    dist: str | None = None
    backend: str | None = None
    dtype: str | None = None
    ranks: int | None = None
    bytes: int | None = None
    in_place: bool | None = None
    reduction: str | None = None
    root: int | None = None
    async_op: bool | None = None
    device: str | None = None
    time_us: dict[str, float] = field(default_factory=dict)  # Those of TIMES that are known.
    algbw_GBps: float | None = None
    busbw_GBps: float | None = None
    wrong: int | None = None
    samples: int | None = None
    back_to_back_calls: int | None = None
    tcp_streams: int | None = None
    codec: str | None = None
    shared_tensors: bool = False
    reference_us: float | None = None
    starved_share: float | None = None
    listed_bytes: int | None = None  # The tool's own size column, which may be one rank's part.

    @property
    def library(self) -> LibraryId:
        return LibraryId(self.dist, self.backend, self.tcp_streams, self.codec, self.shared_tensors)

    @library.setter
    def library(self, library: LibraryId) -> None:
        self.dist, self.backend, self.tcp_streams, self.codec, self.shared_tensors = library

    @property
    def size(self) -> int:
        """Where to show the row, even if its true size waits for the rank count."""
        return (self.listed_bytes or 0) if self.bytes is None else self.bytes


@dataclass
class Network:
    """What NCCL's debug output says that it used."""

    version: str | None = None
    networks: list[str] = field(default_factory=list)
    plugin: str | None = None  # "none" where NCCL says that it found none.
    provider: str | None = None
    interfaces: list[str] = field(default_factory=list)
    transports: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)  # Networks that did not start.


@dataclass
class BenchmarkRun:
    """What one start of one tool measured."""

    tool: str
    name: str = ""
    file: str = ""
    test: str | None = None  # Where the tool has several tests of one operation.
    rows: list[Row] = field(default_factory=list)
    hosts: list[str] = field(default_factory=list)
    hardware: str | None = None
    network: Network | None = None
    jobs: int = 1  # Above 1, separate jobs printed this run, or it and its neighbours.
    complete: bool | None = None
    failed_checks: int | None = None
    unread_lines: list[int] = field(default_factory=list)  # They look like rows, but are damaged.
    notes: list[str] = field(default_factory=list)


@dataclass
class ReportFinding:
    kind: str
    severity: Severity
    source: str  # The name of a run or a file.
    summary: str
    advice: str = ""
    evidence: Evidence = field(default_factory=dict)
    ranks: list[int] = field(default_factory=list)
    by_doctor: bool = False


@dataclass(frozen=True)
class ReportLink:
    source: str
    ranks: tuple[int, int]
    latency_us: float | None
    bandwidth_GBps: float | None


@dataclass
class Report:
    runs: list[BenchmarkRun] = field(default_factory=list)
    findings: list[ReportFinding] = field(default_factory=list)
    links: list[ReportLink] = field(default_factory=list)

    def extend(self, other: "Report") -> None:
        self.runs += other.runs
        self.findings += other.findings
        self.links += other.links
