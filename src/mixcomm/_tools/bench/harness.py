"""Checks and times one case on several adapters, in interleaved rounds."""

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count, cycle, islice, repeat, starmap
from statistics import fmean, median
from typing import Any

from mixcomm import _bandwidth as bandwidth
from mixcomm._tools.bench.adapters.base import LibraryAdapter, UnsupportedError
from mixcomm._tools.bench.buffer_pool import BufferPool, BufferSlot
from mixcomm._tools.bench.checking import Check
from mixcomm._tools.bench.coordinator import AdapterCoordinator, Coordinator
from mixcomm._tools.bench.devices import DeviceBytes
from mixcomm._tools.bench.load import worst_share
from mixcomm._tools.bench.operations import Case
from mixcomm._tools.bench.reference import Reference
from mixcomm._tools.bench.results import Outcome, Result, Skipped, Times
from mixcomm._tools.bench.sizes import format_size, with_bytes
from mixcomm._tools.bench.timing import BoundCall

_MEMORY_CEILING = 0.8  # Of what is available, for buffers and the libraries' scratch together.
_CALLS_A_ROUND = 10  # With fewer short calls, the ranks' uneven start would weigh on the time.
# A run this long, or of this many calls, gives a call's time well enough to plan with.
_ESTIMATE_US, _ESTIMATE_CALLS = 500.0, 256
_LATE_ARRIVAL_S = 0.005  # Far longer than a barrier that does not wait would take.

_Slots = dict[BufferPool, list[BufferSlot]]


@dataclass(frozen=True)
class Method:
    """How to measure. It must be equal on all ranks."""

    trials: int | None = None  # Calls timed each way. None leaves that to the next four.
    seconds: float = 0.03
    min_trials: int = 10
    max_trials: int = 1_000_000
    max_samples: int = 2000  # Enough for a p99 with 20 samples above it. With 0, rounds stand in.
    warmups: int = 5
    # Untimed calls before each round too, so that a link's burst allowance is spent.
    lead_in_seconds: float = 0.0
    checks: int = 1
    rounds: int = 5  # The most rounds that an adapter's trials are spread over.
    reuse_buffers: bool = False
    memory_fraction: float | None = None  # Of what is available. None takes all that is safe.
    reference: bool = False  # Time the `Reference` in each round, if the calls stay in one host.


@dataclass
class _Measurement:
    """One adapter's calls and times on one case."""

    adapter: LibraryAdapter
    calls: Iterator[BoundCall]
    wrong: int | None
    case: Case
    rounds: int = 0
    trials: int = 0
    lead_in: int = 0
    sample_count: int = 0
    round_times: list[float] = field(default_factory=list)
    samples: list[float] = field(default_factory=list)
    reference_times: list[float] = field(default_factory=list)


class Harness:
    """Making one, and each method, is collective, and gives every rank the same answer.

    `inspect` is shown each checked call's slot, "before" and "after", on one rank at a time.
    `checkpoint` is called on all ranks between the steps of a measurement, and may raise to end it.
    """

    def __init__(
        self,
        adapters: Sequence[LibraryAdapter],
        method: Method,
        inspect: Callable[[str, LibraryAdapter, Case, BufferSlot], None] | None = None,
        coordinator: Coordinator | None = None,
        checkpoint: Callable[[], None] = lambda: None,
    ) -> None:
        self._checkpoint = checkpoint
        self.adapters, self.method, self._inspect = adapters, method, inspect
        coordinator = coordinator or AdapterCoordinator(
            min(adapters, key=lambda each: each.coordinator_order)
        )
        self.coordinator = coordinator
        self.device = adapters[0].device
        ordinary = BufferPool(self.device, coordinator.rank)
        self._pools = {
            each: BufferPool(self.device, coordinator.rank, each.allocate_shared)
            if each.shared_tensors
            else ordinary
            for each in adapters
        }
        self._seeds = count()
        self._unsupported: dict[tuple[LibraryAdapter, Case], str | None] = {}
        # The best of several: one time slice lost here would leave every case with few samples.
        self._barrier_us = min(self._estimate(repeat(coordinator.barrier)) for _ in range(5))
        on_one_host = self.device.kind == "cpu" and not any(coordinator.hosts)
        self._reference = Reference(coordinator) if method.reference and on_one_host else None

        devices = coordinator.all_gather_object(
            [coordinator.machines[coordinator.rank], self.device.index]
        )
        sharers = devices.count(devices[coordinator.rank])
        self.available_memory: int = min(
            coordinator.all_gather_object(self.device.available_memory(sharers))
        )
        ceiling = _MEMORY_CEILING / (1 + max(adapter.scratch for adapter in adapters))
        self.memory_fraction = min(method.memory_fraction or 1.0, ceiling)
        pools = len(set(self._pools.values()))
        self.memory_limit = int(self.available_memory * self.memory_fraction) // pools

    def measure(self, case: Case, among: Sequence[LibraryAdapter] | None = None) -> list[Outcome]:
        """One outcome for each adapter, or each of `among`, in their order."""
        adapters = self.adapters if among is None else among
        reasons = {adapter: self._unsupported_reason(adapter, case) for adapter in adapters}
        supported = [adapter for adapter, reason in reasons.items() if reason is None]
        results = {}
        if supported:
            slots, shortage = self._allocate_slots(supported, case)
            if shortage:
                reasons |= dict.fromkeys(supported, shortage)
            else:
                results = self._measure_all(supported, case, slots)
        return [
            results.get(adapter) or Skipped(**_subject(adapter, case), reason=str(reason))
            for adapter, reason in reasons.items()
        ]

    def _unsupported_reason(self, adapter: LibraryAdapter, case: Case) -> str | None:
        """Why `adapter` cannot make this call, found by trying it once at the least size."""
        operation = case.operation
        if operation.reduces and not case.dtype.can_reduce(case.reduction):
            return f"{case.reduction} is not defined for {case.dtype.name}"
        if not any(operation.receivers(rank, case.root) for rank in range(case.ranks)):
            return f"{operation.name} needs more ranks"
        if operation.echoed and case.ranks % 2:
            return f"{operation.name} needs an even number of ranks"
        if too_large := adapter.why_unsupported(case):
            return too_large
        probe = with_bytes(case, 1)
        if (adapter, probe) not in self._unsupported:
            (slot,) = self._pools[adapter].allocate_slots(probe, room=0)
            Check(probe, self.coordinator.rank, self.device, seed=0).prepare(slot)
            reason = None
            try:
                adapter.try_call(probe, slot)
            except UnsupportedError as error:
                reason = str(error)
            self._unsupported[adapter, probe] = self.coordinator.first_error(reason)
        return self._unsupported[adapter, probe]

    def _allocate_slots(
        self, adapters: list[LibraryAdapter], case: Case
    ) -> tuple[_Slots, str | None]:
        if case.footprint > self.memory_limit:
            return {}, f"a rank's buffers may take only {format_size(self.memory_limit)} of memory"
        slots: _Slots = {}
        room = 0 if self.method.reuse_buffers else self.memory_limit
        for pool in dict.fromkeys(self._pools[adapter] for adapter in adapters):
            reason = None
            try:
                slots[pool] = pool.allocate_slots(case, room)
            except MemoryError:
                reason = f"rank {self.coordinator.rank} is out of memory"
            # Agreed pool by pool, since the next one's allocation may be collective.
            if shortage := self.coordinator.first_error(reason):
                return {}, shortage
        return slots, None

    def _measure_all(
        self, adapters: list[LibraryAdapter], case: Case, slots: _Slots
    ) -> dict[LibraryAdapter, Result]:
        measurements = []
        for adapter in adapters:
            self._checkpoint()
            own = slots[self._pools[adapter]]
            calls = _endless_calls(adapter, case, own)
            wrong = [
                self._check(adapter, each, own[0]) for each in case.variants() * self.method.checks
            ]
            total = sum(self.coordinator.all_gather_object(sum(wrong))) if wrong else None
            measurements.append(_Measurement(adapter, calls, total, case))
        inputs = Check(case, self.coordinator.rank, self.device, next(self._seeds))
        for own in slots.values():
            inputs.prepare_for_timing(own)
        start = self.coordinator.load.read()
        with _no_garbage_collection():
            for measurement in measurements:
                self._checkpoint()
                self._warm_up(measurement)
            for round_index in range(self.method.rounds):
                # Alternate the order, so that no adapter always runs first or after the same one.
                for measurement in measurements[:: -1 if round_index % 2 else 1]:
                    if round_index < measurement.rounds:
                        self._checkpoint()
                        self._time_round(measurement, round_index)
        starved = self.coordinator.load.starved_since(start)
        share = worst_share(starved) if starved else None
        return {each.adapter: self._result(each, share) for each in measurements}

    def _check(self, adapter: LibraryAdapter, case: Case, slot: BufferSlot) -> int:
        call = adapter.bind(case, slot)
        if not case.operation.moves_data:
            return self._leaves_early(call)
        check = Check(case, self.coordinator.rank, self.device, next(self._seeds))
        check.prepare(slot)
        self._show("before", adapter, case, slot)
        call()
        self._show("after", adapter, case, slot)
        return check.count_wrong(slot)

    def _show(self, moment: str, adapter: LibraryAdapter, case: Case, slot: BufferSlot) -> None:
        if self._inspect is None:
            return
        for rank in range(self.coordinator.size):
            if rank == self.coordinator.rank:
                self._inspect(moment, adapter, case, slot)
            self.coordinator.barrier()

    def _leaves_early(self, barrier: BoundCall) -> bool:
        """Whether this rank got past `barrier` before a rank on the same clock had reached it."""
        coordinator = self.coordinator
        coordinator.barrier()
        if coordinator.rank == coordinator.size - 1:
            time.sleep(_LATE_ARRIVAL_S)
        arrived = time.monotonic_ns()
        self.device.timer.back_to_back([barrier], lambda: None)  # Waits for the device as well.
        left = time.monotonic_ns()
        arrivals = zip(coordinator.machines, coordinator.all_gather_object(arrived), strict=True)
        return any(
            left < at
            for machine, at in arrivals
            if machine == coordinator.machines[coordinator.rank]
        )

    def _warm_up(self, measurement: _Measurement) -> None:
        """Make the untimed calls, and settle how many are to be timed."""
        method = self.method
        self.device.timer.back_to_back(
            islice(measurement.calls, method.warmups), self.coordinator.barrier
        )
        if method.trials is None:
            call_us, budget_us = self._estimate(measurement.calls), method.seconds * 1e6
            call_us = max(call_us, budget_us / method.max_trials)
            measurement.trials = max(int(budget_us / call_us), method.min_trials)
            affordable = int(budget_us / (call_us + self._barrier_us))
            measurement.sample_count = min(max(affordable, method.min_trials), method.max_samples)
            measurement.rounds = min(measurement.trials, method.rounds)
            measurement.lead_in = int(method.lead_in_seconds * 1e6 / call_us)
        else:
            measurement.trials = measurement.sample_count = method.trials
            measurement.rounds = min(max(measurement.trials // _CALLS_A_ROUND, 1), method.rounds)
        if (variants := len(measurement.case.variants())) > 1:
            # Whole cycles in each round, or else rounds would move different numbers of bytes.
            measurement.trials += -measurement.trials % (variants * measurement.rounds)

    def _estimate(self, calls: Iterator[BoundCall]) -> float:
        timer, coordinator = self.device.timer, self.coordinator

        def run(number: int) -> float:
            elapsed = timer.back_to_back(islice(calls, number), coordinator.spread_over_cores)
            return coordinator.max_over_ranks([elapsed])[0]

        number = 1
        while (elapsed := run(number)) < _ESTIMATE_US and number < _ESTIMATE_CALLS:
            number *= 4
        return elapsed / number

    def _time_round(self, measurement: _Measurement, round_index: int) -> None:
        timer, barrier = self.device.timer, self.coordinator.barrier
        trials, samples = (
            len(range(round_index, total, measurement.rounds))
            for total in (measurement.trials, measurement.sample_count)
        )
        timer.back_to_back(
            islice(measurement.calls, measurement.lead_in), self.coordinator.spread_over_cores
        )
        calls = islice(measurement.calls, trials)
        measurement.round_times.append(
            fmean(timer.one_by_one(calls, barrier))  # This leaves the rewriting out.
            if measurement.case.rewritten
            else timer.back_to_back(calls, barrier) / trials
        )
        measurement.samples += timer.one_by_one(islice(measurement.calls, samples), barrier)
        if self._reference:
            measurement.reference_times.append(self._reference.time_us())

    def _result(self, measurement: _Measurement, starved_share: float | None) -> Result:
        case, max_over_ranks = measurement.case, self.coordinator.max_over_ranks
        references = max_over_ranks(measurement.reference_times)
        rounds = max_over_ranks(measurement.round_times)
        times = Times.summarise(max_over_ranks(measurement.samples) or rounds, rounds)
        name, size, has_bandwidth = (
            case.operation.name,
            case.message_bytes,
            case.operation.moves_data,
        )
        return Result(
            **_subject(measurement.adapter, case),
            time_us=times,
            algbw_GBps=bandwidth.algbw(size, times.mean) if has_bandwidth else None,
            busbw_GBps=bandwidth.busbw(name, size, times.mean, case.ranks)
            if has_bandwidth
            else None,
            wrong=measurement.wrong,
            samples=len(measurement.samples),
            back_to_back_calls=measurement.trials,
            reference_us=median(references) if references else None,
            starved_share=starved_share,
        )


def _endless_calls(
    adapter: LibraryAdapter, case: Case, slots: list[BufferSlot]
) -> Iterator[BoundCall]:
    """Where the case asks for it, taking a call from here rewrites that call's input."""
    bound = [(adapter.bind(each, slot), slot.input) for slot in slots for each in case.variants()]

    def after_rewriting(call: BoundCall, input: DeviceBytes | None) -> BoundCall:
        if input is not None:
            input.view(case.dtype.storage).fill(1)
        return call

    if case.rewritten:
        return starmap(after_rewriting, cycle(bound))
    return cycle([call for call, _ in bound])


def _subject(adapter: LibraryAdapter, case: Case) -> dict[str, Any]:
    operation = case.operation
    return {
        "op": operation.name,
        "dist": adapter.dist,
        "backend": adapter.backend,
        "dtype": case.dtype.name if operation.moves_data else None,
        "ranks": case.ranks,
        "bytes": case.message_bytes,
        "in_place": case.in_place,
        "reduction": case.reduction if operation.reduces else None,
        "root": case.root if operation.rooted else None,
        "async_op": case.async_op,
        "device": adapter.device.kind,
        "tcp_streams": adapter.tcp_streams,
        "codec": adapter.codec,
        "shared_tensors": adapter.shared_tensors,
    }


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
