"""Trains a DLRM, a recommender, on synthetic clicks.

Each rank holds some of the embedding tables and looks them up for everyone's samples. An
all-to-all then gives each rank all embeddings of its own samples, for MLPs that are under DDP.
"""

import argparse
from itertools import pairwise

import torch
import torch.distributed as dist
import trainer
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from trainer import Job, OptionalGroup, all_to_all, local_part, positive

NUMBERS = 13
"""The numeric features of a sample, beside one category for each table."""
VALIDATION_SAMPLES = 4096


class Clicks:
    """A hidden rule gives each number and each category a say in whether there is a click."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.random = torch.Generator().manual_seed(args.seed)
        self.of_number = torch.randn(NUMBERS, generator=self.random) / NUMBERS**0.5
        self.of_category = torch.randn(args.tables, args.rows, generator=self.random) / 2

    def draw(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        tables, rows = self.of_category.shape
        numbers = torch.randn(count, NUMBERS, generator=self.random)
        # As in real logs, a few categories are common and most are rare.
        categories = (rows ** torch.rand(tables, count, generator=self.random)).long() - 1
        logits = numbers @ self.of_number + self.of_category.gather(1, categories).sum(0)
        return numbers, categories, torch.bernoulli(logits.sigmoid(), generator=self.random)


class ShardedEmbeddings(nn.Module):
    """Rank r holds the r-th part of the tables, end to end in one Embedding."""

    def __init__(self, tables: int, rows: int, width: int, group: OptionalGroup) -> None:
        super().__init__()
        self.group, ranks = group, dist.get_world_size(group)
        if tables < ranks:
            raise SystemExit(f"--tables {tables} leaves some of the {ranks} ranks without one")
        self.tables_by_rank = [len(part) for part in torch.arange(tables).tensor_split(ranks)]
        # A seed for each table, so that its first weights do not depend on who holds it.
        seeds = local_part(torch.randint(2**31, (tables,)), group).tolist()
        generators = (torch.Generator().manual_seed(seed) for seed in seeds)
        weights = torch.cat([torch.randn(rows, width, generator=each) for each in generators])
        self.rows = nn.Embedding.from_pretrained(weights / width, freeze=False, sparse=True)
        self.offsets = rows * torch.arange(len(seeds))
        trainer.average_gradients_of_shard(self, group)

    def forward(self, categories: Tensor) -> Tensor:
        """From [table, everyone's sample] to [this rank's sample, table, feature]."""
        found = self.rows(local_part(categories, self.group).T + self.offsets)
        samples = [len(part) for part in found.tensor_split(len(self.tables_by_rank))]
        mine = samples[dist.get_rank(self.group)]
        sent = [count * len(self.offsets) for count in samples]
        received = [mine * tables for tables in self.tables_by_rank]
        arrived = all_to_all(found.flatten(0, 1), sent, received, self.group)
        return torch.cat([part.unflatten(0, (mine, -1)) for part in arrived.split(received)], 1)


def mlp(*widths: int) -> nn.Sequential:
    layers = (layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU()))
    return nn.Sequential(*layers)


class Predictor(nn.Module):
    def __init__(self, tables: int, width: int) -> None:
        super().__init__()
        vectors = tables + 1
        self.pairs = torch.ones(vectors, vectors).tril(-1).flatten().nonzero().squeeze(1)
        self.bottom = mlp(NUMBERS, 512, 256, 64, width)
        self.top = mlp(width + len(self.pairs), 512, 256).append(nn.Linear(256, 1))

    def forward(self, numbers: Tensor, embeddings: Tensor) -> Tensor:
        """The logit of a click, from the dot products of all pairs of a sample's vectors."""
        encoded = self.bottom(numbers)
        vectors = torch.cat([encoded[:, None], embeddings], 1)
        products = (vectors @ vectors.mT).flatten(1).index_select(1, self.pairs)
        return self.top(torch.cat([encoded, products], 1)).squeeze(1)


def prepare(args: argparse.Namespace, group: OptionalGroup = None) -> Job:
    torch.sparse.check_sparse_tensor_invariants.disable()  # The default; unsaid, Adagrad warns.
    torch.manual_seed(args.seed)
    clicks, total_batch = Clicks(args), args.batch * dist.get_world_size(group)
    held_out = clicks.draw(VALIDATION_SAMPLES)
    embeddings = ShardedEmbeddings(args.tables, args.rows, args.width, group)
    predictor = Predictor(args.tables, args.width)
    parallel = DistributedDataParallel(predictor, process_group=group, gradient_as_bucket_view=True)

    def loss(predict: nn.Module, numbers: Tensor, categories: Tensor, clicked: Tensor) -> Tensor:
        logits = predict(local_part(numbers, group), embeddings(categories))
        return functional.binary_cross_entropy_with_logits(logits, local_part(clicked, group))

    tables = {"params": embeddings.parameters(), "lr": args.table_lr}
    return Job(
        nn.ModuleList([embeddings, predictor]),
        torch.optim.Adagrad([tables, {"params": predictor.parameters()}], args.lr),
        training_loss=lambda: loss(parallel, *clicks.draw(total_batch)),
        validation_loss=lambda: loss(predictor, *held_out),
        group=group,
    )


def new_parser() -> argparse.ArgumentParser:
    """The default shape is the reference DLRM's for Criteo's Kaggle data, with even tables."""
    parser = trainer.new_parser(__doc__, batch=128, lr=0.003)
    add = parser.add_argument
    add("--table-lr", type=float, default=0.1, help="learning rate of the embeddings")
    add("--tables", type=positive, default=26, help="embedding tables, on all ranks together")
    add("--rows", type=positive, default=100_000, help="categories of a table")
    add("--width", type=positive, default=16, help="features of an embedding")
    return parser


if __name__ == "__main__":
    trainer.main(new_parser().parse_args(), prepare)
