"""Tells the ranks at fault from their victims, in traces and in flight-recorder dumps alike."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from mixcomm._tools.doctor.facts import StalledCall

# A job that is running, or was stopped, has calls in flight that are merely not over yet.
IN_FLIGHT_SECONDS = 1.0


def at(site: str, separator: str = "") -> str:
    """The end of a phrase that says where a call was made, if that is known."""
    return f"{separator} at {site}" if site else ""


def outside_majority(calls: Mapping[int, Hashable]) -> list[int]:
    """All the ranks if there is no majority, as in a `MismatchError`."""
    counts = Counter(calls.values())
    return sorted(rank for rank, call in calls.items() if counts[call] <= len(calls) / 2)


def root_causes(stalls: Sequence[StalledCall]) -> list[StalledCall]:
    """Those of the stalls, given in order of time, that do not follow from another."""
    waits = {rank for stall in stalls for rank in stall.waiting if rank not in stall.lost}
    roots: list[StalledCall] = []
    explained: set[int] = set()
    # The ends of the chains go first. A call with nobody to blame may be queued behind any other.
    for stall in sorted(stalls, key=lambda each: (not each.blamed, bool(waits & {*each.absent}))):
        if stall.cause == "hang" and stall.absent:
            absent = {rank: state for rank, state in stall.absent.items() if rank not in waits}
            if not absent:
                continue
            stall = replace(stall, absent=absent)
        if stall.blamed:
            is_new = not any(set(stall.blamed) <= set(root.blamed) for root in roots)
        else:
            is_new = explained.isdisjoint(stall.waiting)
        if is_new:
            involved = {*stall.waiting, *stall.blamed}
            victims = _waiting_for(involved, stalls)
            held_up = sorted(victims - involved)
            sites = {
                r: each.sites.get(r, "") for each in stalls for r in each.waiting if r in held_up
            }
            roots.append(replace(stall, held_up=held_up, sites=stall.sites | sites))
            explained |= victims | involved
    unexplained = [stall for stall in stalls if explained.isdisjoint(stall.blamed)]
    for stall in unexplained:
        behind = _waiting_for(set(stall.waiting), stalls)
        if explained.isdisjoint(stall.waiting) and not behind.isdisjoint(stall.absent):
            roots.append(_deadlock(stall, behind, stalls))
            explained |= behind
    return roots


def _deadlock(first: StalledCall, behind: set[int], stalls: Sequence[StalledCall]) -> StalledCall:
    """One stall for the whole cycle, since none of its ranks is more at fault than another."""
    cycle = {rank for rank in behind if not _waiting_for({rank}, stalls).isdisjoint(first.waiting)}
    own = [stall for stall in stalls if not cycle.isdisjoint(stall.waiting)]
    absent = {r: state for stall in own for r, state in stall.absent.items() if r in cycle}
    sites = {rank: stall.sites.get(rank, "") for stall in stalls for rank in stall.waiting}
    waiting, held_up = sorted(cycle), sorted(behind - cycle)
    return replace(
        first, waiting=waiting, absent=absent, sites=sites, held_up=held_up, deadlock=True
    )


def _waiting_for(ranks: set[int], stalls: Sequence[StalledCall]) -> set[int]:
    """The ranks that wait for these, directly or through others."""
    found: set[int] = set()
    while ranks:
        waiting = (stall.waiting for stall in stalls if not ranks.isdisjoint(stall.blamed))
        ranks = set[int]().union(*waiting) - found
        found |= ranks
    return found
