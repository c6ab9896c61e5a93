"""One run: start the job, plant its faults, let it end, then judge and replay it."""

import contextlib
import json
import multiprocessing
import os
import queue
import shutil
import signal
import tempfile
import time
from multiprocessing.connection import wait
from pathlib import Path

from tests.chaos.elastic.judge import judge
from tests.chaos.elastic.log import Log
from tests.chaos.elastic.replay import Replayer
from tests.chaos.elastic.scenario import HEARTBEAT_TIMEOUT, HOSTS, TIMEOUT
from tests.chaos.elastic.worker import SIGNALS, work
from tests.chaos.trial import HANG
from tests.support.hosts import Cluster, unavailable
from tests.support.scripts import rank_environment

_LOOK_EVERY = 0.01  # Seconds.
# A late process that takes itself for one of so many can never found a job.
_NEVER_COMPLETE = 64


@contextlib.contextmanager
def trials(at_once):
    """Yields a function that runs a scenario, for up to `at_once` threads."""
    with contextlib.ExitStack() as stack:
        idle = queue.SimpleQueue()
        for _ in range(at_once):
            cluster = None if unavailable() else stack.enter_context(Cluster(HOSTS))
            idle.put((cluster, stack.enter_context(contextlib.closing(Replayer(cluster)))))

        def run(scenario):
            taken = idle.get()
            try:
                return _run_trial(scenario, *taken)
            finally:
                idle.put(taken)

        yield run


def _run_trial(scenario, cluster, replayer):
    folder = Path(tempfile.mkdtemp(prefix=f"mixcomm-chaos-{scenario.seed}-"))
    with contextlib.closing(Log(folder)) as log:
        with contextlib.closing(_Trial(scenario, cluster, folder, log)) as trial:
            trial.run()
        verdict = judge(scenario, log)
    if not (verdict.problems or scenario.is_plain) and verdict.states:
        try:
            verdict.problems += replayer.replay(scenario, verdict.states)
        except AssertionError as error:
            verdict.problems.append(f"the replay failed\n{error}")
        verdict.counts["runs replayed"] += 1
    if verdict.problems:
        verdict.problems.append(f"the log and each process's output are in {folder}")
    else:
        shutil.rmtree(folder)
    return verdict


class _Trial:
    """Processes are numbered in the order in which they start."""

    def __init__(self, scenario, cluster, folder, log):
        self._scenario, self._cluster, self._folder, self._log = scenario, cluster, folder, log
        self._processes, self._hosts = [], []
        self._running, self._members, self._doomed = set(), set(), set()
        self._stopped, self._cut = {}, {}  # Until when.
        self._steps, self._ever_stopped = set(), set()
        (folder / "store").mkdir()

    def run(self):
        scenario = self._scenario
        for rank, host in enumerate(scenario.hosts):
            self._start(host, rank, len(scenario.hosts))
        self._await(lambda: self._running <= self._members, HANG)
        for episode in scenario.episodes:
            self._await_steps()
            for fault in episode:
                time.sleep(fault.delay)
                self._look()
                if self._members & set(self._living()):
                    self._plant(fault)
            self._await_steps()
            for _ in range(scenario.refill_to - len(self._living()) if self._living() else 0):
                self._join(episode[0].pick + len(self._processes))
            self._await(lambda: self._running <= self._members, HEARTBEAT_TIMEOUT)
        for path in self._folder.glob("*.trap"):
            path.unlink(missing_ok=True)
        self._await(self._is_calm, TIMEOUT + HANG)
        self._await_steps()
        (self._folder / "end").touch()
        self._await(lambda: False, TIMEOUT + HANG)
        for number in self._running:
            self._log.add("hang", number)
            self._signal(number, signal.SIGUSR1)  # It prints its stacks.
        self._await(lambda: False, 1)

    def close(self):
        for number in self._running:
            self._signal(number, signal.SIGKILL)
        for process in self._processes:
            process.join()
        for host in self._cut:
            self._cluster.reconnect(host)

    def _plant(self, fault):
        living = self._living()
        victim = living[fault.pick % len(living)]
        if fault.place:
            victim = "any" if fault.place in ("contact", "join") else victim
            trap = {"kind": fault.kind, "calls": fault.calls, "seconds": fault.seconds}
            (draft := self._folder / "draft").write_text(json.dumps(trap))
            draft.rename(self._folder / f"{fault.place}.{victim}.trap")
        elif fault.kind == "join":
            self._join(fault.pick)
        elif fault.kind == "cut":
            self._log.add("cut", None, host=(host := self._hosts[victim]))
            self._cluster.cut_off(host)
            self._cut[host] = time.monotonic() + fault.seconds
        else:
            neighbours = [each for each in living if self._hosts[each] == self._hosts[victim]]
            is_host = fault.kind == "kill host"
            kind, victims = ("kill", neighbours) if is_host else (fault.kind, [victim])
            for each in victims if kind == "stop" or len(victims) < len(living) else ():
                self._log.add(kind, each, seconds=fault.seconds)
                self._signal(each, SIGNALS[kind])

    def _join(self, pick):
        """One in three is a job of one by its environment, and so would found one if it could."""
        number = len(self._processes)
        place = (0, 1) if pick // HOSTS % 3 == 0 else (number, _NEVER_COMPLETE)
        self._start(pick % self._scenario.host_count, *place)

    def _start(self, host, rank, size):
        number = len(self._processes)
        environment = rank_environment(rank, size, self._folder / "store")
        environment |= {} if self._cluster else {"MIXCOMM_INTERFACE": "lo"}
        holder = self._cluster and self._cluster[host].pid
        self._log.add("fork", number, host=host)
        process = multiprocessing.get_context("forkserver").Process(
            target=work,
            args=(self._scenario, self._folder, number, environment, holder, time.monotonic()),
        )
        process.start()
        self._processes.append(process)
        self._hosts.append(host)
        self._running.add(number)

    def _signal(self, number, signal_number):
        if not self._has_exited(number):
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._processes[number].pid, signal_number)

    def _has_exited(self, number):
        return bool(wait([self._processes[number].sentinel], 0))

    def _living(self):
        return sorted(self._running - self._doomed)

    def _is_calm(self):
        return self._running <= self._members and not self._stopped and not self._cut

    def _await_steps(self):
        """Not for long, since a job below `min_size` takes none."""
        goal = len(self._steps) + 2
        self._await(lambda: len(self._steps) >= goal, 3 * HEARTBEAT_TIMEOUT)

    def _await(self, condition, seconds):
        deadline = time.monotonic() + seconds
        self._look()
        while self._running and not condition() and time.monotonic() < deadline:
            time.sleep(_LOOK_EVERY)
            self._look()

    def _look(self):
        """Follow the log, and end the stops and cuts that are due."""
        sentinels = {self._processes[number].sentinel: number for number in self._running}
        for sentinel in wait(sentinels, 0):
            self._running.remove(number := sentinels[sentinel])
            self._log.add("exit", number, status=self._processes[number].exitcode)
        for event in self._log.read():
            if event.kind == "commit":
                self._steps.add((event.job, event.step))
            elif event.kind == "start":
                self._members.add(event.process)
            elif event.kind in ("kill", "term", "end"):
                self._doomed.add(event.process)
            elif event.kind == "stop":
                self._stopped[event.process] = event.time + event.seconds
                self._ever_stopped.add(event.process)
        now = time.monotonic()
        for number in [number for number, until in self._stopped.items() if until < now]:
            self._log.add("continue", number)
            del self._stopped[number]
        # At every look, since a process that has logged its own stop may be slow to make it.
        for number in self._running & self._ever_stopped - self._stopped.keys():
            self._signal(number, signal.SIGCONT)
        for host in [host for host, until in self._cut.items() if until < now]:
            self._cluster.reconnect(host)
            self._log.add("reconnect", None, host=host)
            del self._cut[host]
