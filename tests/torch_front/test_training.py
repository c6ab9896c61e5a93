"""What torch builds on a process group gives the same losses and weights as on Gloo."""

import contextlib

import pytest
import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from mixcomm.torch import communicator
from tests.support.pool import own_hosts
from tests.torch_front.models import (
    STEPS,
    WIDTH,
    batch,
    compiled_ddp,
    functional,
    network,
    sharded,
    train,
    whole,
)
from tests.torch_front.worlds import on_both, values

TINY_BUCKETS = {"bucket_cap_mb": 0.0001}


def ddp(rank, options):
    torch.manual_seed(rank)
    return train(DistributedDataParallel(network().append(nn.BatchNorm1d(WIDTH)), **options), rank)


@pytest.mark.parametrize(
    "options",
    [{}, TINY_BUCKETS, {"gradient_as_bucket_view": True}, {"static_graph": True}],
    ids=lambda options: "".join(options) or "plain",
)
def test_ddp(like_gloo, options):
    like_gloo(2, ddp, options)


class Branches(nn.ModuleList):
    def forward(self, x):
        return self[dist.get_rank()](x)


class Recomputed(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=True)
        return x


def unused_parameters(rank):
    model = Branches([network() for _ in range(3)])
    return train(DistributedDataParallel(model, find_unused_parameters=True), rank)


def no_sync(rank):
    model = DistributedDataParallel(network())
    for step in range(STEPS):
        with contextlib.nullcontext() if step % 2 else model.no_sync():
            model(batch(rank, step)).square().mean().backward()
    return [parameter.grad for parameter in model.parameters()]


def sparse_embedding(rank):
    model = DistributedDataParallel(nn.Sequential(nn.Embedding(20, WIDTH, sparse=True), network()))
    return train(model, rank, inputs=lambda rank, step: values(rank + step, 3 + rank).long())


def uneven_inputs(rank, **options):
    model = DistributedDataParallel(network())
    with model.join(**options):
        losses = train(model, rank, steps=2 + 3 * rank)
    return losses + [whole(parameter) for parameter in model.parameters()]


def mean_of_the_unjoined(rank):
    return uneven_inputs(rank, divide_by_initial_world_size=False)


def zero_redundancy(rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(network())
    return train(
        model, rank, optimizer=ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    )


def reentrant_checkpoints(rank):
    model = DistributedDataParallel(Recomputed(network(), network()), **TINY_BUCKETS)
    return train(model, rank, inputs=lambda *at: batch(*at).requires_grad_())


@pytest.mark.parametrize(
    "run",
    [
        unused_parameters,
        no_sync,
        sparse_embedding,
        uneven_inputs,
        mean_of_the_unjoined,
        zero_redundancy,
        reentrant_checkpoints,
    ],
)
def test_ddp_with(like_gloo, run):
    like_gloo(2, run)


def hooked(rank, name, options):
    from torch.distributed.algorithms import ddp_comm_hooks as hooks
    from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook

    module, state = hooks.default, None
    if name == "powerSGD_hook":
        module = hooks.powerSGD
        state = module.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)
    elif name == "post_localSGD_hook":
        module = post_localSGD_hook
        state = module.PostLocalSGDState(None, dist.new_subgroups(1)[0], start_localSGD_iter=3)
    model = DistributedDataParallel(network(), **options)
    model.register_comm_hook(state, getattr(module, name))
    return train(model, rank, steps=6)


@pytest.mark.parametrize(
    "name",
    [
        "allreduce_hook",
        "fp16_compress_hook",
        "powerSGD_hook",
        "post_localSGD_hook",
    ],
)
def test_comm_hooks(like_gloo, name):
    like_gloo(2, hooked, name, {})


def powersgd_in_buckets(rank):
    first, second = (
        (torch.manual_seed(0), hooked(rank, "powerSGD_hook", TINY_BUCKETS))[1] for _ in range(2)
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    return [x.tolist() for x in first[-4:]]


def test_powersgd_on_several_buckets_repeats_and_keeps_ranks_equal(world):
    """Gloo cannot be the judge here: its own ranks disagree on the order of the calls."""
    first, *others = world(3, powersgd_in_buckets)
    assert others == [first, first]


def fsdp(rank):
    return train(sharded(), rank)


def fsdp_and_ddp(rank):
    results = fsdp(rank)
    torch.manual_seed(0)
    torch.testing.assert_close(results, train(DistributedDataParallel(network()), rank))


def test_fsdp_trains_as_ddp_does(world):
    world(2, fsdp_and_ddp)


def fsdp_on_memory_of_the_group(rank):
    model = sharded()
    for module in (model[0], model[2], model):
        module.set_allocate_memory_from_process_group_for_comm(True)
    results = train(model, rank)
    torch.manual_seed(0)
    torch.testing.assert_close(results, fsdp(rank), rtol=0, atol=0)


def test_fsdp_may_ask_the_group_for_memory(world):
    world(2, fsdp_on_memory_of_the_group)


def tensor_parallel(rank):
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    mesh = dist.init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    return train(parallel.parallelize_module(network(), mesh["tp"], plan), 0)


def redistributed(rank):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    x = distribute_tensor(values(rank, 5, 3), dist.init_device_mesh("cpu", (2,)), [Shard(0)])
    results = x.redistribute(placements=[Shard(1)]), (x.T @ x).redistribute(placements=[Shard(0)])
    return [y.to_local() + 0 for y in (*results, x.redistribute(placements=[Replicate()]))]


def pipeline(rank):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    model, losses = [network(), network()][rank], []
    stage = PipelineStage(model, rank, 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(STEPS):
        optimizer.zero_grad()
        if rank == 0:
            schedule.step(batch(0, step))
        else:
            schedule.step(target=batch(1, step), losses=losses)
        optimizer.step()
    return [whole(x) for x in (*losses, *model.parameters())]


@pytest.mark.parametrize("run", [fsdp, tensor_parallel, redistributed, pipeline, functional])
def test_parallelism(like_gloo, run):
    like_gloo(2, run)


def hybrid_sharding(rank):
    return train(sharded(dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "fsdp"))), rank)


def test_a_mesh_of_two_dimensions(own_ranks):
    own_ranks(4).run(on_both, hybrid_sharding)


def composed(_rank):
    """Two of each, with the gradients' norm taken across all of them, as trainers have it."""
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B
    from torch.distributed.tensor import parallel

    mesh = dist.init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("pp", "dp", "tp"))
    (number, replica, _), stages = mesh.get_coordinate(), mesh.get_group("pp")
    model, results = [network(), network()][number], []
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    fully_shard(parallel.parallelize_module(model, mesh["tp"], plan), mesh=mesh["dp"])
    stage = PipelineStage(model, number, 2, torch.device("cpu"), group=stages)
    schedule = Schedule1F1B(stage, 2, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step in range(2):
        x = batch(replica, step)
        schedule.step(target=x) if number else schedule.step(x)
        squares = sum(whole(parameter.grad).square().sum() for parameter in model.parameters())
        dist.all_reduce(squares, group=stages)
        for parameter in model.parameters():
            parameter.grad /= squares.sqrt()
        optimizer.step()
        optimizer.zero_grad()
        results.append(squares)
    return results + [whole(parameter) for parameter in model.parameters()]


def test_tensor_pipeline_and_data_parallelism_together(own_ranks):
    own_ranks(8).run(on_both, composed, timeout=110)


@pytest.mark.parametrize("run", [compiled_ddp, functional])
def test_under_torch_compile(like_gloo, run):
    like_gloo(2, run, "aot_eager")


def across_hosts(rank):
    """Over TCP and shared memory, with a group that has another layout than the world."""
    results = ddp(rank, TINY_BUCKETS)
    outer = dist.new_group([0, 2])
    if rank != 1:
        results += train(DistributedDataParallel(network(), process_group=outer), rank)
    if dist.get_backend() == "mixcomm":
        assert communicator().stats()["native"]["transport"] == "shared memory and TCP"
    return results + fsdp(rank)


def test_several_hosts(own_ranks):
    own_ranks(3, launch=own_hosts([2, 1])).run(on_both, across_hosts)


def checkpoints(rank, folder):
    from torch.distributed import checkpoint

    model, results = sharded(), []
    trained = train(model, rank)[STEPS:]
    for name in ("save", "async_save"):
        path = folder / f"{dist.get_backend()} {name}"
        saving = getattr(checkpoint, name)(model.state_dict(), checkpoint_id=path)
        if name == "async_save":
            saving.result()
        checkpoint.load(state := sharded().state_dict(), checkpoint_id=path)
        results.append([whole(x) for x in state.values()])
        torch.testing.assert_close(results[-1], trained, rtol=0, atol=0)
    return results


def test_checkpoints(like_gloo, tmp_path):
    like_gloo(2, checkpoints, tmp_path)
