"""Splits a tiny Llama among the ranks with transformers, trains it a little, and generates."""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, LlamaConfig, set_seed
from transformers.distributed import DistributedConfig

output, rank = sys.argv[1], os.environ["RANK"]
set_seed(0)
config = LlamaConfig(
    vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4
)
# transformers splits a model as it loads it.
AutoModelForCausalLM.from_config(config).save_pretrained(f"{output}/model{rank}")
model = AutoModelForCausalLM.from_pretrained(
    f"{output}/model{rank}", distributed_config=DistributedConfig(tp_plan="auto")
)

optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
losses = []
model.train()
for batch in torch.randint(64, (4, 2, 12)).to(model.device):
    loss = model(input_ids=batch, labels=batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.detach())

model.eval()
tokens = model.generate(batch, max_new_tokens=8, do_sample=False)
weights = {
    name: weight.full_tensor() if isinstance(weight, DTensor) else weight
    for name, weight in model.state_dict().items()
}
result = {"losses": torch.stack(losses), "weights": weights, "tokens": tokens}
torch.save(result, f"{output}/rank{rank}.pt")
dist.destroy_process_group()
