"""The optimizers on a model that is wrapped in DDP."""

import contextlib
import copy
import functools
import gc
import itertools
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

from mixcomm.torch._ddp_models import is_averaged_elsewhere
from tests.optim.training import (
    SCHEDULES,
    equal_on_all_ranks,
    in_world,
    new_optimizer,
    snapshot,
)

each_backend = pytest.mark.parametrize("backend", ["mixcomm", "gloo"])
DDP_OPTIONS = [
    {},
    {"find_unused_parameters": True},
    {"gradient_as_bucket_view": True},
    {"static_graph": True},
]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Linear(4, 8), nn.Linear(8, 2)
        self.register_buffer("mark", torch.zeros(()))

    def forward(self, x, *, skip_head=False, recompute=False):
        hidden = self.body(x).tanh()
        if recompute:
            return checkpoint(self.head, hidden, use_reentrant=True)
        return hidden if skip_head else self.head(hidden)


def loss_of(model, comm, step, **options):
    x = torch.randn(3, 4, generator=torch.Generator().manual_seed(10 * step + comm.rank))
    return (model(x, **options) - 1).square().mean()


def is_averaged(comm, module):
    return equal_on_all_ranks(comm, [param.grad for param in module.parameters()])


def accumulate(model, optimizer, comm):
    for step in range(10):
        optimizer.zero_grad(set_to_none=step % 2)
        with getattr(model, "no_sync", contextlib.nullcontext)():
            loss_of(model, comm, step).backward()
        loss_of(model, comm, 100 + step).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    return snapshot(model.parameters())


def match_bare_model(comm):
    warnings.simplefilter("error", UserWarning)
    for index, (name, options) in enumerate(zip(itertools.cycle(SCHEDULES), DDP_OPTIONS)):
        bare, model = Model(), Model()
        expected = accumulate(bare, new_optimizer(name, bare.parameters(), None), comm)
        early = new_optimizer(name, model.parameters(), None) if index % 2 else None
        ddp = DDP(model, **options)
        assert is_averaged_elsewhere(ddp) == bool(early)
        optimizer = early or new_optimizer(name, ddp.parameters(), None)
        model.mark.fill_(1 + comm.rank)
        assert torch.equal(accumulate(ddp, optimizer, comm), expected), options
        assert model.mark == 1
        assert ddp._get_ddp_logging_data()["total_parameter_size_bytes"] == 4


@each_backend
def test_ddp_sends_nothing_and_changes_no_bit(ranks, backend):
    ranks(2).run(in_world, match_bare_model, backend)


def share_with_plain_optimizer(comm):
    for options in DDP_OPTIONS:
        model = Model()
        ddp = DDP(model, **options)
        ours = new_optimizer("OneBitAdam", model.body.parameters(), None)
        plain = torch.optim.SGD(model.head.parameters(), lr=0.1)
        model.head.requires_grad_(False)
        if not options:  # The head is frozen just when DDP is taken over.
            ddp(torch.zeros(4))
        model.head.requires_grad_(True)
        for step in range(4):
            ddp.zero_grad()
            loss_of(ddp, comm, step).backward()
            assert is_averaged(comm, model.head)
            assert not is_averaged(comm, model.body)
            clip = functools.partial(nn.utils.clip_grad_norm_, ddp.parameters(), 0.1)
            if step % 2:
                plain.step(clip)
            else:
                clip()
                plain.step()
            ours.step()
            assert equal_on_all_ranks(comm, ddp.parameters()), options

    model = Model()
    ddp = DDP(model, find_unused_parameters=True)
    ours = new_optimizer("OneBitAdam", model.body.parameters(), None)
    for step in range(3):
        ddp.zero_grad()
        loss_of(ddp, comm, step, skip_head=comm.rank == step).backward()
        assert is_averaged(comm, model.head)
        ours.step()


def share_with_sparse_optimizer(comm):
    ddp = DDP(nn.Sequential(nn.Embedding(5, 3, sparse=True), nn.Linear(3, 1)))
    table, head = ddp.module
    ours = new_optimizer("OneBitAdam", head.parameters(), None)
    plain = torch.optim.SparseAdam(table.parameters())
    for _ in range(3):
        ddp.zero_grad()
        ddp(torch.tensor([comm.rank])).sum().backward()
        assert not is_averaged(comm, head)
        ours.step()
        plain.step()
    assert equal_on_all_ranks(comm, ddp.parameters())


def test_ddp_still_averages_sparse_gradients(ranks):
    ranks(2).run(in_world, share_with_sparse_optimizer, "gloo")


@each_backend
def test_a_plain_optimizers_parameters_stay_equal(ranks, backend):
    ranks(2).run(in_world, share_with_plain_optimizer, backend)


def give_back(comm):
    ddp = DDP(Model(), find_unused_parameters=True)

    def averages(model=ddp):
        model.zero_grad()
        loss_of(model, comm, 0).backward()
        return is_averaged(comm, model)

    ours = new_optimizer("OneBitAdam", ddp.parameters(), None)
    plain = torch.optim.AdamW(ddp.parameters())
    assert averages(copy.deepcopy(ddp))
    assert not averages()
    plain.step()
    assert equal_on_all_ranks(comm, ddp.parameters())
    assert averages()
    ours.load_state_dict(plain.state_dict())
    assert not averages()
    del ours
    gc.collect()
    assert not is_averaged_elsewhere(ddp)
    assert averages()
    assert ddp.find_unused_parameters


def test_ddp_averages_again_for_another_optimizer(ranks):
    ranks(2).run(in_world, give_back, "mixcomm")


def leave_alone(comm):
    calls = []

    def hook(state, bucket):
        calls.append(bucket.index())
        return allreduce_hook(state, bucket)

    for steps_before in (0, 1):
        ddp = DDP(Model())
        optimizer = new_optimizer("OneBitAdam", ddp.parameters(), None)
        for step in range(steps_before):
            loss_of(ddp, comm, step).backward()
        ddp.register_comm_hook(None, hook)
        with pytest.warns(UserWarning, match="has a communication hook"):
            loss_of(ddp, comm, 1).backward()
        assert calls.pop() == 0
        assert is_averaged(comm, ddp)
        with pytest.warns(UserWarning, match="same gradients"):
            optimizer.step()

    ddp = DDP(Model())
    with comm.split(comm.rank) as alone:
        optimizer = new_optimizer("OneBitAdam", ddp.parameters(), alone)
        loss_of(ddp, comm, 0).backward()
        assert is_averaged(comm, ddp)

    ddp = DDP(Model(), process_group=dist.new_subgroups(1)[0])
    optimizer = new_optimizer("OneBitAdam", ddp.parameters(), None)
    assert equal_on_all_ranks(comm, [accumulate(ddp, optimizer, comm)])


def test_a_ddp_with_a_hook_or_other_ranks_is_left_alone(ranks):
    ranks(2).run(in_world, leave_alone, "mixcomm")


def overflow(comm):
    for name in SCHEDULES:
        model = Model()
        ddp, scaler = DDP(model), torch.amp.GradScaler("cpu", 1024)
        optimizer = new_optimizer(name, ddp.parameters(), None)
        for step in range(14):
            ddp.zero_grad()
            is_bad, before = step in (1, 2, 11), snapshot(ddp.parameters())
            # The body's gradient comes last, and after the end of an inner backward pass.
            factor = torch.inf if is_bad and comm.rank == 1 else 1
            with model.body.bias.register_hook(torch.tensor(factor).mul):
                scaler.scale(loss_of(ddp, comm, step, recompute=step % 2)).backward()
            scaler.unscale_(optimizer)
            assert nn.utils.clip_grad_norm_(ddp.parameters(), 1).isfinite() != is_bad
            assert not optimizer._step_supports_amp_scaling
            scaler.step(optimizer)
            scaler.update()
            assert torch.equal(snapshot(ddp.parameters()), before) == is_bad
        assert scaler.get_scale() == 1024 / 8
        with ddp.no_sync():
            loss_of(ddp, comm, 0).backward()
        assert optimizer._step_supports_amp_scaling


@each_backend
def test_all_ranks_see_one_ranks_overflow_after_backward(ranks, backend):
    ranks(2).run(in_world, overflow, backend)


def leak_local_gradients(comm):
    def train(keeps_averaging):
        ddp, other = DDP(Model(), find_unused_parameters=True), DDP(Model())
        if keeps_averaging:
            ddp.register_comm_hook(None, allreduce_hook)
        optimizers = [
            new_optimizer("OneBitAdam", ddp.parameters(), None),
            torch.optim.SGD(other.parameters(), 0.1),
        ]
        for step in range(9):
            (loss_of(ddp, comm, step) + loss_of(other, comm, step)).backward()
            if step >= 4:
                nn.utils.clip_grad_norm_([*ddp.parameters(), *other.parameters()], 0.01)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            assert copy.deepcopy(ddp).find_unused_parameters

    with pytest.raises(ValueError, match=r"different weights in 4 of 8 .* allreduce_hook"):
        train(keeps_averaging=False)
    with pytest.warns(UserWarning, match="communication hook|same gradients"):
        train(keeps_averaging=True)


def test_weights_that_drift_apart_later_are_caught(ranks):
    ranks(2).run(in_world, leak_local_gradients, "mixcomm")
