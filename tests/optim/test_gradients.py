"""Gradients that are missing, late, or not finite."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.optim.training import (
    FREEZE,
    STEPS,
    each_optimizer,
    equal_on_all_ranks,
    is_local,
    new_optimizer,
    new_params,
    set_gradients,
    snapshot,
    train,
)


def train_embedding(comm, name, weight_decay):
    """Rows 0 to 9 are always used, 10 and 90 late and by the last rank alone, the others never."""
    (table,) = new_params(shapes=[(100, 12)])
    start, late = table.detach().clone(), [10, 90]
    optimizer = new_optimizer(name, [table], comm, lr=0.02, weight_decay=weight_decay)
    for step in range(1, 81):
        rows = list(range(10)) + (late if step > 12 and comm.rank == comm.size - 1 else [])
        before = table.detach().clone()
        optimizer.zero_grad()
        (table[rows] - 0.1 * comm.rank).square().sum().backward()
        optimizer.step()
        assert (table - before).abs().max() < (0.8 if name == "OneBitLamb" else 0.2)
    unused = [row for row in range(11, 100) if row not in late]
    if weight_decay:
        shrunk = table[unused] / start[unused]
        assert 0.5 < shrunk.min() < shrunk.max() + 1e-9 < min(1, shrunk.min() + 1e-5)
    else:
        assert torch.equal(table[unused], start[unused])
    assert (table[late].norm(dim=1) < 0.9 * start[late].norm(dim=1)).all()
    assert equal_on_all_ranks(comm, [table])


@each_optimizer
@pytest.mark.parametrize(("size", "weight_decay"), [(2, 0), (3, 0), (2, 0.01)])
def test_unused_rows_stay_still_and_late_ones_train(ranks, name, size, weight_decay):
    ranks(size).run(train_embedding, name, weight_decay)


def miss_gradients(comm, name):
    """The second has one on rank 0 alone, the third none until late, the fourth only early."""
    params = new_params()
    optimizer = new_optimizer(name, params, comm, weight_decay=0.1)
    for step in range(1, STEPS + 1):
        before = [p.detach().clone() for p in params]
        used = [True, True, step > 16, step <= 12]
        set_gradients(params, comm, step)
        for p, has in zip(params, [True, comm.rank == 0, *used[2:]], strict=True):
            p.grad = p.grad if has else None
        optimizer.step()
        if not is_local(name, step):
            assert [not torch.equal(a, b) for a, b in zip(params, before, strict=True)] == used
            assert equal_on_all_ranks(comm, params)


@each_optimizer
def test_a_parameter_moves_if_any_rank_has_its_gradient(ranks, name):
    ranks(2).run(miss_gradients, name)


def join_late(comm, name):
    params = new_params(seed=comm.rank)
    params[1].requires_grad_(False)
    optimizer = new_optimizer(name, params[:2], comm)
    train(optimizer, params[:1], comm, range(1, 15))
    assert params[1] not in optimizer.state
    params[1].requires_grad_(True)
    optimizer.add_param_group({"params": params[2:], "lr": 0.02})
    assert equal_on_all_ranks(comm, params[1:])
    before = snapshot(params[1:])
    train(optimizer, params, comm, range(15, 29))
    assert (snapshot(params[1:]) - before).abs().min() > 0
    assert (snapshot(params[1:]) - before).abs().max() < 1
    assert equal_on_all_ranks(comm, params)


@each_optimizer
def test_parameters_can_join_after_the_freeze(ranks, name):
    ranks(2).run(join_late, name)


def overflow_without_scaler(comm, name, value):
    ends = []
    for bad_steps in ([], [1, 3, FREEZE + 1, 12]):
        params = new_params()
        optimizer = new_optimizer(name, params, comm)
        for step in range(1, STEPS + 1):
            if step in bad_steps:
                set_gradients(params, comm, 99)
                if comm.rank == 1:
                    params[1].grad[3] = value
                with pytest.warns(UserWarning, match="skipped a step"):
                    optimizer.step()
            train(optimizer, params, comm, [step])
        ends.append(snapshot(params))
    assert torch.equal(*ends)


@each_optimizer
@pytest.mark.parametrize("value", [float("inf"), float("nan")])
def test_a_skipped_step_leaves_no_trace(ranks, name, value):
    ranks(2).run(overflow_without_scaler, name, value)


def scaled_step(scaler, optimizer, params, comm, step, *, overflow=False, unscale=False):
    set_gradients(params, comm, step)
    loss = sum((p * p.grad).sum() for p in params)
    optimizer.zero_grad()
    scaler.scale(loss * (1e38 if overflow else 1)).backward()
    if unscale:
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_value_(params, 100)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scaler.step(optimizer)
    scaler.update()


def overflow_with_scaler(comm, name, unscale):
    plain, params = new_params(), new_params()
    train(new_optimizer(name, plain, comm), plain, comm, range(1, STEPS + 1))
    optimizer, scaler = new_optimizer(name, params, comm), torch.amp.GradScaler("cpu", 1024)
    for step in range(1, STEPS + 1):
        if step in (1, 5, 16):
            scaled_step(scaler, optimizer, params, comm, 99, overflow=comm.rank, unscale=unscale)
        scaled_step(scaler, optimizer, params, comm, step, unscale=unscale)
    assert scaler.get_scale() == 1024 / 8
    assert torch.equal(snapshot(params), snapshot(plain))


@each_optimizer
@pytest.mark.parametrize("unscale", [False, True])
def test_one_ranks_overflow_makes_every_scaler_back_off(ranks, name, unscale):
    ranks(2).run(overflow_with_scaler, name, unscale)


def overflow_with_named_scaler(comm, name):
    """On another thread the scaler is not on the stack, so only the argument can lead to it."""
    params, scaler = new_params(), torch.amp.GradScaler("cpu", 1024)
    optimizer = new_optimizer(name, params, comm, scaler=scaler)
    step = optimizer.step
    with ThreadPoolExecutor(1) as thread:
        optimizer.step = lambda: thread.submit(step).result()
        for number in range(1, 15):
            overflow = number in (2, 12) and comm.rank == 1
            scaled_step(scaler, optimizer, params, comm, number, overflow=overflow)
    assert scaler.get_scale() == 1024 / 4


@each_optimizer
def test_the_scaler_can_be_named(ranks, name):
    ranks(2).run(overflow_with_named_scaler, name)


def overflow_alone(comm):
    params = new_params()
    optimizer = new_optimizer("ZeroOneAdam", params, comm, weight_decay=0.1)
    scaler = torch.amp.GradScaler("cpu", 1024, growth_interval=18)
    for step in range(1, STEPS + 1):
        before, overflow = snapshot(params), step in (13, 15) and comm.rank == 1
        scaled_step(scaler, optimizer, params, comm, step, overflow=overflow)
        assert torch.equal(snapshot(params), before) == overflow
        if step >= 16:
            assert scaler.get_scale() == 256
    assert snapshot(params).isfinite().all()
    assert equal_on_all_ranks(comm, params)


def test_an_overflow_in_a_local_step_skips_on_that_rank_alone(ranks):
    ranks(2).run(overflow_alone)
