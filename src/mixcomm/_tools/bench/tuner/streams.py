"""Chooses the number of TCP streams, before `native` is compared with other backends."""

from collections.abc import Mapping, Sequence
from functools import partial

from mixcomm._tools.bench.adapters.base import LibraryAdapter
from mixcomm._tools.bench.coordinator import Coordinator
from mixcomm._tools.bench.dtypes import DType
from mixcomm._tools.bench.harness import Harness, Method
from mixcomm._tools.bench.operations import OPERATIONS, Case
from mixcomm._tools.bench.results import Result
from mixcomm._tools.bench.sizes import with_bytes
from mixcomm._tools.bench.tuner.budget import Budget, OutOfTimeError
from mixcomm._tools.bench.tuner.search import REPEAT, SCREENING
from mixcomm._tools.bench.tuner.selection import BackendTimes, TuningPoint
from mixcomm.settings import DEFAULT_TCP_STREAMS

LEAST_BYTES = 1 << 20
"""A shorter all-reduce is hardly striped."""

_COUNTS = (1, 2, 4, 8, 16, 32)
# The size grows until a call outlasts a link's burst allowance.
_LONG_CALL_US, _FACTOR = 20_000, 4
# A screening alone is too rough to replace a count, however short the time.
_LEAST_REPEATS = 2
_LEAST_CALLS = 11  # Of each count, in the screening and those repeats.
_PLANNED_SHARE, _MOST_SHARE = 0.15, 0.6  # Of the time allowed.


def counts_to_try(earlier: int | None) -> list[int]:
    """Of those that tie, the first wins."""
    return list(dict.fromkeys([earlier or DEFAULT_TCP_STREAMS, DEFAULT_TCP_STREAMS, *_COUNTS]))


def compare_counts(
    by_count: Mapping[int, LibraryAdapter],
    coordinator: Coordinator,
    dtype: DType,
    most_bytes: int,
    budget: Budget,
) -> TuningPoint:
    """One long all-reduce, with the counts in place of backends. May raise `OutOfTimeError`."""
    planned_end = budget.elapsed() + _PLANNED_SHARE * budget.seconds
    adapters = {str(count): adapter for count, adapter in by_count.items()}
    checkpoint = partial(budget.check, _MOST_SHARE)
    harness = Harness(list(adapters.values()), SCREENING, None, coordinator, checkpoint)
    case = Case(OPERATIONS["all_reduce"], dtype, coordinator.size, 0, in_place=True)

    def measure(counts: Sequence[str], nbytes: int, method: Method) -> BackendTimes:
        harness.method = method
        among = [adapters[count] for count in counts]
        outcomes = budget.undisturbed(partial(harness.measure, with_bytes(case, nbytes), among))
        return {
            count: outcome.time_us.back_to_back
            for count, outcome in zip(counts, outcomes, strict=True)
            if isinstance(outcome, Result) and not outcome.wrong
        }

    def call_us(nbytes: int) -> float:
        return min(measure([str(DEFAULT_TCP_STREAMS)], nbytes, REPEAT).values(), default=0)

    # Do not start what a slow link leaves no time to finish.
    least_us = _FACTOR * call_us(LEAST_BYTES // _FACTOR) * _LEAST_CALLS * len(adapters)
    if least_us > _MOST_SHARE * budget.limit * 1e6:
        raise OutOfTimeError
    nbytes, most_bytes = LEAST_BYTES, min(most_bytes, harness.memory_limit)
    while nbytes * _FACTOR <= most_bytes and call_us(nbytes) < _LONG_CALL_US:
        nbytes *= _FACTOR
    point = TuningPoint("all_reduce", nbytes, list(adapters))
    point.screening = measure(point.preference, nbytes, SCREENING)
    while point.screening and (
        len(point.repeats) < _LEAST_REPEATS or budget.elapsed() < planned_end
    ):
        if not (shortlist := point.shortlist(exempt=point.preference[:1])):
            break
        point.repeats.append(measure(point.rotated(shortlist), nbytes, REPEAT))
    return point
