"""What the benchmark scripts share: running on ranks and on test hosts, timing, and targets.

A script is its own rank program. `on_ranks` starts it again with `--work NAME FILE`, which `main`
answers by calling that function and having rank 0 write its figures to the file.
"""

import argparse
import importlib
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from types import ModuleType
from typing import Any

import numpy as np
import own_harness  # noqa: F401

from mixcomm._bootstrap.environment import detect
from mixcomm._launcher.local import run_mpi_ranks, run_ranks
from mixcomm._tools.bench.adapters import AdapterSpec, started
from mixcomm._tools.bench.adapters.base import LibraryAdapter
from mixcomm._tools.bench.devices import Host
from mixcomm._tools.bench.dtypes import DTYPES
from mixcomm._tools.bench.harness import Harness, Method
from mixcomm._tools.bench.operations import OPERATIONS, ROUND_TRIP, UNEVEN_ALL_TO_ALL, Case, OpSpec
from mixcomm._tools.bench.results import Result
from mixcomm._tools.bench.sizes import with_bytes
from mixcomm._tools.bench.timing import BoundCall, HostTimer
from mixcomm.communicator import Communicator

ROOT = Path(__file__).parents[1]
INTERFACE = "eth0"  # of a test host
LEAST_ROUND_US = 20_000
# What `time_calls` can time: an operation, and how its `Case` differs from the usual one.
CALLS: dict[str, tuple[OpSpec, dict[str, Any]]] = {
    **{name: (operation, {}) for name, operation in OPERATIONS.items()},
    "all_to_all_counts": (UNEVEN_ALL_TO_ALL, {}),
    "all_reduce_async": (OPERATIONS["all_reduce"], {"async_op": True}),
    "round_trip": (ROUND_TRIP, {}),
    "all_reduce_shared": (OPERATIONS["all_reduce"], {"rewritten": True}),
    "all_to_all_shared": (OPERATIONS["all_to_all"], {"rewritten": True}),
}

Figures = dict[str, list[float]]
RankFunction = Callable[[argparse.Namespace], Figures]
"""What each rank does."""
Part = Callable[[argparse.Namespace], Iterator[bool]]
"""What the command does: it yields whether each target is met."""
Launch = Callable[[list[str]], int]
"""Runs a command on all ranks, and returns its status."""


def one_host(ranks: int, *, mpi: bool = True) -> Launch:
    return partial(run_mpi_ranks if mpi else run_ranks, count=ranks)


def import_test_hosts() -> ModuleType:
    """It exits, with the reason, if this machine can have no such hosts."""
    if (root := str(ROOT)) not in sys.path:
        sys.path.append(root)
    hosts = importlib.import_module("tests.support.hosts")
    if reason := hosts.unavailable():
        sys.exit(reason)
    return hosts


@contextmanager
def several_hosts(
    count: int = 2,
    *,
    ranks_per_host: int = 1,
    congestion: str | None = None,
    env: dict[str, str] | None = None,
    **link: object,
) -> Iterator[Launch]:
    """Ranks that Open MPI starts on the tests' hosts. `link` is for `Cluster`: rate="1gbit".

    `congestion` replaces the machine's TCP congestion control, on these hosts alone.
    """
    hosts = import_test_hosts()
    with hosts.Cluster(count, **link) as cluster:
        for host in cluster.hosts if congestion else []:
            route = f"{hosts.SUBNET} dev {hosts.INTERFACE} src {host.address}"
            # A namespace may only default to one that the machine allows to all users.
            default = f"echo {congestion} > /proc/sys/net/ipv4/tcp_congestion_control"
            host.configure(f"{default} || ip route replace {route} congctl lock {congestion}")
        yield lambda command: subprocess.call(
            cluster.mpirun(command, ranks_per_host=ranks_per_host),
            env=env,
            stdin=subprocess.DEVNULL,
        )


def with_variables(launch: Launch, variables: str) -> Launch:
    """The ranks get `variables`, as in "A=1 B=2", and never inherit mixcomm's two switches."""
    prefix = ["env", "-u", "MIXCOMM_REPLACE", "-u", "MIXCOMM_COMPRESS", *variables.split()]
    return lambda command: launch([*prefix, *command])


def on_ranks(function: RankFunction, launch: Launch, *flags: object) -> Figures:
    """The ranks get this command's own arguments, and then `flags`."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "figures.json")
        command = [sys.executable, *sys.argv, "--work", function.__name__, str(output)]
        if status := launch([*command, *map(str, flags)]):
            sys.exit(status)
        figures: Figures = json.loads(output.read_text())
        return figures


@contextmanager
def open_harness(
    choices: Sequence[AdapterSpec], rounds: int, round_seconds: float, **method: Any
) -> Iterator[Harness]:
    placement = detect()
    assert placement is not None
    usual = Method(
        seconds=rounds * round_seconds,
        rounds=rounds,
        min_trials=rounds,
        max_samples=0,  # Only the back-to-back figure is used.
        warmups=2,
        reuse_buffers=True,
    )
    with started(choices, Host(), placement) as (adapters, _):
        yield Harness(adapters, replace(usual, **method))


def time_calls(
    harness: Harness,
    op: str,
    size: int,
    dtype: str = "float32",
    among: Sequence[LibraryAdapter] | None = None,
) -> list[float]:
    """Microseconds a call for each adapter, once its result has proved right."""
    operation, how = CALLS[op]
    case = Case(operation, DTYPES[dtype], harness.coordinator.size, 0, operation.in_place, **how)
    times = []
    for outcome in harness.measure(with_bytes(case, size), among):
        if not isinstance(outcome, Result) or outcome.wrong:
            raise RuntimeError(f"no valid result: {outcome}")
        times.append(outcome.time_us.back_to_back)
    return times


def time_interleaved(comm: Communicator, steps: Sequence[BoundCall], rounds: int) -> list[float]:
    """Microseconds for each of `steps`, back to back: its median round on the slowest rank."""
    timer = HostTimer()

    def time_round(repeats: Sequence[int]) -> list[float]:
        pairs = zip(steps, repeats, strict=True)
        times = np.array([timer.back_to_back([step] * n, comm.barrier) / n for step, n in pairs])
        comm.all_reduce(times, op="max")
        return list(times)

    time_round([1] * len(steps))  # A backend starts at its first call.
    repeats = [math.ceil(LEAST_ROUND_US / us) for us in time_round([1] * len(steps))]
    return [
        median(times) for times in zip(*(time_round(repeats) for _ in range(rounds)), strict=True)
    ]


def import_example(name: str) -> Any:
    if (folder := str(ROOT / "examples")) not in sys.path:
        sys.path.append(folder)
    return importlib.import_module(name)


def stop_preempting() -> None:
    """Woken on a busy core, Gloo's socket thread preempts the holder of a lock and spins on it."""
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # New threads inherit it.


def sent_bytes() -> int:
    """All that this test host has sent so far, by its interface's counter."""
    return int(Path("/sys/class/net", INTERFACE, "statistics/tx_bytes").read_text())


def read_mib(file: str, field: str) -> float:
    return int(Path("/proc/self", file).read_text().split(f"\n{field}:")[1].split()[0]) / 1024


def check_target(label: str, value: float, unit: str, relation: str, target: float) -> bool:
    met = value >= target if relation == ">=" else value <= target
    status = "met" if met else "MISSED"
    print(f"  {label:<52}{value:7.2f}{unit:<5} target {relation} {target:<4g} {status}", flush=True)
    return met


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not 1 or more")
    return int(text)


def new_parser(description: str, parts: Iterable[Part]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    by_name = {part.__name__: part for part in parts}

    def part(name: str) -> Part:
        if name not in by_name:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(by_name)}")
        return by_name[name]

    add = parser.add_argument
    listed = f"{', '.join(by_name)} (default: all)"
    add("parts", nargs="*", type=part, default=list(by_name.values()), metavar="PART", help=listed)
    add("--work", nargs=2, help=argparse.SUPPRESS)
    return parser


def main(args: argparse.Namespace, functions: Iterable[RankFunction]) -> int:
    """Be a rank, or else run the chosen parts. The status is 1 if a target is missed."""
    if args.work:
        name, output = args.work
        figures = next(function for function in functions if function.__name__ == name)(args)
        if (placement := detect()) and placement.rank == 0:
            Path(output).write_text(json.dumps(figures))
        return 0
    results = [met for part in args.parts for met in part(args)]
    print(f"{sum(results)} of {len(results)} targets met")
    return 0 if all(results) else 1
