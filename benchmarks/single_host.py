"""mixcomm on one host against its speed, memory and start-up targets.

    python benchmarks/single_host.py                      # everything, in about two minutes
    python benchmarks/single_host.py speed --op broadcast --size 4K --size 1M

Calls are timed back to back from Python, on fp32 unless said otherwise. mixcomm gets torch tensors
and mpi4py gets NumPy arrays over the same memory. They take turns, and the median round counts.
Needs torch, mpi4py and Open MPI. The exit status is 1 if a target is missed.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np
from common import (
    Figures,
    RankFunction,
    check_target,
    main,
    new_parser,
    on_ranks,
    one_host,
    open_harness,
    read_mib,
    time_calls,
)

from mixcomm._bootstrap.environment import detect
from mixcomm._launcher.local import run_ranks
from mixcomm._startup import init
from mixcomm._tools.bench.adapters import AdapterSpec
from mixcomm._tools.bench.harness import Harness
from mixcomm._tools.bench.sizes import format_size, parse_size

OPS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast")
SIZES = (16, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 128 << 20)
OURS, PEER = AdapterSpec("mixcomm", "native"), AdapterSpec("mpi4py", "mpi")
CORES = 2
MEMORY_RANKS = 8
ROUND_SECONDS = 0.03
DTYPE_TURNS = 3
HUGE_ARRAY = 16 << 20  # NumPy asks for huge pages from 4 MiB, and they speed up MPI's kernel copy.
MEMORY_NOISE_MIB = 1.0  # What the interpreter's own allocations add between two readings.
COMPARISON_COLUMNS = "microseconds for mixcomm, for mpi4py, and the speed-up"
STARTUP = """
import sys, time
start = time.perf_counter()
import mixcomm
with mixcomm.init() as comm:
    seconds = time.perf_counter() - start
    with open(f"{sys.argv[1]}/{comm.rank}", "w") as file:
        file.write(str(seconds))
"""


# What the ranks do. Each part gives its figures by a key of "op size".


def harness_for(args: argparse.Namespace, *choices: AdapterSpec) -> AbstractContextManager[Harness]:
    placement = detect()
    assert placement is not None
    if placement.size > CORES:
        os.sched_setaffinity(0, args.cores)
        os.environ.update(OMPI_MCA_mpi_yield_when_idle="1")  # MPI starts below, and reads it then.
    return open_harness(choices, args.rounds, ROUND_SECONDS, reuse_buffers=not args.rotate_buffers)


def compare_mpi(args: argparse.Namespace) -> Figures:
    figures = {}
    with harness_for(args, OURS, PEER) as shared:
        if args.huge_pages:
            time_calls(shared, "all_gather", HUGE_ARRAY)  # The harness keeps this allocation.
        for op in args.op if shared.coordinator.size == CORES else ["all_reduce"]:
            for size in args.size:
                own = shared if args.huge_pages else Harness(shared.adapters, shared.method)
                figures[f"{op} {size}"] = time_calls(own, op, size)
    return figures


def compare_dtypes(args: argparse.Namespace) -> Figures:
    figures = {}
    with harness_for(args, OURS) as harness:
        for size in args.size:
            turns = [
                [
                    time_calls(harness, "all_reduce", size, name)[0]
                    for name in ("bfloat16", "float32")
                ]
                for _ in range(DTYPE_TURNS)
            ]
            figures[f"all_reduce {size}"] = [median(times) for times in zip(*turns, strict=True)]
    return figures


def measure_memory(args: argparse.Namespace) -> Figures:
    """MiB that the heaviest rank has gained since before `init`, at its peak for each size."""
    x, out = (np.ones(max(args.size) // 4 + MEMORY_RANKS, np.float32) for _ in range(2))
    # Pss charges a shared page to its users in equal parts; VmRSS would charge it to each.
    baseline = read_mib("smaps_rollup", "Pss")
    figures = {}
    with init(backend="native") as comm:
        for size in args.size:
            part = max(size // 4 // comm.size, 1)
            whole = part * comm.size
            Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM.
            for _ in range(3):
                comm.all_reduce(x[:whole], op="avg")
                comm.all_gather(out[:whole], x[:part])
                comm.reduce_scatter(out[:part], x[:whole])
                comm.all_to_all(out[:whole], x[:whole])
                comm.broadcast(x[:whole], 0)
            comm.barrier()
            freed_again = read_mib("status", "VmHWM") - read_mib("status", "VmRSS")
            extra = np.array([read_mib("smaps_rollup", "Pss") - baseline + freed_again])
            comm.all_reduce(extra, op="max")
            figures[f"all {size}"] = extra.tolist()
    return figures


# What the command does with their figures. Each part yields whether each target is met.


def gather_figures(function: RankFunction, ranks: int, args: argparse.Namespace) -> Figures:
    return on_ranks(
        function, one_host(ranks, mpi=function is not measure_memory), "--cores", *args.cores
    )


def check_ratio(op: str, size: int, times: list[float], relation: str, target: float) -> bool:
    first, second = times
    label = f"{op:<15}{format_size(size):>8}{first:13.2f}{second:13.2f}"
    ratio = second / first if relation == ">=" else first / second
    return check_target(label, ratio, "x", relation, target)


def speed(args: argparse.Namespace) -> Iterator[bool]:
    print(f"2 ranks: {COMPARISON_COLUMNS}")
    figures = gather_figures(compare_mpi, CORES, args)
    for op in args.op:
        rows = {size: figures[f"{op} {size}"] for size in args.size}
        for size, times in rows.items():
            target = 0.9 if op != "all_reduce" else 1.3 if size <= 16 else 2.0
            yield check_ratio(op, size, times, ">=", target)
        if op != "all_reduce" and tuple(args.size) == SIZES:
            mean = geometric_mean(peer / ours for ours, peer in rows.values())
            yield check_target(f"{op:<15}geometric mean", mean, "x", ">=", 1.2)


def bf16(args: argparse.Namespace) -> Iterator[bool]:
    print("2 ranks: microseconds for bf16, for fp32 of the same bytes, and their ratio")
    figures = gather_figures(compare_dtypes, CORES, args)
    for size in args.size:
        yield check_ratio("all_reduce", size, figures[f"all_reduce {size}"], "<=", 1.5)


def oversubscribed(args: argparse.Namespace) -> Iterator[bool]:
    for ranks in args.ranks:
        print(f"{ranks} ranks on {CORES} cores: {COMPARISON_COLUMNS}")
        figures = gather_figures(compare_mpi, ranks, args)
        for size in args.size:
            yield check_ratio("all_reduce", size, figures[f"all_reduce {size}"], ">=", 1.0)


def memory(args: argparse.Namespace) -> Iterator[bool]:
    print(f"{MEMORY_RANKS} ranks: extra memory on the heaviest rank, over all five operations")
    extras = [extra for (extra,) in gather_figures(measure_memory, MEMORY_RANKS, args).values()]
    for size, extra in zip(args.size, extras, strict=True):
        yield check_target(f"{format_size(size):>23}", extra, " MiB", "<=", 16)
    if len(extras) > 1:  # Small messages leave most of the fixed buffers untouched.
        span = f"growth from {format_size(args.size[-2])} to {format_size(args.size[-1])}"
        yield check_target(span, extras[-1] - extras[-2], " MiB", "<=", MEMORY_NOISE_MIB)


def startup(args: argparse.Namespace) -> Iterator[bool]:
    print("2 ranks: start-up on the slower rank")
    seconds = []
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory() as folder:
            if status := run_ranks([sys.executable, "-c", STARTUP, folder], CORES):
                sys.exit(status)
            seconds.append(max(float(path.read_text()) for path in Path(folder).iterdir()))
    yield check_target("import mixcomm, and init", median(seconds), " s", "<=", 0.5)


def parse_arguments() -> argparse.Namespace:
    parser = new_parser(__doc__, (speed, bf16, oversubscribed, memory, startup))
    add = parser.add_argument
    add("--op", action="append", choices=OPS, help="for speed; may be repeated")
    add("--size", action="append", type=parse_size, help="such as 4K; may be repeated")
    add("--ranks", action="append", type=int, help="for oversubscribed (default: 4 and 8)")
    add("--rounds", type=int, default=7, help="turns that each library takes (default: 7)")
    add("--rotate-buffers", action="store_true", help="keep the data out of the cache")
    add("--huge-pages", action="store_true", help="cut small buffers from a large array")
    add("--cores", type=int, nargs=CORES, help="that all ranks share (default: the first two)")
    args = parser.parse_args()
    args.op, args.size = args.op or OPS, sorted(set(args.size or SIZES))
    args.ranks = args.ranks or [4, 8]
    args.cores = args.cores or sorted(os.sched_getaffinity(0))[:CORES]
    if args.rounds < 1 or min(args.ranks) <= CORES:
        parser.error(f"--rounds must be at least 1, and --ranks more than {CORES}")
    return args


if __name__ == "__main__":
    sys.exit(main(parse_arguments(), (compare_mpi, compare_dtypes, measure_memory)))
