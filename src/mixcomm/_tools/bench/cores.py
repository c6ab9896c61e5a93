"""Which cores the ranks have, and whether they get them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

# Of the time that the job's own ranks leave to a rank. One other busy process on its core takes
# half.
_BUSY_SHARE = 0.2
# Cores' worth. With less, ranks were waiting for each other or for a library's threads.
_LEAST_OTHER_LOAD = 0.3


@dataclass(frozen=True)
class Place:
    rank: int
    host: int
    host_name: str
    machine: str
    """Equal for ranks that draw on the same cores, as containers may."""
    cores: list[int]
    threads: int | None = None
    cpu_quota: float | None = None
    """The cores' worth of time that its container may take."""
    starved_share: float | None = field(default=None, kw_only=True)
    """How much its thread waited for a core: of the time it could run, or in a trace of all."""
    other_load: float | None = field(default=None, kw_only=True)
    """The cores' worth of time that others took on the cores of its machine's ranks."""


def crowded_sets(places: Sequence[Place]) -> Iterator[tuple[list[Place], int, float]]:
    """Each set of ranks that has more threads than cores, with those two numbers."""
    machines: dict[str, list[Place]] = {}
    for place in places:
        machines.setdefault(place.machine, []).append(place)
    for everyone in machines.values():
        masks = dict.fromkeys(frozenset(place.cores) for place in everyone)
        # A machine may have cores to spare, and yet have several ranks bound to one.
        for mask in dict.fromkeys([frozenset[int]().union(*masks), *masks]):
            sharers = [place for place in everyone if mask.issuperset(place.cores)]
            quotas = {place.host: place.cpu_quota or len(mask) for place in sharers}
            cores = min(len(mask), sum(quotas.values()))
            if mask and (threads := sum(place.threads or 1 for place in sharers)) > cores:
                yield sharers, threads, cores
                break


def starved_by_others(places: Sequence[Place]) -> list[Place]:
    """The ranks that waited for a core for longer than taking turns with each other explains."""
    turns = {
        place.rank: math.ceil(threads / cores)
        for sharers, threads, cores in crowded_sets(places)
        for place in sharers
    }
    return [
        place
        for place in places
        if (1 - (place.starved_share or 0)) * turns.get(place.rank, 1) <= 1 - _BUSY_SHARE
        and (place.other_load is None or place.other_load >= _LEAST_OTHER_LOAD)
    ]
