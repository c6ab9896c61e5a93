"""Jobs on plain Gloo that go wrong. It leaves each one's dumps in a subfolder of its argument."""

import contextlib
import json
import multiprocessing
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch._dynamo  # DDP would import it in every rank.
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

SIZE = 4
BRIEF = timedelta(seconds=1.5)
JOBS = {}
FORKS = multiprocessing.get_context("fork")  # So that torch is imported once.
MEETING = FORKS.Barrier(SIZE)  # A rank that leaves too soon could fail a call that it did make.


def job(function):
    JOBS[function.__name__] = function


def finish_all_reduce(x, group=None):
    """Gloo records a call's end a moment after it returns. A real hang is dumped long after."""
    dist.all_reduce(x, group=group)
    while not all(entry["retired"] for entry in json.loads(c10d._dump_fr_trace_json())["entries"]):
        time.sleep(0.001)


def split_off_rank_0(rank, x):
    """Rank 0 uses a group of its own, and so forgets the job's size as the others do."""
    alone, others = dist.new_group([0]), dist.new_group([1, 2, 3])
    if rank == 0:
        finish_all_reduce(x, alone)
    return others if rank else alone


def shorten_timeout(group):
    group._get_backend(torch.device("cpu"))._set_default_timeout(BRIEF)


@job
def sound(rank, x, dump):
    pair = dist.new_group([1, 2])
    if rank in (1, 2):
        dist.broadcast(x, 1, group=pair)
    if rank < 2:
        (dist.send, dist.recv)[rank](x, 1 - rank)
    parts = [x.clone() for _ in range(SIZE)] if rank == 0 else None
    dist.gather(x, parts, 0)
    dist.scatter(x, parts, 0)
    counts = list(range(1, SIZE + 1))
    dist.all_to_all_single(torch.ones(10), torch.ones(SIZE * (rank + 1)), counts, [rank + 1] * SIZE)
    dist.all_gather_object([None] * SIZE, "word" * rank)
    dist.all_reduce(x.view(2, -1) if rank else x)


@job
def sound_but_dumped_at_other_moments(rank, x, dump):
    for step in range(20):
        dist.all_reduce(x)
        if step == 5 * rank:
            dump()


@job
def skipped_after_the_buffer_wrapped(rank, x, dump):
    for _ in range(100):
        dist.all_reduce(x)
    MEETING.wait(60)
    if rank != 2:
        dist.all_reduce(x)  # skipped_after_the_buffer_wrapped


@job
def skipped_backward(rank, x, dump):
    layers = torch.nn.Sequential(*(torch.nn.Linear(8 + i, 9 + i) for i in range(4)))
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=1e-4)
    for step in range(4):
        loss = model(x).sum()
        MEETING.wait(60)
        if (rank, step) != (1, 3):
            loss.backward()  # skipped_backward


@job
def other_call(rank, x, dump):
    if rank == 3:
        dist.broadcast(x, 0, async_op=True)  # other_call
    else:
        dist.all_reduce(x, async_op=True)
    dump()


@job
def killed(rank, x, dump):
    if rank == 3:
        dump(leave_none=True)
    else:
        dist.all_reduce(x, async_op=True)  # killed
        dump()


@job
def chain(rank, x, dump):
    pair = dist.new_group([0, 1])
    if rank < 2:
        finish_all_reduce(x, pair)
    if rank == 0:
        dist.all_reduce(x, group=pair, async_op=True)  # chain
    if rank > 1:
        dist.all_reduce(x, async_op=True)
    dump()


@job
def skipped_a_subgroups_first_call(rank, x, dump):
    pairs = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    if rank < 2:
        finish_all_reduce(x, pairs[0])
    if rank == 2:
        dist.all_reduce(x, group=pairs[1], async_op=True)  # skipped_a_subgroups_first_call
    dump()


@job
def last_rank_of_a_subgroup_killed(rank, x, dump):
    pair = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]
    if rank < 2:
        finish_all_reduce(x, pair)
    if rank == 2:
        dist.all_reduce(x, group=pair, async_op=True)  # last_rank_of_a_subgroup_killed
    dump(leave_none=rank == 3)


@job
def skipped_a_second_subgroups_first_call(rank, x, dump):
    finish_all_reduce(x, [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2])
    group = split_off_rank_0(rank, x)
    if rank in (1, 2):
        dist.all_reduce(x, group=group, async_op=True)  # skipped_a_second_subgroups_first_call
        time.sleep(BRIEF.total_seconds())
    dump()


@job
def last_of_three_left_no_dump(rank, x, dump):
    group = split_off_rank_0(rank, x)
    shorten_timeout(group)
    if rank in (1, 2):
        with contextlib.suppress(RuntimeError):
            dist.all_reduce(x, group=group)  # last_of_three_left_no_dump
    dump(leave_none=rank == 3)


@job
def timed_out_without_a_dump(rank, x, dump):
    shorten_timeout(dist.group.WORLD)
    if rank == 1:
        dump(leave_none=True)
    else:
        dist.all_reduce(x)  # timed_out_without_a_dump


def run_rank(name, rank, folder):
    store = f"file://{folder.with_suffix('.store')}"
    dist.init_process_group("gloo", store, timedelta(seconds=60), SIZE, rank)
    has_dumped = False

    def dump(leave_none=False):
        nonlocal has_dumped
        if not has_dumped and not leave_none:
            (folder / f"rank_{rank}").write_bytes(c10d._dump_fr_trace())
            (folder / "json" / f"rank_{rank}.json").write_bytes(c10d._dump_fr_trace_json())
        has_dumped = True

    x = torch.ones(8)
    finish_all_reduce(x)
    MEETING.wait(60)
    with contextlib.suppress(RuntimeError):
        JOBS[name](rank, x, dump)
    stays = has_dumped or name == "timed_out_without_a_dump"
    dump()
    if stays:  # Otherwise its exit fails the calls that the others have open.
        MEETING.wait(60)
    os._exit(0)


if __name__ == "__main__":
    for name in JOBS:
        folder = Path(sys.argv[1], name)
        (folder / "json").mkdir(parents=True)
        ranks = [
            FORKS.Process(target=run_rank, args=(name, rank, folder), daemon=True)
            for rank in range(SIZE)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(90)
