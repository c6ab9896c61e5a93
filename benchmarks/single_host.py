"""mixcomm on one host against its speed, memory and start-up targets.

    scripts/install-mpis                                  # once, for Intel MPI and MPICH
    python benchmarks/single_host.py                      # everything, in about four minutes
    python benchmarks/single_host.py speed --op broadcast --size 4K --size 1M --peer intel
    python benchmarks/single_host.py oversubscribed --op all --busy --peer none

Calls are timed back to back from Python, on fp32 unless said otherwise. mixcomm gets torch tensors
and mpi4py gets NumPy arrays over the same memory. Each MPI has a job of its own, in which it takes
turns with mixcomm, and the median round counts. A target is for the least of the speed-ups.

The rows named "shared" give mixcomm tensors from `comm.empty`, and ordinary ones for comparison.
There every contestant's input is rewritten before each call, and the calls are timed singly.

To measure another build of mixcomm, run this file with that build's Python.
Needs torch, mpi4py and Open MPI. The exit status is 1 if a target is missed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import product
from pathlib import Path
from statistics import median

import numpy as np
from common import (
    Figures,
    Launch,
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
from mpis import MPIS, Mpi, find_mpis
from speed_table import ROWS, SIZES, Row, better_for_mpi, print_table

from mixcomm import _core
from mixcomm._bootstrap.environment import detect
from mixcomm._launcher.local import run_ranks
from mixcomm._startup import init
from mixcomm._tools.bench.adapters import AdapterSpec
from mixcomm._tools.bench.harness import Harness
from mixcomm._tools.bench.sizes import format_size, parse_size
from mixcomm.communicator import Communicator

OURS, PEER = AdapterSpec("mixcomm", "native"), AdapterSpec("mpi4py", "mpi")
SHARED = OURS._replace(shared_tensors=True)
NO_PEER = "none"
CORES = 2
MEMORY_RANKS = 8
ROUND_SECONDS = 0.03
DTYPE_TURNS = 3
HUGE_ARRAY = 16 << 20  # NumPy asks for huge pages from 4 MiB, and they speed up MPI's kernel copy.
MEMORY_NOISE_MIB = 1.0  # What the interpreter's own allocations add between two readings.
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
    os.sched_setaffinity(0, args.cores if args.unpinned else [args.cores[placement.rank]])
    return open_harness(choices, args.rounds, ROUND_SECONDS, reuse_buffers=not args.rotate_buffers)


def compare_mpi(args: argparse.Namespace) -> Figures:
    """The keys also name the contestant: "ordinary", "shared" or "mpi"."""
    choices = {"ordinary": OURS}
    if hasattr(Communicator, "empty") and any(ROWS[op].shared for op in args.rows):
        choices["shared"] = SHARED  # An older build has no such tensors.
    if args.peer != [NO_PEER]:
        choices["mpi"] = PEER
    figures = {}
    with harness_for(args, *choices.values()) as kept:
        adapters = dict(zip(choices, kept.adapters, strict=True))
        if args.huge_pages:
            time_calls(kept, "all_gather", HUGE_ARRAY)  # The harness keeps this allocation.
        for op in args.rows:
            names = [name for name in choices if name != "shared" or ROWS[op].shared]
            for size in args.size:
                harness = kept if args.huge_pages else Harness(kept.adapters, kept.method)
                times = time_calls(harness, op, size, among=[adapters[name] for name in names])
                for name, time in zip(names, times, strict=True):
                    figures[f"{op} {size} {name}"] = [time]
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


def compare_kernels(args: argparse.Namespace) -> Figures:
    def time_with(level: str, size: int, dtype: str) -> float:
        _core.use_kernel_level(level)
        return time_calls(harness, "all_reduce", size, dtype)[0]

    figures = {}
    with harness_for(args, OURS) as harness:
        for dtype, size in product(("bfloat16", "float16"), args.size):
            turns = [
                [time_with(level, size, dtype) for level in _core.kernel_levels()]
                for _ in range(DTYPE_TURNS)
            ]
            figures[f"{dtype} {size}"] = [median(times) for times in zip(*turns, strict=True)]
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


def compare(
    args: argparse.Namespace, mpis: list[Mpi], ranks: int, rows: dict[str, Row], *, pinned: bool
) -> Iterator[bool]:
    def run(launch: Launch, ops: Iterable[str]) -> Figures:
        placing = ["--cores", *args.cores, *["--unpinned"] * (not pinned)]
        return on_ranks(compare_mpi, launch, *placing, "--rows", *ops)

    jobs = {} if mpis else {"": run(one_host(ranks, mpi=False), rows)}
    for mpi in mpis:
        jobs[mpi.title] = figures = run(mpi.launch(ranks, pinned=pinned), rows)
        if again := [op for op in rows if op in mpi.also_threaded]:
            figures |= better_for_mpi(
                run(mpi.threaded().launch(ranks, pinned=pinned), again), figures
            )
    yield from print_table(rows, args.size, jobs, whole=tuple(args.size) == SIZES)


def speed(args: argparse.Namespace) -> Iterator[bool]:
    mpis = find_mpis(
        [name for name in args.peer or MPIS if name != NO_PEER], needed=bool(args.peer)
    )
    print(f"{CORES} ranks, each on a core{', beside a busy process' * args.busy}")
    yield from compare(args, mpis, CORES, {op: ROWS[op] for op in args.op or ROWS}, pinned=True)


def bf16(args: argparse.Namespace) -> Iterator[bool]:
    print("2 ranks: microseconds for bf16, for fp32 of the same bytes, and their ratio")
    figures = gather_figures(compare_dtypes, CORES, args)
    for size in args.size:
        half, full = figures[f"all_reduce {size}"]
        label = f"{'all_reduce':<15}{format_size(size):>8}{half:13.2f}{full:13.2f}"
        yield check_target(label, half / full, "x", "<=", 1.5)


def kernels(args: argparse.Namespace) -> Iterator[bool]:
    levels = ", ".join(_core.kernel_levels())
    print(f"2 ranks: microseconds for all_reduce with {levels}; the last one's time over the best")
    for key, times in gather_figures(compare_kernels, CORES, args).items():
        dtype, size = key.split()
        label = f"{dtype:<15}{format_size(int(size)):>8}" + "".join(f"{us:13.2f}" for us in times)
        yield check_target(label, times[-1] / min(times), "x", "<=", 1.1)


def oversubscribed(args: argparse.Namespace) -> Iterator[bool]:
    mpis = find_mpis([name for name in args.peer or ["openmpi"] if name != NO_PEER], needed=True)
    rows = {
        op: Row(each=1.0 if op == "all_reduce" else None, shared=ROWS[op].shared)
        for op in args.op or ["all_reduce"]
    }
    for ranks in args.ranks or (4, 8):
        print(f"{ranks} ranks on {CORES} cores{', beside a busy process' * args.busy}")
        yield from compare(args, mpis, ranks, rows, pinned=False)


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


@contextmanager
def busy_process(cores: list[int]) -> Iterator[None]:
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100_000))"
    with subprocess.Popen([sys.executable, "-c", spin]) as process:
        try:
            os.sched_setaffinity(process.pid, cores)
            yield
        finally:
            process.kill()


def parse_arguments() -> argparse.Namespace:
    parser = new_parser(__doc__, (speed, bf16, kernels, oversubscribed, memory, startup))
    add = parser.add_argument
    add(
        "--op",
        action="append",
        choices=[*ROWS, "all"],
        help="may be repeated (default: all for speed, all_reduce for oversubscribed)",
    )
    add("--size", action="append", type=parse_size, help="such as 4K; may be repeated")
    add(
        "--peer",
        action="append",
        choices=[*MPIS, NO_PEER],
        help="may be repeated (default: all for speed, openmpi for oversubscribed)",
    )
    add("--ranks", action="append", type=int, help="for oversubscribed (default: 4 and 8)")
    add("--busy", action="store_true", help="keep another process busy on the same cores")
    add("--rounds", type=int, default=7, help="turns that each library takes (default: 7)")
    add("--rotate-buffers", action="store_true", help="keep the data out of the cache")
    add("--huge-pages", action="store_true", help="cut small buffers from a large array")
    add("--cores", type=int, nargs=CORES, help="that all ranks share (default: the first two)")
    add("--unpinned", action="store_true", help=argparse.SUPPRESS)  # These two are for the ranks.
    add("--rows", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    args.size = sorted(set(args.size or SIZES))
    args.op = list(ROWS if "all" in (args.op or []) else dict.fromkeys(args.op or []))
    args.peer = list(dict.fromkeys(args.peer or []))
    if not args.work:
        check_arguments(parser, args)
        args.cores = args.cores or sorted(os.sched_getaffinity(0))[:CORES]
    return args


def check_arguments(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    allowed = os.sched_getaffinity(0)
    if len(allowed.intersection(args.cores or allowed)) < CORES:
        parser.error(f"this needs {CORES} different cores among {sorted(allowed)}")
    if args.rounds < 1 or min(args.ranks or [CORES]) < CORES:
        parser.error(f"--rounds must be at least 1, and --ranks at least {CORES}")
    if args.ranks and oversubscribed not in args.parts:
        parser.error("--ranks is for oversubscribed")
    if (args.op or args.peer) and not {speed, oversubscribed} & set(args.parts):
        parser.error("--op and --peer are for speed and oversubscribed")
    if NO_PEER in args.peer and len(args.peer) > 1:
        parser.error(f"--peer {NO_PEER} goes with no other peer")
    if "round_trip" in args.op and any(ranks % 2 for ranks in args.ranks or []):
        parser.error("round_trip pairs the ranks, so --ranks must be even")


if __name__ == "__main__":
    arguments = parse_arguments()
    with busy_process(arguments.cores) if arguments.busy and not arguments.work else nullcontext():
        sys.exit(main(arguments, (compare_mpi, compare_dtypes, compare_kernels, measure_memory)))
