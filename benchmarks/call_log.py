"""What the call log, the trace and `check` add to a small call, on two ranks."""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import numpy as np
from common import Figures, check_target, main, new_parser, on_ranks, one_host, time_interleaved

import mixcomm


def time_settings(args: argparse.Namespace) -> Figures:
    x = np.zeros(4, np.float32)
    with ExitStack() as stack:
        traces = stack.enter_context(tempfile.TemporaryDirectory())
        variants = {
            "off": mixcomm.init(),
            "log": mixcomm.init(log=True),
            "log and trace": mixcomm.init(log=True, trace=traces),
            "mpi": mixcomm.init(backend="mpi"),
            "mpi with log": mixcomm.init(backend="mpi", log=True),
            "mpi with check": mixcomm.init(backend="mpi", check=True),
        }
        steps = [partial(stack.enter_context(comm).all_reduce, x) for comm in variants.values()]
        times = time_interleaved(variants["off"], steps, args.rounds)
    return {name: [time] for name, time in zip(variants, times, strict=True)}


def overhead(_: argparse.Namespace) -> Iterator[bool]:
    times = {name: time for name, (time,) in on_ranks(time_settings, one_host(2)).items()}
    print("all_reduce of 16 B, us: " + ", ".join(f"{n} {t:.2f}" for n, t in times.items()))
    for name, plain in (("log", "off"), ("log and trace", "off"), ("mpi with log", "mpi")):
        yield check_target(f"{name} adds", times[name] - times[plain], " us", "<=", 2)


if __name__ == "__main__":
    parser = new_parser(__doc__, [overhead])
    parser.add_argument("--rounds", type=int, default=15, help="(default: 15)")
    sys.exit(main(parser.parse_args(), [time_settings]))
