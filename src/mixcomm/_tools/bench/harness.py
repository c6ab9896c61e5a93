"""Checks and times one case on several contenders, in turns."""

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count, cycle, islice, repeat
from typing import Any

from mixcomm import _bandwidth as bandwidth
from mixcomm._tools.bench.arena import Arena, Slot
from mixcomm._tools.bench.checking import Check
from mixcomm._tools.bench.contenders.base import Contender, UnsupportedError
from mixcomm._tools.bench.operations import Case
from mixcomm._tools.bench.referee import PlayerReferee, Referee
from mixcomm._tools.bench.results import Outcome, Result, Skipped, Times
from mixcomm._tools.bench.sizes import format_size, with_bytes
from mixcomm._tools.bench.timing import Call

_MEMORY_CEILING = 0.8  # Of what is available, for buffers and the libraries' scratch together.
_CALLS_A_ROUND = 10  # With fewer short calls, the ranks' uneven start would weigh on the time.
_ESTIMATE_US = 500.0  # A run this long gives a call's time well enough to plan with.
_LATE_ARRIVAL_S = 0.005  # Far longer than a barrier that does not wait would take.


@dataclass(frozen=True)
class Method:
    """How to measure. It must be equal on all ranks."""

    trials: int | None = None  # Calls timed each way. None leaves that to the next three.
    seconds: float = 0.03
    min_trials: int = 10
    max_samples: int = 2000  # Enough for a p99 with 20 samples above it. With 0, rounds stand in.
    warmups: int = 5
    # Untimed calls before each turn too, so that a link's burst allowance is spent.
    lead_in_seconds: float = 0.0
    checks: int = 1
    rounds: int = 5  # The most turns that a contender's trials are spread over.
    reuse_buffers: bool = False
    memory_fraction: float | None = None  # Of what is available. None takes all that is safe.


@dataclass
class _Entry:
    """One contender's progress on one case."""

    contender: Contender
    calls: Iterator[Call]
    wrong: int | None
    rounds: int = 0
    trials: int = 0
    lead_in: int = 0
    sample_count: int = 0
    round_times: list[float] = field(default_factory=list)
    samples: list[float] = field(default_factory=list)


class Harness:
    """Making one, and each method, is collective, and gives every rank the same answer.

    `inspect` is shown each checked call's slot, "before" and "after", on one rank at a time.
    """

    def __init__(
        self,
        contenders: Sequence[Contender],
        method: Method,
        inspect: Callable[[str, Contender, Case, Slot], None] | None = None,
        referee: Referee | None = None,
    ) -> None:
        self.contenders, self.method, self._inspect = contenders, method, inspect
        referee = referee or PlayerReferee(min(contenders, key=lambda each: each.referee_order))
        self.referee = referee
        self.device = contenders[0].device
        self._arena = Arena(self.device, referee.rank)
        self._seeds = count()
        self._refusals: dict[tuple[Contender, Case], str | None] = {}
        self._line_up_us = self._estimate(repeat(referee.line_up))

        homes = referee.share([referee.machines[referee.rank], self.device.index])
        sharers = homes.count(homes[referee.rank])
        self.available_memory: int = min(referee.share(self.device.available_memory(sharers)))
        ceiling = _MEMORY_CEILING / (1 + max(contender.scratch for contender in contenders))
        self.memory_fraction = min(method.memory_fraction or 1.0, ceiling)
        self.memory_limit = int(self.available_memory * self.memory_fraction)

    def measure(self, case: Case, among: Sequence[Contender] | None = None) -> list[Outcome]:
        """One outcome for each contender, or each of `among`, in their order."""
        contenders = self.contenders if among is None else among
        reasons = {contender: self._refusal(contender, case) for contender in contenders}
        able = [contender for contender, reason in reasons.items() if reason is None]
        results = {}
        if able:
            slots, shortage = self._lay_out(case)
            if shortage:
                reasons |= dict.fromkeys(able, shortage)
            else:
                results = self._compete(able, case, slots)
        return [
            results.get(contender) or Skipped(**_subject(contender, case), reason=str(reason))
            for contender, reason in reasons.items()
        ]

    def _refusal(self, contender: Contender, case: Case) -> str | None:
        """Why `contender` cannot make this call, found by trying it once at the least size."""
        operation = case.operation
        if operation.reduces and not case.dtype.can_reduce(case.reduction):
            return f"{case.reduction} is not defined for {case.dtype.name}"
        if not any(operation.receivers(rank, case.root) for rank in range(case.ranks)):
            return f"{operation.name} needs more ranks"
        if too_large := contender.size_complaint(case):
            return too_large
        probe = with_bytes(case, 1)
        if (contender, probe) not in self._refusals:
            (slot,) = self._arena.lay_out(probe, room=0)
            Check(probe, self.referee.rank, self.device, seed=0).prepare(slot)
            complaint = None
            try:
                contender.try_out(probe, slot)
            except UnsupportedError as error:
                complaint = str(error)
            self._refusals[contender, probe] = self.referee.first_complaint(complaint)
        return self._refusals[contender, probe]

    def _lay_out(self, case: Case) -> tuple[list[Slot], str | None]:
        if case.footprint > self.memory_limit:
            return [], f"a rank's buffers may take only {format_size(self.memory_limit)} of memory"
        slots, complaint = [], None
        try:
            slots = self._arena.lay_out(case, 0 if self.method.reuse_buffers else self.memory_limit)
        except MemoryError:
            complaint = f"rank {self.referee.rank} is out of memory"
        return slots, self.referee.first_complaint(complaint)

    def _compete(
        self, contenders: list[Contender], case: Case, slots: list[Slot]
    ) -> dict[Contender, Result]:
        entries = []
        for contender in contenders:
            calls = [contender.bind(case, slot) for slot in slots]
            wrong = [self._check(contender, case, slots[0]) for _ in range(self.method.checks)]
            total = sum(self.referee.share(sum(wrong))) if wrong else None
            entries.append(_Entry(contender, cycle(calls), total))
        Check(case, self.referee.rank, self.device, next(self._seeds)).prepare_for_timing(slots)
        with _no_garbage_collection():
            for entry in entries:
                self._warm_up(entry)
            for turn in range(self.method.rounds):
                # Going first, or after a particular rival, is not always the same one's lot.
                for entry in entries[:: -1 if turn % 2 else 1]:
                    if turn < entry.rounds:
                        self._take_turn(entry, turn)
        return {entry.contender: self._result(entry, case) for entry in entries}

    def _check(self, contender: Contender, case: Case, slot: Slot) -> int:
        call = contender.bind(case, slot)
        if not case.operation.moves_data:
            return self._leaves_early(call)
        check = Check(case, self.referee.rank, self.device, next(self._seeds))
        check.prepare(slot)
        self._show("before", contender, case, slot)
        call()
        self._show("after", contender, case, slot)
        return check.count_wrong(slot)

    def _show(self, moment: str, contender: Contender, case: Case, slot: Slot) -> None:
        if self._inspect is None:
            return
        for rank in range(self.referee.size):
            if rank == self.referee.rank:
                self._inspect(moment, contender, case, slot)
            self.referee.line_up()

    def _leaves_early(self, barrier: Call) -> bool:
        """Whether this rank got past `barrier` before a rank on the same clock had reached it."""
        referee = self.referee
        referee.line_up()
        if referee.rank == referee.size - 1:
            time.sleep(_LATE_ARRIVAL_S)
        arrived = time.monotonic_ns()
        self.device.timer.back_to_back([barrier], lambda: None)  # Waits for the device as well.
        left = time.monotonic_ns()
        arrivals = zip(referee.machines, referee.share(arrived), strict=True)
        return any(
            left < at for machine, at in arrivals if machine == referee.machines[referee.rank]
        )

    def _warm_up(self, entry: _Entry) -> None:
        """Make the untimed calls, and settle how many are to be timed."""
        method = self.method
        self.device.timer.back_to_back(islice(entry.calls, method.warmups), self.referee.line_up)
        if method.trials is None:
            call_us, budget_us = self._estimate(entry.calls), method.seconds * 1e6
            entry.trials = max(int(budget_us / call_us), method.min_trials)
            affordable = int(budget_us / (call_us + self._line_up_us))
            entry.sample_count = min(max(affordable, method.min_trials), method.max_samples)
            entry.rounds = min(entry.trials, method.rounds)
            entry.lead_in = int(method.lead_in_seconds * 1e6 / call_us)
        else:
            entry.trials = entry.sample_count = method.trials
            entry.rounds = min(max(entry.trials // _CALLS_A_ROUND, 1), method.rounds)

    def _estimate(self, calls: Iterator[Call]) -> float:
        timer, referee = self.device.timer, self.referee

        def run(number: int) -> float:
            elapsed = timer.back_to_back(islice(calls, number), referee.spread_out)
            return referee.slowest([elapsed])[0]

        number = 1
        while (elapsed := run(number)) < _ESTIMATE_US:
            number *= 4
        return elapsed / number

    def _take_turn(self, entry: _Entry, turn: int) -> None:
        timer, line_up = self.device.timer, self.referee.line_up
        trials, samples = (
            len(range(turn, total, entry.rounds)) for total in (entry.trials, entry.sample_count)
        )
        timer.back_to_back(islice(entry.calls, entry.lead_in), self.referee.spread_out)
        entry.round_times.append(timer.back_to_back(islice(entry.calls, trials), line_up) / trials)
        entry.samples += timer.one_by_one(islice(entry.calls, samples), line_up)

    def _result(self, entry: _Entry, case: Case) -> Result:
        slowest = self.referee.slowest
        rounds = slowest(entry.round_times)
        times = Times.summarise(slowest(entry.samples) or rounds, rounds)
        name, size, has_bandwidth = (
            case.operation.name,
            case.message_bytes,
            case.operation.moves_data,
        )
        return Result(
            **_subject(entry.contender, case),
            time_us=times,
            algbw_GBps=bandwidth.algbw(size, times.mean) if has_bandwidth else None,
            busbw_GBps=bandwidth.busbw(name, size, times.mean, case.ranks)
            if has_bandwidth
            else None,
            wrong=entry.wrong,
            samples=len(entry.samples),
            back_to_back_calls=entry.trials,
        )


def _subject(contender: Contender, case: Case) -> dict[str, Any]:
    operation = case.operation
    return {
        "op": operation.name,
        "dist": contender.dist,
        "backend": contender.backend,
        "dtype": case.dtype.name if operation.moves_data else None,
        "ranks": case.ranks,
        "bytes": case.message_bytes,
        "in_place": case.in_place,
        "reduction": case.reduction if operation.reduces else None,
        "root": case.root if operation.rooted else None,
        "async_op": case.async_op,
        "device": contender.device.kind,
        "tcp_streams": contender.tcp_streams,
        "codec": contender.codec,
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
