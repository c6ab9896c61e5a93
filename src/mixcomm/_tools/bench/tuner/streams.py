"""Chooses the number of TCP streams, before `native` is compared with other backends."""

import time
from collections.abc import Mapping, Sequence

from mixcomm._tools.bench.adapters.base import LibraryAdapter
from mixcomm._tools.bench.coordinator import Coordinator
from mixcomm._tools.bench.dtypes import DType
from mixcomm._tools.bench.harness import Harness, Method
from mixcomm._tools.bench.operations import OPERATIONS, Case
from mixcomm._tools.bench.results import Result
from mixcomm._tools.bench.sizes import with_bytes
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


def counts_to_try(earlier: int | None) -> list[int]:
    """Of those that tie, the first wins."""
    return list(dict.fromkeys([earlier or DEFAULT_TCP_STREAMS, DEFAULT_TCP_STREAMS, *_COUNTS]))


def compare_counts(
    by_count: Mapping[int, LibraryAdapter],
    coordinator: Coordinator,
    dtype: DType,
    most_bytes: int,
    seconds: float,
) -> TuningPoint:
    """One long all-reduce, with the counts in place of backends."""
    started = time.monotonic()
    adapters = {str(count): adapter for count, adapter in by_count.items()}
    harness = Harness(list(adapters.values()), SCREENING, coordinator=coordinator)
    case = Case(OPERATIONS["all_reduce"], dtype, coordinator.size, 0, in_place=True)

    def measure(counts: Sequence[str], nbytes: int, method: Method) -> BackendTimes:
        harness.method = method
        outcomes = harness.measure(with_bytes(case, nbytes), [adapters[n] for n in counts])
        return {
            count: outcome.time_us.back_to_back
            for count, outcome in zip(counts, outcomes, strict=True)
            if isinstance(outcome, Result) and not outcome.wrong
        }

    def is_short(nbytes: int) -> bool:
        times = measure([str(DEFAULT_TCP_STREAMS)], nbytes, REPEAT)
        return any(us < _LONG_CALL_US for us in times.values())

    def has_time() -> bool:
        return coordinator.max_over_ranks([time.monotonic() - started])[0] < seconds

    nbytes = LEAST_BYTES
    while nbytes * _FACTOR <= min(most_bytes, harness.memory_limit) and is_short(nbytes):
        nbytes *= _FACTOR
    point = TuningPoint("all_reduce", nbytes, list(adapters))
    point.screening = measure(point.preference, nbytes, SCREENING)
    while point.screening and (len(point.repeats) < _LEAST_REPEATS or has_time()):
        if not (shortlist := point.shortlist(exempt=point.preference[:1])):
            break
        point.repeats.append(measure(point.rotated(shortlist), nbytes, REPEAT))
    return point
