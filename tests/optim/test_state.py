"""Saving and resuming."""

import copy
import io
import warnings
from pathlib import Path

import pytest
import torch

from tests.optim.training import (
    FREEZE,
    STEPS,
    each_optimizer,
    equal_on_all_ranks,
    new_optimizer,
    new_params,
    set_gradients,
    snapshot,
    train,
)

# Each optimizer's state on both ranks after 14 steps, with the weights then and after step 20.
SAMPLES = {version: Path(__file__).with_name(f"state-v{version}.pt") for version in (1, 2)}


def dump(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def load(data):
    return torch.load(io.BytesIO(data), weights_only=True)


def resume_from_every_step(comm, name, dtype):
    def start(weights):
        params = [w.detach().clone().requires_grad_() for w in weights]
        groups = [{"params": params[:1], "weight_decay": 0.1}, {"params": params[1:]}]
        optimizer = new_optimizer(name, groups, comm)
        return params, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)

    def advance(params, optimizer, scheduler, step):
        set_gradients(params, comm, step)
        params[0].grad[step + 5 :] = 0  # A row joins at every step.
        optimizer.step()
        scheduler.step()

    unbroken, saved = start(new_params(dtype=dtype)), []
    for step in range(1, STEPS):
        saved.append(dump([unbroken[0], unbroken[1].state_dict(), unbroken[2].state_dict()]))
        advance(*unbroken, step)
    for done, data in enumerate(saved):
        weights, optimizer_state, scheduler_state = load(data)
        params, optimizer, scheduler = start(weights)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            optimizer.load_state_dict(optimizer_state)
        scheduler.load_state_dict(scheduler_state)
        for step in range(done + 1, STEPS):
            advance(params, optimizer, scheduler, step)
        assert torch.equal(snapshot(params), snapshot(unbroken[0])), done


@each_optimizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_resuming_equals_an_unbroken_run(ranks, name, dtype):
    ranks(2).run(resume_from_every_step, name, dtype)


def save_after(comm, name, steps):
    params = new_params()
    optimizer = new_optimizer(name, params, comm)
    train(optimizer, params, comm, range(1, steps + 1))
    return dump([params, optimizer.state_dict()])


def resume_from_rank_0(comm, name, data):
    params, state = load(data)
    optimizer = new_optimizer(name, params, comm)
    with pytest.warns(UserWarning, match="errors were reset"):
        optimizer.load_state_dict(state)
    assert torch.equal(optimizer.state[params[0]]["variance"], state["state"][0]["variance"])
    train(optimizer, params, comm, range(15, STEPS + 1))
    assert optimizer.state[params[0]]["step"] == STEPS
    assert 0 < (snapshot(params) - snapshot(load(data)[0])).abs().max() < 0.5
    assert equal_on_all_ranks(comm, params)


@each_optimizer
@pytest.mark.parametrize("size", [1, 2, 3])
def test_rank_0s_state_resumes_anywhere_with_a_notice(ranks, name, size):
    ranks(size).run(resume_from_rank_0, name, ranks(2).run(save_after, name, 14)[0])


def resume_sample(comm, name, version):
    sample = torch.load(SAMPLES[version], weights_only=True)[name][comm.rank]
    params = sample["weights"]
    optimizer = new_optimizer(name, params, comm)
    optimizer.load_state_dict(sample["state"])
    train(optimizer, params, comm, range(15, STEPS + 1))
    torch.testing.assert_close(params, sample["final"])


@each_optimizer
@pytest.mark.parametrize("version", SAMPLES)
def test_every_version_still_resumes(ranks, name, version):
    ranks(2).run(resume_sample, name, version)


def resume_after_a_look(comm):
    params = new_params()
    params[0].requires_grad_(False)
    optimizer = new_optimizer("OneBitAdam", params, comm)
    train(optimizer, params[1:], comm, [1])
    assert comm.rank or optimizer.state[params[0]] == {}
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.state[params[1]]["step"] == 1


def test_looking_at_a_frozen_parameter_does_not_spoil_the_state(ranks):
    ranks(2).run(resume_after_a_look)


def step_on_mean(adam, params, comm, steps):
    for step in steps:
        set_gradients(params, comm, step)
        for param in params:
            comm.all_reduce(param.grad, op="avg")
        adam.step()


def take_over(comm, name, kind, options):
    theirs = new_params()
    adam = kind(theirs, lr=0.02, betas=(0.8, 0.99), **options)
    step_on_mean(adam, theirs, comm, range(1, 4))
    weights, state = load(dump([theirs, adam.state_dict()]))
    # ZeroOneAdam's next exact step is the fourth, and LAMB keeps Adam's steps only when frozen.
    frozen = {"freeze_step": 3} if name == "OneBitLamb" else {}
    optimizer = new_optimizer(name, weights, comm, **frozen)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        optimizer.load_state_dict(state)
    before = snapshot(weights)
    step_on_mean(adam, theirs, comm, [4])
    train(optimizer, weights, comm, [4])
    moves = [snapshot(each) - before for each in (weights, theirs)]
    if name == "OneBitAdam":
        torch.testing.assert_close(*moves, rtol=0, atol=1e-6)
    assert torch.cosine_similarity(*moves, dim=0) > 0.7
    assert 0.7 < moves[0].norm() / moves[1].norm() < 1.3
    train(optimizer, weights, comm, range(5, STEPS + 1))
    assert optimizer.state[weights[0]]["step"] == STEPS
    assert optimizer.state[weights[0]]["variance_step"] <= FREEZE
    assert equal_on_all_ranks(comm, weights)


@each_optimizer
@pytest.mark.parametrize(
    ("kind", "options"), [(torch.optim.AdamW, {"weight_decay": 0.1}), (torch.optim.Adam, {})]
)
def test_taking_over_from_adam(ranks, name, kind, options):
    ranks(2).run(take_over, name, kind, options)


def refuse_states(comm):
    params, state = load(save_after(comm, "OneBitAdam", 8))
    optimizer = new_optimizer("OneBitAdam", params, comm)
    optimizer.load_state_dict(state)
    before = dump(optimizer.state_dict())
    other_shape = copy.deepcopy(state)
    other_shape["state"][1]["momentum"] = torch.zeros(1)
    for bad, reason in [
        (torch.optim.RAdam(params).state_dict(), "not the state of a mixcomm optimizer"),
        (torch.optim.Adam(params, weight_decay=0.1).state_dict(), "adds its weight decay"),
        (torch.optim.AdamW(params, amsgrad=True).state_dict(), "amsgrad"),
        (torch.optim.AdamW(params, maximize=True).state_dict(), "maximize"),
        (state | {"version": 3}, "version 3.*upgrade"),
        (load(save_after(comm, "OneBitLamb", 1))[1], "OneBitLamb, not OneBitAdam"),
        (state | {"param_groups": state["param_groups"] * 2}, r"groups of \[4, 4\]"),
        (other_shape, r"parameter 1 has shape \(21,\)"),
        ([state, load(save_after(comm, "OneBitAdam", 7))[1]][comm.rank], "different steps"),
    ]:
        with pytest.raises(ValueError, match=reason):
            optimizer.load_state_dict(bad)
        assert dump(optimizer.state_dict()) == before
    with pytest.raises(TypeError, match="state_dict"):
        copy.deepcopy(optimizer)


def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(ranks):
    ranks(2).run(refuse_states)
