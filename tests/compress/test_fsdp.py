"""Compression under a real FSDP2, on one host and on several."""

import contextlib
import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.parallel.ddp import _pre_dp_module_transform

import mixcomm.torch
from mixcomm import MismatchError
from mixcomm.torch import register_compression
from tests.compress.test_results import assert_same_on_all

SAMPLE = Path(__file__).with_name("fsdp-v1.json")
BF16 = MixedPrecisionPolicy(torch.bfloat16)


@pytest.fixture
def run(layout, tmp_path):
    def run(hosts, job, *args, on="mixcomm"):
        return layout(*hosts).run(in_world, on, tmp_path / "store", job, *args)

    return run


def in_world(comm, backend, store, job, *args):
    torch.set_num_threads(1)
    dist.init_process_group(backend, f"file://{store}", rank=comm.rank, world_size=comm.size)
    try:
        return job(comm, *args)
    finally:
        dist.destroy_process_group()


def new_mesh(*shape):
    names = ("replicate", "shard")[-len(shape) :]
    return init_device_mesh("cpu", shape, mesh_dim_names=names)


def sharded(mesh, **options):
    """No length is a multiple of the ranks or of a block."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(9, 67), nn.Tanh(), nn.Linear(67, 43), nn.Linear(43, 1))
    for module in model[0], model[2], model:
        fully_shard(module, mesh=mesh, **options)
    return model


def backward(model, step=0, scale=1):
    batch = torch.randn(5, 9, generator=torch.Generator().manual_seed(9 * step + dist.get_rank()))
    (model(batch).float().square().mean() * scale).backward()


def flat(tensors):
    return torch.cat([tensor.full_tensor().flatten() for tensor in tensors])


def gradient(model, step=0):
    model.zero_grad()
    backward(model, step)
    return flat(param.grad for param in model.parameters())


def error(ours, exact):
    return float((ours - exact).norm() / exact.norm())


def weights_in_use(layer):
    """A list that gets the layer's weights in each forward and backward pass."""
    seen = []
    layer.register_forward_pre_hook(lambda *_: seen.append(layer.weight.detach().clone()))

    def unsharded_in_backward(_layer, args):
        weight = layer.weight
        args[0].register_hook(lambda _: seen.append(weight.detach().clone()))

    layer.register_forward_pre_hook(unsharded_in_backward)
    return seen


def like_the_exact_model(comm, shape, options):
    mesh = new_mesh(*shape)
    exact = sharded(mesh, **options)
    expected, stored = gradient(exact), flat(exact.parameters())
    for codec, weights, most in ("int8", None, 0.02), ("int4", "int8", 0.3):
        register_compression(model := sharded(mesh, **options), codec, weights)
        seen = weights_in_use(model[2])
        ours = gradient(model)
        assert 0 < error(ours, expected) < most
        assert_same_on_all(comm, ours)
        assert all(type(param.grad.to_local()) is torch.Tensor for param in model.parameters())
        assert torch.equal(flat(model.parameters()), stored)
        forward, again = seen
        assert torch.equal(forward, again)
        assert_same_on_all(comm, forward)
        true = model[2].weight.full_tensor().to(forward.dtype)
        assert 0 < error(forward, true) < 0.02 if weights else torch.equal(forward, true)


@pytest.mark.parametrize(
    ("hosts", "shape", "options"),
    [
        ((3,), (3,), {}),
        ((2, 3), (5,), {"mp_policy": BF16}),
        ((3, 3), (6,), {"reshard_after_forward": 3}),
        ((3, 3), (3, 2), {"mp_policy": MixedPrecisionPolicy(torch.float16)}),
    ],
    ids=["one-host", "bf16", "resharded-within-hosts", "hybrid-fp16"],
)
def test_all_ranks_compute_with_the_same_weights_and_keep_exact_shards(run, hosts, shape, options):
    run(hosts, like_the_exact_model, shape, options)


def test_beside_gloo(run):
    run((2,), like_the_exact_model, (2,), {}, on="gloo")


def hybrid(comm):
    mesh = new_mesh(2, 3)
    exact, model = sharded(mesh), sharded(mesh)
    compression = register_compression(model, "int8", "int4")
    seen = weights_in_use(model[2])
    for each in exact, model:
        each.set_requires_all_reduce(False)
        backward(each, 1)
        each.set_requires_all_reduce(True)
        backward(each, 2)
    ours, expected = (flat(p.grad for p in each.parameters()) for each in (model, exact))
    assert 0 < error(ours, expected) < 0.02
    assert_same_on_all(comm, ours)
    assert torch.equal(seen[0], model[2].weight.full_tensor())
    # One all-reduce for each module, and no reduce-scatter.
    assert compression.state_dict()["calls"] == [0, 3]


def test_hybrid_sharding_within_hosts_compresses_only_between_them(run):
    run((3, 3), hybrid)


def other_reductions(comm):
    for mesh in new_mesh(2), new_mesh(2, 1):
        for method, value in [
            ("set_gradient_divide_factor", 5.0),
            ("set_force_sum_reduction_for_comms", True),
        ]:
            exact, model = sharded(mesh), sharded(mesh)
            register_compression(model, "int8")
            for each in exact, model:
                for module in each[0], each[2], each:
                    getattr(module, method)(value)
            assert 0 < error(gradient(model), gradient(exact)) < 0.02


def test_other_divisors_and_a_mesh_that_only_replicates(run):
    run((2,), other_reductions)


def overflow(comm, shape):
    model = sharded(new_mesh(*shape), mp_policy=MixedPrecisionPolicy(torch.float16))
    register_compression(model, "int4", "int8")
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", 8)
    for factor, moves in (torch.inf if comm.rank == 1 else 1, False), (1, True):
        before = flat(model.parameters())
        optimizer.zero_grad()
        backward(model, scale=scaler.scale(torch.tensor(factor)))
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(flat(model.parameters()), before) != moves
        assert scaler.get_scale() == 4


@pytest.mark.parametrize("shape", [(2,), (2, 1)])
def test_one_ranks_overflow_reaches_every_scaler(run, shape):
    run((2,), overflow, shape)


def resume(comm):
    models = [sharded(new_mesh(2)) for _ in range(3)]
    unbroken, resumed, _ = (
        register_compression(model, "int4", seed=seed)
        for model, seed in zip(models, (0, 0, 1), strict=True)
    )
    assert not torch.equal(gradient(models[0]), gradient(models[2]))
    sample = json.loads(SAMPLE.read_text())
    assert unbroken.state_dict() == sample
    with pytest.raises(ValueError, match="for codec='int8', not 'int4'"):
        resumed.load_state_dict(sample | {"codec": "int8"})
    resumed.load_state_dict(sample)
    assert torch.equal(gradient(models[0], 1), gradient(models[1], 1))


def test_a_seed_and_the_sample_state_determine_a_run(run):
    run((2,), resume)


def mixed_dtypes(comm):
    layer = nn.Linear(9, 300)
    layer.table = nn.Parameter(torch.arange(700.0).bfloat16(), requires_grad=False)
    register_compression(fully_shard(layer, mesh=new_mesh(2)), "int8", "int4")
    stored = layer.weight.full_tensor()
    with pytest.warns(UserWarning, match="gathers the weights of a module exactly"):
        layer.unshard()
    assert torch.equal(layer.weight, stored)


def test_weights_of_several_dtypes_are_gathered_exactly(run):
    run((2,), mixed_dtypes)


class Masked(nn.Module):
    def __init__(self, value):
        super().__init__()
        torch.manual_seed(0)
        self.mask = nn.Parameter(torch.tensor([value, 0.0] * 2), requires_grad=False)
        self.unused, self.scale = nn.Parameter(torch.ones(7)), nn.Parameter(torch.ones(4))
        self.weight = nn.Parameter(torch.randn(4, 9))

    def forward(self, x):
        return (x @ self.weight.T + self.mask).softmax(1) + 1e4 * self.scale


def large_neighbours(comm):
    for value in -1e4, -torch.inf:
        exact, model = (fully_shard(Masked(value), mesh=new_mesh(2)) for _ in range(2))
        register_compression(model, "int8", "int8")
        with pytest.warns(match="hold an inf") if value == -torch.inf else contextlib.nullcontext():
            for each in exact, model:
                each(torch.eye(9)[comm.rank :])[:, 1].sum().backward()
        assert error(model.weight.grad.full_tensor(), exact.weight.grad.full_tensor()) < 0.03


def test_a_large_parameter_or_gradient_does_not_spoil_its_neighbours(run):
    run((2,), large_neighbours)


def tensor_parallel(comm):
    mesh = init_device_mesh("cpu", (2, 3), mesh_dim_names=("data", "tensor"))
    plan = {"2": ColwiseParallel(), "3": RowwiseParallel()}

    def new_model(width):
        torch.manual_seed(0)
        layers = nn.Linear(9, 7), nn.Tanh(), nn.Linear(7, width), nn.Linear(width, 3)
        return parallelize_module(nn.Sequential(*layers), mesh["tensor"], plan)

    register_compression(fully := fully_shard(new_model(6), mesh=mesh["data"]), "int4", "int8")
    _pre_dp_module_transform(plain := new_model(6))
    ddp = nn.parallel.DistributedDataParallel(plain, process_group=mesh["data"].get_group())
    register_compression(ddp, "int4", seed=0)
    for model in fully, ddp:
        model(torch.eye(9)[comm.rank // 3 :]).square().sum().backward()
    assert_same_on_all(comm, fully[0].weight.grad.full_tensor())
    assert_same_on_all(comm, plain[0].weight.grad)
    with pytest.raises(ValueError, match="unevenly: pad it to a multiple of 3"):
        register_compression(fully_shard(new_model(5), mesh=mesh["data"]), "int8")


def test_tensor_parallel_ranks_keep_equal_replicas(run):
    run((3, 3), tensor_parallel)


def refusals(comm):
    model = sharded(new_mesh(2))
    with pytest.raises(ValueError, match="codec='1bit' works only with error feedback"):
        register_compression(model, "1bit")
    with pytest.raises(ValueError, match="weights='int9' is not one of"):
        register_compression(model, "int8", "int9")
    with pytest.raises(TypeError, match=r"weight has dtype torch\.float64"):
        register_compression(fully_shard(nn.Linear(2, 2).double(), mesh=new_mesh(2)), "int8")
    with pytest.raises(MismatchError, match=r"weights=None.*weights='int8'"):
        register_compression(model, "int8", "int8" if comm.rank else None)
    register_compression(model, "int8")
    with pytest.raises(ValueError, match="already has compression"):
        register_compression(model, "int8")
    assert gradient(model).isfinite().all()


def test_what_is_refused_does_no_harm(run):
    run((2,), refusals)


def lose_a_rank(comm):
    register_compression(model := sharded(new_mesh(2)), "int8", "int8")
    gradient(model)
    comm.barrier()
    if comm.rank == 1:
        mixcomm.torch.communicator().abort()
        return
    with pytest.raises(mixcomm.CommError, match="abort") as caught:
        gradient(model)
    assert 1 in caught.value.ranks


def test_a_failure_keeps_its_type_and_ranks(run):
    run((2,), lose_a_rank)
