"""Finding the ranks, and refusing what cannot work."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import mixcomm.torch
from mixcomm.optim import OneBitAdam
from tests.examples.test_training import prepare
from tests.optim.training import (
    STEPS,
    each_optimizer,
    equal_on_all_ranks,
    new_optimizer,
    new_params,
    snapshot,
    train,
)

BAD_OPTIONS = [
    ("OneBitAdam", {"lr": -1}, ValueError, "lr=-1: must be 0 or more"),
    ("OneBitAdam", {"lr": "1e-3"}, TypeError, "expected a number"),
    ("OneBitAdam", {"eps": 0}, ValueError, "eps=0"),
    ("OneBitAdam", {"betas": (0.9, 1)}, ValueError, r"betas\[1\]"),
    ("OneBitAdam", {"betas": 0.9}, TypeError, "pair"),
    ("OneBitAdam", {"freeze_step": 0}, ValueError, "freeze_step=0"),
    ("OneBitAdam", {"amsgrad": True}, ValueError, "frozen variance"),
    ("OneBitAdam", {"cuda_aware": False}, TypeError, "cuda_aware"),
    ("OneBitLamb", {"min_coeff": 11}, ValueError, "more than max_coeff"),
    ("ZeroOneAdam", {"local_step_clipper": 1.5}, ValueError, "whole number"),
]
BAD_GROUPS = [
    ("OneBitAdam", {"exp_avg_mask": torch.ones(21)}, "stay still without it"),
    ("OneBitAdam", {"max_grad_norm": 1}, "whole optimizer"),
    ("ZeroOneAdam", {"var_freeze_step": 3}, "whole optimizer"),
    ("ZeroOneAdam", {"non_freeze": True}, "use OneBitAdam"),
    ("OneBitLamb", {"params": [torch.zeros(2, device="meta")]}, "on cpu and meta"),
    ("OneBitLamb", {"params": [torch.eye(2).to_sparse()]}, "sparse"),
]


def refuse_arguments(comm):
    params = new_params()
    for name, options, kind, reason in BAD_OPTIONS:
        with pytest.raises(kind, match=reason):
            new_optimizer(name, params, comm, **options)
    for name, group, reason in BAD_GROUPS:
        optimizer = new_optimizer(name, params[:1], comm)
        with pytest.raises(ValueError, match=reason):
            optimizer.add_param_group({"params": params[1:]} | group)
        assert len(optimizer.param_groups) == 1
    with pytest.raises(TypeError, match="comm must be a mixcomm"):
        OneBitAdam(params, comm="world")
    with pytest.raises(TypeError, match="scaler must be a"):
        OneBitAdam(params, comm=comm, scaler=1024)
    with pytest.raises(TypeError, match="complex"):
        OneBitAdam([torch.zeros(2, dtype=torch.complex64)], comm=comm)
    with pytest.raises(ValueError, match="ranks differ"):
        OneBitAdam(params[comm.rank :], comm=comm)
    with pytest.raises(ValueError, match="ranks differ"):
        OneBitAdam(params, comm=comm, freeze_step=5 + comm.rank)


def test_bad_arguments_are_refused_with_the_reason(ranks):
    ranks(2).run(refuse_arguments)


def refuse_hand_made_shards(comm, name):
    def step_with(optimizer, params):
        optimizer.param_groups[0]["params"] = params
        before = snapshot(params)
        with pytest.raises(ValueError, match="every rank must hold all the weights"):
            train(optimizer, params, comm, [1])
        assert torch.equal(snapshot(params), before)

    for steps in (0, 9):
        replicas = new_params()
        optimizer = new_optimizer(name, replicas, comm)
        train(optimizer, replicas, comm, range(1, steps + 1))
        step_with(optimizer, new_params(seed=comm.rank))
    step_with(new_optimizer(name, new_params(), comm), [torch.zeros(4, requires_grad=True)])

    experts = new_params()
    optimizer = new_optimizer(name, experts, comm)
    experts[1].detach().add_(comm.rank)
    step_with(optimizer, experts)

    column = nn.Parameter(torch.arange(8.0).chunk(2)[comm.rank])
    with pytest.raises(ValueError, match="different slices"):
        new_optimizer(name, [column], comm)
    assert column[0] == 4 * comm.rank
    with pytest.raises(ValueError, match="in the names"):
        new_optimizer(name, [(f"experts.{comm.rank}", experts[1])], comm)
    with pytest.warns(UserWarning, match="1 of 4 parameters differ.*destroys shards"):
        optimizer = new_optimizer(name, experts, comm)

    optimizer.param_groups[0]["params"] = master_copies = new_params(seed=5)
    train(optimizer, master_copies, comm, range(1, STEPS + 1))
    assert equal_on_all_ranks(comm, master_copies)


@each_optimizer
def test_ranks_that_hold_different_weights_are_refused(ranks, name):
    ranks(2).run(refuse_hand_made_shards, name)


def refuse_sparse_gradient(comm, name):
    embedding = nn.Embedding(10, 4, sparse=comm.rank == 1)
    optimizer = new_optimizer(name, embedding.parameters(), comm)
    embedding(torch.tensor([1])).sum().backward()
    with pytest.raises(ValueError, match="sparse=False"):
        optimizer.step()


@each_optimizer
def test_one_ranks_sparse_gradient_is_refused_on_all(ranks, name):
    ranks(2).run(refuse_sparse_gradient, name)


def train_odd_layouts(comm, name):
    ends = []
    for layout in (torch.contiguous_format, torch.channels_last):
        params = new_params(seed=comm.rank, shapes=[(4, 3, 5, 2), (0, 3)])
        params[0] = params[0].detach().contiguous(memory_format=layout).requires_grad_()
        train(new_optimizer(name, params, comm), params, comm, range(1, STEPS + 1))
        assert params[0].is_contiguous(memory_format=layout)
        ends.append(snapshot(params))
    torch.testing.assert_close(*ends, rtol=1e-5, atol=1e-5)


@each_optimizer
def test_channels_last_and_empty_parameters(ranks, name):
    ranks(2).run(train_odd_layouts, name)


def train_on_default_ranks(comm):
    params = new_params(seed=comm.rank)
    optimizer = new_optimizer("OneBitAdam", params, None)
    assert torch.equal(snapshot(params), snapshot(new_params(seed=0)))
    train(optimizer, params, comm, range(1, 10))
    assert equal_on_all_ranks(comm, params)
    return optimizer


def use_torch(comm, folder):
    train_on_default_ranks(comm)
    for backend in ("gloo", "mixcomm"):
        dist.init_process_group(
            backend, f"file://{folder}/{backend}", rank=comm.rank, world_size=comm.size
        )
        optimizer = train_on_default_ranks(comm)
        if backend == "mixcomm":
            assert optimizer._comm is mixcomm.torch.communicator()
            refuse_shards()
            train_gpt()
        dist.destroy_process_group()


def refuse_shards():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer

    sharded = fully_shard(nn.Linear(4, 4), mesh=init_device_mesh("cpu", (2,)))
    with pytest.raises(ValueError, match=r"sharded \(it is a DTensor\)"):
        OneBitAdam(sharded.parameters())
    with pytest.raises(ValueError, match="ZeroRedundancyOptimizer shards"):
        ZeroRedundancyOptimizer(new_params(shapes=[(3,), (3,)]), OneBitAdam)


def train_gpt():
    names = ("1bit-adam", "01-adam", "lamb", "1bit-lamb", "adam --compress int8")
    for name in names:
        job, steps = prepare("gpt", f"--optimizer {name}")
        first = job.validate()
        for _ in range(steps):
            job.step()
        assert job.validate() < 0.9 * first, name
    with pytest.raises(SystemExit, match="--compress is for DDP"):
        prepare("gpt", "--optimizer lamb --compress int8")


def test_default_ranks_ddp_sharding_and_the_example(own_ranks, tmp_path):
    """One test, since each new rank takes seconds to import what torch's optimizers need."""
    own_ranks(2).run(use_torch, tmp_path)
