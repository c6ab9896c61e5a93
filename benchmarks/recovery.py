"""The parts of elastic.py that time the loss of a rank. Run as a script, it is one of their ranks.

Three ranks average 1 MiB over and over. Each contributes a number of its own, so the result proves
who took part. torch is imported only where it is used, since a larger process takes longer to die.
"""

import argparse
import importlib
import json
import math
import os
import random
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from statistics import mean, median
from typing import IO, Any, NoReturn

import numpy as np
from common import ROOT, check_target, import_test_hosts, stop_preempting

import mixcomm
from mixcomm._bootstrap.environment import detect, without_launchers
from mixcomm._launcher.local import find_mpirun

RANKS = 3
FLOATS = (1 << 20) // 4
CONTRIBUTIONS = (1.0, 3.0, 8.0)  # Any two, and all three, have a whole mean of their own.
WARM_UP_STEPS = 30
PATIENCE_SECONDS = 90

TORCHFT = ROOT / ".venv" / "torchft"
LIGHTHOUSE = "127.0.0.1:29510"
# For its heartbeat, for stragglers and for Gloo. On two cores, healthy replicas stayed in the
# quorum at 25 ms. At 12 ms they could be dropped again and again, and recovery was no sooner.
TORCHFT_TIMEOUT_MS = 25

Step = Callable[[], float | None]
"""Returns the mean of the contributions, or None if the step was dropped."""


class Hosts:
    """Starts processes on test hosts, with no launcher to mind a death, and hears their reports."""

    def __init__(self, cluster: Any, store: str, log: IO[str], stack: ExitStack) -> None:
        self.cluster, self._store, self._log = cluster, store, log
        self.processes: list[subprocess.Popen[bytes]] = []
        source, self._sink = os.pipe()
        self._reports = stack.enter_context(os.fdopen(source, "rb", buffering=0))
        stack.callback(os.close, self._sink)

    def start(self, host: int, command: Sequence[object], **variables: object) -> None:
        variables |= {"MIXCOMM_STORE": self._store, "OMP_NUM_THREADS": 1, "TMPDIR": "/dev/shm"}
        process = subprocess.Popen(
            self.cluster[host].command(command),
            env=without_launchers(os.environ) | {name: str(x) for name, x in variables.items()},
            stdin=subprocess.DEVNULL,
            stdout=self._sink,
            stderr=self._log,
        )
        self.processes.append(process)

    def start_ranks(
        self, hosts: Sequence[int], command: Sequence[object], **variables: object
    ) -> None:
        for rank, host in enumerate(hosts):
            self.start(host, command, RANK=rank, WORLD_SIZE=len(hosts), **variables)

    def next_report(self) -> dict[str, Any]:
        while True:
            if not select.select([self._reports], [], [], PATIENCE_SECONDS)[0]:
                self.fail(f"no rank has reported for {PATIENCE_SECONDS} s")
            if (line := self._reports.readline()).startswith(b"{"):
                return dict(json.loads(line))

    def fail(self, reason: str) -> NoReturn:
        self._log.seek(0)
        sys.exit(f"{self._log.read()[-5000:]}{reason}")


@contextmanager
def open_hosts(count: int, **link: object) -> Iterator[Hosts]:
    """Whatever still runs on the hosts at the end is killed. `link` is for `Cluster`."""
    with ExitStack() as stack:
        store = stack.enter_context(tempfile.TemporaryDirectory())
        log = stack.enter_context(tempfile.TemporaryFile("a+"))
        cluster = import_test_hosts().Cluster(count, **link)
        hosts = Hosts(cluster, store, log, stack)
        stack.callback(lambda: [process.wait() for process in hosts.processes])
        with cluster:
            for host in cluster.hosts:  # The files of killed processes go with their host.
                host.configure("mount -t tmpfs tmpfs /dev/shm")
            yield hosts


def report(**fields: object) -> None:
    os.write(1, f"{json.dumps({'time': time.monotonic(), **fields})}\n".encode())


# What the ranks do


def shrinking(rank: int) -> Step:
    comm, x = mixcomm.init(), np.empty(FLOATS, np.float32)

    def step() -> float | None:
        nonlocal comm
        x.fill(CONTRIBUTIONS[rank])
        try:
            comm.all_reduce(x)
        except mixcomm.CommError:
            comm = comm.shrink()
            return None
        return float(x[-1] / comm.size)

    return step


def ulfm(rank: int) -> Step:
    from mpi4py import MPI

    comm: MPI.Comm = MPI.COMM_WORLD.Dup()
    x = np.empty(FLOATS, np.float32)

    def step() -> float | None:
        nonlocal comm
        x.fill(CONTRIBUTIONS[rank])
        try:
            comm.Allreduce(MPI.IN_PLACE, x)
        except MPI.Exception:
            comm.Revoke()
            comm = comm.Shrink()
            return None
        return float(x[-1] / comm.size)

    return step


def new_model(rank: int) -> tuple[Any, Any, Callable[[], None]]:
    """Weights, their optimizer, and a backward pass. A step lowers them by the mean gradient."""
    import torch

    model = torch.nn.ParameterList([torch.zeros(FLOATS)])
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    return model, optimizer, lambda: (CONTRIBUTIONS[rank] * model[0].sum()).backward()


def data_parallel(rank: int) -> Step:
    from mixcomm.elastic import DataParallel

    model, optimizer, backward = new_model(rank)
    job = DataParallel(model, optimizer)

    def step() -> float:
        before = model[0][-1].item()
        backward()
        job.step()
        return float(before - model[0][-1].item())

    return step


def torchft(rank: int) -> Step:
    from torch.distributed import TCPStore

    ft, timeout_ms = importlib.import_module("torchft"), int(os.environ["TIMEOUT_MS"])
    stop_preempting()
    model, optimizer, backward = new_model(rank)
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = ft.Manager(
        ft.ProcessGroupGloo(timedelta(milliseconds=timeout_ms)),
        model.load_state_dict,
        model.state_dict,
        min_replica_size=RANKS - 1,
        use_async_quorum=False,  # There is no forward pass to hide it behind.
        rank=0,
        world_size=1,
        store_addr=store.host,
        store_port=store.port,
        lighthouse_addr=f"http://{LIGHTHOUSE}",
        replica_id=str(rank),
        hostname="127.0.0.1",
        heartbeat_interval=timedelta(milliseconds=timeout_ms / 4),
        init_sync=False,
    )

    def step(_kept_alive: object = store) -> float | None:
        manager.start_quorum()
        optimizer.zero_grad()
        before = model[0][-1].item()
        backward()
        manager.allreduce(model[0].grad).wait()
        if not manager.should_commit():
            return None
        optimizer.step()
        return float(before - model[0][-1].item())

    return step


def lighthouse() -> None:
    """torchft's central server."""
    timeout_ms = int(os.environ["TIMEOUT_MS"])
    server = importlib.import_module("torchft.coordination").LighthouseServer(
        LIGHTHOUSE,
        min_replicas=RANKS - 1,
        join_timeout_ms=timeout_ms,
        quorum_tick_ms=2,
        heartbeat_timeout_ms=timeout_ms,
    )
    report()
    signal.pause()
    server.shutdown()


SYSTEMS = {system.__name__: system for system in (shrinking, ulfm, data_parallel, torchft)}


def keep_averaging(system: str) -> NoReturn:
    """Reports once all ranks have warmed up together, and then each change of the result."""
    placement = detect()
    assert placement is not None
    rank = placement.rank
    step = SYSTEMS[system](rank)
    last: float | None = mean(CONTRIBUTIONS)
    times: list[float] = []
    while len(times) <= WARM_UP_STEPS:
        times = [*times, time.monotonic()] if step() == last else []
    report(rank=rank, pid=os.getpid(), healthy=median(np.diff(times)))
    while True:
        if (result := step()) != last:
            report(rank=rank, mean=result)
        last = result


# What the command does


@dataclass
class Loss:
    seconds: float
    """From the fault until the slower survivor has a result without the victim's part."""
    healthy_seconds: float
    false_alarm: bool
    """Whether a step was dropped, or left a rank out, before the fault."""


def lose_rank(hosts: Hosts, victim: int, fault: Callable[[int], None]) -> Loss:
    """`fault` gets the victim's process id."""
    ready: dict[int, dict[str, Any]] = {}
    while len(ready) < RANKS:
        if "pid" in (entry := hosts.next_report()):
            ready[entry["rank"]] = entry
    time.sleep(random.uniform(1, 1.5))
    start = time.monotonic()
    fault(ready[victim]["pid"])
    waiting = set(ready) - {victim}
    expected = mean(CONTRIBUTIONS[rank] for rank in waiting)
    ends, false_alarm = [], False
    while waiting:
        entry = hosts.next_report()
        if entry["time"] < start:
            false_alarm = True
        elif entry["rank"] in waiting and entry["mean"] == expected:
            waiting.remove(entry["rank"])
            ends.append(entry["time"])
    return Loss(max(ends) - start, ready[victim]["healthy"], false_alarm)


def kill_one(system: str, victim: int, timeout_ms: int) -> Loss:
    """On a test host, because torchft's servers listen on every address, and ask for no proof."""
    command = [sys.executable, __file__, system]
    with open_hosts(1) as hosts:
        if system == "ulfm":
            options = ["--with-ft", "ulfm", "--oversubscribe", "--bind-to", "none"]
            hosts.start(0, [find_mpirun(), "--allow-run-as-root", "-np", RANKS, *options, *command])
        elif system == "torchft":
            variables = {"PYTHONPATH": TORCHFT, "TIMEOUT_MS": timeout_ms, "RUST_LOG": "error"}
            variables |= {"TORCHFT_USE_OTEL": "false", "GLOO_SOCKET_IFNAME": "lo"}
            hosts.start(0, [sys.executable, __file__, "lighthouse"], **variables)
            hosts.next_report()
            hosts.start_ranks([0] * RANKS, command, **variables)
        else:
            hosts.start_ranks([0] * RANKS, command)
        return lose_rank(hosts, victim, lambda pid: os.kill(pid, signal.SIGKILL))


def recovery(args: argparse.Namespace) -> Iterator[bool]:
    labels = {
        "shrinking": "comm.shrink()",
        "ulfm": "Open MPI's ULFM",
        "data_parallel": "DataParallel",
        "torchft": f"torchft, timeouts of {args.torchft_timeout} ms",
    }
    if not TORCHFT.is_dir():
        print("torchft is left out, and its targets are missed: run scripts/install-torchft")
        del labels["torchft"]
    rounds = [
        [kill_one(system, turn % RANKS, args.torchft_timeout) for system in labels]
        for turn in range(args.kills)
    ]
    print("From SIGKILL to the next all-reduce, in ms   median   least    most   a healthy step")
    ms = {}
    for system, losses in zip(labels, zip(*rounds, strict=True), strict=True):
        times = [1e3 * loss.seconds for loss in losses]
        ms[system], healthy = median(times), 1e3 * median(loss.healthy_seconds for loss in losses)
        row = f"  {labels[system]:<41}{ms[system]:8.1f}{min(times):8.1f}{max(times):8.1f}"
        alarms = sum(loss.false_alarm for loss in losses)
        print(f"{row}{healthy:17.1f}", *[f"  (false alarms in {alarms} rounds)"] * bool(alarms))
    yield check_target("shrink's time over ULFM's", ms["shrinking"] / ms["ulfm"], "x", "<=", 2)
    for system in ("shrinking", "data_parallel"):
        speed_up = ms.get("torchft", math.nan) / ms[system]
        yield check_target(f"{labels[system]}: speed-up over torchft", speed_up, "x", ">=", 10)


def silence(_args: argparse.Namespace) -> Iterator[bool]:
    with open_hosts(RANKS) as hosts:
        default = ["env", "-u", "MIXCOMM_HEARTBEAT_TIMEOUT"]
        hosts.start_ranks(range(RANKS), [*default, sys.executable, __file__, "data_parallel"])
        loss = lose_rank(hosts, 0, lambda _pid: hosts.cluster.cut_off(0))
    print("The first of three hosts is cut off")
    yield check_target("until the next step of the others", loss.seconds, " s", "<=", 30)


if __name__ == "__main__":
    if sys.argv[1] == "lighthouse":
        lighthouse()
    else:
        keep_averaging(sys.argv[1])
