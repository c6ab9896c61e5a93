"""Who reduces DDP's buckets, and that the log and the trace see them."""

import os
import time

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from mixcomm._tracing.trace import read_trace
from mixcomm.torch import _backward, communicator
from tests.torch_front.models import STEPS, batch, network, train
from tests.torch_front.worlds import join

FOREVER = 1000


def reductions():
    return communicator().stats()["native"]["ops"]["all_reduce"]["calls"]


def in_the_middle_of_backward(rank, cores, delay, action):
    """`action(count)` runs with buckets in flight. `count()` is how many have been reduced."""
    model = DistributedDataParallel(network(), bucket_cap_mb=0.0001)
    train(model, rank, steps=2)  # The second step makes the buckets small.
    before, acted = reductions(), []

    def pause(_module, _inputs, hidden):
        hidden.register_hook(lambda _: acted.append(action(lambda: reductions() - before)))

    model.module[0].register_forward_hook(pause)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "sched_getaffinity", lambda _: range(cores))
        patch.setattr(_backward, "_DELAY", delay)
        model(batch(rank, 0)).sum().backward()
    assert acted
    assert reductions() > before
    return [parameter.grad.tolist() for parameter in model.parameters()]


def see_none_reduced(count):
    time.sleep(0.1)
    assert count() == 0


def await_the_worker(count):
    while count() == 0:
        time.sleep(0.005)


def poll_a_later_call(count):
    work = dist.barrier(async_op=True)
    while not work.is_completed():
        time.sleep(0.005)
    assert count() > 0


def make_a_blocking_call(count):
    dist.barrier()
    assert count() > 0


@pytest.mark.parametrize(
    ("cores", "delay", "action"),
    [
        pytest.param(2, FOREVER, see_none_reduced, id="with no spare core, backward's own thread"),
        pytest.param(10_000, FOREVER, await_the_worker, id="with one, the worker"),
        pytest.param(
            2, _backward._DELAY, await_the_worker, id="the worker, if backward takes long"
        ),
        pytest.param(2, FOREVER, poll_a_later_call, id="the worker, ahead of an async call"),
        pytest.param(2, FOREVER, make_a_blocking_call, id="either, ahead of a blocking call"),
    ],
)
def test_who_reduces_a_bucket(world, cores, delay, action):
    first, second = world(2, in_the_middle_of_backward, cores, delay, action)
    assert first == second


def a_future_that_outlives_backward(rank, with_ddp):
    """Only DDP's own calls are waited for at the end of backward."""
    model = DistributedDataParallel(network()) if with_ddp else network()
    other, x, futures = dist.new_group(), torch.ones(1), []

    def start(_):
        futures.append(dist.all_reduce(x, group=other, async_op=True).get_future())

    if rank == 0:
        next(model.parameters()).register_post_accumulate_grad_hook(start)
    model(batch(rank, 0)).sum().backward()
    dist.barrier()
    if rank == 1:
        start(None)
    assert futures[0].wait()[0].item() == 2


@pytest.mark.parametrize("with_ddp", [False, True])
def test_other_futures_are_left_alone(world, with_ddp):
    world(2, a_future_that_outlives_backward, with_ddp)


def watched(comm, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MIXCOMM_LOG", "1")
        patch.setenv("MIXCOMM_TRACE", str(folder))
        join(comm)
    train(DistributedDataParallel(network()), comm.rank)
    pair = dist.new_group([1, 2])
    if comm.rank > 0:
        dist.all_reduce(torch.zeros(5), group=pair)
    rows = communicator().log_summary()
    dist.destroy_process_group()
    return {(row["ranks"], row["bytes"], row["count"]) for row in rows if row["op"] == "all_reduce"}


def test_the_log_and_the_trace_show_ddp_and_a_subgroup(pools, tmp_path):
    bucket = sum(parameter.nbytes for parameter in network().parameters())
    assert pools(3).run(watched, tmp_path) == [{(3, bucket, STEPS), (2, 20, 1)}] * 3
    trace = read_trace(tmp_path)
    seen = [
        (trace.communicators[call["communicator"]], call["bytes"])
        for call in trace.ranks[2].find()
        if trace.names["op"][call["op"]] == "all_reduce"
    ]
    assert seen == [((0, 1, 2), bucket)] * STEPS + [((1, 2), 20)]
