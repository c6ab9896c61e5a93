"""What torch builds on a process group gives the same losses and weights as on Gloo."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import mixcomm.torch
from tests.torch_front.worlds import values

STEPS, WIDTH = 4, 16
TINY_BUCKETS = {"bucket_cap_mb": 0.0001}


def network():
    return nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.Tanh(), nn.Linear(2 * WIDTH, WIDTH))


def batch(rank, step):
    return torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(100 * rank + step))


def whole(x):
    return (x.full_tensor() if hasattr(x, "full_tensor") else x).detach().clone()


def train(model, rank, steps=STEPS, inputs=batch, optimizer=None):
    optimizer, losses = optimizer or torch.optim.SGD(model.parameters(), lr=0.1), []
    for step in range(steps):
        optimizer.zero_grad()
        losses.append(model(inputs(rank, step)).square().mean())
        losses[-1].backward()
        optimizer.step()
    return [whole(x) for x in (*losses, *model.parameters(), *model.buffers())]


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


def uneven_inputs(rank):
    model = DistributedDataParallel(network())
    with model.join():
        losses = train(model, rank, steps=2 + 3 * rank)
    return losses + [whole(parameter) for parameter in model.parameters()]


def zero_redundancy(rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(network())
    return train(
        model, rank, optimizer=ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    )


def compiled_ddp(rank):
    model = DistributedDataParallel(network().append(nn.BatchNorm1d(WIDTH)))
    return train(torch.compile(model, backend="aot_eager"), rank)


@pytest.mark.parametrize(
    "run",
    [unused_parameters, no_sync, sparse_embedding, uneven_inputs, zero_redundancy, compiled_ddp],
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


def failing_step(rank, wrap):
    model = wrap()
    loss = model(batch(rank, 0)).sum()
    if rank == 1:
        dist.recv(torch.zeros(1), 0)
        mixcomm.torch.communicator().abort()
        return
    loss.register_hook(lambda _: dist.send(torch.zeros(1), 1))
    with pytest.raises(RuntimeError, match="rank 1 aborted"):
        loss.backward()


def plain_ddp():
    return DistributedDataParallel(network())


def ddp_with_a_hook():
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    model = plain_ddp()
    model.register_comm_hook(None, allreduce_hook)
    return model


def sharded(mesh=None):
    from torch.distributed.fsdp import fully_shard

    model, mesh = network(), mesh or dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


@pytest.mark.parametrize("wrap", [plain_ddp, ddp_with_a_hook, sharded])
def test_a_failed_collective_fails_the_step(world, wrap):
    world(2, failing_step, wrap)


def fsdp(rank):
    return train(sharded(), rank)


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


def functional(rank, compiler=None):
    from torch.distributed import _functional_collectives as collectives

    group = dist.group.WORLD

    def program(x):
        x = collectives.all_reduce(x * 2, "sum", group) + rank
        x = collectives.all_gather_tensor(x, 0, group) + rank
        x = collectives.all_to_all_single(x, None, None, group) + rank
        x, y = collectives.all_reduce_coalesced([x, x * 3], "max", group)
        x = collectives.reduce_scatter_tensor(x + y, "sum", 0, group) + rank
        return [x, collectives.broadcast(x, 1, group) + rank]

    if compiler:
        torch.compiler.reset()
        program = torch.compile(program, backend=compiler, fullgraph=True)
    return program(values(rank, 4, 3))


@pytest.mark.parametrize("run", [fsdp, tensor_parallel, redistributed, pipeline, functional])
def test_parallelism(like_gloo, run):
    like_gloo(2, run)


def test_compiled_functional_collectives(like_gloo):
    like_gloo(2, functional, "aot_eager")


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
