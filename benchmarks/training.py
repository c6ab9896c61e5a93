"""Step times of the examples at their default shapes: on Gloo, on mixcomm, and not communicating.

All train in the same two processes, in turns. A gain is in samples a second.
"""

import argparse
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from common import (
    Figures,
    check_target,
    import_example,
    main,
    new_parser,
    on_ranks,
    one_host,
    time_interleaved,
)
from torch import Tensor
from torch_front import gloo_groups, joined

# What the MCR-DL paper gained on GPU clusters, in per cent.
TARGETS = {"gpt": 20, "moe": 31, "dlrm": 25}
# DDP arranges its buckets anew after the first step.
WARM_UP_STEPS = 10

_c10d: Any = torch._C._distributed_c10d


class Unconnected(_c10d.ProcessGroup):  # type: ignore[misc]
    """Waits for nobody, and takes its own data for the peers'. Only its time means anything."""

    def setGroupName(self, name: str) -> None:
        """torch keeps the name in a group's backend, and this has none. A device mesh needs it."""
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    def allreduce(self, tensors: list[Tensor], *_: Any, **__: Any) -> Any:
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        future.set_result(tensors)
        return _c10d._create_work_from_future(future)

    broadcast = allreduce

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], *_: Any) -> Any:
        return self.allreduce([out.copy_(inputs[0]) for out in outputs[0]])

    def all_to_all_single(self, out: Tensor, x: Tensor, *_: Any) -> Any:
        return self.allreduce([out.copy_(x)])

    alltoall_base = all_to_all_single

    def all_gather_single(self, out: Tensor, x: Tensor, *_: Any) -> Any:
        parts = out.view(self.size(), -1)
        return self.allreduce([part.copy_(x.flatten()) for part in parts])

    def reduce_scatter_single(self, out: Tensor, x: Tensor, *_: Any) -> Any:
        return self.allreduce([out.copy_(x.chunk(self.size())[self.rank()])])

    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single


def register_unconnected() -> None:
    dist.Backend.register_backend(
        "unconnected", lambda _store, rank, size, _timeout: Unconnected(rank, size), devices=["cpu"]
    )


def steps(args: argparse.Namespace) -> Figures:
    if args.bind:
        os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[int(os.environ["RANK"])]])
    example = import_example(args.example)
    register_unconnected()
    with joined() as comm:
        groups = [dist.new_group(backend="unconnected"), dist.new_group(), *gloo_groups()]
        jobs = [example.prepare(example.new_parser().parse_args([]), group) for group in groups]
        _, ours, *theirs = ([job.step() for _ in range(WARM_UP_STEPS)] for job in jobs)
        if any(losses != ours for losses in theirs):
            raise RuntimeError(f"the losses differ: {ours} on mixcomm, {theirs} on Gloo")
        return {"us": time_interleaved(comm, [job.step for job in jobs], args.rounds)}


def compare(name: str) -> bool:
    figures = on_ranks(steps, one_host(2, mpi=False), "--example", name)
    ceiling, ours, stock, batch = (us / 1000 for us in figures["us"])
    print(f"{name:<26}ms a step   gain over Gloo as it comes, and at its best")
    best = min(stock, batch)
    rows = {"Gloo": stock, "Gloo, SCHED_BATCH": batch, "mixcomm": ours, "no communication": ceiling}
    for label, ms in rows.items():
        print(f"  {label:<24}{ms:9.2f}{stock / ms - 1:29.1%}{best / ms - 1:17.1%}")
    return check_target(
        "gain over Gloo at its best", 100 * (best / ours - 1), "%", ">=", TARGETS[name]
    )


def gpt(_args: argparse.Namespace) -> Iterator[bool]:
    yield compare("gpt")


def moe(_args: argparse.Namespace) -> Iterator[bool]:
    yield compare("moe")


def dlrm(_args: argparse.Namespace) -> Iterator[bool]:
    yield compare("dlrm")


if __name__ == "__main__":
    parser = new_parser(__doc__, [gpt, moe, dlrm])
    add = parser.add_argument
    add("--rounds", type=int, default=50, help="turns that each takes (default: 50)")
    add("--bind", action="store_true", help="keep each rank's threads on one core")
    add("--example", help=argparse.SUPPRESS)
    sys.exit(main(parser.parse_args(), [steps]))
