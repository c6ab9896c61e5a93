"""Measures the live job. Every function here is collective, and adds to the same `Facts` on all."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import cached_property, partial

import numpy as np

from mixcomm._startup import init
from mixcomm._tools.bench.coordinator import all_gather_over_control
from mixcomm._tools.bench.cores import Place, starved_by_others
from mixcomm._tools.bench.devices import Device
from mixcomm._tools.bench.load import Counters
from mixcomm._tools.bench.sizes import format_size
from mixcomm._tools.bench.timing import BoundCall, HostTimer
from mixcomm._tools.bench.transports import backends_in_use
from mixcomm._tools.doctor.facts import CallSeries, Facts, RankInfo, VariantTimes
from mixcomm._tools.doctor.links import probe_links
from mixcomm._tools.doctor.machine import ip_bytes_sent, own_rank_info
from mixcomm._tools.doctor.timer import LARGEST_BYTES, ProbeTimer, is_set_by_the_link, long_size
from mixcomm.backends.registry import BACKENDS
from mixcomm.communicator import Communicator
from mixcomm.errors import CommError

CODECS = ("bf16", "int8", "1bit")
"""From the mildest. fp16 costs and saves what bf16 does."""
SMALL_BYTES, FUSED_TENSORS = 1 << 10, 64

_STREAM_COUNTS = (1, 16, 4, 8, 2)  # Those that tell most come first, in case time runs out.
_RECONNECTS, _WORTH_RECONNECTING = 7, 1.3
_SIZE_STEP, _LEAST_CODEC_BYTES = 4, 16 << 10
_STEADY_CALLS, _WORK_ELEMENTS = 100, 100_000  # About a millisecond of sorting.
_TORCH_IMPORT_SECONDS = 4.0


def probe(control_comm: Communicator, backend: str, device: Device, seconds: float) -> Facts:
    """`control_comm` is on `native`, and keeps the ranks in step while `backend` is examined."""
    timer = ProbeTimer(control_comm, device, seconds)
    start = timer.load.read()
    own = own_rank_info(control_comm, timer.load.places[control_comm.rank])
    places = [RankInfo(**place) for place in all_gather_over_control(control_comm, asdict(own))]
    with connect(device, backend) as comm:
        facts = Facts("probe", places, backends_in_use(comm, backend, device.kind), device.kind)
        if comm.size == 1:
            facts.notes.append("a job of one rank has nothing to measure")
            return facts
        facts.tcp_streams = len(control_comm.stats()["native"]["streams"]) or None
        job = _JobProbes(timer, comm, facts, start)
        # Each has until its share of the time has passed, and leaves what it saves to the next.
        probes: list[tuple[str, Callable[[], None], float]] = [
            ("links", partial(probe_links, timer, comm, facts), 0.25),
            ("streams", job.probe_streams, 0.58),
            ("compression", job.probe_codecs, 0.78),
            ("fusion", job.probe_fusion, 0.82),
            ("steadiness", job.repeat_one_call, 0.86),
            ("other backends", job.probe_backends, 1.0),
        ]
        for name, run, share in probes:
            if timer.allow_until(share):
                run()
            else:
                facts.notes.append(f"no time was left to probe {name}: raise --seconds")
        job.note_load()
    return facts


def connect(device: Device, backend: str, tcp_streams: int | None = None) -> Communicator:
    gpu = device.index if device.kind == "cuda" else None
    # A trace of the probe would hide the job's own, as the directory's latest run.
    return init(backend=backend, device=gpu, tcp_streams=tcp_streams, log=False, trace="")


class _JobProbes:
    def __init__(
        self, timer: ProbeTimer, comm: Communicator, facts: Facts, start: Counters
    ) -> None:
        self._timer, self._comm, self._facts, self._start = timer, comm, facts, start
        self._withheld: list[str] = []
        self._disturbed: list[Place] = []
        self._zeros = timer.tensor(LARGEST_BYTES)

    @cached_property
    def _long_bytes(self) -> int:
        return long_size(lambda nbytes: self._timer.time_us(self._all_reduce(self._comm, nbytes)))

    def note_load(self) -> None:
        """Over the whole probe, unless only a part of it was disturbed."""
        facts, measured = self._facts, self._timer.load.since(self._start)
        if not starved_by_others(measured):
            measured = self._disturbed or measured
        facts.places = [
            replace(place, starved_share=load.starved_share, other_load=load.other_load)
            for place, load in zip(facts.places, measured, strict=True)
        ]
        if starved_by_others(measured):
            withheld = ", ".join(dict.fromkeys([*self._withheld, "small differences among links"]))
            facts.notes.append(f"on a busy machine these cannot be judged: {withheld}")

    def probe_streams(self) -> None:
        facts, nbytes = self._facts, self._long_bytes
        if len(facts.hosts) == 1:
            return
        ours = facts.backends in (["native"], ["tcp"])
        facts.bypasses_ip = not ours and self._bypasses_ip()
        facts.uses_ip = not facts.bypasses_ip
        if facts.bypasses_ip:
            return
        current = str(facts.tcp_streams) if ours else "+".join(facts.backends)
        backend = facts.backends[0] if ours else "native"
        variants = {current: self._all_reduce(self._comm, nbytes)}
        with ExitStack() as stack:
            # Starting a communicator on many hosts takes time, and half is kept for timing.
            reserve = self._timer.seconds_left() / 2
            for count in _STREAM_COUNTS:
                if str(count) not in variants and (
                    count == 1 or self._timer.seconds_left() > reserve
                ):
                    other = connect(self._timer.device, backend, count)
                    variants[str(count)] = self._all_reduce(stack.enter_context(other), nbytes)
            timings = facts.streams = self._compare("streams", nbytes, variants, link_bound="1")
        if timings and "1" in timings.times_us:
            counts = [variant for variant in timings.times_us if variant.isdecimal()]
            helpful = [
                variant
                for variant in counts
                if timings.is_faster(variant, _WORTH_RECONNECTING, over="1")
            ]
            connectors = {w: partial(connect, self._timer.device, backend, int(w)) for w in helpful}
            self._average_over_connections(timings, connectors)

    def probe_codecs(self) -> None:
        from mixcomm.compress import CompressedAllReduce

        noise = self._timer.tensor(nbytes := self._long_bytes, noise=True)
        while nbytes >= _LEAST_CODEC_BYTES:
            variants = {"none": self._all_reduce(self._comm, nbytes)}
            for codec in CODECS:
                reduce = CompressedAllReduce(self._comm, codec, op="avg")
                variants[codec] = partial(reduce, noise[: nbytes // 4])
            if not (
                timings := self._compare(
                    f"compression at {format_size(nbytes)}",
                    nbytes,
                    variants,
                    brief=nbytes < self._long_bytes,
                    link_bound="none" if len(self._facts.hosts) > 1 else None,
                )
            ):
                break
            self._facts.codecs.insert(0, timings)
            if all(timings.gain(variant) <= 1 for variant in timings.times_us):
                break  # Shorter calls gain still less.
            nbytes //= _SIZE_STEP

    def probe_fusion(self) -> None:
        comm = self._comm
        tensors = [self._timer.tensor(SMALL_BYTES) for _ in range(FUSED_TENSORS)]

        def one_by_one() -> None:
            for tensor in tensors:
                comm.all_reduce(tensor)

        variants: dict[str, BoundCall] = {
            "separate": one_by_one,
            "fused": partial(comm.all_reduce_many, tensors),
        }
        self._facts.fusion = self._compare("fusion", SMALL_BYTES * FUSED_TENSORS, variants)

    def repeat_one_call(self) -> None:
        """Each rank does the same work and then an all-to-all, and the two are timed apart."""
        timer, comm = self._timer, self._comm
        part = max(self._long_bytes // 64 // comm.size // 4, 1) * 4
        call = partial(comm.all_to_all, *(timer.tensor(part * comm.size) for _ in range(2)))
        work = partial(np.sort, np.random.default_rng(0).random(_WORK_ELEMENTS))
        started, start = time.monotonic(), timer.load.read()
        steps: list[list[float]] = []
        while len(steps) < _STEADY_CALLS and timer.seconds_left() > 0:
            working = HostTimer().back_to_back([work], timer.comm.barrier)
            steps.append([working, timer.device.timer.back_to_back([call], timer.comm.barrier)])
        if steps and not self._withholds("steadiness", start):
            works, calls = np.array(all_gather_over_control(timer.comm, steps)).T
            subject = "all_to_all", "+".join(self._facts.backends), part * comm.size
            self._facts.series.append(
                CallSeries(*subject, works.argmax(axis=1), np.ptp(works, axis=1), calls.max(axis=1))
            )
            self._facts.span_us = timer.max_over_ranks(time.monotonic() - started) * 1e6

    def probe_backends(self) -> None:
        if self._withholds("backends", self._start):
            return
        with ExitStack() as stack:
            comms = {"+".join(self._facts.backends): self._comm}
            for name in self._other_backends():
                try:
                    comms[name] = stack.enter_context(connect(self._timer.device, name))
                except CommError as error:
                    self._facts.notes.append(f"{name} was not tried: {error}")
            if len(comms) > 1:
                for nbytes in dict.fromkeys([SMALL_BYTES, self._long_bytes]):
                    variants = {
                        name: self._all_reduce(comm, nbytes) for name, comm in comms.items()
                    }
                    self._facts.rivals += filter(
                        None, [self._compare("backends", nbytes, variants)]
                    )

            timings = self._facts.rivals[-1] if self._facts.rivals else None
            striped = timings and len(self._facts.hosts) > 1 and "native" in timings.times_us
            if timings and striped and timings.is_faster("native", _WORTH_RECONNECTING):
                self._average_over_connections(
                    timings, {"native": partial(connect, self._timer.device, "native")}
                )

    def _average_over_connections(
        self, timings: VariantTimes, connectors: Mapping[str, Callable[[], Communicator]]
    ) -> None:
        """Average these over new connections: ports decide which flows share a path or cap."""
        draws = {variant: [timings.times_us[variant]] for variant in connectors}
        for variant in [*connectors] * _RECONNECTS:
            if self._timer.seconds_left() <= 0:
                break
            with connectors[variant]() as comm:
                call = self._all_reduce(comm, timings.bytes)
                draws[variant] += self._timer.time_variants(
                    {variant: call}, brief=True, rounds=2
                ).values()
        for variant, rounds in draws.items():
            quartiles = [np.percentile(times, [25, 50, 75]) for times in rounds]
            timings.times_us[variant] = np.mean(quartiles, axis=0).tolist()

    def _other_backends(self) -> Iterator[str]:
        facts = self._facts
        for name in self._comm.backends:
            unsuited = name == "tcp" or (BACKENDS[name].stream_ordered and facts.device == "cpu")
            if unsuited or facts.backends == [name]:
                continue
            needs_torch = name == "gloo" and facts.device == "cpu"
            if self._timer.seconds_left() > self._torch_import_seconds() * needs_torch:
                yield name
            else:
                facts.notes.append(f"no time was left to try {name}: raise --seconds")

    def _torch_import_seconds(self) -> float:
        """An import cannot be cut short, and ranks that share cores make it in turn."""
        machine = self._facts.places[self._comm.rank].machine
        here = [place for place in self._facts.places if place.machine == machine]
        cores = {core for place in here for core in place.cores}
        return _TORCH_IMPORT_SECONDS * self._timer.max_over_ranks(max(len(here) / len(cores), 1))

    def _bypasses_ip(self) -> bool:
        before = ip_bytes_sent()
        self._timer.time_us(self._all_reduce(self._comm, self._long_bytes))
        sent = ip_bytes_sent() - before if before else self._long_bytes
        return self._timer.max_over_ranks(sent) < self._long_bytes / 4

    def _all_reduce(self, comm: Communicator, nbytes: int) -> BoundCall:
        return partial(comm.all_reduce, self._zeros[: nbytes // 4])

    def _compare(
        self,
        topic: str,
        nbytes: int,
        variants: dict[str, BoundCall],
        *,
        brief: bool = False,
        link_bound: str | None = None,
    ) -> VariantTimes | None:
        """The first variant is the current one. A link may be what holds `link_bound` back."""
        start, current = self._timer.load.read(), next(iter(variants))
        times = self._timer.time_variants(variants, brief=brief)
        if current not in times or len(times) < 2:
            self._facts.notes.append(f"time ran out while probing {topic}: raise --seconds")
            return None
        holds_anyway = link_bound in times and is_set_by_the_link(times, link_bound)
        if not holds_anyway and self._withholds(topic, start):
            return None
        return VariantTimes("all_reduce", nbytes, current, times)

    def _withholds(self, topic: str, start: Counters) -> bool:
        """Whether other work has taken the ranks' cores since `start`. If so, it is noted."""
        if busy := bool(starved_by_others(measured := self._timer.load.since(start))):
            self._withheld.append(topic)
            self._disturbed = measured
        return busy
