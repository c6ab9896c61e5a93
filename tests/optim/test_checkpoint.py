"""The state on its way through torch.distributed.checkpoint."""

import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from tests.optim.test_state import dump, load
from tests.optim.training import (
    SCHEDULES,
    STEPS,
    equal_on_all_ranks,
    in_world,
    new_optimizer,
    new_params,
    snapshot,
    train,
)

WAYS = {
    "own": None,
    "named": StateDictOptions(),
    "full": StateDictOptions(full_state_dict=True),
    "flat": StateDictOptions(flatten_optimizer_state_dict=True, cpu_offload=True),
}
# ZeroOneAdam is then between two sync steps.
SAVED_AT = 14


class Run:
    def __init__(self, comm, name, way, seed=0):
        self.comm, self.options = comm, WAYS[way]
        self.model = nn.ParameterList(new_params(seed, shapes=[(3,), (30, 21)]))
        self.model.extend(map(nn.Parameter, new_params(seed, torch.bfloat16, [(21,)])))
        self.model[0].requires_grad_(False)
        self.optimizer = new_optimizer(name, self.model.parameters(), None)

    def train(self, first, last):
        train(self.optimizer, [*self.model][1:], self.comm, range(first, last + 1))
        self.optimizer.zero_grad()
        return snapshot(self.model)

    def state_dict(self):
        if self.options is None:
            return {"model": self.model.state_dict(), "optim": self.optimizer.state_dict()}
        model, optim = get_state_dict(self.model, self.optimizer, options=self.options)
        return {"model": model, "optim": optim}

    def load_state_dict(self, state):
        if self.options is None:
            self.optimizer.load_state_dict(state["optim"])
        else:
            states = {"model_state_dict": state["model"], "optim_state_dict": state["optim"]}
            set_state_dict(self.model, self.optimizer, **states, options=self.options)


def resume(comm, way, folder):
    for name in SCHEDULES:
        expected = Run(comm, name, way).train(1, STEPS)
        saver, done = Run(comm, name, way), 0
        for step in (0, SAVED_AT):
            saver.train(done + 1, done := step)
            dcp.save({"run": saver}, checkpoint_id=folder / f"{name}-{step}")
            resumed = Run(comm, name, way, seed=1)
            with warnings.catch_warnings():
                warnings.filterwarnings("error", ".*errors were reset")
                dcp.load({"run": resumed}, checkpoint_id=folder / f"{name}-{step}")
            assert torch.equal(resumed.train(step + 1, STEPS), expected), (name, step)
        assert torch.equal(saver.train(SAVED_AT + 1, STEPS), expected)


def resume_resized(comm, way, folder):
    for name in SCHEDULES:
        run = Run(comm, name, way, seed=1)
        with pytest.warns(UserWarning, match="errors were reset"):
            dcp.load({"run": run}, checkpoint_id=folder / f"{name}-{SAVED_AT}")
        assert run.train(SAVED_AT + 1, STEPS).isfinite().all()
        assert run.optimizer.state[run.model[1]]["step"] == STEPS
        assert equal_on_all_ranks(comm, run.model)


@pytest.mark.parametrize(("way", "other_size"), [("own", 1), ("named", 3), ("flat", 1)])
def test_resuming_bit_for_bit_and_on_another_number_of_ranks(ranks, way, other_size, tmp_path):
    ranks(2).run(in_world, resume, "mixcomm", way, tmp_path)
    ranks(other_size).run(in_world, resume_resized, "mixcomm", way, tmp_path)


def resume_from_full_state(comm):
    for name in SCHEDULES:
        saver = Run(comm, name, "full")
        saver.train(1, SAVED_AT)
        own = dump(saver.state_dict())
        dist.broadcast_object_list(from_rank_0 := [own])
        expected = saver.train(SAVED_AT + 1, STEPS)
        run = Run(comm, name, "full", seed=1)
        run.load_state_dict(load(own))
        assert torch.equal(run.train(SAVED_AT + 1, STEPS), expected)
        with pytest.warns(UserWarning, match="errors were reset"):
            run.load_state_dict(load(from_rank_0[0]))
        assert (run.train(SAVED_AT + 1, STEPS) - expected).abs().max() < 0.2
        assert equal_on_all_ranks(comm, run.model)


def test_a_full_state_dict(ranks):
    ranks(2).run(in_world, resume_from_full_state, "mixcomm")


def take_over(comm, folder):
    run = Run(comm, "OneBitAdam", "named")
    ours, run.optimizer = run.optimizer, torch.optim.AdamW(run.model.parameters())
    run.train(1, 8)
    dcp.save({"run": run}, checkpoint_id=folder)
    run.optimizer = torch.optim.AdamW(run.model.parameters())
    dcp.load({"run": run}, checkpoint_id=folder)
    ours.load_state_dict(run.optimizer.state_dict())
    run.optimizer = ours
    run.train(9, 10)
    assert [ours.state[run.model[1]][count] for count in ("step", "variance_step")] == [10, 8]
    assert equal_on_all_ranks(comm, run.model)


def test_taking_over_from_adams_checkpoint(ranks, tmp_path):
    ranks(2).run(in_world, take_over, "mixcomm", tmp_path)
