"""`native` across hosts against its targets, beside Gloo and Open MPI.

    python benchmarks/network.py                          # everything, in about five minutes
    python benchmarks/network.py free --op all_to_all --size 1M
    python benchmarks/network.py pinned --op round_trip --size 4K --runs 9

Hosts are network namespaces. Calls are timed back to back from Python, on fp32, with mixcomm's
default settings. The libraries take turns, and the median round counts. In `pinned` each rank has
a core, Open MPI is started as in single_host.py, and the run with the median speed-up is shown.

Needs torch, mpi4py, Open MPI and root. The exit status is 1 if a target is missed.
"""

import argparse
import os
import sys
from collections.abc import Iterator
from typing import Any

from common import (
    CALLS,
    INTERFACE,
    Figures,
    check_target,
    main,
    new_parser,
    on_ranks,
    open_harness,
    several_hosts,
    stop_preempting,
    time_calls,
)
from mpis import MPIS
from speed_table import SIZES as TABLE_SIZES
from speed_table import TCP_ROWS, Row, median_runs, print_table

from mixcomm._bootstrap.environment import detect
from mixcomm._tools.bench.adapters import AdapterSpec, closing
from mixcomm._tools.bench.adapters.runtime import MixcommAdapter
from mixcomm._tools.bench.coordinator import AdapterCoordinator
from mixcomm._tools.bench.harness import Harness
from mixcomm._tools.bench.sizes import format_size, parse_size

OPS = ("all_reduce", "all_to_all")
SIZES = tuple(16 << power for power in range(0, 23, 2))
LARGE_BYTES = 16 << 20
OURS, GLOO, MPI = (
    AdapterSpec("mixcomm", "native"),
    AdapterSpec("torch", "gloo"),
    AdapterSpec("mpi4py", "mpi"),
)
ROUND_SECONDS = 0.03
LINK_ROUND_SECONDS = 0.3  # Two calls or more, so that the link's burst allowance counts for little.


# What the ranks do.


def compare_sizes(args: argparse.Namespace) -> Figures:
    with open_harness((OURS, GLOO, MPI), args.rounds, ROUND_SECONDS) as harness:
        return {
            f"{op} {size}": time_calls(harness, op, size)
            for op in args.op or OPS
            for size in args.size or SIZES
        }


def compare_pinned(args: argparse.Namespace) -> Figures:
    placement = detect()
    assert placement is not None
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[placement.rank % len(cores)]])
    with open_harness((OURS, MPI), args.rounds, ROUND_SECONDS) as usual:
        # MPI_Bcast can return with data unsent, which only a later call of MPI's will send.
        harness = Harness(usual.adapters, usual.method, None, AdapterCoordinator(usual.adapters[1]))
        return {
            f"{op} {size} {name}": [us]
            for op in args.op or TCP_ROWS
            for size in args.size or TABLE_SIZES
            for name, us in zip(("ordinary", "mpi"), time_calls(harness, op, size), strict=True)
        }


def compare_large(args: argparse.Namespace) -> Figures:
    stop_preempting()
    with (
        open_harness((OURS, GLOO, MPI), args.rounds, LINK_ROUND_SECONDS, warmups=0) as harness,
        closing(MixcommAdapter("native", harness.device, tcp_streams=1)) as unstriped,
    ):
        of_four = Harness([unstriped, *harness.adapters], harness.method, None, harness.coordinator)
        return {"times": time_calls(of_four, "all_reduce", LARGE_BYTES)}


def alone_large(args: argparse.Namespace) -> Figures:
    with open_harness([OURS], args.rounds, LINK_ROUND_SECONDS) as harness:
        return {"times": time_calls(harness, "all_reduce", LARGE_BYTES)}


# What the command does with their figures.


def large_across(args: argparse.Namespace, **link: Any) -> tuple[float, float, float]:
    """Prints all four times. Returns ours, ours on one stream, and Gloo's."""
    with several_hosts(congestion=args.congestion, **link) as launch:
        unstriped, ours, gloo, mpi = on_ranks(compare_large, launch)["times"]
    times = {"mixcomm": ours, "on one stream": unstriped, "Gloo": gloo, "Open MPI": mpi}
    print("  " + ", ".join(f"{name} {us / 1e3:.1f} ms" for name, us in times.items()))
    return ours, unstriped, gloo


def capped(args: argparse.Namespace) -> Iterator[bool]:
    print(f"500 Mbit/s for each flow: all_reduce of {format_size(LARGE_BYTES)}", flush=True)
    ours, _, gloo = large_across(args, flow_rate="500mbit")
    yield check_target("speed-up over Gloo", gloo / ours, "x", ">=", 3)


def limited(args: argparse.Namespace) -> Iterator[bool]:
    print(f"1 Gbit/s in all: all_reduce of {format_size(LARGE_BYTES)}", flush=True)
    ours, unstriped, _ = large_across(args, rate="1gbit")
    at_line_rate_us = LARGE_BYTES * 8 / 1e3  # Each of two hosts sends the whole size once.
    yield check_target("share of the line rate", 100 * at_line_rate_us / ours, " %", ">=", 92)
    yield check_target("time over that of one stream", ours / unstriped, "x", "<=", 1.05)
    with several_hosts(ranks_per_host=2, rate="1gbit") as launch:
        (paired,) = on_ranks(alone_large, launch)["times"]
    label = f"2 ranks a host, {paired / 1e3:.1f} ms, over 1 rank a host"
    yield check_target(label, paired / ours, "x", "<=", 1.15)


def lossy(args: argparse.Namespace) -> Iterator[bool]:
    link = f"{args.round_trip:g} ms there and back, {args.loss:g}% lost each way"
    print(f"{link}: all_reduce of {format_size(LARGE_BYTES)}", flush=True)
    ours, _, gloo = large_across(args, delay=args.round_trip / 2e3, loss=args.loss / 100)
    yield check_target("speed-up over Gloo", gloo / ours, "x", ">=", 3)


def free(args: argparse.Namespace) -> Iterator[bool]:
    print("free link: microseconds for mixcomm, Gloo and Open MPI, and the speed-up", flush=True)
    with several_hosts(congestion=args.congestion) as launch:
        figures = on_ranks(compare_sizes, launch)
    for call, times in figures.items():
        op, size = call.split()
        label = f"{op:<12}{format_size(int(size)):>8}" + "".join(f"{us:10.1f}" for us in times)
        yield check_target(label, min(times[1:]) / times[0], "x", ">=", 1.0)


def pinned(args: argparse.Namespace) -> Iterator[bool]:
    print(f"free link, each rank on a core: the median of {args.runs} runs", flush=True)
    mpi = MPIS["openmpi"]
    with several_hosts(congestion=args.congestion, env=mpi.environment(pinned=True)) as launch:
        figures = median_runs([on_ranks(compare_pinned, launch) for _ in range(args.runs)])
    rows = {op: TCP_ROWS.get(op, Row(each=None)) for op in args.op or TCP_ROWS}
    yield from print_table(rows, args.size or TABLE_SIZES, {mpi.title: figures}, whole=False)


def parse_arguments() -> argparse.Namespace:
    parser = new_parser(__doc__, (capped, limited, lossy, free, pinned))
    add = parser.add_argument
    add("--op", action="append", choices=CALLS, help="for free and pinned; may be repeated")
    add("--size", action="append", type=parse_size, help="for the same, such as 4K; likewise")
    add("--runs", type=int, default=3, help="jobs for pinned (default: 3)")
    add("--rounds", type=int, default=5, help="turns that each library takes (default: 5)")
    add("--congestion", default="cubic", help="TCP's congestion control, for all (default: cubic)")
    add("--round-trip", type=float, default=20, help="for lossy, in milliseconds (default: 20)")
    add("--loss", type=float, default=0.1, help="for lossy, in percent (default: 0.1)")
    args = parser.parse_args()
    args.size = sorted(set(args.size or ()))
    if min(args.rounds, args.runs) < 1:
        parser.error("--rounds and --runs must be at least 1")
    if args.round_trip < 0 or not 0 <= args.loss < 100:
        parser.error("--round-trip must be at least 0, and --loss from 0 to below 100")
    return args


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = INTERFACE
    functions = (compare_sizes, compare_pinned, compare_large, alone_large)
    sys.exit(main(parse_arguments(), functions))
