"""Findings about a call that did not finish."""

from collections.abc import Iterator

from mixcomm._tools.doctor.facts import Facts, StalledCall
from mixcomm._tools.doctor.findings.base import MOST_OF_A_KIND, Evidence, Finding, duration
from mixcomm.errors import name_ranks

_SURELY_STUCK_SECONDS = 1.0


def stuck(facts: Facts) -> Iterator[Finding]:
    for stall in facts.stalls[:MOST_OF_A_KIND]:
        evidence: Evidence = {"call": stall.call, "waiting": name_ranks(stall.waiting)}
        evidence |= {"waited_s": stall.waited_s} | ({"error": stall.error} if stall.error else {})
        ranks, summary, advice = _explain(stall)
        yield Finding("stuck", ranks, summary, evidence, advice)


def _explain(stall: StalledCall) -> tuple[list[int], str, str]:
    waited = f"{name_ranks(stall.waiting)} waited at least {duration(stall.waited_s * 1e6)}"
    if not stall.waited_s:  # A rank notes the time only every few seconds.
        waited = f"it was still open on {name_ranks(stall.waiting)}"
    if stall.absent:
        who = name_ranks(absent := sorted(stall.absent))
        states = " ".join(f"Rank {rank} {stall.absent[rank]}." for rank in absent[:MOST_OF_A_KIND])
        advice = (
            f"Look at the output of {who} for a crash or a kill, and at the code before this call "
            "for a branch, a loop or a data loader that differs by rank."
        )
        if stall.waited_s < _SURELY_STUCK_SECONDS and not stall.error:
            advice += " The wait on record is short, so the job may only have been stopped here."
        return absent, f"{who.capitalize()} never entered {stall.call}; {waited}. {states}", advice
    if stall.lost:
        who = name_ranks(stall.lost)
        advice = f"Look at the output of {who}, and at its host's `dmesg` for a kill over memory."
        return stall.lost, f"{who.capitalize()} died or froze inside {stall.call}.", advice
    if stall.out_of_line is not None:
        advice = "Find why the op, size or dtype differs by rank here, or who skipped a call."
        return stall.out_of_line, f"The ranks disagree on {stall.call}.", advice
    advice = "Check that all ranks make the same call here, and that the network is up."
    return [], f"No rank was absent from {stall.call}, but it did not finish; {waited}.", advice
