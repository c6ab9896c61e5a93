"""Measures every routed op, and spends the time that is left where the best is in doubt.

Every decision rests on figures that the ranks have shared, so all of them take the same steps.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise

from mixcomm._runtime.routing import Range
from mixcomm._runtime.routing.table import SIZED_OPS
from mixcomm._tools.bench.buffer_pool import BufferSlot
from mixcomm._tools.bench.dtypes import DType
from mixcomm._tools.bench.harness import Harness, Method
from mixcomm._tools.bench.operations import OPERATIONS, Case, OpSpec
from mixcomm._tools.bench.results import Result
from mixcomm._tools.bench.sizes import ByteRange, format_size, with_bytes
from mixcomm._tools.bench.tuner.budget import Budget, OutOfTimeError
from mixcomm._tools.bench.tuner.selection import (
    MOST_REPEATS,
    BackendTimes,
    TuningPoint,
    route_by_size,
    route_for_all_sizes,
)

# The checked call serves as the warm-up. A round is at least one call. Rounds are kept to 200
# calls, since one cannot be cut short, and each call takes a time slice if spinning ranks lose
# their cores.
SCREENING = Method(
    seconds=0.003,
    rounds=3,
    min_trials=3,
    max_trials=600,
    max_samples=0,
    warmups=0,
    lead_in_seconds=0.002,
)
REPEAT = replace(SCREENING, seconds=0.01, rounds=2, min_trials=2, max_trials=400, checks=0)
_LEAST_BYTES, _FACTOR = 16, 4
# The sweep ends where the best all-reduce takes this share of the time: 25 ms of 40 s, which is
# 4 MiB at 1 Gbit/s. Bandwidth alone decides from there, and near ties need the time more.
_LONG_CALL_SHARE = 1 / 1600
# Nor is a size begun that would end after this share of the time, unless it is small.
_SWEEP_SHARE, _SMALL_BYTES = 0.5, 256 << 10
_BATCH = 10  # Repeats that are kept or discarded together: the kernel counts load in 10 ms ticks.


class BackendSearch:
    """`preferred(op, nbytes)` are the backends that win a tie, best first.

    `announce` is told what is measured next.
    """

    def __init__(
        self,
        harness: Harness,
        budget: Budget,
        dtype: DType,
        preferred: Callable[[str, int], list[str]],
        announce: Callable[[str], None],
    ) -> None:
        self._harness, self._budget, self._dtype = harness, budget, dtype
        self._preferred, self._announce = preferred, announce
        self._operations = _operations(harness.coordinator.hosts)
        self._costs: dict[tuple[str, int], float] = {}
        self._points: list[TuningPoint] = []
        self.candidates = {adapter.backend: adapter for adapter in harness.adapters}
        self.notes: list[str] = []

    def run(self, most_bytes: int) -> None:
        try:
            self._choose_barrier()
            self._sweep(most_bytes)
        except OutOfTimeError:
            self._end_sweep()
        with suppress(OutOfTimeError):
            for repeat in range(2 * MOST_REPEATS):  # A crossover's point may be added late.
                for op, nbytes in list(self._crossovers()) if repeat else []:
                    if self._has_time_for(op, 2 * nbytes):
                        self._add_points([op], nbytes)
                undecided = self._undecided()
                for start in range(0, len(undecided), _BATCH):
                    if self._budget.elapsed() >= self._budget.seconds:
                        return
                    self._repeat(undecided[start : start + _BATCH])

    def points(self) -> dict[str, list[TuningPoint]]:
        """By op, smallest size first."""
        screened = sorted((c for c in self._points if c.screening), key=lambda each: each.nbytes)
        by_op = {op: [each for each in screened if each.op == op] for op in self._operations}
        return {op: points for op, points in by_op.items() if points}

    def routes(self) -> dict[str, list[Range]]:
        return {
            op: (route_by_size if op in SIZED_OPS else route_for_all_sizes)(points)
            for op, points in self.points().items()
        }

    def _choose_barrier(self) -> None:
        """First, since the best barrier synchronises the ranks from then on."""
        point = self._add_points(["barrier"], 0)["barrier"]
        while point.screening and (shortlist := point.shortlist(exempt=self.candidates)):
            measure = partial(self._measure, point, shortlist, REPEAT)
            point.repeats.append(self._budget.undisturbed(measure))
        if point.screening:
            best = self.candidates[point.best()]
            self._harness.coordinator.barrier = best.bind(
                self._case("barrier", 0), BufferSlot(None, None)
            )

    def _sweep(self, most_bytes: int) -> None:
        budget, ops = self._budget, [op for op in self._operations if op != "barrier"]
        sizes = ByteRange(min(_LEAST_BYTES, most_bytes), most_bytes, _FACTOR)
        cases = sizes.apply(self._case("all_reduce", 0), self._harness.memory_limit)
        began = budget.elapsed()
        for case in cases:
            points = self._add_points(ops, nbytes := case.message_bytes)
            call_us = min(points["all_reduce"].screening.values(), default=0)
            next_ends = budget.elapsed() + _FACTOR * sum(self._costs[op, nbytes] for op in ops)
            late = next_ends - began > (budget.seconds - began) * _SWEEP_SHARE
            slow = call_us > budget.seconds * _LONG_CALL_SHARE * 1e6
            if (late or slow) and nbytes >= _SMALL_BYTES and case is not cases[-1]:
                self._end_sweep()
                return

    def _end_sweep(self) -> None:
        if not (sizes := [point.nbytes for point in self._points if point.op != "barrier"]):
            raise OutOfTimeError("time ran out before the first size was measured: raise --seconds")
        self._note(f"sizes end at {format_size(max(sizes))}, to save time: see --seconds")

    def _has_time_for(self, op: str, nbytes: int) -> bool:
        return self._budget.elapsed() + self._costs[op, nbytes] < self._budget.seconds

    def _repeat(self, undecided: Sequence[tuple[TuningPoint, list[str]]]) -> None:
        def measure() -> list[tuple[TuningPoint, BackendTimes]]:
            return [
                (point, self._measure(point, shortlist, REPEAT))
                for point, shortlist in undecided
                if self._has_time_for(point.op, point.nbytes)
            ]

        for point, times in self._budget.undisturbed(measure):
            point.repeats.append(times)

    def _crossovers(self) -> Iterator[tuple[str, int]]:
        """The size between each two of the sweep whose best backends differ."""
        for op, points in self.points().items():
            for smaller, larger in pairwise(points if op in SIZED_OPS else []):
                apart = larger.nbytes == _FACTOR * smaller.nbytes
                untried = (op, 2 * smaller.nbytes) not in self._costs
                if apart and untried and smaller.best() != larger.best():
                    yield op, 2 * smaller.nbytes

    def _undecided(self) -> list[tuple[TuningPoint, list[str]]]:
        """With their shortlists, cheapest first. The best at neighbouring sizes are exempt."""
        undecided = []
        for points in self.points().values():
            for index, point in enumerate(points):
                neighbours = points[max(index - 1, 0) : index + 2]
                if shortlist := point.shortlist(exempt={each.best() for each in neighbours}):
                    undecided.append((point, shortlist))
        return sorted(undecided, key=lambda entry: entry[0].nbytes)

    def _add_points(self, ops: Sequence[str], nbytes: int) -> dict[str, TuningPoint]:
        points = self._budget.undisturbed(lambda: {op: self._screen(op, nbytes) for op in ops})
        for point in points.values():
            for dropped in point.screening.keys() - self.candidates.keys():
                point.drop(dropped)
        self._points += points.values()
        return points

    def _screen(self, op: str, nbytes: int) -> TuningPoint:
        preferred = [name for name in self._preferred(op, nbytes) if name in self.candidates]
        preference = list(dict.fromkeys([*preferred, *self.candidates]))
        point = TuningPoint(op, nbytes, preference)
        point.screening = self._measure(point, list(self.candidates), SCREENING)
        return point

    def _measure(self, point: TuningPoint, backends: Sequence[str], method: Method) -> BackendTimes:
        self._harness.method = method
        label = f"{point.op} {format_size(point.nbytes)}"
        self._announce(label)
        among = [self.candidates[name] for name in point.rotated(backends)]
        times, began = {}, self._budget.elapsed()
        for outcome in self._harness.measure(self._case(point.op, point.nbytes), among):
            if not isinstance(outcome, Result):
                self._note(f"{outcome.backend} is skipped for {point.op}: {outcome.reason}")
            elif outcome.wrong:
                self._drop(outcome.backend, label)
            else:
                times[outcome.backend] = outcome.time_us.back_to_back
        self._costs[point.op, point.nbytes] = self._budget.elapsed() - began
        return times

    def _drop(self, backend: str, call: str) -> None:
        del self.candidates[backend]
        self._note(f"{backend} is dropped: it gave a WRONG result for {call}")
        if not self.candidates:
            raise ValueError(f"no candidate is left: {'; '.join(self.notes)}")
        for point in self._points:
            point.drop(backend)

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def _case(self, op: str, nbytes: int) -> Case:
        operation = self._operations[op]
        ranks = self._harness.coordinator.size
        return with_bytes(Case(operation, self._dtype, ranks, 0, operation.in_place), nbytes)


def _operations(hosts: Sequence[int]) -> dict[str, OpSpec]:
    """By the names that a table has for them. A message crosses hosts if the job does."""
    receiver = next((rank for rank, host in enumerate(hosts) if host != hosts[0]), 1)
    return {
        **{op: OPERATIONS[op] for op in (*SIZED_OPS, "barrier")},
        "uneven_all_to_all": replace(OPERATIONS["all_to_all"], counted=True),
        "pt2pt": replace(OPERATIONS["pt2pt"], receivers=lambda rank, _root: rank == receiver),
    }
