"""What torch 2.14 lets a backend do within its own ProcessGroup."""

import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import mixcomm
from mixcomm.communicator import context_of
from mixcomm.torch import communicator
from tests.torch_front.test_groups import calls_on, sum_of_ranks
from tests.torch_front.worlds import IS_A_BACKEND, TIMEOUT, join, needs_2_14, run, values

CPU, CUDA = torch.device("cpu"), torch.device("cuda")

UNIMPORTED = """
import sys, torch, torch.distributed as dist
assert "mixcomm" not in sys.modules
dist.init_process_group("mixcomm", store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(torch.ones(1))
group = dist.group.WORLD
assert type(group) is dist.ProcessGroup
backend = group._get_backend(torch.device("cpu"))
assert isinstance(backend, torch._C._distributed_c10d.Backend)
print(backend.name(), sys.modules["mixcomm.torch"].communicator().stats()["native"]["calls"])
"""


@needs_2_14
def test_it_needs_no_import():
    assert run(sys.executable, "-c", UNIMPORTED).stdout == "mixcomm 1\n"


def for_each_device(comm):
    if IS_A_BACKEND:
        join(comm, "cpu:mixcomm,cuda:gloo")
        assert isinstance(dist.group.WORLD._get_backend(CUDA), dist.ProcessGroupGloo)
    else:
        with pytest.warns(UserWarning, match=r"needs torch 2\.14"):
            join(comm, "cpu:mixcomm,cuda:gloo")
    assert (sum_of_ranks(), calls_on("native")) == (3, 1)
    if IS_A_BACKEND:
        group = dist.new_group(backend="cpu:gloo,cuda:mixcomm")
        assert (sum_of_ranks(group), communicator(group).stats()["native"]["calls"]) == (3, 0)
    comm.barrier()
    dist.destroy_process_group()


def test_a_backend_for_each_device(pools):
    pools(2).run(for_each_device)


def split(rank):
    world, got = dist.group.WORLD, []
    for number, parts in enumerate(([[0, 2], [1]], [[2, 1]], [[0, 1, 2]])):
        ranks = next((part for part in parts if rank in part), parts[0])
        group = world.split_group(ranks, group_name=f"split {number} {ranks}")
        assert (group is None) == (rank not in ranks)
        if group is not None:
            group.allgather(outs := [torch.zeros(2) for _ in ranks], values(rank, 2)).wait()
            got += [*outs, torch.tensor([group.rank(), group.size()])]
            inner = group.split_group([0], group_name=f"inner {number} {ranks}")
            got.append(torch.tensor(inner is None))
        dist.barrier()
    return got


@needs_2_14
def test_split_group(like_gloo):
    like_gloo(3, split)


def split_too_early(_rank):
    for method in (dist.group.WORLD.split_group, dist.group.WORLD.merge_remote_group):
        with pytest.raises(NotImplementedError, match=r"needs torch 2\.14"):
            method([0])


@pytest.mark.skipif(IS_A_BACKEND, reason="it works there")
def test_older_versions_refuse_to_split(world):
    world(2, split_too_early)


def as_in_a_gpu_job(rank):
    dist.group.WORLD.bound_device_id = torch.device("cpu", 0)
    assert dist.distributed_c10d._get_split_source(dist.group.WORLD) is None
    ops = [dist.P2POp(op, values(rank, 2), 1 - rank) for op in (dist.isend, dist.irecv)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        assert [work.wait() for work in dist.batch_isend_irecv(ops)] == [True, True]


@needs_2_14
def test_it_is_not_taken_for_nccl(world):
    world(2, as_in_a_gpu_job)


def absent_from_a_part(rank):
    part = dist.group.WORLD.split_group([1, 2], timeout=timedelta(seconds=33))
    if part is not None:
        assert context_of(communicator(part)).group.timeout == 33
        part.set_timeout(timedelta(seconds=0.3))
    if rank == 1:
        with pytest.raises(mixcomm.CommTimeoutError, match="rank 2"):
            part.barrier().wait()
    dist.barrier()


@needs_2_14
def test_a_part_has_its_own_timeout_and_names_global_ranks(world):
    world(3, absent_from_a_part)


def merged(rank):
    alone, _ = dist.new_subgroups(1)
    store = dist.PrefixStore("merged", dist.group.WORLD.get_group_store())
    both = alone.merge_remote_group(store, 2, TIMEOUT)
    both.allreduce(x := values(rank, 3)).wait()
    assert x.equal(values(0, 3) + values(1, 3))


@needs_2_14
def test_merge_remote_group(world):
    world(2, merged)


def beside_gloo(rank):
    """mixcomm's additions to torch's classes leave another backend's objects as they were."""
    gloo = dist.new_group(backend="gloo")
    assert gloo.name() == "gloo"
    work = dist.all_reduce(x := torch.ones(1), group=gloo, async_op=True)
    assert (work.wait(), work.is_completed(), work.result()[0].item()) == (True, True, 2)
    if rank == 0:
        assert dist.recv(x, group=gloo) == 1
    else:
        dist.send(x, 0, gloo)
    dist.barrier(gloo)


def test_gloo_beside_it(world):
    world(2, beside_gloo)


def functional_with_outputs(rank):
    ops, name = torch.ops._c10d_functional, dist.group.WORLD.group_name
    out = torch.zeros(6)
    ops.wait_tensor(ops.all_gather_into_tensor_out(values(rank, 3), 2, name, out=out))
    tensors = [values(rank, 2), torch.zeros(2)]
    for x in ops.batch_p2p_ops(["isend", "irecv"], [1 - rank] * 2, [0, 0], tensors, name):
        ops.wait_tensor(x)
    return [out, *tensors]


@needs_2_14
def test_calls_that_torchs_cpp_makes(like_gloo):
    like_gloo(2, functional_with_outputs)
