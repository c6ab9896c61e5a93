"""Findings about ranks that are short of cores."""

from collections.abc import Iterator

from mixcomm._tools.doctor.facts import Facts, RankInfo
from mixcomm._tools.doctor.findings.base import MOST_OF_A_KIND, Finding


def oversubscribed(facts: Facts) -> Iterator[Finding]:
    if not (found := list(oversubscribed_sets(facts))):
        return
    places, threads, cores = max(found, key=lambda rank_set: rank_set[1] / rank_set[2])
    names = ", ".join(list(dict.fromkeys(place.host_name for place in places))[:MOST_OF_A_KIND])
    load = f"{len(places)} rank{'s' * (len(places) > 1)}"
    load += f" with {threads} threads" * (threads > len(places))
    advice = f"Set OMP_NUM_THREADS={max(int(cores // len(places)), 1)} on every rank."
    if len(places) > cores:
        advice = "Start fewer ranks there, or give the job more cores, and check how it binds them."
    yield Finding(
        "oversubscribed",
        sorted({place.rank for rank_set, _, _ in found for place in rank_set}),
        f"On {names}, {load} must share {cores:g} core{'s' * (cores != 1)}, so calls wait for "
        "ranks that are not running.",
        {"ranks": len(places), "threads": threads, "cores": cores, "crowded_sets": len(found)},
        advice,
    )


def oversubscribed_sets(facts: Facts) -> Iterator[tuple[list[RankInfo], int, float]]:
    """Each set of ranks that has more threads than cores, with those two numbers."""
    machines: dict[str, list[RankInfo]] = {}
    for place in facts.places:
        machines.setdefault(place.machine, []).append(place)
    for everyone in machines.values():
        masks = dict.fromkeys(frozenset(place.cores) for place in everyone)
        # A machine may have cores to spare, and yet have several ranks bound to one.
        for mask in dict.fromkeys([frozenset[int]().union(*masks), *masks]):
            places = [place for place in everyone if mask.issuperset(place.cores)]
            quotas = {place.host: place.cpu_quota or len(mask) for place in places}
            cores = min(len(mask), sum(quotas.values()))
            if mask and (threads := sum(place.threads or 1 for place in places)) > cores:
                yield places, threads, cores
                break
