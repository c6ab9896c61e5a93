"""Findings about a job that crashed, hangs, lost its network, or made mismatched calls."""

from collections.abc import Iterable, Iterator

from mixcomm._tools.doctor.blame import IN_FLIGHT_SECONDS, at
from mixcomm._tools.doctor.facts import Facts, StalledCall
from mixcomm._tools.doctor.findings.base import MOST_OF_A_KIND, Evidence, Finding
from mixcomm._tools.units import duration
from mixcomm.errors import name_ranks

# The cause in one sentence, the details, and the advice.
_Words = tuple[str, list[str], str]

# What happened to a rank, and what to look for in its output.
_CRASHES = {
    "died": (
        "crashed or was killed",
        "If it shows no error, look in the host's `dmesg` for a kill over memory.",
    ),
    "exited": (
        "crashed or exited early",
        "If it shows no exception, look for a loop or a data loader that ends sooner there.",
    ),
    "aborted": (
        "crashed or aborted the job",
        "Fix the error that it shows, since those of the other ranks only follow from it.",
    ),
}


def stuck(facts: Facts) -> Iterator[Finding]:
    for stall in facts.stalls[:MOST_OF_A_KIND]:
        explain = {"crash": _crash, "mismatch": _mismatch, "network": _network, "hang": _hang}
        cause, details, advice = explain[stall.cause](stall)
        if stall.held_up:
            where = _at(stall, stall.held_up) or " in other calls"
            details.append(f"That also holds up {name_ranks(stall.held_up)}{where}.")
        summary = cause + "\n" + " ".join(filter(None, [*details, stall.doubt]))
        evidence: Evidence = {
            "cause": stall.cause,
            "site": _site(stall, [*stall.blamed, *stall.waiting]),
            "call": stall.call,
            "waiting": name_ranks(stall.waiting) if stall.waiting else "",
            "waited_s": stall.waited_s,
            "error": stall.error or "",
        }
        evidence = {key: value for key, value in evidence.items() if value != ""}
        yield Finding("stuck", stall.blamed, summary, evidence, advice)


def _crash(stall: StalledCall) -> _Words:
    who = name_ranks(stall.blamed)
    fate, look = _CRASHES[stall.crash or "died"]
    if len(stall.blamed) > 1:
        fate = fate.replace("was", "were")
    if stall.absent:
        when = " between two calls"
        if stall.call:
            here = _at(stall, stall.waiting)
            when = f" before the call{here}" if here else " before a call that needs it"
        details = [_never_entered(stall) if stall.call else "", *_states(stall)]
    else:
        when = f" inside a call{_at(stall, stall.lost)}"
        details = [f"That was {stall.call}."]
    return f"{who.capitalize()} {fate}{when}.", details, f"Read the output of {who}. {look}"


def _mismatch(stall: StalledCall) -> _Words:
    sides: dict[str, list[int]] = {}
    for rank in sorted(stall.made, key=lambda rank: (rank not in stall.blamed, rank)):
        sides.setdefault(stall.made[rank], []).append(rank)
    # The last side is the majority, where there is one.
    shown = list(sides.items())
    del shown[MOST_OF_A_KIND:-1]
    calls = [f"{name_ranks(ranks)} called {call}{_at(stall, ranks)}" for call, ranks in shown]
    details = [f"The ranks disagree on {stall.call}."]
    if len(calls) > 1:
        cause = f"The calls are mismatched: {', '.join(calls[:-1])}, but {calls[-1]}."
    else:
        cause = f"The arguments are mismatched: {''.join(calls)}, but not in the same way."
        details.append("The error says what differs.")
    advice = (
        "Make the ranks issue the same calls in the same order. Look for a branch, a shape or a "
        f"dtype that differs on {name_ranks(stall.blamed)}, or for a skipped call before it."
    )
    return cause, details, advice


def _network(stall: StalledCall) -> _Words:
    here = _at(stall, stall.waiting)
    when = f", during the call{here}" if here else ""
    cause = f"The network failed for {name_ranks(stall.blamed)}{when}."
    advice = (
        "Check the cards, switches and firewalls of the hosts that the error names. If only large "
        "packets are lost, `ping -M do -s SIZE HOST` finds the largest that arrives."
    )
    return cause, [f"That was {stall.call}." if stall.call else ""], advice


def _hang(stall: StalledCall) -> _Words:
    who, here = name_ranks(stall.blamed), _at(stall, stall.waiting)
    wait = f"{name_ranks(stall.waiting)} wait{'s' * (len(stall.waiting) == 1)}"
    hangs = f"The job hangs{here}, where" if here else "The job hangs:"
    if stall.starved:
        advice = (
            f"Look on the host of {who} for other work on its cores, a low priority, or a cgroup "
            "that throttles it."
        )
        cause = f"The job hangs{here}, because {who} could run but got no CPU."
        return cause, [_waited(stall)], advice
    if stall.lost and not stall.absent:
        cause = f"{hangs} {who} got no further inside a call."
        advice = (
            f"Check that the process and the host of {who} are alive and have CPU to spare, and "
            "look in its output and its `dmesg` for a kill or a faulty device."
        )
        fate = "may have died, been stopped or got no CPU"
        return cause, [f"{who.capitalize()} {fate} inside {stall.call}."], advice
    if not stall.absent:
        cause = f"{hangs} all the ranks are in the same call."
        details = [f"No rank was absent from {stall.call}, but it did not finish.", _waited(stall)]
        advice = (
            "Check the network between these ranks, and that they pass the same root and counts."
        )
        return cause, details, advice
    if stall.deadlock:
        advice = "Make the ranks issue these calls in one order, across all groups and messages."
        return (
            f"{hangs} {wait} for each other in a deadlock.",
            [*_states(stall), _waited(stall)],
            advice,
        )
    if there := _at(stall, stall.blamed):
        cause = f"The job hangs{there}, where {who} stopped while {wait}{here}."
        advice = f"See what that line waits for on {who}. If it is just slow, raise the timeout."
    else:
        cause = f"{hangs} {wait} for {who}."
        advice = (
            f"Read the output of {who} for a crash or a kill. If it is alive, `py-spy dump` shows "
            "its line: look for a branch, a loop or a data loader that differs by rank."
        )
    return cause, [_never_entered(stall), *_states(stall), _waited(stall)], advice


def _never_entered(stall: StalledCall) -> str:
    return f"{name_ranks(stall.absent).capitalize()} never entered {stall.call}."


def _states(stall: StalledCall) -> list[str]:
    return [f"Rank {rank} {stall.absent[rank]}." for rank in stall.blamed[:MOST_OF_A_KIND]]


def _waited(stall: StalledCall) -> str:
    if stall.waited_s >= IN_FLIGHT_SECONDS or stall.error:
        return f"The wait lasted at least {duration(stall.waited_s * 1e6)}."
    if stall.doubt or stall.deadlock:
        return ""
    return "No long wait is on record, so the job may only have been stopped or read here."


def _site(stall: StalledCall, ranks: Iterable[int]) -> str:
    return next(filter(None, map(stall.sites.get, ranks)), "")


def _at(stall: StalledCall, ranks: Iterable[int]) -> str:
    return at(_site(stall, ranks))
