"""Holds the log of a run against what `shrink` and `DataParallel` promise."""

import itertools
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from mixcomm.elastic import Sampler
from tests.chaos.elastic.scenario import STALL, TIMEOUT
from tests.chaos.elastic.training import BATCH, SAMPLES

# Seconds for which a silence can tell after its end. TCP and ARP back off during a cut.
_AFTER_STOP, _AFTER_CUT = 1.0, 3.0
_ENDINGS = {
    ("CommError", "was shut out"): "was shut out",
    ("CommError", "only a majority may then go on"): "had no majority",
    ("CommTimeoutError", "no rank joined within"): "had too few for min_size",
    ("CommTimeoutError", ""): "timed out",
    ("SystemExit", "143"): "left after SIGTERM",
}


@dataclass
class Verdict:
    problems: list[str] = field(default_factory=list)
    counts: Counter = field(default_factory=Counter)
    remarks: list[str] = field(default_factory=list)  # What a busy machine explains.
    states: dict[int, dict] = field(default_factory=dict)  # After each of the first job's steps.
    seconds: float = 0  # The longest time between two steps.


def judge(scenario, log):
    verdict, jobs = Verdict(), defaultdict(list)
    for commit in log.of("commit"):
        jobs[commit.job].append(commit)
    for name, commits in jobs.items():
        states = _agreed_states(commits, verdict)
        verdict.states = verdict.states or states
        if not (scenario.is_plain or verdict.problems):
            verdict.problems += _check_samples(
                states, [e for e in log.of("batch") if e.job == name]
            )
    if scenario.min_size == 1:  # Else a pause may be a wait for new ranks.
        verdict.seconds = max(map(_longest_pause, jobs.values()), default=0)
        verdict.counts["runs with a pause as long as the timeout"] += verdict.seconds >= TIMEOUT
    verdict.problems += _check_one_job_at_a_time(log)
    _Endings(scenario, log, verdict).judge()
    for event in log.of("kill", "term", "stop", "cut"):
        verdict.counts[f"faults: {event.kind}{', from within' * hasattr(event, 'where')}"] += 1
    verdict.counts["joins"] += sum(e.process >= len(scenario.hosts) for e in log.of("start"))
    return verdict


def _agreed_states(commits, verdict):
    """Every commit counts, also that of a process that was then killed or shut out."""
    first = {}
    for commit in commits:
        if (other := first.setdefault(commit.step, commit)).state != commit.state:
            verdict.problems.append(f"the job has split:\n{other}\n{commit}")
            break
    verdict.counts["steps"] += len(first)
    return {step: commit.state for step, commit in first.items()}


def _longest_pause(commits):
    times = {commit.step: commit.time for commit in reversed(commits)}.values()
    return max((b - a for a, b in itertools.pairwise(sorted(times))), default=0)


def _check_samples(states, batches):
    """The batches that were averaged must be all that were dealt, but for those still owed."""
    if sorted(states) != list(range(len(states))):
        return [f"steps are missing among {sorted(states)}"]
    last, trained = states[len(states) - 1], Counter()
    batch_of = {(batch.step, batch.world_rank): batch for batch in batches}
    for step in states:
        entry = [entry for entry in last["history"] if entry["step"] <= step][-1]
        for rank, name in zip(entry["ranks"], entry["world_ranks"], strict=True):
            batch = batch_of.get((step, name))
            if not batch or (batch.rank, batch.size) != (rank, entry["size"]):
                return [f"at step {step} the history has {entry}, but rank {name} had {batch}"]
            trained[tuple(batch.indices)] += 1
    due = Counter(_batch(number) for number in range(last["dealt"]) if number not in last["owed"])
    if trained != due or len(last["owed"]) > max(entry["size"] for entry in last["history"]):
        return [f"skipped: {due - trained}; repeated: {trained - due}; owed: {last['owed']}"]
    return []


def _batch(number):
    """As a sampler deals it to a job that never changes."""
    sampler = Sampler(SAMPLES, BATCH)
    sampler._bind(number)
    return tuple(sampler.indices().tolist())


def _check_one_job_at_a_time(log):
    """Once a job has been founded, no earlier one may finish a step that it had yet to begin."""
    founded = {}
    for start in log.of("start"):
        founded.setdefault(start.job, start.time)
    for (old, _), (new, time) in itertools.combinations(founded.items(), 2):
        begun_later = {(e.process, e.step) for e in log.of("batch") if e.time > time}
        if any(e.job == old and (e.process, e.step) in begun_later for e in log.of("commit")):
            return [f"job {new} was founded while job {old} went on"]
    return []


class _Endings:
    """Whether the faults explain how each process has ended."""

    def __init__(self, scenario, log, verdict):
        self._scenario, self._log, self._verdict = scenario, log, verdict
        self._forks = {fork.process: fork for fork in log.of("fork")}
        self._endings = {number: self._ending_of(number) for number in self._forks}

    def judge(self):
        verdict = self._verdict
        for number, ending in self._endings.items():
            text = "".join(f": {e.error}: {e.text}" for e in self._log.of("end", process=number))
            if self._is_explained(number, ending, counts_load=False):
                verdict.counts[f"processes: {ending}"] += 1
            elif self._is_explained(number, ending, counts_load=True):
                verdict.remarks.append(f"process {number} {ending}, on a busy machine{text}")
            else:
                verdict.problems.append(f"process {number} {ending}, for no good reason{text}")
        has_finished = "finished" in self._endings.values()
        verdict.counts["runs that finished" if has_finished else "runs that lost the job"] += 1
        verdict.counts["runs in which load cost a process its place"] += bool(verdict.remarks)

    def _ending_of(self, number):
        kinds = {event.kind for event in self._log.events if event.process == number}
        if "hang" in kinds:
            return "hangs"
        for end in self._log.of("end", process=number):
            if end.error is None:
                return "finished"
            if "start" not in kinds and (
                end.error.endswith(("CommError", "LostError", "outError"))
            ):
                return "could not join"
            if "start" not in kinds and (end.error, end.text) == ("SystemExit", "0"):
                return "could not join"
            known = (
                v for (e, words), v in _ENDINGS.items() if e == end.error and words in end.text
            )
            return next(known, "failed")
        # Outside a job, SIGTERM ends a process at once.
        return "was killed" if kinds & {"kill", "term"} else "crashed"

    def _is_explained(self, number, ending, counts_load):
        log, ended = self._log, self._end_of(number)
        since = log.of("fork", "start", "commit", process=number)[-1].time
        around = {n for n, f in self._forks.items() if f.time < ended and self._end_of(n) > since}

        def having(silences):
            return {n for n in around if any(a < ended and b > since for a, b in silences(n))}

        starved = having(self._silences_from_load) if counts_load else set()
        silent = having(self._planted_silences) | starved
        match ending:
            case "finished" | "was killed":
                return True
            case "left after SIGTERM":
                return bool(log.of("term", process=number))
            case "was shut out" | "had no majority":
                members = {e.process for e in log.of("start") if e.time < ended} & around
                gone = {e.process for e in log.of("kill", "term") if e.time < ended} & members
                # A rank that dies during a vote may have been part of a rival's majority.
                is_outnumbered = len(members - silent - gone) <= len(silent | gone)
                # A cut heals link by link, so its far side may win over a third host first.
                has_healed = any(since < e.time < ended for e in log.of("reconnect"))
                is_outvoted = has_healed and ending == "was shut out"
                return number in silent or (bool(silent) and (is_outnumbered or is_outvoted))
            case "had too few for min_size":
                waiting = [n for n in around if self._endings[n] == ending]
                return len(waiting) < self._scenario.min_size
            case "timed out":
                return bool(starved)
            case "could not join":
                # A job that took steps, or waited for ranks, all this while must have let it in.
                was_open = any(
                    self._end_of(n) > since + TIMEOUT / 2 or end == "finished"
                    for n, end in self._endings.items()
                    if end in ("finished", "had too few for min_size")
                    and log.of("start", process=n)[0].time < ended
                )
                is_founder = number < len(self._scenario.hosts)
                return number in silent or bool(starved) or not (was_open or is_founder)
        return False

    def _end_of(self, number):
        ends = self._log.of("end", "exit", process=number)
        return ends[0].time if ends else math.inf

    def _planted_silences(self, number):
        stops = self._log.of("stop", "continue", process=number)
        cuts = [e for e in self._log.of("cut", "reconnect") if e.host == self._forks[number].host]
        for events, after in (stops, _AFTER_STOP), (cuts, _AFTER_CUT):
            for event, following in itertools.pairwise([*events, None]):
                if event.kind in ("stop", "cut"):
                    yield event.time, following.time + after if following else math.inf

    def _silences_from_load(self, number):
        stops = self._log.of("stop", process=number)
        for stall in self._log.of("stall", process=number):
            if not any(stall.since <= stop.time + STALL <= stall.time + STALL for stop in stops):
                yield stall.since, stall.time + _AFTER_STOP
        # A process that is dying answers nothing, but closes its sockets last.
        for death in self._log.of("kill", "end", process=number):
            for gone in self._log.of("exit", process=number):
                if gone.time - death.time > STALL:
                    yield death.time, gone.time + _AFTER_STOP
