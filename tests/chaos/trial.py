"""One job: start it, plant its fault, and judge what the ranks report."""

import contextlib
import json
import re
import signal
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from tests.chaos.workload import note_planted, work
from tests.support.hosts import Cluster
from tests.support.mpi_ranks import mpi_ranks
from tests.support.pool import RankPool, fork_ranks, ranks_on

HANG = 30  # Seconds.
_SIGNALS = {"kill": signal.SIGKILL, "stop": signal.SIGSTOP, "ctrl-c": signal.SIGINT}
# What a rank prints as it ends the job from within MPI, and where that names the culprit.
_LAST_WORDS = re.compile(r"^mixcomm: (\w+Error): (.*)cannot be cancelled", re.M | re.S)
_CULPRIT = re.compile(r"rank (\d+) (?:died|aborted|was int|raised|exited|broke)|for rank (\d+):")


@dataclass
class Verdict:
    problems: list[str] = field(default_factory=list)
    seconds: float = 0  # From the fault until the last rank had raised.
    pressed_twice: bool = False


def run_trial(scenario):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        launch, cluster = mpi_ranks if "mpi" in scenario.backends else fork_ranks, None
        if len(scenario.ranks_per_host) > 1:
            cluster = stack.enter_context(Cluster(len(scenario.ranks_per_host)))
            launch = ranks_on(cluster, scenario.ranks_per_host)
        stores = []

        def launch_and_note_store(size, address, store):
            stores.append(store)
            return launch(size, address, store)

        pool = RankPool(scenario.size, launch=launch_and_note_store, **scenario.settings)
        stack.enter_context(pool).start(work, scenario, folder)
        _await(lambda: len(list(folder.glob("*.started"))) == scenario.size)
        _plant(scenario, pool, cluster, folder)
        reports = {}

        def all_have_reported():
            for rank in set(scenario.witnesses) - set(reports):
                if report := _report_of(rank, folder):
                    reports[rank] = report
            return len(reports) == len(scenario.witnesses)

        _await(all_have_reported)
        # Python drops a KeyboardInterrupt that lands in a finalizer, so a user would press again.
        pressed_twice = scenario.fault == "ctrl-c" and not reports
        if pressed_twice:
            _plant(scenario, pool, cluster, folder)
            _await(all_have_reported)
        verdict = _judge(scenario, reports, folder)
        verdict.pressed_twice = pressed_twice
        verdict.problems += [f"left behind: {path}" for path in stores[0].rglob("*")]
        return verdict


def _await(condition):
    deadline = time.monotonic() + HANG
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)


def _plant(scenario, pool, cluster, folder):
    """The other faults come from within a rank."""
    time.sleep(scenario.delay)
    if scenario.fault == "cut":
        cluster.cut_off(scenario.hosts[scenario.victim])
        note_planted(folder)
    elif scenario.fault in _SIGNALS:
        note_planted(folder)
        pool.signal(scenario.victim, _SIGNALS[scenario.fault])


def _stderr_of(rank, folder):
    with contextlib.suppress(FileNotFoundError):
        return (folder / f"{rank}.stderr").read_text()
    return ""


def _report_of(rank, folder):
    if (path := folder / f"{rank}.json").exists():
        return json.loads(path.read_text())
    if words := _LAST_WORDS.search(_stderr_of(rank, folder)):
        blamed = {int(a or b) for a, b in _CULPRIT.findall(words[2])}
        return {"error": words[1], "ranks": sorted(blamed), "text": "", "time": time.monotonic()}
    return None


def _judge(scenario, reports, folder):
    verdict = Verdict()
    for rank in scenario.witnesses:
        report, stderr = reports.get(rank), _stderr_of(rank, folder)
        if report is None:
            verdict.problems.append(f"rank {rank} hangs, or died\n{stderr}")
        elif not scenario.is_right(rank, report["error"], report["ranks"]):
            verdict.problems.append(f"rank {rank} has the wrong error\n{report['text']}{stderr}")
    if not (folder / "planted").exists():
        verdict.problems.append("the job failed before the fault")
    elif reports:
        planted = float((folder / "planted").read_text())
        verdict.seconds = max(report["time"] for report in reports.values()) - planted
    return verdict
