"""What was measured, before any diagnosis. Ranks are world ranks."""

from dataclasses import astuple, dataclass, field
from functools import cached_property
from statistics import fmean, median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixcomm._tools.bench.cores import Place
from mixcomm._tools.bench.sizes import format_size


@dataclass(frozen=True)
class RankInfo(Place):
    interface: str | None = None
    nic_GBps: float | None = None
    rdma_card: str | None = None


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
class Traffic:
    """What a trace also tells of a series of calls, for an average rank."""

    share: float
    """Of the run's counted time, that in which they were in transfer."""
    calls: float
    """How many there were in that time."""
    ranks: int
    hosts: int
    bytes_per_us: float
    dtype: str
    reduction: str
    codec: str
    compression: float
    """Plain bytes for each byte sent."""
    is_async: bool
    wrapper: str
    """"ddp", "fsdp2" or "elastic", if one of them made the calls."""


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
    step: NDArray[Any] | None = None
    site: str = ""
    """The "file:line" that makes them, if that is known."""
    one_in: int = 1
    """In a long trace, each element stands for this many calls."""
    traffic: Traffic | None = None

    @property
    def typical_transfer_us(self) -> float:
        return float(np.median(self.transfer_us))

    @property
    def located(self) -> str:
        return f"{self} at {self.site}" if self.site else str(self)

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
class Shares:
    """Of a rank's time. `hidden` is a part of `computing`, and the other three add up to 1."""

    computing: float
    exposed: float
    hidden: float
    waiting: float


@dataclass(frozen=True)
class Timeline:
    """A few steps from the middle of a run, or else all of it, in slices of equal length."""

    first_step: int
    ticks_us: list[float]
    """When each step begins, and when the last ends."""
    slices: dict[int, NDArray[Any]]
    """By rank, rows with the hidden, exposed and waiting share of each slice."""


@dataclass
class Run:
    """Where the time of a traced run went."""

    wall_us: float
    counted_us: float
    """The time that the shares are of: that of the steps, apart from the first."""
    shares: dict[int, Shares]
    timeline: Timeline
    steps: int | None = None
    step_us: float | None = None
    step_times_us: dict[int, float] = field(default_factory=dict)
    """By step. In a long run, each is the mean since the one before."""

    @cached_property
    def mean(self) -> Shares:
        return Shares(*map(fmean, zip(*map(astuple, self.shares.values()), strict=True)))


@dataclass(frozen=True)
class StalledCall:
    """A call that did not finish."""

    call: str
    """Empty if a rank crashed while no call was open."""
    waiting: list[int]
    waited_s: float
    absent: dict[int, str]
    """The ranks that never entered it, and what became of each."""
    lost: list[int]
    """The ranks whose record ends inside it, while others lived on."""
    error: str | None
    out_of_line: list[int] | None = None
    """If the ranks made different calls: those outside the majority."""
    crash: str | None = None
    """If the absent or lost ranks are known to be gone: "died", "exited" or "aborted"."""
    sites: dict[int, str] = field(default_factory=dict)
    """The "file:line" at which each rank was, where that is known."""
    made: dict[int, str] = field(default_factory=dict)
    """If the ranks made different calls: that of each."""
    held_up: list[int] = field(default_factory=list)
    """The ranks that wait in other calls because of this one."""
    deadlock: bool = False
    network: list[int] = field(default_factory=list)
    """If the network is at fault: the ranks at the ends of its faulty links."""
    starved: list[int] = field(default_factory=list)
    """The ranks that were found ready to run, but without CPU."""
    doubt: str = ""
    """A sentence on what the record cannot prove."""

    @property
    def cause(self) -> str:
        if self.network:
            return "network"
        return "mismatch" if self.out_of_line else "crash" if self.crash else "hang"

    @property
    def blamed(self) -> list[int]:
        return sorted(self.network or self.starved or self.out_of_line or self.absent or self.lost)


@dataclass
class Facts:
    source: str
    """"probe", "trace" or "flight recorder"."""
    places: list[RankInfo]
    backends: list[str]
    """Where the job's calls go."""
    device: str
    complete: bool = True
    """Whether `places` has every rank."""
    size: int | None = None
    """The job's ranks, if there are no `places`: torch's dumps do not say where they ran."""
    tcp_streams: int | None = None
    span_us: float = 0.0
    """How long the calls in `series` went on."""
    bypasses_ip: bool = False
    """Whether data crossed between hosts unseen by the kernel's IP stack, as with RDMA."""
    uses_ip: bool = False
    """Whether it was seen there. Both are false if nobody looked."""
    links: list[LinkStats] = field(default_factory=list)
    streams: VariantTimes | None = None
    codecs: list[VariantTimes] = field(default_factory=list)
    rivals: list[VariantTimes] = field(default_factory=list)
    """The same call on other backends. Field names here are keys in the JSON."""
    fusion: VariantTimes | None = None
    series: list[CallSeries] = field(default_factory=list)
    run: Run | None = None
    bursts: Bursts | None = None
    stalls: list[StalledCall] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def hosts(self) -> dict[int, list[RankInfo]]:
        hosts: dict[int, list[RankInfo]] = {}
        for place in self.places:
            hosts.setdefault(place.host, []).append(place)
        return hosts

    @property
    def nic_GBps(self) -> float | None:
        """The slowest NIC's rating."""
        return min((place.nic_GBps for place in self.places if place.nic_GBps), default=None)
