"""A new rank must go on with the members' bits, whatever their state is like."""

import os
import time

import pytest
import torch
from torch import nn

from mixcomm.elastic import DataParallel
from tests.elastic.training import mark

OPTIMIZERS = {
    "fused on channels_last": (torch.float32, lambda params: torch.optim.AdamW(params, fused=True)),
    "with state in another dtype": (torch.float64, torch.optim.NAdam),
    "in bfloat16": (torch.bfloat16, torch.optim.NAdam),
}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 4, 2), nn.Conv2d(4, 2, 2)
        self.register_buffer("late", None)
        self.register_buffer("growing", torch.zeros(1))
        self.register_buffer("expanded", torch.rand(1).expand(3))
        self.register_buffer("cache", torch.zeros(1), persistent=False)
        self.register_buffer("dropped", torch.zeros(2))

    def forward(self, x):
        self.late = x.mean()
        self.growing = torch.cat([self.growing, self.late.view(1)])
        self.cache = torch.zeros(1 + os.getpid() % 5)
        if not hasattr(self, "late_cache"):
            self.register_buffer("late_cache", torch.zeros(3), persistent=False)
        return self.second(self.first(x)).square().mean()


def train_until_three_have_joined(kind):
    dtype, new_optimizer = OPTIMIZERS[kind]
    torch.manual_seed(os.getpid())
    model = Model().to(memory_format=torch.channels_last)
    for module in model.children():
        module.to(dtype)
    optimizer, average = new_optimizer(model.first.parameters()), torch.zeros(2, dtype=dtype)
    with DataParallel(model, optimizer, state={"ema": {"nested": {"bias": average}}}) as job:
        while sum(len(entry["ranks"]) == 3 for entry in job.history) == 0:
            model(torch.rand(1, 3, 4, 4, dtype=dtype)).backward()
            job.step()
            average.lerp_(model.second.bias.detach(), 0.1)
            if job.steps == 3:
                model.dropped = None
                optimizer.add_param_group({"params": list(model.second.parameters())})
            mark(f"{job.steps > 4 and job.size} ranks")
            time.sleep(0.005)
    return [x.tolist() for x in (*model.state_dict().values(), average)]


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_unusual_optimizers_buffers_and_state(processes, kind):
    ranks = []
    for size in 1, 2, 3:
        ranks.append(processes.start(train_until_three_have_joined, kind))
        processes.wait_for(f"{size} ranks")
    first, *others = (rank.result() for rank in ranks)
    assert others == [first, first]
