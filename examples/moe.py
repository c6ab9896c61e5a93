"""Trains a GPT in which every other layer is a mixture of experts, spread over the ranks.

Each token goes to the expert that a router picks, and none is dropped, so the all-to-alls are
uneven and change with every step.
"""

import argparse

import gpt
import torch
import torch.distributed as dist
import trainer
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from trainer import Job, OptionalGroup, all_to_all, positive


class Mixture(nn.Module):
    """Rank r holds the r-th part of the experts. The router is on all ranks."""

    imbalance: Tensor
    """A loss that is 1 if the last batch was spread evenly over the experts."""

    def __init__(self, width: int, experts: int, group: OptionalGroup) -> None:
        super().__init__()
        self.group, self.ranks = group, dist.get_world_size(group)
        if experts % self.ranks:
            raise SystemExit(f"--experts {experts} is not a multiple of the {self.ranks} ranks")
        self.router = nn.Linear(width, experts, bias=False)
        # All are made, so that the first weights do not depend on the number of ranks.
        all_experts = [gpt.feed_forward(width) for _ in range(experts)]
        mine = trainer.local_part(torch.arange(experts), group)
        self.experts = nn.ModuleList(all_experts[index] for index in mine)
        trainer.average_gradients_of_shard(self.experts, group)

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        probabilities = self.router(tokens).softmax(-1)
        weight, choice = probabilities.max(-1)
        counts = choice.bincount(minlength=self.router.out_features)
        self.imbalance = len(counts) * (counts / len(tokens) * probabilities.mean(0)).sum()

        # Both are indexed by the other rank, and then by an expert of the receiver.
        sending = counts.view(self.ranks, -1)
        receiving = torch.empty_like(sending)
        dist.all_to_all_single(receiving, sending, group=self.group)
        sent, received = sending.sum(1).tolist(), receiving.sum(1).tolist()

        order = choice.argsort(stable=True)
        arrived = all_to_all(tokens.index_select(0, order), sent, received, self.group)
        outputs = all_to_all(self.run_experts(arrived, receiving), received, sent, self.group)
        return (weight[:, None] * outputs.index_select(0, order.argsort())).view_as(x)

    def run_experts(self, tokens: Tensor, counts: Tensor) -> Tensor:
        """Run each expert once, on its `counts[rank, expert]` tokens from every rank."""
        parts, stride = list(tokens.split(counts.flatten().tolist())), len(self.experts)
        for index, expert in enumerate(self.experts):
            outputs = expert(torch.cat(parts[index::stride]))
            parts[index::stride] = outputs.split(counts[:, index].tolist())
        return torch.cat(parts)


def prepare(args: argparse.Namespace, group: OptionalGroup = None) -> Job:
    def new_mlp(layer: int) -> nn.Module:
        if layer % 2 == (args.layers - 1) % 2:
            return Mixture(args.width, args.experts, group)
        return gpt.feed_forward(args.width)

    torch.manual_seed(args.seed)
    text, model = gpt.Text(args, group), gpt.GPT(args, new_mlp)
    mixtures = [module for module in model.modules() if isinstance(module, Mixture)]
    sharded = [name for name, _ in model.named_parameters() if ".experts." in name]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, sharded)
    parallel = DistributedDataParallel(model, process_group=group, gradient_as_bucket_view=True)

    def training_loss() -> Tensor:
        loss = parallel(text.next_batch())
        return loss + args.balance * sum(mixture.imbalance for mixture in mixtures)

    optimizer = torch.optim.AdamW(model.parameters(), args.lr, fused=True)
    return Job(model, optimizer, training_loss, lambda: model(text.validation), group)


def new_parser() -> argparse.ArgumentParser:
    parser = gpt.text_parser(__doc__)
    add = parser.add_argument
    add("--experts", type=positive, default=8, help="experts of a layer, on all ranks together")
    add("--balance", type=float, default=0.01, help="weight of the loss that evens out their load")
    return parser


if __name__ == "__main__":
    trainer.main(new_parser().parse_args(), prepare)
