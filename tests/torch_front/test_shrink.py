"""`shrink_group`, after deaths and among the living."""

import os
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import mixcomm
from mixcomm import _replace
from mixcomm._launcher.local import free_port
from mixcomm.communicator import context_of
from tests.support.failures import await_failure
from tests.support.pool import RankPool
from tests.torch_front.worlds import IS_A_BACKEND, TIMEOUT, needs_2_14

SHRINK_ABORT = 1


def gathered(value, group=None):
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def assert_is_a_world(name, names):
    """`names` are the ranks' first numbers."""
    rank, size = names.index(name), len(names)
    assert (dist.get_rank(), gathered(name)) == (rank, names)
    assert dist.get_process_group_ranks(dist.group.WORLD) == list(range(size))
    assert dist.group.WORLD.name() == "mixcomm"
    model = DistributedDataParallel(torch.nn.Linear(1, 1))
    model(torch.tensor([float(name)])).backward()
    assert model.module.weight.grad.item() == pytest.approx(sum(names) / size)
    last = dist.new_group(range(size)[-2:])
    if name in names[-2:]:
        assert gathered(name, last) == names[-2:]
    dist.barrier()


def outlive_the_store(comm, port, backend):
    if backend == "gloo":
        _replace.install("gloo")
    address = f"tcp://127.0.0.1:{port}"
    dist.init_process_group(backend, address, TIMEOUT, comm.size, comm.rank)
    dist.new_group([1, 3])
    dist.barrier()
    comm.barrier()
    if comm.rank in (0, 2):
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(mixcomm.PeerLostError):
        dist.barrier()
    with pytest.raises(mixcomm.PeerLostError, match=r"ranks_to_exclude=\[0, 2\]") as caught:
        dist.shrink_group([0])
    assert caught.value.ranks == [2]
    assert dist.shrink_group([0, 2]) is dist.group.WORLD
    assert dist.get_backend() == backend
    assert_is_a_world(comm.rank, [1, 3])
    dist.destroy_process_group()


@needs_2_14
@pytest.mark.parametrize("backend", ["mixcomm", "gloo"])
def test_the_stores_host_dies_and_another_rank_too(backend):
    with RankPool(4) as pool:
        pool.start(outlive_the_store, free_port(), backend)
        pool.results(on=[1, 3])


def await_exclusion(group=None):
    with pytest.raises(mixcomm.CommError):
        dist.recv(torch.ones(1), group=group)


def shrink_down_to_one(name):
    names = [0, 1, 2, 3]
    for rank in (1, 0, 1):
        if names.pop(rank) == name:
            return await_exclusion()
        dist.shrink_group([rank])
        assert_is_a_world(name, names)
    return None


@needs_2_14
def test_living_ranks_are_left_out(world):
    world(4, shrink_down_to_one)


def shrink_subgroups(rank):
    for group in [dist.new_group([1, 2, 3]) for _ in range(2)] * (rank > 0):
        if rank == 2:
            await_exclusion(group)
        else:
            smaller = dist.shrink_group([1], group)
            assert gathered(rank, smaller) == dist.get_process_group_ranks(smaller) == [1, 3]
            dist.broadcast(x := torch.tensor(rank), 3, smaller)
            assert x == 3
    assert_is_a_world(rank, [0, 1, 2, 3])


@needs_2_14
def test_subgroups_shrink_and_the_world_stays(world):
    world(4, shrink_subgroups)


def shrink_with_a_call_in_flight(rank):
    if rank == 2:
        return await_exclusion()
    with pytest.raises(TypeError, match="pg_options"):
        dist.shrink_group([2], pg_options={"backend": "tcp"})
    work = dist.all_reduce(torch.ones(1), async_op=True) if rank == 0 else None
    if rank == 1:  # If it shrank first, that would fail the call before rank 0 could abort it.
        await_failure(mixcomm.torch.communicator())
    options = torch._C._distributed_c10d.Backend.Options("mixcomm", timedelta(seconds=17))
    dist.shrink_group([2], shrink_flags=SHRINK_ABORT, pg_options=options)
    if work:
        with pytest.raises(mixcomm.CommError, match="aborted the calls in flight"):
            work.wait()
    assert context_of(mixcomm.torch.communicator()).group.timeout == 17
    assert gathered(rank, dist.new_group(backend="gloo")) == [0, 1]
    store = dist.group.WORLD.get_group_store()
    with pytest.raises(RuntimeError, match="no rank has set"):
        store.wait(["absent"], timedelta(seconds=0.01))
    with pytest.raises(RuntimeError, match="has no add"):
        store.add("count", 1)
    return None


@needs_2_14
def test_flags_options_and_the_new_store(world):
    world(3, shrink_with_a_call_in_flight)


def be_refused(rank):
    with pytest.raises(TypeError, match="does not support shrinking"):
        dist.shrink_group([1 - rank])


@pytest.mark.skipif(IS_A_BACKEND or not hasattr(dist, "shrink_group"), reason="for older torch")
def test_an_older_torch_refuses(world):
    world(2, be_refused)
