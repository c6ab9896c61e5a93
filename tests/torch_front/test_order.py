"""Collectives that a future's callback makes take the same place on every rank.

Rank 0 starts a call while rank 1 waits for a signal, so its callbacks are added early. Rank 1 lets
the call end first, so its callbacks run at once. All calls look alike: a wrong pairing would
raise nothing, and show only in the sums.
"""

import contextlib
import functools
import gc
import os
import threading
import time
import weakref
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import mixcomm
from mixcomm.torch import communicator


def start(x):
    return dist.all_reduce(x, async_op=True)


@contextlib.contextmanager
def ahead_of_rank_1(rank):
    if rank == 1:
        dist.recv(torch.zeros(1), 0)
    yield (lambda work: work.wait()) if rank == 1 else (lambda work: None)
    if rank == 0:
        dist.send(torch.zeros(1), 1)


def chained(rank, future_after_next_call):
    xs = [torch.tensor([10.0**power]) for power in range(4)]
    with ahead_of_rank_1(rank) as let_end:
        let_end(first := start(xs[0]))
        if future_after_next_call:
            let_end(other := start(xs[3]))
        chain = first.get_future().then(lambda _: start(xs[1]).get_future().wait())
        chain = chain.then(lambda _: dist.all_reduce(xs[2]))
        if not future_after_next_call:
            other = start(xs[3])
    chain.wait()
    other.wait()
    assert torch.cat(xs).tolist() == [2, 20, 200, 2000]


@pytest.mark.parametrize("future_after_next_call", [False, True])
def test_chained_collectives_pair_up(world, future_after_next_call):
    world(2, chained, future_after_next_call)


def added_late(rank, collective, front):
    xs = [torch.tensor([10.0**power]) for power in range(3)]
    direct = functools.partial(communicator().all_reduce, async_op=True)
    refusal = pytest.raises(mixcomm.CommError, match="add the callback before that call")
    # Rank 1 may learn of the refusal as it makes its second call, or as it waits for that.
    with refusal if collective else contextlib.nullcontext():
        with ahead_of_rank_1(rank):
            future = start(xs[0]).get_future()
            other = (start if front == "torch" else direct)(xs[1])
            if rank == 0:
                chain = future.then(
                    lambda _: dist.all_reduce(xs[2]) if collective else xs[2].add_(1)
                )
        other.wait()
    assert collective or rank == 1 or chain.wait().item() == 101


@pytest.mark.parametrize("collective", [False, True])
@pytest.mark.parametrize("front", ["torch", "communicator"])
def test_a_callback_added_after_the_next_call_may_make_no_collective(world, collective, front):
    world(2, added_late, collective, front)


def through_the_communicator(rank):
    xs = [torch.tensor([10.0**power]) for power in range(3)]
    with ahead_of_rank_1(rank) as let_end:
        let_end(first := start(xs[0]))
        chain = first.get_future().then(lambda _: communicator().all_reduce(xs[1]))
        other = communicator().all_reduce(xs[2], async_op=True)
    chain.wait()
    other.wait()
    assert torch.cat(xs).tolist() == [2, 20, 200]


def test_calls_through_the_communicator_share_that_order(world):
    world(2, through_the_communicator)


def run_out_of_memory_while_packing(rank):
    outs, x = [torch.zeros(1), torch.zeros(1)], torch.ones(1)
    if rank == 0:
        with (
            mock.patch.object(torch.Tensor, "new_empty", side_effect=MemoryError),
            pytest.raises(MemoryError),
        ):
            dist.all_gather(outs, x)
    with pytest.raises(mixcomm.MismatchError, match="rejected"):
        dist.all_gather(outs, x)


def test_a_call_that_fails_before_its_first_step_keeps_its_place(world):
    world(2, run_out_of_memory_while_packing)


def refused_while_a_callback_calls(rank):
    called = threading.Event()

    def callback(_):
        dist.all_reduce(torch.ones(1))
        called.set()

    def tensors():
        dist.send(torch.zeros(1), 1)
        assert called.wait(30)
        yield "no tensor"

    if rank == 1:
        dist.recv(torch.zeros(1), 0)
    chain = start(torch.ones(1)).get_future().then(callback)
    if rank == 0:
        with pytest.raises(TypeError):
            communicator().all_reduce_many(tensors())
    chain.wait()
    with pytest.raises(mixcomm.MismatchError, match="rejected"):
        dist.all_reduce(torch.ones(1))


def test_a_callbacks_call_does_not_stand_in_for_a_refused_one(world):
    world(2, refused_while_a_callback_calls)


def future_beside_blocked_workers(rank):
    groups = [dist.new_group() for _ in range(6)]
    if rank == 1:
        dist.recv(torch.zeros(1), 0)
        time.sleep(0.2)
        dist.barrier(groups[0])
        dist.recv(torch.zeros(1), 0)
    others = [dist.barrier(group, async_op=True) for group in groups[1:]]
    if rank == 0:
        time.sleep(0.1)
        dist.send(torch.zeros(1), 1)
        work = dist.barrier(groups[0], async_op=True)
        future = work.get_future()
        work.wait()
        future.wait()
        dist.send(torch.zeros(1), 1)
    assert all(work.wait() for work in others)


def test_a_future_completes_while_other_groups_block_all_workers(world):
    world(2, future_beside_blocked_workers)


def last_future(rank):
    reference = weakref.ref(x := torch.ones(1))
    with ahead_of_rank_1(rank):
        future = start(x).get_future()
    future.wait()
    del x, future
    for _ in range(2):  # The second begins when the callback's turn has ended.
        dist.barrier()
    gc.collect()
    assert reference() is None


def test_a_groups_last_future_is_let_go(world):
    world(2, last_future)


def send_from_a_callback_while_closing(rank):
    x = torch.tensor([float(rank)])
    if rank == 1:
        time.sleep(0.3)
        dist.barrier()
        dist.recv(x, 0)
    else:
        comm = communicator()
        chain = dist.barrier(async_op=True).get_future().then(lambda _: comm.send(x, 1))
        dist.group.WORLD.shutdown()
        chain.wait()
    assert x == 0


def test_a_callback_may_send_while_its_group_shuts_down(world):
    world(2, send_from_a_callback_while_closing)


def futures_and_timeouts(rank):
    before, xs = set(os.listdir("/proc/self/task")), [torch.zeros(1) for _ in range(50)]
    futures = [dist.irecv(x, 1 - rank, tag=tag).get_future() for tag, x in enumerate(xs, 1)]
    with ahead_of_rank_1(rank):
        works = [dist.barrier(async_op=True, timeout=timedelta(seconds=60)) for _ in xs]
        # On rank 1 calls are ending by now, and slow callbacks do add workers. Spare ones retire.
        assert rank == 1 or set(os.listdir("/proc/self/task")) <= before
    for tag, work in enumerate(works, 1):
        work.wait()
        dist.send(torch.tensor([float(tag)]), 1 - rank, tag=tag)
    assert [future.wait()[0].item() for future in futures] == list(range(1, 51))


def test_futures_and_timeouts_start_no_thread(world):
    world(2, futures_and_timeouts)


def unwaited_at_the_end(rank):
    outs = [torch.zeros(1), torch.zeros(1)]
    with ahead_of_rank_1(rank):
        start(torch.zeros(1 << 20))
        dist.all_gather(outs, torch.tensor([rank + 1.0]), async_op=True)
    dist.group.WORLD.shutdown()
    assert torch.cat(outs).tolist() == [1, 2]


def test_shutting_down_finishes_the_queue(world):
    world(2, unwaited_at_the_end)
