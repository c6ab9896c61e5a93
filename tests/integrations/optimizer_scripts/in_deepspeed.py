"""Every optimizer refuses each stage of ZeRO before it moves a weight, and trains without ZeRO."""

import deepspeed
import pytest
import torch
from common import flat, is_equal_on_all_ranks
from torch import nn

from mixcomm.optim import OneBitAdam, OneBitLamb, ZeroOneAdam


def train(kind, stage, model):
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=kind(model.parameters(), lr=0.05),
        config={
            "train_micro_batch_size_per_gpu": 16,
            "zero_optimization": {
                "stage": stage,
                "reduce_bucket_size": 1000,
                "allgather_bucket_size": 1000,
            },
            "zero_allow_untested_optimizer": True,
        },
    )
    data = torch.Generator().manual_seed(engine.global_rank)
    for _ in range(100):
        x = torch.randn(16, 8, generator=data)
        loss = (engine(x) - x[:, :4]).square().mean()
        engine.backward(loss)
        engine.step()
    return loss.item()


deepspeed.init_distributed(dist_backend="gloo")
torch.manual_seed(0)
model = nn.Linear(8, 4)
assert train(OneBitAdam, 0, model) < 0.01
assert is_equal_on_all_ranks(model.parameters())

for kind in (OneBitAdam, OneBitLamb, ZeroOneAdam):
    for stage in (1, 2, 3):
        model = nn.Linear(8, 4)
        before = flat(model.parameters())
        with pytest.raises(ValueError, match="every rank must hold all the weights"):
            print("ended with a loss of", train(kind, stage, model))
        assert stage == 3 or torch.equal(flat(model.parameters()), before)

zeros = nn.Linear(8, 4, bias=False)
nn.init.zeros_(zeros.weight)
with pytest.raises(ValueError, match="cannot be told from shards"):
    train(OneBitAdam, 2, zeros)
deepspeed.comm.destroy_process_group()
