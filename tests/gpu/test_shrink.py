"""Survivors go on with a new NCCL communicator, and never use what an aborted kernel has left."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import mixcomm
from mixcomm.backends._common.nccl_base import NcclBackend
from mixcomm.elastic import DataParallel
from tests.gpu.jobs import NCCLS, gpu, keep_stream_busy, on_shared_communicator, prepare, upload
from tests.support.pool import RankPool
from tests.torch_front.worlds import join, needs_2_14

pytestmark = pytest.mark.backends(*NCCLS)
only_torch_nccl = pytest.mark.backends("torch-nccl")


def die(*_):
    time.sleep(0.2)  # Until the others are waiting for this rank.
    os.kill(os.getpid(), signal.SIGKILL)


def sum_among_survivors(comm, second, place):
    comm.all_reduce(upload([1.0]))
    comm.barrier()
    name = comm.rank
    if name == 0:
        die()
    while True:
        try:
            comm.all_reduce(x := upload([10.0**name]))
            comm.barrier()
            return list(comm.world_ranks), x.item()
        except mixcomm.CommError:
            if name == second:
                setattr(NcclBackend, place, die)
            comm = comm.shrink()


def test_a_death(job):
    survivors = list(range(1, job.size))
    with RankPool(job.size) as pool:
        pool.start(on_shared_communicator, job.setup, sum_among_survivors, None, None)
        for result in pool.results(on=survivors):
            assert result == (survivors, sum(10**rank for rank in survivors))


@pytest.mark.parametrize("place", ["__init__", "can_reduce"], ids=["connect", "first-call"])
def test_a_second_death_while_nccl_starts(job, stand_in, place):
    with RankPool(4) as pool:
        pool.start(on_shared_communicator, job.setup, sum_among_survivors, 2, place)
        assert pool.results(on=[1, 3]) == [([1, 3], 1010)] * 2


def has_trained_with(name, job):
    return any(name in each["world_ranks"] and job.steps > each["step"] + 2 for each in job.history)


def train(world, setup, codec, store, is_spare):
    """Each rank has a gradient of its own, so the weights tell whose were averaged."""
    prepare(world, setup)
    model = torch.nn.Linear(512, 1, bias=False, device=gpu())
    torch.nn.init.constant_(model.weight, 100 * is_spare)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    settings = {"backend": setup.backend, "store": store, "interface": "lo", "size": world.size - 1}
    with DataParallel(
        model, optimizer, codec=codec, rank=0 if is_spare else world.rank, **settings
    ) as job:
        while not has_trained_with(world.size - 1, job):
            if (world.rank, job.steps) == (0, 2):  # Its host goes on, but its kernel never runs.
                keep_stream_busy(30)
                threading.Thread(target=die).start()
            model(torch.full([512], 2.0**world.rank, device=gpu())).backward()
            job.step()
        return job.steps, job.history, model.weight.tolist()[0]


@pytest.mark.parametrize("codec", [None, pytest.param("int8", marks=only_torch_nccl)])
def test_training_goes_through_a_death_and_a_join(job, codec, tmp_path):
    members, spare = range(job.size), job.size
    with RankPool(job.size + 1) as pool:
        pool.start(train, job.setup, codec, tmp_path, False, on=members)
        pool.run(await_a_death, on=[spare])
        pool.start(train, job.setup, codec, tmp_path, True, on=[spare])
        first, *others = pool.results(on=[*members[1:], spare])
    assert others == [first] * len(others)
    steps, history, weights = first
    expected = 0
    for step in range(steps):
        names = [entry for entry in history if entry["step"] <= step][-1]["world_ranks"]
        expected -= sum(2**name for name in names) / len(names)
    assert weights == pytest.approx([expected] * 512, rel=0.01 if codec else 1e-5)


def await_a_death(world):
    with pytest.raises(mixcomm.PeerLostError):
        world.recv(torch.ones(1), 0)


def shrink_torchs_world(comm, setup, is_bound):
    prepare(comm, setup)
    options = {"backend": "auto" if setup.backend == "torch-nccl" else setup.backend}
    join(comm, pg_options=options | {"device": gpu()}, device_id=gpu() if is_bound else None)
    dist.all_reduce(upload([1.0]))
    dist.barrier()
    if comm.rank == 0:
        die()
    with pytest.raises(mixcomm.PeerLostError):  # noqa: PT012
        dist.all_reduce(upload([1.0]))
        dist.barrier()
    dist.shrink_group([0])
    rank, size, x = dist.get_rank(), dist.get_world_size(), upload([float(comm.rank)])
    if size > 1 and rank < 2:
        (dist.recv if rank else dist.send)(x, 1 - rank)
        assert x.item() == 1
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, device=gpu()))
    model(upload([float(comm.rank)])).backward()
    assert model.module.weight.grad.item() == pytest.approx(comm.size / 2)
    dist.all_reduce(count := upload([1.0]), group=dist.new_group())
    assert count.item() == size
    dist.barrier()
    dist.destroy_process_group()


@needs_2_14
@only_torch_nccl
@pytest.mark.parametrize("is_bound", [False, True])
def test_shrink_group(job, is_bound):
    with RankPool(job.size) as pool:
        pool.start(shrink_torchs_world, job.setup, is_bound)
        pool.results(on=range(1, job.size))
