"""The host's time for a repeated call on GPU tensors, beside torch's "nccl", on two ranks.

    python benchmarks/gpu_calls.py

The stream is kept busy, so that calls only queue, as they do when the host runs ahead of the GPU.
What counts is the CPU time of the calling thread, and that of mixcomm's progress thread, which
holds the GIL while it retires the calls. The exit status is 1 if a target is missed.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from common import Figures, check_target, main, new_parser, on_ranks, one_host

from mixcomm.torch import communicator

RANKS = 2
CALLS_A_ROUND = 200  # Far fewer than fill a GPU's launch queue.
BUSY_CYCLES = 50_000_000
RETIRING_SECONDS = 0.05
TARGET_US = 10

Call = Callable[[Any], object]


def calls_on(rank: int) -> dict[str, Call]:
    """Each takes a process group."""
    x, y = torch.zeros(2, 1024, device="cuda")
    whole, peer = torch.zeros(RANKS * 1024, device="cuda"), 1 - rank

    def swap(group: Any) -> None:
        batch = [dist.P2POp(dist.isend, x, peer, group), dist.P2POp(dist.irecv, y, peer, group)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()

    return {
        "all_reduce": lambda group: dist.all_reduce(x, group=group),
        "all_reduce, async, wait": lambda group: dist.all_reduce(
            x, group=group, async_op=True
        ).wait(),
        "all_reduce, async, future": lambda group: (
            dist.all_reduce(x, group=group, async_op=True).get_future().wait()
        ),
        "broadcast": lambda group: dist.broadcast(x, 0, group),
        "all_gather": lambda group: dist.all_gather_into_tensor(whole, x, group),
        "reduce_scatter, avg": lambda group: dist.reduce_scatter_tensor(
            x, whole, dist.ReduceOp.AVG, group
        ),
        "all_to_all": lambda group: dist.all_to_all_single(y, x, group=group),
        "send or recv": lambda group: (dist.recv if rank else dist.send)(x, peer, group),
        "batch_isend_irecv": swap,
    }


def progress_thread_seconds() -> float:
    tasks = Path("/proc/self/task").iterdir()
    (progress,) = (task for task in tasks if (task / "comm").read_text() == "mixcomm-poll-py\n")
    return int((progress / "schedstat").read_text().split()[0]) / 1e9


def time_round(call: Callable[[], object]) -> float:
    """Microseconds a call."""
    torch.cuda._sleep(BUSY_CYCLES)  # type: ignore[no-untyped-call]
    start = progress_thread_seconds()
    own = time.thread_time()
    for _ in range(CALLS_A_ROUND):
        call()
    own = time.thread_time() - own
    torch.cuda.synchronize()
    time.sleep(RETIRING_SECONDS)
    return 1e6 * (own + progress_thread_seconds() - start) / CALLS_A_ROUND


def compare_nccl(args: argparse.Namespace) -> Figures:
    rank = int(os.environ["RANK"])
    if torch.cuda.device_count() == 1:  # NCCL shares a GPU only between ranks of different hosts.
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo")
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    theirs, ours = dist.group.WORLD, dist.new_group(backend="mixcomm")
    calls = calls_on(rank)
    pairs = {name: (partial(call, theirs), partial(call, ours)) for name, call in calls.items()}
    x, comm = torch.zeros(1024, device=device), communicator(ours)
    pairs["Communicator.all_reduce"] = pairs["all_reduce"][0], partial(comm.all_reduce, x)
    figures = {}
    for name, pair in pairs.items():
        _, *rounds = [[time_round(call) for call in pair] for _ in range(1 + args.rounds)]
        reference, own = zip(*rounds, strict=True)
        figures[name] = [median(reference), median(own), median(b - a for a, b in rounds)]
    dist.destroy_process_group()
    return figures


def host_time(_args: argparse.Namespace) -> Iterator[bool]:
    if not torch.cuda.device_count():
        sys.exit("This benchmark needs a GPU, or the stand-in that CONTRIBUTING.md describes")
    figures = on_ranks(compare_nccl, one_host(RANKS, mpi=False))
    print(f"Host time a call on torch {torch.__version__}, {torch.cuda.get_device_name()}, in µs")
    print(f"  {'':28}{'nccl':>10}{'mixcomm':>10}{'added':>11}")
    for name, (theirs, ours, added) in figures.items():
        yield check_target(f"{name:28}{theirs:10.1f}{ours:10.1f}", added, " µs", "<=", TARGET_US)


if __name__ == "__main__":
    parser = new_parser(__doc__, [host_time])
    parser.add_argument("--rounds", type=int, default=9, help="turns that each backend takes")
    sys.exit(main(parser.parse_args(), [compare_nccl]))
