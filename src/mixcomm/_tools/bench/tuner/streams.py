"""Chooses the number of TCP streams, before `native` meets the other backends."""

import time
from collections.abc import Mapping, Sequence

from mixcomm._tools.bench.contenders.base import Contender
from mixcomm._tools.bench.dtypes import DType
from mixcomm._tools.bench.harness import Harness, Method
from mixcomm._tools.bench.operations import OPERATIONS, Case
from mixcomm._tools.bench.referee import Referee
from mixcomm._tools.bench.results import Result
from mixcomm._tools.bench.sizes import with_bytes
from mixcomm._tools.bench.tuner.tournament import HEAT, SCREENING
from mixcomm._tools.bench.tuner.verdicts import Contest, Times
from mixcomm.settings import DEFAULT_TCP_STREAMS

LEAST_BYTES = 1 << 20
"""A shorter all-reduce is hardly striped."""

_COUNTS = (1, 2, 4, 8, 16, 32)
# The size grows until a call outlasts a link's burst allowance.
_LONG_CALL_US, _FACTOR = 20_000, 4
# A screening alone is too rough to replace a count, however short the time.
_LEAST_HEATS = 2


def counts_to_try(earlier: int | None) -> list[int]:
    """Of those that tie, the first wins."""
    return list(dict.fromkeys([earlier or DEFAULT_TCP_STREAMS, DEFAULT_TCP_STREAMS, *_COUNTS]))


def race_counts(
    by_count: Mapping[int, Contender],
    referee: Referee,
    dtype: DType,
    most_bytes: int,
    seconds: float,
) -> Contest:
    """A contest of one long all-reduce, in which the counts stand for backends."""
    started = time.monotonic()
    contenders = {str(count): contender for count, contender in by_count.items()}
    harness = Harness(list(contenders.values()), SCREENING, referee=referee)
    case = Case(OPERATIONS["all_reduce"], dtype, referee.size, 0, in_place=True)

    def measure(counts: Sequence[str], nbytes: int, method: Method) -> Times:
        harness.method = method
        outcomes = harness.measure(with_bytes(case, nbytes), [contenders[n] for n in counts])
        return {
            count: outcome.time_us.back_to_back
            for count, outcome in zip(counts, outcomes, strict=True)
            if isinstance(outcome, Result) and not outcome.wrong
        }

    def is_short(nbytes: int) -> bool:
        times = measure([str(DEFAULT_TCP_STREAMS)], nbytes, HEAT)
        return any(us < _LONG_CALL_US for us in times.values())

    def has_time() -> bool:
        return referee.slowest([time.monotonic() - started])[0] < seconds

    nbytes = LEAST_BYTES
    while nbytes * _FACTOR <= min(most_bytes, harness.memory_limit) and is_short(nbytes):
        nbytes *= _FACTOR
    contest = Contest("all_reduce", nbytes, list(contenders))
    contest.screening = measure(contest.preference, nbytes, SCREENING)
    while contest.screening and (len(contest.heats) < _LEAST_HEATS or has_time()):
        if not (rivals := contest.rivals(seeded=contest.preference[:1])):
            break
        contest.heats.append(measure(contest.in_running_order(rivals), nbytes, HEAT))
    return contest
