"""What was measured, before any diagnosis. Ranks are world ranks."""

from dataclasses import dataclass, field
from statistics import median
from typing import Any

from numpy.typing import NDArray

from mixcomm._tools.bench.cores import Place
from mixcomm._tools.bench.sizes import format_size


@dataclass(frozen=True)
class RankInfo(Place):
    interface: str | None = None
    nic_GBps: float | None = None


@dataclass(frozen=True)
class LinkStats:
    ranks: list[int]
    latency_us: float
    bandwidth_GBps: float
    """Each way, with both ways busy."""


@dataclass(frozen=True)
class VariantTimes:
    """Variants of one call, timed in interleaved rounds."""

    op: str
    bytes: int
    current: str
    """The variant that the job uses now."""
    times_us: dict[str, list[float]]

    def time_us(self, variant: str) -> float:
        return median(self.times_us[variant])

    def gain(self, variant: str, over: str | None = None) -> float:
        return self.time_us(over or self.current) / self.time_us(variant)

    def is_faster(self, variant: str, margin: float, over: str | None = None) -> bool:
        """At the median, and also at its best, so that a few disturbed rounds cannot decide."""
        at_best = min(self.times_us[over or self.current]) / min(self.times_us[variant])
        return min(self.gain(variant, over), at_best) >= margin


@dataclass(frozen=True)
class CallSeries:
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
class StalledCall:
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
    places: list[RankInfo]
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
    links: list[LinkStats] = field(default_factory=list)
    streams: VariantTimes | None = None
    codecs: list[VariantTimes] = field(default_factory=list)
    rivals: list[VariantTimes] = field(default_factory=list)
    """The same call on other backends. Field names here are keys in the JSON."""
    fusion: VariantTimes | None = None
    series: list[CallSeries] = field(default_factory=list)
    bursts: Bursts | None = None
    stalls: list[StalledCall] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def hosts(self) -> dict[int, list[RankInfo]]:
        hosts: dict[int, list[RankInfo]] = {}
        for place in self.places:
            hosts.setdefault(place.host, []).append(place)
        return hosts
