"""Trains a small network with DeepSpeed's ZeRO, then goes back to a checkpoint and trains again."""

import argparse

import deepspeed
import torch
from deepspeed.utils import safe_get_full_fp32_param
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("output")
parser.add_argument("--stage", type=int, default=3)
parser.add_argument("--local_rank", type=int)
args = parser.parse_args()

config = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0.1,
    "zero_optimization": {
        "stage": args.stage,
        "reduce_bucket_size": 600,
        "stage3_param_persistence_threshold": 0,
    },
}
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
first, second = torch.randn(engine.world_size, 2, 4, 4, 16)[engine.global_rank]
losses = []


def train(batches):
    for x in batches:
        loss = engine(x.to(engine.device)).square().mean()
        engine.backward(loss)
        engine.step()
        losses.append(loss.detach())
    return {name: safe_get_full_fp32_param(p).clone() for name, p in model.named_parameters()}


train(first)
engine.save_checkpoint(args.output)
weights = train(second)
engine.load_checkpoint(args.output)
resumed = train(second)

result = {"losses": torch.stack(losses), "weights": weights, "resumed": resumed}
torch.save(result, f"{args.output}/rank{engine.global_rank}.pt")
deepspeed.comm.destroy_process_group()
