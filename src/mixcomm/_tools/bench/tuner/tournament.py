"""Measures every routed op, and spends the time that is left where the winner is in doubt.

Every decision rests on figures that the ranks have shared, so all of them take the same steps.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from mixcomm._runtime.routing import Range
from mixcomm._runtime.routing.table import SIZED_OPS
from mixcomm._tools.bench.arena import Slot
from mixcomm._tools.bench.dtypes import DType
from mixcomm._tools.bench.harness import Harness, Method
from mixcomm._tools.bench.operations import OPERATIONS, Case, Operation
from mixcomm._tools.bench.results import Result
from mixcomm._tools.bench.sizes import ByteRange, format_size, with_bytes
from mixcomm._tools.bench.tuner.verdicts import (
    MOST_HEATS,
    Contest,
    Times,
    route_by_size,
    route_for_all_sizes,
)

# The checked call serves as the warm-up. A turn is at least one call.
SCREENING = Method(
    seconds=0.003, rounds=3, min_trials=3, max_samples=0, warmups=0, lead_in_seconds=0.002
)
HEAT = replace(SCREENING, seconds=0.01, rounds=2, min_trials=2, checks=0)
_LEAST_BYTES, _FACTOR = 16, 4
# The sweep ends where the best all-reduce takes this share of the time: 25 ms of 40 s, which is
# 4 MiB at 1 Gbit/s. Bandwidth alone decides from there, and close contests need the time more.
_LONG_CALL_SHARE = 1 / 1600
# Nor is a size begun that would end after this share of the time, unless it is small.
_SWEEP_SHARE, _SMALL_BYTES = 0.5, 256 << 10


class Tournament:
    """`favourites(op, nbytes)` are the backends that win a tie, best first.

    `announce` is told what is measured next, and `hosts` gives each rank's host.
    """

    def __init__(
        self,
        harness: Harness,
        dtype: DType,
        hosts: Sequence[int],
        favourites: Callable[[str, int], list[str]],
        announce: Callable[[str], None],
    ) -> None:
        self._harness, self._dtype = harness, dtype
        self._favourites, self._announce = favourites, announce
        self._operations = _operations(hosts)
        self._started = self._elapsed = 0.0
        self._costs: dict[tuple[str, int], float] = {}
        self._contests: list[Contest] = []
        self.candidates = {contender.backend: contender for contender in harness.contenders}
        self.notes: list[str] = []

    def play(self, most_bytes: int, seconds: float, spent: float) -> None:
        """`spent` of the `seconds` have gone already."""
        self._started, self._elapsed = time.monotonic() - spent, spent
        self._settle_barrier()
        self._sweep(most_bytes, seconds)
        for heat in range(2 * MOST_HEATS):  # A crossover's contest may begin late.
            for op, nbytes in list(self._crossovers()) if heat else []:
                if self._elapsed + self._costs[op, 2 * nbytes] < seconds:
                    self._open(op, nbytes)
            for contest, rivals in self._undecided():
                if self._elapsed + self._costs[contest.op, contest.nbytes] < seconds:
                    contest.heats.append(self._measure(contest, rivals, HEAT))

    def contests(self) -> dict[str, list[Contest]]:
        """By op, smallest size first."""
        held = sorted((c for c in self._contests if c.screening), key=lambda each: each.nbytes)
        by_op = {op: [each for each in held if each.op == op] for op in self._operations}
        return {op: contests for op, contests in by_op.items() if contests}

    def routes(self) -> dict[str, list[Range]]:
        return {
            op: (route_by_size if op in SIZED_OPS else route_for_all_sizes)(contests)
            for op, contests in self.contests().items()
        }

    def _settle_barrier(self) -> None:
        """First, since the winner lines the ranks up from then on."""
        contest = self._open("barrier", 0)
        while contest.screening and (rivals := contest.rivals(seeded=self.candidates)):
            contest.heats.append(self._measure(contest, rivals, HEAT))
        if contest.screening:
            winner = self.candidates[contest.winner()]
            self._harness.referee.line_up = winner.bind(self._case("barrier", 0), Slot(None, None))

    def _sweep(self, most_bytes: int, seconds: float) -> None:
        sizes = ByteRange(min(_LEAST_BYTES, most_bytes), most_bytes, _FACTOR)
        cases = sizes.apply(self._case("all_reduce", 0), self._harness.memory_limit)
        for case in cases:
            nbytes, began = case.message_bytes, self._elapsed
            contests = {op: self._open(op, nbytes) for op in self._operations if op != "barrier"}
            call_us = min(contests["all_reduce"].screening.values(), default=0)
            late = self._elapsed + (self._elapsed - began) * _FACTOR > seconds * _SWEEP_SHARE
            slow = call_us > seconds * _LONG_CALL_SHARE * 1e6
            if (late or slow) and nbytes >= _SMALL_BYTES and case is not cases[-1]:
                self._note(f"sizes end at {format_size(nbytes)}, to save time: see --seconds")
                return

    def _crossovers(self) -> Iterator[tuple[str, int]]:
        """The size between each two of the sweep whose winners differ."""
        for op, contests in self.contests().items():
            for smaller, larger in pairwise(contests if op in SIZED_OPS else []):
                apart = larger.nbytes == _FACTOR * smaller.nbytes
                untried = (op, 2 * smaller.nbytes) not in self._costs
                if apart and untried and smaller.winner() != larger.winner():
                    yield op, 2 * smaller.nbytes

    def _undecided(self) -> list[tuple[Contest, list[str]]]:
        """With their rivals, cheapest first. The winners of the sizes next to each are seeded."""
        undecided = []
        for contests in self.contests().values():
            for index, contest in enumerate(contests):
                neighbours = contests[max(index - 1, 0) : index + 2]
                if rivals := contest.rivals(seeded={each.winner() for each in neighbours}):
                    undecided.append((contest, rivals))
        return sorted(undecided, key=lambda entry: entry[0].nbytes)

    def _open(self, op: str, nbytes: int) -> Contest:
        favourites = [name for name in self._favourites(op, nbytes) if name in self.candidates]
        preference = list(dict.fromkeys([*favourites, *self.candidates]))
        contest = Contest(op, nbytes, preference)
        contest.screening = self._measure(contest, list(self.candidates), SCREENING)
        self._contests.append(contest)
        return contest

    def _measure(self, contest: Contest, backends: Sequence[str], method: Method) -> Times:
        self._harness.method = method
        label = f"{contest.op} {format_size(contest.nbytes)}"
        self._announce(label)
        among = [self.candidates[name] for name in contest.in_running_order(backends)]
        times = {}
        for outcome in self._harness.measure(self._case(contest.op, contest.nbytes), among):
            if not isinstance(outcome, Result):
                self._note(f"{outcome.backend} is skipped for {contest.op}: {outcome.reason}")
            elif outcome.wrong:
                self._disqualify(outcome.backend, label)
            else:
                times[outcome.backend] = outcome.time_us.back_to_back
        (now,) = self._harness.referee.slowest([time.monotonic() - self._started])
        self._costs[contest.op, contest.nbytes], self._elapsed = now - self._elapsed, now
        return times

    def _disqualify(self, backend: str, call: str) -> None:
        del self.candidates[backend]
        self._note(f"{backend} is dropped: it gave a WRONG result for {call}")
        if not self.candidates:
            raise ValueError(f"no candidate is left: {'; '.join(self.notes)}")
        for contest in self._contests:
            contest.disqualify(backend)

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def _case(self, op: str, nbytes: int) -> Case:
        operation = self._operations[op]
        ranks = self._harness.referee.size
        return with_bytes(Case(operation, self._dtype, ranks, 0, operation.in_place), nbytes)


def _operations(hosts: Sequence[int]) -> dict[str, Operation]:
    """By the names that a table has for them. A message crosses hosts if the job does."""
    receiver = next((rank for rank, host in enumerate(hosts) if host != hosts[0]), 1)
    return {
        **{op: OPERATIONS[op] for op in (*SIZED_OPS, "barrier")},
        "uneven_all_to_all": replace(OPERATIONS["all_to_all"], counted=True),
        "pt2pt": replace(OPERATIONS["pt2pt"], receivers=lambda rank, _root: rank == receiver),
    }
