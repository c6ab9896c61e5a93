"""Small parameters, made-up gradients, and schedules that pass every stage in a few steps."""

import warnings

import pytest
import torch

from mixcomm import optim
from tests.torch_front.worlds import in_new_world

FREEZE = 6
STEPS = 20
SCHEDULES = {
    "OneBitAdam": {"freeze_step": FREEZE},
    "OneBitLamb": {"freeze_step": FREEZE},
    # Steps 3 and 5 compress gradients. Later the ranks meet at steps 7, 8, 10, 12, 16, 20, ...
    "ZeroOneAdam": {
        "var_freeze_step": FREEZE,
        "var_update_scaler": 2,
        "local_step_scaler": 2,
        "local_step_clipper": 4,
    },
}
LOCAL_STEPS = {9} | {step for step in range(11, 1000) if step % 4}
SHAPES = [(30, 21), (21,), (), (4, 5, 6)]

each_optimizer = pytest.mark.parametrize("name", SCHEDULES)


def new_optimizer(name, params, comm, **options):
    return getattr(optim, name)(params, comm=comm, **{"lr": 0.01} | SCHEDULES[name] | options)


def new_params(seed=0, dtype=torch.float32, shapes=SHAPES, device="cpu"):
    random = torch.Generator().manual_seed(seed)
    return [
        torch.randn(shape, generator=random).to(device, dtype).requires_grad_() for shape in shapes
    ]


def set_gradients(params, comm, step):
    """Each rank's own, with tensors of very different sizes."""
    random = torch.Generator().manual_seed(1000 * step + comm.rank)
    for index, p in enumerate(params):
        p.grad = ((torch.randn(p.shape, generator=random) + 0.3) / 10**index).to(p)


def train(optimizer, params, comm, steps):
    for step in steps:
        set_gradients(params, comm, step)
        optimizer.step()


def in_world(comm, function, backend, *args):
    """Call `function(comm, *args)` with a default group of torch's."""
    with warnings.catch_warnings():
        in_new_world(comm, lambda _: function(comm, *args), backend=backend)


def is_local(name, step):
    return name == "ZeroOneAdam" and step in LOCAL_STEPS


def snapshot(params):
    return torch.cat([p.detach().flatten().double() for p in params])


def equal_on_all_ranks(comm, params):
    mine = snapshot(params)
    everyone = mine.new_empty(comm.size, len(mine))
    comm.all_gather(everyone, mine)
    return bool((everyone == mine).all())
