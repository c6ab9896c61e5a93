"""Measures the live job. Every function here is collective, and adds to the same `Facts` on all."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import asdict
from functools import cached_property, partial

import numpy as np

from mixcomm._startup import init
from mixcomm._tools.bench.devices import Device
from mixcomm._tools.bench.referee import share_over_control
from mixcomm._tools.bench.timing import Call, HostTimer
from mixcomm._tools.bench.transports import backends_in_use
from mixcomm._tools.doctor.facts import Facts, Place, Race, Series
from mixcomm._tools.doctor.links import probe_links
from mixcomm._tools.doctor.machine import call_site_of, ip_bytes_sent
from mixcomm._tools.doctor.stopwatch import LARGEST_BYTES, Stopwatch, long_size
from mixcomm.backends.registry import BACKENDS
from mixcomm.communicator import Communicator
from mixcomm.errors import CommError

CODECS = ("bf16", "int8", "1bit")
"""From the mildest. fp16 costs and saves what bf16 does."""
SMALL_BYTES, FUSED_TENSORS = 1 << 10, 64

_STREAM_COUNTS = (1, 16, 4, 8, 2)  # Those that tell most come first, in case time runs out.
_REDIALS, _WORTH_REDIALLING = 7, 1.3
_SIZE_STEP, _LEAST_CODEC_BYTES = 4, 16 << 10
_STEADY_CALLS, _WORK_ELEMENTS = 100, 100_000  # About a millisecond of sorting.
_TORCH_IMPORT_SECONDS = 4.0


def probe(lead: Communicator, backend: str, device: Device, seconds: float) -> Facts:
    """`lead` is on `native`, and keeps the ranks in step while `backend` is examined."""
    watch = Stopwatch(lead, device, seconds)
    places = [Place(**place) for place in share_over_control(lead, asdict(call_site_of(lead)))]
    with connect(device, backend) as comm:
        facts = Facts("probe", places, backends_in_use(comm, backend, device.kind), device.kind)
        if comm.size == 1:
            facts.notes.append("a job of one rank has nothing to measure")
            return facts
        facts.tcp_streams = len(lead.stats()["native"]["streams"]) or None
        job = _Job(watch, comm, facts)
        # Each has until its share of the time has passed, and leaves what it saves to the next.
        probes: list[tuple[str, Callable[[], None], float]] = [
            ("links", partial(probe_links, watch, comm, facts), 0.25),
            ("streams", job.race_streams, 0.58),
            ("compression", job.race_codecs, 0.78),
            ("fusion", job.race_fusion, 0.82),
            ("steadiness", job.repeat_one_call, 0.86),
            ("other backends", job.race_backends, 1.0),
        ]
        for name, run, share in probes:
            if watch.allow_until(share):
                run()
            else:
                facts.notes.append(f"no time was left to probe {name}: raise --seconds")
    return facts


def connect(device: Device, backend: str, tcp_streams: int | None = None) -> Communicator:
    gpu = device.index if device.kind == "cuda" else None
    # A trace of the probe would hide the job's own, as the directory's latest run.
    return init(backend=backend, device=gpu, tcp_streams=tcp_streams, log=False, trace="")


class _Job:
    def __init__(self, watch: Stopwatch, comm: Communicator, facts: Facts) -> None:
        self._watch, self._comm, self._facts = watch, comm, facts
        self._zeros = watch.tensor(LARGEST_BYTES)

    @cached_property
    def _long_bytes(self) -> int:
        return long_size(lambda nbytes: self._watch.time_us(self._all_reduce(self._comm, nbytes)))

    def race_streams(self) -> None:
        facts, nbytes = self._facts, self._long_bytes
        if len(facts.hosts) == 1:
            return
        ours = facts.backends in (["native"], ["tcp"])
        facts.bypasses_ip = not ours and self._bypasses_ip()
        if facts.bypasses_ip:
            return
        current = str(facts.tcp_streams) if ours else "+".join(facts.backends)
        backend = facts.backends[0] if ours else "native"
        ways = {current: self._all_reduce(self._comm, nbytes)}
        with ExitStack() as stack:
            # Starting a communicator on many hosts takes time, and half is kept for the race.
            reserve = self._watch.seconds_left() / 2
            for count in _STREAM_COUNTS:
                if str(count) not in ways and (count == 1 or self._watch.seconds_left() > reserve):
                    rival = connect(self._watch.device, backend, count)
                    ways[str(count)] = self._all_reduce(stack.enter_context(rival), nbytes)
            race = facts.streams = self._race("streams", nbytes, ways)
        if race and "1" in race.times_us:
            counts = [way for way in race.times_us if way.isdecimal()]
            helpful = [way for way in counts if race.wins(way, _WORTH_REDIALLING, over="1")]
            dials = {w: partial(connect, self._watch.device, backend, int(w)) for w in helpful}
            self._redial(race, dials)

    def race_codecs(self) -> None:
        from mixcomm.compress import CompressedAllReduce

        noise = self._watch.tensor(nbytes := self._long_bytes, noise=True)
        while nbytes >= _LEAST_CODEC_BYTES:
            ways = {"none": self._all_reduce(self._comm, nbytes)}
            for codec in CODECS:
                reduce = CompressedAllReduce(self._comm, codec, op="avg")
                ways[codec] = partial(reduce, noise[: nbytes // 4])
            if not (
                race := self._race("compression", nbytes, ways, brief=nbytes < self._long_bytes)
            ):
                break
            self._facts.codecs.insert(0, race)
            if all(race.gain(way) <= 1 for way in race.times_us):
                break  # Shorter calls gain still less.
            nbytes //= _SIZE_STEP

    def race_fusion(self) -> None:
        comm = self._comm
        tensors = [self._watch.tensor(SMALL_BYTES) for _ in range(FUSED_TENSORS)]

        def one_by_one() -> None:
            for tensor in tensors:
                comm.all_reduce(tensor)

        ways: dict[str, Call] = {
            "separate": one_by_one,
            "fused": partial(comm.all_reduce_many, tensors),
        }
        self._facts.fusion = self._race("fusion", SMALL_BYTES * FUSED_TENSORS, ways)

    def repeat_one_call(self) -> None:
        """Each rank does the same work and then an all-to-all, and the two are timed apart."""
        watch, comm = self._watch, self._comm
        part = max(self._long_bytes // 64 // comm.size // 4, 1) * 4
        call = partial(comm.all_to_all, *(watch.tensor(part * comm.size) for _ in range(2)))
        work = partial(np.sort, np.random.default_rng(0).random(_WORK_ELEMENTS))
        started = time.monotonic()
        steps: list[list[float]] = []
        while len(steps) < _STEADY_CALLS and watch.seconds_left() > 0:
            working = HostTimer().back_to_back([work], watch.comm.barrier)
            steps.append([working, watch.device.timer.back_to_back([call], watch.comm.barrier)])
        if steps:
            works, calls = np.array(share_over_control(watch.comm, steps)).T
            subject = "all_to_all", "+".join(self._facts.backends), part * comm.size
            self._facts.series.append(
                Series(*subject, works.argmax(axis=1), np.ptp(works, axis=1), calls.max(axis=1))
            )
            self._facts.span_us = watch.slowest(time.monotonic() - started) * 1e6

    def race_backends(self) -> None:
        with ExitStack() as stack:
            comms = {"+".join(self._facts.backends): self._comm}
            for name in self._other_backends():
                try:
                    comms[name] = stack.enter_context(connect(self._watch.device, name))
                except CommError as error:
                    self._facts.notes.append(f"{name} was not tried: {error}")
            if len(comms) > 1:
                for nbytes in dict.fromkeys([SMALL_BYTES, self._long_bytes]):
                    ways = {name: self._all_reduce(comm, nbytes) for name, comm in comms.items()}
                    self._facts.rivals += filter(None, [self._race("backends", nbytes, ways)])

            race = self._facts.rivals[-1] if self._facts.rivals else None
            striped = race and len(self._facts.hosts) > 1 and "native" in race.times_us
            if race and striped and race.wins("native", _WORTH_REDIALLING):
                self._redial(race, {"native": partial(connect, self._watch.device, "native")})

    def _redial(self, race: Race, dials: Mapping[str, Callable[[], Communicator]]) -> None:
        """Average these ways over new connections: ports decide which flows share a path or cap."""
        draws = {way: [race.times_us[way]] for way in dials}
        for way in [*dials] * _REDIALS:
            if self._watch.seconds_left() <= 0:
                break
            with dials[way]() as comm:
                call = self._all_reduce(comm, race.bytes)
                draws[way] += self._watch.race({way: call}, brief=True, rounds=2).values()
        for way, rounds in draws.items():
            quartiles = [np.percentile(times, [25, 50, 75]) for times in rounds]
            race.times_us[way] = np.mean(quartiles, axis=0).tolist()

    def _other_backends(self) -> Iterator[str]:
        facts = self._facts
        for name in self._comm.backends:
            unsuited = name == "tcp" or (BACKENDS[name].gpu_only and facts.device == "cpu")
            if unsuited or facts.backends == [name]:
                continue
            needs_torch = name == "gloo" and facts.device == "cpu"
            if self._watch.seconds_left() > self._torch_import_seconds() * needs_torch:
                yield name
            else:
                facts.notes.append(f"no time was left to try {name}: raise --seconds")

    def _torch_import_seconds(self) -> float:
        """An import cannot be cut short, and ranks that share cores make it in turn."""
        machine = self._facts.places[self._comm.rank].machine
        here = [place for place in self._facts.places if place.machine == machine]
        cores = {core for place in here for core in place.cores}
        return _TORCH_IMPORT_SECONDS * self._watch.slowest(max(len(here) / len(cores), 1))

    def _bypasses_ip(self) -> bool:
        before = ip_bytes_sent()
        self._watch.time_us(self._all_reduce(self._comm, self._long_bytes))
        sent = ip_bytes_sent() - before if before else self._long_bytes
        return self._watch.slowest(sent) < self._long_bytes / 4

    def _all_reduce(self, comm: Communicator, nbytes: int) -> Call:
        return partial(comm.all_reduce, self._zeros[: nbytes // 4])

    def _race(
        self, topic: str, nbytes: int, ways: dict[str, Call], *, brief: bool = False
    ) -> Race | None:
        """The first way is the current one."""
        times, current = self._watch.race(ways, brief=brief), next(iter(ways))
        if current in times and len(times) > 1:
            return Race("all_reduce", nbytes, current, times)
        self._facts.notes.append(f"time ran out while probing {topic}: raise --seconds")
        return None
