"""Time and check every collective, and compare backends and libraries.

With no other flag it sweeps every operation from 16 B to 16 MiB. It takes the flags of ds_bench
and of nccl-tests.
"""

import argparse
import os
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from mixcomm._tools.bench.operations import OPERATIONS
from mixcomm._tools.bench.sizes import ByteRange, Largest, Scan, Sizes
from mixcomm._tools.cli import nccl_flags
from mixcomm._tools.cli.common import (
    DEFAULT_RANKS,
    add_list,
    integer,
    launched_as,
    names,
    size,
    start_ranks,
)
from mixcomm.settings import stream_count

if TYPE_CHECKING:
    from mixcomm._tools.bench.adapters import AdapterSpec
    from mixcomm._tools.bench.session import BenchConfig

_DEFAULT_SWEEP = ByteRange(16, 16 << 20, factor=4)
_NCCL_TESTS_MAXBYTES = 32 << 20
_DS_BENCH_MAXSIZE = 24


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "who runs (a LIST is separated by commas or spaces)"
    ).add_argument
    add("-np", type=integer(1), metavar="N", help="local ranks to start (default: 2)")
    add("-g", "--ngpus", type=integer(1), metavar="N", help="N ranks, times -np; on GPUs if any")
    add("-t", "--nthreads", type=integer(1), metavar="N", help="multiplies the ranks, like -g")
    add_list(add, "--dist", help="mixcomm (the default; also mcr_dl), torch, mpi4py, deepspeed")
    add_list(add, "--backend", help="each library runs on those it has, or else on its default")
    add_list(add, "--tcp-streams", help="streams between two hosts; several counts are compared")
    add_list(add, "--compress", help="all_reduce codecs beside none: 1bit, int4, int8, bf16, fp16")
    add("--shared-tensors", action="store_true", help="also time mixcomm on comm.empty's tensors")
    add("--device", choices=["cpu", "cuda", "xpu"], help="default: cpu, or cuda for NCCL")
    add("--local_rank", "--local-rank", type=int, metavar="N", help="index of this rank's device")

    add = parser.add_argument_group("what to call (default: every operation)").add_argument
    for name in OPERATIONS:
        add(f"--{name.replace('_', '-')}", dest="operations", action="append_const", const=name)
    add_list(add, "-d", "--dtype", "--datatype", help="torch's or nccl-tests' names, or all")
    add_list(add, "-o", "--op", help="sum (the default), prod, max, min, avg, band, bor, bxor, all")
    add("-r", "--root", type=_root, default=0, metavar="RANK", help="-1 or all: each in turn")
    add("--async-op", action="store_true", help="start each call asynchronously, then wait for it")

    add = parser.add_argument_group("sizes (default: -b 16 -e 16M -f 4)").add_argument
    add("-b", "--minbytes", type=size, metavar="SIZE", help="first size, such as 8 or 64K")
    add("-e", "--maxbytes", type=size, metavar="SIZE", help="last size")
    add("-i", "--stepbytes", type=size, metavar="SIZE", help="add this from size to size")
    add("-f", "--stepfactor", type=integer(0), metavar="N", help="or multiply by this")
    add("--scan", action="store_true", help="inputs of ranks * 2^p elements, 0 < p < MAXSIZE")
    add("--maxsize", type=integer(2, 63), help="default: 24; implies --scan")
    add(
        "--mem-factor",
        type=_fraction,
        metavar="F",
        help="share of the available memory for buffers; alone, one size that fills it",
    )

    add = parser.add_argument_group("how to measure").add_argument
    add("-n", "--trials", "--iters", type=integer(1), metavar="N", help="default: 30 ms' worth")
    add(
        *("-w", "--warmups", "--warmup", "--warmup_iters"),
        type=integer(0),
        default=5,
        metavar="N",
        help="untimed calls at each size (default: 5)",
    )
    add("-c", "--check", type=integer(0), default=1, metavar="N", help="checked calls (default: 1)")
    add("-N", "--run_cycles", type=int, default=1, metavar="N", help="repeats of each sweep")
    add("-T", "--timeout", type=integer(0), metavar="SECONDS", help="for each call of mixcomm's")
    add("--reuse-buffers", action="store_true", help="let data stay in the cache from call to call")

    add = parser.add_argument_group("output").add_argument
    add("--format", choices=["table", "ds_bench", "nccl-tests"], default="table")
    add("--bw-unit", choices=["GBps", "Gbps"], help="default: GBps, but Gbps for --format ds_bench")
    add("--raw", action="store_true", help="plain numbers, without units")
    add(
        "-I", "--per_iter_timing", type=integer(0, 1), metavar="0|1", help="the table always has it"
    )
    add("--json", "-J", "--output_file", type=Path, metavar="FILE", help="also write them as JSON")
    add("--csv", type=Path, metavar="FILE", help="also write the results as CSV")
    add("--debug", action="store_true", help="print the checked calls' tensors, rank by rank")
    nccl_flags.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from mixcomm._tools.bench.session import run_rank

    config = make_config(args)
    per_process = (args.ngpus or 1) * (args.nthreads or 1)
    if args.timeout:
        os.environ["MIXCOMM_TIMEOUT"] = str(args.timeout)
    if placement := launched_as("bench", args):
        if per_process > 1:
            raise ValueError(
                f"each rank is a process of its own: have the launcher start {per_process} times "
                f"as many, {per_process * placement.size} in all, and use -g 1 -t 1"
            )
        if placement.rank == 0:
            for note in _notes(args, config.device):
                print(f"mixcomm bench: {note}", file=sys.stderr)
        return run_rank(config, placement)
    if args.ngpus or args.nthreads:  # nccl-tests' ranks share a process, and ours get one each.
        args.np = (args.np or 1) * per_process
        args.argv = [*args.argv, "-np", str(args.np), "-g", "1", "-t", "1"]
    config.sweep.check_ranks(args.np or DEFAULT_RANKS)  # Said once here, not by every rank.
    config.check_files()
    return start_ranks("bench", args, mpi=any(each.needs_mpi for each in config.choices))


def _notes(args: argparse.Namespace, device: str) -> Iterator[str]:
    if (args.ngpus or args.nthreads) and device == "cpu" and not args.device:
        yield "-g and -t count GPUs, but torch sees none here, so the ranks run on the CPU"
    yield from nccl_flags.unread_variables()


def make_config(args: argparse.Namespace) -> "BenchConfig":
    from mixcomm._tools.bench.adapters import with_codecs, with_shared_tensors
    from mixcomm._tools.bench.dtypes import find_dtypes, find_reductions
    from mixcomm._tools.bench.formats.base import Style
    from mixcomm._tools.bench.harness import Method
    from mixcomm._tools.bench.session import BenchConfig
    from mixcomm._tools.bench.sweep import Sweep

    _check_flags(args)
    device = args.device or ("cuda" if _asks_for_gpus(args) else "cpu")
    unit = args.bw_unit or ("Gbps" if args.format == "ds_bench" else "GBps")
    choices, operations = _choices(args, device), args.operations or OPERATIONS
    if codecs := names(args.compress):
        choices, operations = with_codecs(choices, codecs), args.operations or ["all_reduce"]
        if set(operations) != {"all_reduce"}:
            raise ValueError("--compress is for --all-reduce alone: leave out the other operations")
    if args.timeout and any(each.dist != "mixcomm" for each in choices):
        raise ValueError("-T limits only mixcomm's calls; for other libraries, use timeout(1)")
    if args.shared_tensors:
        choices = with_shared_tensors(choices, device)
    return BenchConfig(
        choices=choices,
        sweep=Sweep(
            [each for name, each in OPERATIONS.items() if name in operations],
            _sizes(args),
            find_dtypes(names(args.dtype) or ["float32"]),
            find_reductions(names(args.op) or ["sum"]),
            args.root,
            args.async_op,
            both_placements=args.format == "nccl-tests",
            cycles=args.run_cycles,
        ),
        method=Method(
            trials=args.trials,
            warmups=args.warmups,
            checks=args.check,
            reuse_buffers=args.reuse_buffers,
            memory_fraction=args.mem_factor,
        ),
        style=Style(args.format, unit, args.raw),
        device=device,
        # Launchers pass -1 for "none".
        device_index=None if args.local_rank in (None, -1) else args.local_rank,
        json=args.json,
        csv=args.csv,
        debug=args.debug,
        argv=args.argv,
    )


def _check_flags(args: argparse.Namespace) -> None:
    nccl_flags.refuse_unsupported(args)
    if args.run_cycles < 1:
        raise ValueError(f"-N {args.run_cycles} would never end; use a count, such as -N 100")
    if args.per_iter_timing and args.format != "table":
        raise ValueError(f"-I 1 adds no columns to --format {args.format}; use --format table")
    if args.format == "nccl-tests" and args.bw_unit == "Gbps":
        raise ValueError("--format nccl-tests is always in GB/s; leave out --bw-unit Gbps")
    if args.debug and not args.check:
        raise ValueError("--debug prints the checked calls, and -c 0 makes none")


def _asks_for_gpus(args: argparse.Namespace) -> bool:
    from mixcomm.backends.registry import BACKENDS

    if any(name in BACKENDS and BACKENDS[name].stream_ordered for name in names(args.backend)):
        return True
    if not ((args.ngpus or args.nthreads) and find_spec("torch")):
        return False
    import torch

    return torch.cuda.is_available()


def _choices(args: argparse.Namespace, device: str) -> list["AdapterSpec"]:
    from mixcomm._tools.bench.adapters import choose, with_streams

    backends = names(args.backend)
    choices = choose(names(args.dist) or ["mixcomm"], backends, device)
    if not args.tcp_streams:
        return choices
    counts = []
    for text in names(args.tcp_streams):
        try:
            counts.append(stream_count(text))
        except ValueError as error:
            raise ValueError(f"--tcp-streams {text!r}: {error}") from None
    if device == "cpu" and "auto" not in backends:  # With RDMA cards, auto would measure MPI.
        choices = [c._replace(backend="native") if c.backend == "auto" else c for c in choices]
    return with_streams(choices, list(dict.fromkeys(counts)), device)


def _sizes(args: argparse.Namespace) -> Sizes:
    first, last, step, factor = args.minbytes, args.maxbytes, args.stepbytes, args.stepfactor
    ranged = any(value is not None for value in (first, last, step, factor))
    if args.scan or args.maxsize:
        if ranged:
            raise ValueError("give either --scan and --maxsize, or -b, -e, -i and -f")
        return Scan(args.maxsize or _DS_BENCH_MAXSIZE)
    if not ranged:
        return Largest() if args.mem_factor else _DEFAULT_SWEEP
    if first is None:
        last = _DEFAULT_SWEEP.last if last is None else last
        first = min(_DEFAULT_SWEEP.first, last)
        factor = factor or (_DEFAULT_SWEEP.factor if step is None else 1)
    elif last is None:
        last = max(first, _NCCL_TESTS_MAXBYTES)
    return ByteRange(first, last, factor or 1, ByteRange.step if step is None else step)


def _root(text: str) -> int | None:
    if text in ("all", "-1"):
        return None
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a rank, -1 or all, not {text!r}")
    return int(text)


def _fraction(text: str) -> float:
    try:
        if 0 < float(text) <= 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number above 0 and at most 1, not {text!r}")
