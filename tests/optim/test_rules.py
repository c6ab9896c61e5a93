"""Each optimizer follows its rule step by step, and sends as little as it should."""

from unittest import mock

import pytest
import torch

from mixcomm.compress import CompressedAllReduce
from mixcomm.optim import OneBitAdam
from tests.optim.reference import REFERENCES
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

UNUSUAL = {
    "bias_correction": False,
    "eps_inside_sqrt": True,
    "eps": 1e-4,
    "betas": (0.8, 0.9),
    "max_grad_norm": 26.0,
}
UNUSUAL_LAMB = {
    "min_coeff": 1.0,
    "max_coeff": 2.0,
    "coeff_beta": 0.5,
    "factor_min": 0.9,
    "factor_max": 1.2,
    "factor_threshold": 0.02,
}


def follow_reference(comm, name, options, device="cpu", steps=STEPS):
    params, calls = new_params(seed=comm.rank, device=device), []
    sizes = [p.numel() for p in params]

    class Recording(CompressedAllReduce):
        def __call__(self, x):
            sent = x.clone()
            super().__call__(x)
            calls.append((sent, x.clone()))

    def compress(tensors):
        if comm.size == 1:
            return tensors
        sent, received = (x[: sum(sizes)].double() for x in calls.pop())
        expected = torch.cat([t.flatten() for t in tensors])
        torch.testing.assert_close(sent, expected, rtol=1e-4, atol=1e-5)
        return [part.view_as(t) for part, t in zip(received.split(sizes), tensors, strict=True)]

    params[1].detach().zero_()  # As a bias starts.
    groups = [{"params": params[:2], "weight_decay": 0.1}, {"params": params[2:], "lr": 0.003}]
    with mock.patch("mixcomm.optim._set_up.CompressedAllReduce", Recording):
        optimizer = new_optimizer(name, groups, comm, **options)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
        reference = REFERENCES[name](comm, optimizer, compress)
        for step in range(1, steps + 1):
            train(optimizer, params, comm, [step])
            reference.step([p.grad for p in params])
            scheduler.step()
            assert not calls, "one call serves all groups"
            expected = snapshot([t.W for t in reference.tensors])
            torch.testing.assert_close(snapshot(params), expected, rtol=1e-6, atol=1e-6)
            assert equal_on_all_ranks(comm, params) == (comm.size == 1 or not is_local(name, step))


@each_optimizer
@pytest.mark.parametrize(("size", "unusual"), [(1, False), (2, False), (2, True), (3, False)])
def test_every_step_follows_the_reference(ranks, name, size, unusual):
    options = UNUSUAL | (UNUSUAL_LAMB if name == "OneBitLamb" else {}) if unusual else {}
    ranks(size).run(follow_reference, name, options)


def compare_with_adamw(comm):
    ours, theirs = new_params(), new_params()
    groups = [{"params": ours[:1], "non_freeze": True}, {"params": ours[1:2]}]
    optimizer = OneBitAdam(groups, 0.01, comm, freeze_step=FREEZE, weight_decay=0.1)
    adamw = torch.optim.AdamW(theirs, 0.01, weight_decay=0.1)
    for step in range(1, STEPS + 1):
        set_gradients(ours, comm, step)
        if step == 10:
            optimizer.add_param_group({"params": ours[2:]})
        for mine, other in zip(ours if step >= 10 else ours[:2], theirs, strict=False):
            other.grad = mine.grad.clone()
            comm.all_reduce(other.grad, op="avg")
        optimizer.step()
        adamw.step()
        exact = [torch.allclose(a, b, atol=1e-6) for a, b in zip(ours, theirs, strict=True)]
        assert exact == [True, step <= FREEZE, *[step < 10 + FREEZE] * 2]


def test_warm_up_is_adamw_also_in_a_late_group_and_for_ever_with_non_freeze(ranks):
    ranks(2).run(compare_with_adamw)


def fit(comm, name, dtype):
    """Each rank pulls towards a target of its own, so only their average leads to zero."""
    (weights,) = new_params(dtype=dtype, shapes=[(1000,)])
    (offset,) = new_params(seed=1, shapes=[(1000,)])
    target = offset.detach() * (0.2 if comm.rank else -0.2)
    optimizer = new_optimizer(name, [weights], comm, lr=0.1)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=150)

    def closure():
        optimizer.zero_grad()
        loss = (weights - target).square().sum()
        loss.backward()
        return loss

    for _ in range(160):
        expected = closure()
        assert optimizer.step(closure) == expected
        scheduler.step()
    assert weights.dtype == dtype
    assert weights.float().square().mean().sqrt() < 0.1
    assert equal_on_all_ranks(comm, [weights])


@each_optimizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_it_finds_the_minimum_of_the_mean_loss(ranks, name, dtype):
    ranks(2).run(fit, name, dtype)


def take_tiny_steps(comm, name, dtype):
    ends = []
    for kind in (dtype, torch.float32):
        weights = torch.ones(300, dtype=kind, requires_grad=True)
        optimizer = new_optimizer(name, [weights], comm, lr=1e-4)
        for _ in range(60):
            weights.grad = torch.full_like(weights, 1 + comm.rank)
            optimizer.step()
        ends.append(weights.detach())
    assert (ends[0] < 1).all()
    torch.testing.assert_close(
        ends[0].float(), ends[1], rtol=0, atol=max(torch.finfo(dtype).eps / 2, 1e-5)
    )


@each_optimizer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_steps_too_small_for_16_bits_add_up(ranks, name, dtype):
    ranks(2).run(take_tiny_steps, name, dtype)


def synchronize_early(comm):
    params = new_params()
    optimizer = new_optimizer("ZeroOneAdam", params, comm)
    optimizer.synchronize()
    train(optimizer, params, comm, range(1, 15))
    assert not equal_on_all_ranks(comm, params)
    optimizer.synchronize()
    assert equal_on_all_ranks(comm, params)
    train(optimizer, params, comm, range(15, 17))
    assert equal_on_all_ranks(comm, params)


def test_synchronize_ends_a_stretch_of_local_steps(ranks):
    ranks(2).run(synchronize_early)


def step_alone(comm):
    params = new_params()
    optimizer = new_optimizer("ZeroOneAdam", params, comm)
    train(optimizer, params, comm, range(1, 13))
    before = comm.stats()
    train(optimizer, params, comm, range(13, 16))
    assert comm.stats() == before


def test_local_steps_make_no_call(ranks):
    ranks(2).run(step_alone)
