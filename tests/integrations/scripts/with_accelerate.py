"""Trains a small network in a loop of its own, with Accelerate."""

import sys

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader

output = sys.argv[1]
accelerator = Accelerator(gradient_accumulation_steps=2)
set_seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = DataLoader(torch.randn(30, 16), batch_size=4, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

losses = []
for x in loader:
    with accelerator.accumulate(model):
        each = model(x).square().mean(1)
        accelerator.backward(each.mean())
        optimizer.step()
        optimizer.zero_grad()
    losses.append(accelerator.gather_for_metrics(each.detach()))

result = {"losses": torch.cat(losses), "weights": accelerator.get_state_dict(model)}
torch.save(result, f"{output}/rank{accelerator.process_index}.pt")
accelerator.end_training()
