"""Checks what `mixcomm doctor` says of whole runs. It needs root and a quiet machine.

shares   planted shares of a run's time are found within 5 points
remedy   the step time that is predicted for the first remedy is within 25% of what that gives
scale    a real trace of a million calls on each of 16 ranks is read in 30 s and 1 GiB
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from common import (
    Figures,
    Launch,
    RankFunction,
    check_target,
    main,
    new_parser,
    on_ranks,
    one_host,
    several_hosts,
    with_variables,
)
from doctor import DOCTOR, report_of, within, zeros

import mixcomm

STEPS = 30
BYTES, TRANSFER_MS = 10**7, 84  # At 1 Gbit/s, of which TCP's headers take a twentieth.


def traced(function: RankFunction, launch: Launch, *flags: object) -> tuple[Any, Figures]:
    with tempfile.TemporaryDirectory() as folder:
        figures = on_ranks(function, with_variables(launch, f"MIXCOMM_TRACE={folder}"), *flags)
        return report_of(subprocess.call, folder), figures


def planted(args: argparse.Namespace) -> Figures:
    """The step computes, rank 1 for longer, and then again beside an all-reduce."""
    before, delay, beside = (ms / 1e3 for ms in args.milliseconds)
    x = zeros(BYTES)
    computing = []

    def compute(seconds: float) -> None:
        started = time.perf_counter()
        time.sleep(seconds)
        computing.append(time.perf_counter() - started)

    with mixcomm.init(backend="native") as comm:
        comm.barrier()
        started = time.perf_counter()
        for _ in range(STEPS):
            compute(before + delay * comm.rank)
            if work := comm.all_reduce(x, async_op=bool(beside)):
                compute(beside)
                work.wait()
        took = time.perf_counter() - started
    return {"step_ms": [took / STEPS * 1e3], "computing_ms": [sum(computing) / STEPS * 1e3]}


def model(args: argparse.Namespace) -> Figures:
    """Eight layers of a million weights under DDP or FSDP2."""
    import torch
    from torch.distributed.fsdp import fully_shard

    import mixcomm.dist

    torch.set_num_threads(1)
    mixcomm.dist.init_process_group("native")
    layers: Any = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(8)))
    for module in (*layers, layers) if args.shard else ():
        fully_shard(module)
    layers = layers if args.shard else torch.nn.parallel.DistributedDataParallel(layers)
    optimizer, times = torch.optim.SGD(layers.parameters(), lr=1e-3), []
    for _ in range(12):
        layers(torch.randn(args.batch, 1024)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter())
    torch.distributed.destroy_process_group()
    return {"us": [(times[-1] - times[2]) / len(times[3:]) * 1e6]}


def many_calls(args: argparse.Namespace) -> Figures:
    with mixcomm.init(backend="native") as comm:
        tensors = [zeros(16 << power) for power in range(10)]
        for _ in range(args.calls // len(tensors)):
            for tensor in tensors:
                comm.all_reduce(tensor)
    return {}


def shares(_args: argparse.Namespace) -> Iterator[bool]:
    for before, delay, beside in ((16, 0, 0), (40, 40, 0), (20, 0, 40), (20, 0, 120)):
        with several_hosts(rate="1gbit") as launch:
            flags = "--milliseconds", before, delay, beside
            report, figures = traced(planted, launch, *flags)
        (step,), (computing,) = figures["step_ms"], figures["computing_ms"]
        true = {"computing": computing + delay / 2, "exposed": step - computing - delay}
        true |= {"waiting": delay / 2, "hidden": min(TRANSFER_MS, beside)}
        error = max(abs(report["run"]["shares"][name] - ms / step) for name, ms in true.items())
        label = ", ".join(f"{name[:4]}. {ms / step:.0%}" for name, ms in true.items())
        yield check_target(label, 100 * error, " pt", "<=", 5)
        yield check_target("  steps missed", abs(report["run"]["steps"] - STEPS), "", "<=", 0)


def remedy(_args: argparse.Namespace) -> Iterator[bool]:
    for rate, batch, flags in (
        ("300mbit", 32, []),
        ("1gbit", 32, []),
        ("1gbit", 256, []),
        ("1gbit", 32, ["--shard"]),
    ):
        with several_hosts(rate=rate) as launch:
            report, _ = traced(model, launch, "--batch", batch, *flags)
            (finding,) = (f for f in report["findings"] if f["kind"] == "communication-bound")
            evidence = finding["evidence"]
            switched = with_variables(launch, evidence["switch"])
            (true_us,) = on_ranks(model, switched, "--batch", batch, *flags)["us"]
        print(f"  {finding['summary'].splitlines()[0]} The link: {evidence['link_GBps']:.3f} GB/s")
        label = f"{'FSDP2' if flags else 'DDP'}, {rate}, {evidence['step_us'] / 1e3:.0f} ms"
        yield within(label, evidence["predicted_step_us"] / 1e3, true_us / 1e3, 25)


def scale(args: argparse.Namespace) -> Iterator[bool]:
    with tempfile.TemporaryDirectory() as folder:
        on_ranks(many_calls, with_variables(one_host(16, mpi=False), f"MIXCOMM_TRACE={folder}"))
        started = time.monotonic()
        with subprocess.Popen([*DOCTOR, folder], stdout=subprocess.DEVNULL) as doctor:
            _, status, usage = os.wait4(doctor.pid, 0)
        took = time.monotonic() - started
    if status:
        sys.exit("the doctor failed")
    yield check_target(f"{args.calls:,} calls on each of 16 ranks", took, " s", "<=", 30)
    yield check_target("peak memory", usage.ru_maxrss / 1024, " MiB", "<=", 1024)


if __name__ == "__main__":
    parser = new_parser(__doc__, [shares, remedy, scale])
    parser.add_argument("--calls", type=int, default=10**6, help="on each rank, for scale")
    for_ranks = partial(parser.add_argument, help=argparse.SUPPRESS)
    for_ranks("--milliseconds", type=int, nargs=3)
    for_ranks("--batch", type=int)
    for_ranks("--shard", action="store_true")
    sys.exit(main(parser.parse_args(), [planted, model, many_calls]))
