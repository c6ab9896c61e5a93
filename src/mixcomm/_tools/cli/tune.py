"""Find the fastest backend for each operation and size, and write a table for `auto`."""

import argparse
from importlib.util import find_spec
from pathlib import Path

from mixcomm._tools.cli.common import add_list, integer, launched_as, names, size, start_ranks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-np", type=integer(1), metavar="N", help="local ranks to start (default: 2)")
    add_list(add, "--backend", help="the candidates (default: those that every rank has, but tcp)")
    add("--device", choices=["cpu", "cuda"], help="default: cpu, or cuda for NCCL")
    add("--local_rank", "--local-rank", type=int, metavar="N", help="index of this rank's device")
    add("-d", "--dtype", default="float32", help="what to measure with (default: float32)")
    add("-e", "--maxbytes", type=size, default="16M", metavar="SIZE", help="default: 16M")
    add("--seconds", type=integer(1), default=40, metavar="N", help="time allowed (default: 40)")
    add(
        *("-o", "--output", "--json"),
        type=Path,
        default="mixcomm-tuning.json",
        metavar="FILE",
        help="the table, on rank 0's host (default: mixcomm-tuning.json)",
    )


def run(args: argparse.Namespace) -> int:
    from mixcomm._tools.bench.dtypes import find_dtypes
    from mixcomm._tools.bench.tuner.session import TuneConfig, run_rank
    from mixcomm.backends.registry import BACKENDS

    backends = names(args.backend)
    if unknown := [name for name in backends if name not in BACKENDS]:
        raise ValueError(
            f"--backend {unknown[0]} is no candidate; choose from {', '.join(BACKENDS)}"
        )
    on_gpu = [name for name in backends if BACKENDS[name].stream_ordered]
    if on_gpu and args.device == "cpu":
        raise ValueError(f"--backend {on_gpu[0]} takes only GPU tensors, not --device cpu")
    dtype, *others = find_dtypes([args.dtype])
    if others or not dtype.can_reduce("sum"):
        raise ValueError(f"--dtype {args.dtype}: name one type that can be summed")
    config = TuneConfig(
        backends=backends,
        device=args.device or ("cuda" if on_gpu else "cpu"),
        device_index=None if args.local_rank in (None, -1) else args.local_rank,
        dtype=dtype,
        most_bytes=args.maxbytes,
        seconds=args.seconds,
        output=args.output,
    )
    if placement := launched_as("tune", args):
        return run_rank(config, placement)
    config.check_output()
    return start_ranks("tune", args, mpi="mpi" in backends if backends else _has_mpi())


def _has_mpi() -> bool:
    from mixcomm._launcher.local import find_mpirun

    try:
        find_mpirun()
    except FileNotFoundError:
        return False
    return find_spec("mpi4py") is not None
