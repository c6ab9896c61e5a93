"""The compressed all-reduce against its targets, beside every uncompressed backend.

    python benchmarks/compression.py                      # everything, in about a minute
    python benchmarks/compression.py fast --backend mpi

Hosts are network namespaces. Calls on 16 MiB of fp32 are timed back to back from Python, taking
turns, and the median round counts. Codecs average normal noise; exact calls sum, which is their
quickest. Needs torch, mpi4py, Open MPI and root. The exit status is 1 if a target is missed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from common import (
    Figures,
    check_target,
    main,
    new_parser,
    on_ranks,
    one_host,
    positive,
    several_hosts,
)

from mixcomm._startup import init
from mixcomm._tools.bench.coordinator import ControlCoordinator
from mixcomm._tools.bench.devices import Host
from mixcomm._tools.bench.timing import BoundCall, HostTimer
from mixcomm.compress import CompressedAllReduce

ELEMENTS = 4 << 20
BACKENDS = ("native", "mpi", "gloo")
CODECS: dict[str, dict[str, Any]] = {
    **{codec: {"codec": codec} for codec in ("1bit", "int4", "int8", "bf16")},
    "stochastic int8": {"codec": "int8", "seed": 0},
}
CALLS_A_ROUND = 8  # So that a link's burst allowance, which a pause refills, counts for little.


def compare_calls(args: argparse.Namespace) -> Figures:
    with init(backends=BACKENDS) as comm:
        zeros = np.zeros(ELEMENTS, np.float32)
        calls: dict[str, BoundCall] = {
            n: partial(comm.all_reduce, zeros, backend=n) for n in BACKENDS
        }
        for name, options in CODECS.items():
            noise = np.random.default_rng(comm.rank).standard_normal(ELEMENTS, np.float32)
            all_reduce = CompressedAllReduce(comm, op="avg", **options)
            calls[name] = partial(all_reduce, noise, backend=args.backend)
        coordinator = ControlCoordinator(comm, Host())

        def time_round(name: str) -> float:
            repeats = 3 if name in (*BACKENDS, "bf16") else CALLS_A_ROUND
            us = HostTimer().back_to_back([calls[name]] * repeats, coordinator.spread_over_cores)
            return coordinator.max_over_ranks([us / repeats / 1e3])[0]

        for call in calls.values():
            call()
        rounds = [{name: time_round(name) for name in calls} for _ in range(args.rounds)]
        return {name: [median(each[name] for each in rounds)] for name in calls}


def show(figures: Figures) -> dict[str, float]:
    print("  " + ", ".join(f"{name} {ms:.1f} ms" for name, (ms,) in figures.items()))
    return {name: ms for name, (ms,) in figures.items()}


def across(args: argparse.Namespace, rate: str, targets: dict[str, float]) -> Iterator[bool]:
    print(f"two hosts, {rate}", flush=True)
    with several_hosts(rate=rate, congestion=args.congestion) as launch:
        ms = show(on_ranks(compare_calls, launch))
    best = min(BACKENDS, key=ms.__getitem__)
    for codec, target in targets.items():
        yield check_target(
            f"{codec}: speed-up over {best}", ms[best] / ms[codec], "x", ">=", target
        )


def slow(args: argparse.Namespace) -> Iterator[bool]:
    return across(args, "1gbit", {"1bit": 10, "int8": 3.3})


def fast(args: argparse.Namespace) -> Iterator[bool]:
    return across(args, "10gbit", {"1bit": 3, "int8": 1.8})


def local(_args: argparse.Namespace) -> Iterator[bool]:
    print("one host", flush=True)
    ms = show(on_ranks(compare_calls, one_host(2)))
    yield check_target("1bit: speed-up over gloo", ms["gloo"] / ms["1bit"], "x", ">=", 2)
    with tempfile.TemporaryDirectory() as folder:
        flags = "bench -np 2 --backend native --compress none,1bit -b 16M -e 16M --json"
        output = Path(folder, "results.json")
        subprocess.run([sys.executable, "-m", "mixcomm", *flags.split(), output], check=True)
        exact, lossy = (row["time_us"]["p50"] for row in json.loads(output.read_text())["results"])
    yield check_target("1bit: time over native's, by mixcomm bench", lossy / exact, "x", ">=", 1)


def parse_arguments() -> argparse.Namespace:
    parser = new_parser(__doc__, (slow, fast, local))
    add = parser.add_argument
    add("--backend", choices=BACKENDS, help="that carries the payloads (default: auto)")
    add("--rounds", type=positive, default=5, help="turns that each call takes (default: 5)")
    add("--congestion", default="cubic", help="TCP's congestion control, for all (default: cubic)")
    return parser.parse_args()


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    sys.exit(main(parse_arguments(), [compare_calls]))
