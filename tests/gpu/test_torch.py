"""Where torch.distributed expects of GPU tensors what it does not of the host's."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import mixcomm.dist
from mixcomm.torch import _dispatcher
from tests.gpu.jobs import gpu, keep_stream_busy, prepare, upload
from tests.torch_front import worlds

pytestmark = pytest.mark.backends("torch-nccl")
each_front = pytest.mark.parametrize("ours", [False, True], ids=["torch", "mixcomm.dist"])


@pytest.fixture
def world(job):
    """`world(function, *args)` runs `function(rank, size, *args)` in a new mixcomm world."""
    return lambda *call: job.pool.run(in_new_world, job.setup, *call)


def in_new_world(comm, setup, function, *args):
    prepare(comm, setup)
    worlds.join(comm, pg_options={"device": gpu()})
    # A simulated tensor is of a subclass, which must pass for a plain one.
    with mock.patch.object(_dispatcher, "Parameter", type(upload([0]))):
        function(comm.rank, comm.size, *args)
    torch.cuda.current_stream().synchronize()
    dist.destroy_process_group()


def wait_on_another_stream(rank, size):
    for _ in range(2):  # The first round loads kernels, which waits for the GPU.
        outs, x = [upload([-1]) for _ in range(size)], upload([rank])
        with torch.cuda.stream(torch.cuda.Stream(gpu())):
            keep_stream_busy(0.2)
            work = dist.all_gather(outs, x, async_op=True)
        work.wait()
        assert [out.tolist() for out in outs] == [[peer] for peer in range(size)]


def test_any_stream_can_wait_for_a_list_form(world):
    world(wait_on_another_stream)


def meet_behind_a_busy_stream(rank, size, ours, async_op):
    keep_stream_busy(0.2)
    reached = torch.cuda.current_stream().record_event()
    if work := (mixcomm.dist if ours else dist).barrier(async_op=async_op):
        work.wait()
    assert reached.query()


@each_front
@pytest.mark.parametrize("async_op", [False, True])
def test_a_barrier_waits_for_the_gpu(world, ours, async_op):
    world(meet_behind_a_busy_stream, ours, async_op)


def pass_along_a_ring(rank, size, ours):
    dst, src = (rank + 1) % size, (rank - 1) % size
    for count in (1, 1 << 20):
        x, out = upload(torch.full([count], rank)), upload(torch.full([count], -1))
        batch = [dist.P2POp(dist.isend, x, dst), dist.P2POp(dist.irecv, out, src)]
        for work in (mixcomm.dist if ours else dist).batch_isend_irecv(batch):
            work.wait()
        assert set(out.tolist()) == {src}
    if rank < 2:  # What follows a batch is no part of it.
        (dist.recv if rank else dist.send)(x, 1 - rank)
        assert set(x.tolist()) == {0}


@each_front
def test_a_batch_of_sends_and_receives_starts_together(world, ours):
    world(pass_along_a_ring, ours)
