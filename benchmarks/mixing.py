"""The tuner, `auto`, the `mpi` backend and fusion against their targets.

    python benchmarks/mixing.py                           # everything, in about ten minutes
    python benchmarks/mixing.py tuned --link 1gbit --op all_reduce

Two ranks, in fp32. A link is `local` (one host), `free` (two test hosts) or a rate between two test
hosts. Needs torch, mpi4py, Open MPI and, for test hosts, root. The exit status is 1 if a target is
missed.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

from common import (
    Figures,
    Launch,
    check_target,
    main,
    new_parser,
    on_ranks,
    one_host,
    open_harness,
    several_hosts,
    time_calls,
    time_interleaved,
)

from mixcomm._runtime.routing import Router, Table
from mixcomm._startup import init
from mixcomm._tools.bench.adapters import AdapterSpec
from mixcomm._tools.bench.operations import OPERATIONS
from mixcomm._tools.bench.sizes import format_size, parse_size
from mixcomm.backends.registry import BACKENDS
from mixcomm.communicator import Communicator

# Beside the tuner's own sizes, some that lie between them.
SIZES = (16, 256, 3 << 10, 16 << 10, 96 << 10, 1 << 20, 6 << 20, 16 << 20)
OVERHEAD_SIZES = (16, 1 << 10)
SMALL_CALLS, SMALL_BYTES, LARGE_BYTES = 200, 16, 16 << 20
FUSED_TENSORS, FUSED_BYTES = 200, 1 << 10
# `tuned` measures all backends once, then those within this ratio of the best again and again.
SHORTLIST_RATIO = 2.0
MOST_SECONDS_A_REPEAT = 0.2  # Slower calls get fewer repeats.


# What the ranks do.


def on_the_host(comm: Communicator) -> list[str]:
    return ["auto", *(name for name in comm.backends if not BACKENDS[name].stream_ordered)]


def compare_auto(args: argparse.Namespace) -> Figures:
    """Microseconds for `auto`, and for the best single backend."""
    os.environ["MIXCOMM_TUNING"] = args.table
    with init() as comm:
        choices = [AdapterSpec("mixcomm", name) for name in on_the_host(comm)]
    figures = {}
    with open_harness(
        choices, 3, round_seconds=0.01, lead_in_seconds=0.003, warmups=0, reuse_buffers=False
    ) as harness:
        auto, *singles = harness.adapters
        thorough = harness.method
        for op in args.op:
            for size in args.size if OPERATIONS[op].moves_data else [0]:
                harness.method = replace(thorough, seconds=thorough.seconds / 10)
                first = time_calls(harness, op, size, among=singles)
                harness.method = thorough
                limit = min(first) * SHORTLIST_RATIO
                among = [auto, *(c for c, us in zip(singles, first, strict=True) if us < limit)]
                repeats, began = [], time.monotonic()
                for _ in range(args.heats):
                    repeats.append(time_calls(harness, op, size, among=among))
                    (seconds,) = harness.coordinator.max_over_ranks([time.monotonic() - began])
                    if seconds > args.heats * MOST_SECONDS_A_REPEAT:
                        break
                ours = median(repeat[0] for repeat in repeats)
                best, fastest = min(
                    (median(repeat[i] / repeat[0] for repeat in repeats), among[i].backend)
                    for i in range(1, len(among))
                )
                figures[f"{op} {size} {fastest}"] = [ours, ours * best]
    return figures


def train(args: argparse.Namespace) -> Figures:
    import torch

    small, large = torch.zeros(SMALL_BYTES // 4), torch.zeros(LARGE_BYTES // 4)
    with init(tuning=args.table, backends=["mpi", "gloo"]) as comm:

        def step(backend: str, buckets: int) -> None:
            for _ in range(SMALL_CALLS):
                comm.all_reduce(small, backend=backend)
            for _ in range(buckets):
                comm.all_reduce(large, backend=backend)

        figures = {}
        for buckets in args.buckets:
            steps = [partial(step, name, buckets) for name in ("auto", "mpi", "gloo")]
            figures[str(buckets)] = time_interleaved(comm, steps, args.rounds)
        for x in (small, large):
            comm.all_reduce(x.fill_(comm.rank + 1))
            assert (x == 3).all()
    return figures


def compare_mpi4py(args: argparse.Namespace) -> Figures:
    choices = AdapterSpec("mixcomm", "mpi"), AdapterSpec("mpi4py", "mpi")
    with open_harness(choices, args.rounds, round_seconds=0.02) as harness:
        return {
            f"{op} {size}": time_calls(harness, op, size)
            for op in args.op
            for size in (OVERHEAD_SIZES if OPERATIONS[op].moves_data else [0])
        }


def fuse(args: argparse.Namespace) -> Figures:
    import torch

    tensors = [torch.zeros(FUSED_BYTES // 4) for _ in range(FUSED_TENSORS)]
    figures = {}
    with init() as comm:

        def one_by_one(backend: str) -> None:
            for x in tensors:
                comm.all_reduce(x, backend=backend)

        for name in on_the_host(comm):
            fused = partial(comm.all_reduce_many, tensors, backend=name)
            figures[name] = time_interleaved(comm, [fused, partial(one_by_one, name)], args.rounds)
            for index, x in enumerate(tensors):
                x.fill_(index + comm.rank)
            fused()
            assert all((x == 2 * index + 1).all() for index, x in enumerate(tensors))
            for x in tensors:
                x.zero_()
    return figures


# What the command does with their figures.


def ranks_across(link: str) -> AbstractContextManager[Launch]:
    if link == "local":
        return nullcontext(one_host(2))
    return several_hosts(rate=None if link == "free" else link)


def tune(launch: Launch, table: Path, *flags: str) -> float:
    """Run `mixcomm tune` in silence, and return the seconds that the whole job took."""
    command = [sys.executable, "-m", "mixcomm", "tune", "-o", str(table), *flags]
    began = time.monotonic()
    if status := launch(["sh", "-c", 'exec "$@" > /dev/null', "sh", *command]):
        sys.exit(status)
    return time.monotonic() - began


@contextmanager
def table_path() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, "tuning.json")


def tuned(args: argparse.Namespace) -> Iterator[bool]:
    for link in args.link or ["local", "1gbit"]:
        print(f"{link}: microseconds for auto, for the best backend, and their ratio", flush=True)
        with ranks_across(link) as launch, table_path() as table:
            if not args.table:
                yield check_target("mixcomm tune", tune(launch, table), " s", "<=", 60)
            figures = on_ranks(compare_auto, launch, "--table", args.table or table)
        for call, (ours, best) in figures.items():
            target = round(max(1.1, 1 + 0.3 / best), 2)
            yield check_target(row(call, ours, best), ours / best, "x", "<=", target)


def steady(args: argparse.Namespace) -> Iterator[bool]:
    for link in args.link or ["local", "1gbit"]:
        print(f"{link}: percent of the routes at all ops and sizes that a new run changes")
        with ranks_across(link) as launch, table_path() as table:
            tune(launch, table)
            for run in range(2, args.runs + 1):
                before = choices_in(table)
                if args.afresh:
                    table.unlink()
                tune(launch, table)
                changed = [call for call, name in choices_in(table).items() if name != before[call]]
                label = f"run {run}: {len(changed)} of {len(before)}"
                yield check_target(label, 100 * len(changed) / len(before), " %", "<=", 5)
                print("".join(f"    {call}\n" for call in changed), end="", flush=True)


def choices_in(path: Path) -> dict[str, str]:
    table = Table.read(str(path))
    router = Router(table, table.layout, table.backends())
    return {
        f"{op} {format_size(1 << power)}": router.choose(op, "cpu", 1 << power)
        for op in table.routes["cpu"]
        for power in range(4, 25, 2)
    }


def mixed(args: argparse.Namespace) -> Iterator[bool]:
    small, large = format_size(SMALL_BYTES), format_size(LARGE_BYTES)
    for link in args.link or ["1gbit"]:
        print(f"{link}: {SMALL_CALLS} all-reduces of {small}, then some of {large}", flush=True)
        with ranks_across(link) as launch, table_path() as table:
            if not args.table:
                seconds = tune(launch, table, "--backend", "mpi,gloo")
                yield check_target("mixcomm tune --backend mpi,gloo", seconds, " s", "<=", 60)
            figures = on_ranks(train, launch, "--table", args.table or table)
        for buckets, (ours, *others) in figures.items():
            for name, alone in zip(("mpi", "gloo"), others, strict=True):
                label = f"{buckets} large: auto {ours / 1e3:.0f} ms, {name} {alone / 1e3:.0f} ms"
                yield check_target(label, alone / ours, "x", ">=", 1.3)


def overhead(_args: argparse.Namespace) -> Iterator[bool]:
    print("local: microseconds for mpi on torch tensors, for mpi4py on NumPy, and the difference")
    for call, (ours, raw) in on_ranks(compare_mpi4py, one_host(2)).items():
        yield check_target(row(call, ours, raw), ours - raw, " us", "<=", 3)


def fusion(args: argparse.Namespace) -> Iterator[bool]:
    tensors = f"{FUSED_TENSORS} tensors of {format_size(FUSED_BYTES)}"
    for link in args.link or ["free"]:
        print(f"{link}: microseconds for {tensors}, fused and one by one", flush=True)
        with ranks_across(link) as launch:
            figures = on_ranks(fuse, launch)
        for name, (fused, apart) in figures.items():
            yield check_target(
                f"{name:<23}{fused:13.0f}{apart:13.0f}", apart / fused, "x", ">=", 10
            )


def row(call: str, first: float, second: float) -> str:
    op, size, *fastest = call.split()
    return f"{op:<15}{format_size(int(size)):>8}{first:11.2f}{second:11.2f} {''.join(fastest)}"


def parse_arguments() -> argparse.Namespace:
    parser = new_parser(__doc__, (tuned, steady, mixed, overhead, fusion))
    add = parser.add_argument
    add("--link", action="append", help="local, free, or a rate such as 1gbit; may be repeated")
    add("--op", action="append", choices=OPERATIONS, help="for tuned and overhead; may be repeated")
    add("--size", action="append", type=parse_size, help="for tuned, such as 4K; may be repeated")
    add("--table", type=os.path.abspath, help="for tuned and mixed: use this, and do not tune")
    add("--heats", type=int, default=5, help="for tuned: measurements of a call (default: 5)")
    add("--runs", type=int, default=3, help="for steady (default: 3)")
    add("--afresh", action="store_true", help="for steady: delete the table before each run")
    add("--buckets", action="append", type=int, help="large calls in mixed (default: 1 and 4)")
    add("--rounds", type=int, default=5, help="for mixed, overhead and fusion (default: 5)")
    args = parser.parse_args()
    args.op, args.size = args.op or list(OPERATIONS), sorted(set(args.size or SIZES))
    args.buckets = args.buckets or [1, 4]
    if min(args.rounds, args.heats) < 1 or args.runs < 2:
        parser.error("--rounds and --heats must be at least 1, and --runs at least 2")
    return args


if __name__ == "__main__":
    sys.exit(main(parse_arguments(), (compare_auto, train, compare_mpi4py, fuse)))
