"""Findings about ranks that are short of cores."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from mixcomm._tools.bench.cores import Place, crowded_sets, starved_by_others
from mixcomm._tools.bench.load import describe_waiting, worst_share
from mixcomm._tools.doctor.facts import Facts
from mixcomm._tools.doctor.findings.base import MOST_OF_A_KIND, Finding


def oversubscribed(facts: Facts) -> Iterator[Finding]:
    if not (found := list(oversubscribed_sets(facts))):
        return
    places, threads, cores = max(found, key=lambda rank_set: rank_set[1] / rank_set[2])
    load = f"{len(places)} rank{'s' * (len(places) > 1)}"
    load += f" with {threads} threads" * (threads > len(places))
    advice = f"Set OMP_NUM_THREADS={max(int(cores // len(places)), 1)} on every rank."
    if len(places) > cores:
        advice = "Start fewer ranks there, or give the job more cores, and check how it binds them."
    yield Finding(
        "oversubscribed",
        sorted({place.rank for rank_set, _, _ in found for place in rank_set}),
        f"The job has too few cores: on {_host_names(places)}, {load} must share {cores:g} "
        f"core{'s' * (cores != 1)}, so calls wait for ranks that are not running.",
        {"ranks": len(places), "threads": threads, "cores": cores, "crowded_sets": len(found)},
        advice,
    )


def oversubscribed_sets(facts: Facts) -> Iterator[tuple[list[Place], int, float]]:
    return crowded_sets(facts.places)


def busy_machine(facts: Facts) -> Iterator[Finding]:
    if not (starved := starved_ranks(facts)):
        return
    summary = (
        f"Other work is taking the cores of {_host_names(starved)}: {describe_waiting(starved)}."
    )
    if facts.source == "probe":
        advice = "Stop the other work, which `top` shows, or move the job, and then probe again."
    else:
        summary += " That slows their computing, and every call that waits for them."
        advice = (
            "Look with `top` for what else runs there, the job's own data loaders included. Stop "
            "it, or give the ranks cores of their own."
        )
    ranks = [place.rank for place in starved]
    yield Finding("busy-machine", ranks, summary, {"starved_share": worst_share(starved)}, advice)


def starved_ranks(facts: Facts) -> list[Place]:
    """Those whose cores go to something other than the job's ranks."""
    if facts.source == "probe":  # It runs one thread a rank, whatever the job would.
        return starved_by_others([replace(place, threads=None) for place in facts.places])
    return starved_by_others(facts.places)


def _host_names(places: Sequence[Place]) -> str:
    return ", ".join(list(dict.fromkeys(place.host_name for place in places))[:MOST_OF_A_KIND])
