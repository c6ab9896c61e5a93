"""The torch.distributed backend and mixcomm.dist against their speed targets, on two ranks.

    python benchmarks/torch_front.py                      # everything, in about half a minute

Calls are timed back to back on one fp32 tensor. The libraries take turns, and the median round of
the slowest rank counts. The exit status is 1 if a target is missed.
"""

import argparse
import importlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from common import Figures, check_target, main, new_parser, on_ranks, one_host, time_interleaved

import mixcomm.dist
from mixcomm._tools.bench.sizes import format_size
from mixcomm.communicator import Communicator
from mixcomm.torch import communicator

RANKS = 2
SPEED_UPS = {16: 10, 4 << 10: 10, 64 << 10: 10, 1 << 20: None, 16 << 20: 4}
THIN_SIZES = (16, 4 << 10)
OVERHEAD_SIZE = 4 << 10
OVERHEADS = {"blocking": 2, "async, with wait": 3, "async, through its future": 5}
LATE_SECONDS = 1.0

# Nothing else of mixcomm's runs in `import torch`, and the whole varies by far more than this.
AUTOLOAD = """
import importlib.metadata, time, torch
(entry,) = importlib.metadata.entry_points(group="torch.backends", name="mixcomm")
start = time.perf_counter()
entry.load()()
print(time.perf_counter() - start)
"""


# What the ranks do


@contextmanager
def joined() -> Iterator[Communicator]:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    mixcomm.dist.init_process_group()
    yield communicator()
    dist.destroy_process_group()


def gloo_groups() -> list[Any]:
    """Gloo as it comes, and with threads that do not preempt, which is faster on busy cores."""
    groups = []
    for policy in (os.SCHED_BATCH, os.SCHED_OTHER):
        os.sched_setscheduler(0, policy, os.sched_param(0))  # New threads inherit it.
        groups.append(dist.new_group(backend="gloo"))
    return groups[::-1]


def compare_calls(
    comm: Communicator,
    calls: Sequence[Callable[..., Any]],
    size: int,
    rounds: int,
    unchecked: Sequence[Callable[..., Any]] = (),
) -> list[float]:
    x = torch.empty(size // 4)
    for call in calls:
        call(x.fill_(comm.rank + 1))
        if not x.eq(sum(range(RANKS + 1))).all():
            raise RuntimeError(f"{call} gave a wrong sum")
    x.zero_()  # Sums of anything else would overflow.
    return time_interleaved(comm, [partial(call, x) for call in (*calls, *unchecked)], rounds)


def compare_gloo(args: argparse.Namespace) -> Figures:
    def start_and_wait(x: torch.Tensor) -> None:
        dist.all_reduce(x, async_op=True).wait()

    with joined() as comm:
        theirs = [partial(dist.all_reduce, group=group) for group in gloo_groups()]
        calls: list[Callable[..., Any]] = [dist.all_reduce, start_and_wait, *theirs]
        return {str(size): compare_calls(comm, calls, size, args.rounds) for size in SPEED_UPS}


def compare_fake(args: argparse.Namespace) -> Figures:
    def blocking(x: torch.Tensor, group: Any) -> None:
        dist.all_reduce(x, group=group)

    def with_wait(x: torch.Tensor, group: Any) -> None:
        dist.all_reduce(x, group=group, async_op=True).wait()

    def through_future(x: torch.Tensor, group: Any) -> None:
        dist.all_reduce(x, group=group, async_op=True).get_future().wait()

    importlib.import_module("torch.testing._internal.distributed.fake_pg")
    with joined() as comm:
        ours = [
            partial(way, group=dist.group.WORLD) for way in (blocking, with_wait, through_future)
        ]
        fake = partial(blocking, group=dist.new_group(backend="fake"))
        return {
            "times": compare_calls(comm, ours, OVERHEAD_SIZE, 3 * args.rounds, unchecked=[fake])
        }


def compare_communicator(args: argparse.Namespace) -> Figures:
    with joined() as comm:
        calls: list[Callable[..., Any]] = [mixcomm.dist.all_reduce, comm.all_reduce]
        return {str(size): compare_calls(comm, calls, size, 3 * args.rounds) for size in THIN_SIZES}


def wait_for_a_late_rank(_args: argparse.Namespace) -> Figures:
    """The share of a core that rank 0's waiting takes."""

    def blocked() -> float:
        start = time.process_time()
        dist.all_reduce(bucket)
        return time.process_time() - start

    def computing() -> float:
        """As under DDP: buckets are in flight, and this thread goes on with backward."""
        start, matrix = time.process_time() - time.thread_time(), torch.ones(256, 256)
        futures = [dist.all_reduce(x, async_op=True).get_future() for x in bucket.chunk(4)]
        while not futures[-1].done():
            matrix @ matrix
        return time.process_time() - time.thread_time() - start

    figures, bucket = {}, torch.zeros(1 << 18)
    with joined() as comm:
        for name, wait in {"in a blocking call": blocked, "beside computation": computing}.items():
            comm.barrier()
            if comm.rank == 1:
                time.sleep(LATE_SECONDS)
            figures[name] = [wait() / LATE_SECONDS]
    return figures


# What the command does


def gloo(_args: argparse.Namespace) -> Iterator[bool]:
    figures = on_ranks(compare_gloo, one_host(RANKS, mpi=False))
    print("torch.distributed.all_reduce, microseconds")
    print(f"  {'':8}{'mixcomm':>12}{'async, wait':>12}{'Gloo':>12}{'Gloo, batch':>12}")
    for size, times in figures.items():
        print(f"  {format_size(int(size)):8}" + "".join(f"{us:12.1f}" for us in times))
    for nbytes, target in SPEED_UPS.items():
        ours, _, *theirs = figures[str(nbytes)]
        if target:
            label = f"{format_size(nbytes)}: speed-up over the faster Gloo"
            yield check_target(label, min(theirs) / ours, "x", ">=", target)


def overhead(_args: argparse.Namespace) -> Iterator[bool]:
    *ours, fake = on_ranks(compare_fake, one_host(RANKS, mpi=False))["times"]
    size = format_size(OVERHEAD_SIZE)
    print(f"all_reduce of {size} over a blocking one on torch's fake backend, of {fake:.2f} µs")
    for (way, target), us in zip(OVERHEADS.items(), ours, strict=True):
        yield check_target(f"{way:28}{us:8.2f} µs", us / fake, "x", "<=", target)


def importing(_args: argparse.Namespace) -> Iterator[bool]:
    environment = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "MIXCOMM_REPLACE": ""}
    command = [sys.executable, "-c", AUTOLOAD]
    seconds = median(float(subprocess.check_output(command, env=environment)) for _ in range(5))
    print("What mixcomm adds to `import torch`")
    yield check_target("without MIXCOMM_REPLACE", 1e3 * seconds, " ms", "<=", 5)


def thin(_args: argparse.Namespace) -> Iterator[bool]:
    figures = on_ranks(compare_communicator, one_host(RANKS, mpi=False))
    print("mixcomm.dist.all_reduce beside the Communicator's, and the difference")
    for size, (module, direct) in figures.items():
        label = f"{format_size(int(size)):8}{module:12.2f}{direct:12.2f}"
        yield check_target(label, module - direct, " µs", "<=", 1)


def waiting(_args: argparse.Namespace) -> Iterator[bool]:
    figures = on_ranks(wait_for_a_late_rank, one_host(RANKS, mpi=False))
    print(f"Share of a core spent on waiting {LATE_SECONDS:g} s for a rank")
    for name, (share,) in figures.items():
        yield check_target(name, 100 * share, "%", "<=", 5)


if __name__ == "__main__":
    parser = new_parser(__doc__, [gloo, overhead, thin, waiting, importing])
    parser.add_argument("--rounds", type=int, default=9, help="turns that each library takes")
    on_each_rank = [compare_gloo, compare_fake, compare_communicator, wait_for_a_late_rank]
    sys.exit(main(parser.parse_args(), on_each_rank))
