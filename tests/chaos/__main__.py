"""Plants one fault in each of many jobs. Fails on a hang, a wrong result, a wrong culprit, or a
process or file that is left behind. A seed fixes all but the timing, so `--seed N --runs 1`
repeats a job."""

import argparse
import contextlib
import ctypes
import multiprocessing
import os
import sys
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.chaos.elastic.scenario import Scenario as ElasticScenario
from tests.chaos.elastic.trial import trials
from tests.chaos.scenario import FAULTS, Scenario
from tests.chaos.trial import Verdict, run_trial
from tests.support.hosts import unavailable

_PR_SET_CHILD_SUBREAPER = 36


def trial_or_problem(scenario):
    try:
        return run_trial(scenario)
    except AssertionError as error:
        return Verdict([f"the job did not start\n{error}"])


def descendants(pid):
    """Live ones, but for the two helpers that `multiprocessing` keeps."""
    for task in Path(f"/proc/{pid}").glob("task/*"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # It has just ended.
            for child in (task / "children").read_text().split():
                command = Path(f"/proc/{child}/cmdline").read_text().replace("\0", " ")
                if command and not (pid == os.getpid() and "from multiprocessing" in command):
                    yield f"process {child}: {command}"
                yield from descendants(int(child))


def plant_one_fault_each(seeds, at_once):
    """Returns how many runs failed."""
    scenarios = [Scenario.draw(seed, not unavailable()) for seed in seeds]
    seconds, failed = defaultdict(list), 0
    with ThreadPoolExecutor(at_once) as jobs:
        for scenario, verdict in zip(scenarios, jobs.map(trial_or_problem, scenarios), strict=True):
            seconds[scenario.fault].append(verdict.seconds)
            if verdict.pressed_twice:
                print(f"seed {scenario.seed}: the first Ctrl-C was lost", flush=True)
            if verdict.problems:
                failed += 1
                print(scenario, *verdict.problems, sep="\n", flush=True)

    print("fault      runs  seconds until all ranks had raised")
    for fault, times in seconds.items():
        middle, limit = sorted(times)[len(times) // 2], FAULTS[fault][1]
        promise = f"promised {limit}" if limit else "waits for the timeout"
        print(f"{fault:9} {len(times):5}  median {middle:.2f}, slowest {max(times):.2f}, {promise}")
    return failed


def plant_in_elastic_jobs(seeds, at_once):
    """The same."""
    multiprocessing.set_forkserver_preload(["tests.chaos.elastic.preload", "tests.support.freeze"])
    scenarios = [ElasticScenario.draw(seed, not unavailable()) for seed in seeds]
    counts, pauses, failed = Counter(), [], 0
    with trials(at_once) as run, ThreadPoolExecutor(at_once) as jobs:
        for scenario, verdict in zip(scenarios, jobs.map(run, scenarios), strict=True):
            counts += verdict.counts
            pauses.append((verdict.seconds, scenario.seed))
            for remark in verdict.remarks:
                print(f"seed {scenario.seed}: {remark}", flush=True)
            if verdict.problems:
                failed += 1
                print(scenario, *verdict.problems, sep="\n", flush=True)

    for subject, count in sorted(counts.items()):
        print(f"{count:7}  {subject}")
    slowest = ", ".join(f"{s:.1f} s (seed {seed})" for s, seed in sorted(pauses, reverse=True)[:5])
    print(f"the longest pauses between two steps, where min_size is 1: {slowest}")
    return failed


def main():
    parser = argparse.ArgumentParser(prog="scripts/chaos", description=__doc__)
    parser.add_argument(
        "--elastic",
        action="store_true",
        help="plant several faults and joins in each job, which must go on as one, and replay it",
    )
    parser.add_argument("--runs", type=int, default=500, help="(default: 500)")
    parser.add_argument("--seed", type=int, default=0, help="of the first run (default: 0)")
    parser.add_argument("--jobs", type=int, help="how many run at once (default: 3, or 8 elastic)")
    args = parser.parse_args()
    if reason := unavailable():
        print(f"Every job runs on one host: {reason}")
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)  # Orphans stay among our descendants.
    shared_files = set(Path("/dev/shm").iterdir())
    plant, at_once = (plant_in_elastic_jobs, 8) if args.elastic else (plant_one_fault_each, 3)
    failed = plant(range(args.seed, args.seed + args.runs), args.jobs or at_once)
    left = [*descendants(os.getpid()), *set(Path("/dev/shm").iterdir()) - shared_files]
    print(f"{failed} of {args.runs} runs failed; left behind: {left or 'nothing'}")
    return 1 if failed or left else 0


if __name__ == "__main__":
    sys.exit(main())
