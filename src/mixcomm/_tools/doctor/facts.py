"""What was measured, before anybody judges it. Ranks are world ranks."""

from dataclasses import dataclass, field
from statistics import median
from typing import Any

from numpy.typing import NDArray

from mixcomm._tools.bench.sizes import format_size


@dataclass(frozen=True)
class Place:
    rank: int
    host: int
    host_name: str
    machine: str
    """Equal for ranks that draw on the same cores, as containers may."""
    cores: list[int]
    threads: int | None = None
    cpu_quota: float | None = None
    """The cores' worth of time that its container may take."""
    interface: str | None = None
    nic_GBps: float | None = None


@dataclass(frozen=True)
class Link:
    ranks: list[int]
    latency_us: float
    bandwidth_GBps: float
    """Each way, with both ways busy."""


@dataclass(frozen=True)
class Race:
    """Ways to make one call, timed in turns."""

    op: str
    bytes: int
    current: str
    """The way that the job takes today."""
    times_us: dict[str, list[float]]

    def time_us(self, way: str) -> float:
        return median(self.times_us[way])

    def gain(self, way: str, over: str | None = None) -> float:
        return self.time_us(over or self.current) / self.time_us(way)

    def wins(self, way: str, margin: float, over: str | None = None) -> bool:
        """At the median, and also at its best, so that a few disturbed rounds cannot decide."""
        at_best = min(self.times_us[over or self.current]) / min(self.times_us[way])
        return min(self.gain(way, over), at_best) >= margin


@dataclass(frozen=True)
class Series:
    """Calls of one kind and about one size, in order. The arrays have an element for each."""

    op: str
    backend: str
    bytes: int
    late_rank: NDArray[Any]
    wait_us: NDArray[Any]
    """How long the first rank waited for the last, which was busy with work of its own."""
    transfer_us: NDArray[Any]
    """From the last arrival to the end."""

    def __str__(self) -> str:
        return f"{self.op} of {format_size(self.bytes)}" if self.bytes else self.op


@dataclass(frozen=True)
class Bursts:
    """Small all-reduces that follow each other with no work in between."""

    count: int
    calls: int
    bytes: int
    time_us: float
    fused_us: float
    """An estimate of the time with one call for each burst."""


@dataclass(frozen=True)
class Stall:
    """A call that did not finish."""

    call: str
    waiting: list[int]
    waited_s: float
    absent: dict[int, str]
    """The ranks that never entered it, and what became of each."""
    lost: list[int]
    """The ranks whose trace ends inside it, while others lived to see it fail."""
    error: str | None
    out_of_line: list[int] | None = None
    """If the ranks made different calls: those in the minority, where there is one."""


@dataclass
class Facts:
    source: str
    """"probe" or "trace"."""
    places: list[Place]
    backends: list[str]
    """Where the job's calls go."""
    device: str
    complete: bool = True
    """Whether `places` has every rank."""
    tcp_streams: int | None = None
    span_us: float = 0.0
    """How long the calls in `series` went on."""
    bypasses_ip: bool = False
    """Whether data crossed between hosts unseen by the kernel's IP stack, as with RDMA."""
    links: list[Link] = field(default_factory=list)
    streams: Race | None = None
    codecs: list[Race] = field(default_factory=list)
    rivals: list[Race] = field(default_factory=list)
    fusion: Race | None = None
    series: list[Series] = field(default_factory=list)
    bursts: Bursts | None = None
    stalls: list[Stall] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def hosts(self) -> dict[int, list[Place]]:
        hosts: dict[int, list[Place]] = {}
        for place in self.places:
            hosts.setdefault(place.host, []).append(place)
        return hosts
