"""Accelerate's wrappers, with accumulation, clipping, a scaler and its own checkpoint."""

import pytest
import torch
from accelerate import Accelerator
from common import counts, gradients_are_local, is_equal_on_all_ranks, overflow_once
from torch import nn

from mixcomm.optim import OneBitAdam

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
# On a CPU, Accelerate makes no scaler by itself.
accelerator.scaler = torch.amp.GradScaler("cpu", 1024)
data = torch.Generator().manual_seed(accelerator.process_index)


def prepare():
    accelerator.free_memory()
    torch.manual_seed(0)
    model = nn.Linear(8, 4)
    optimizer = OneBitAdam(model.parameters(), lr=0.05, freeze_step=10)
    return accelerator.prepare(model, optimizer)


def train(model, optimizer, passes):
    skipped = 0
    for _ in range(passes):
        with accelerator.accumulate(model):
            x = torch.randn(16, 8, generator=data)
            loss = (model(x) - x[:, :4]).square().mean()
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.scaler.unscale_(optimizer.optimizer)
                accelerator.clip_grad_norm_(model.parameters(), 1)
                assert gradients_are_local(model)
            optimizer.step()
            skipped += accelerator.sync_gradients and optimizer.step_was_skipped
            optimizer.zero_grad()
    assert is_equal_on_all_ranks(model.parameters())
    return loss, skipped


model, optimizer = prepare()
overflow_once(model.module.bias, at=25)
assert train(model, optimizer, 40)[1] == 1
assert accelerator.scaler.get_scale() == 512
accelerator.save_state("saved")
accelerator.wait_for_everyone()

model, optimizer = prepare()
with pytest.warns(UserWarning, match="errors were reset"):
    accelerator.load_state("saved")
assert counts(optimizer) == (19, 10)
assert train(model, optimizer, 200)[0] < 0.05
accelerator.end_training()
