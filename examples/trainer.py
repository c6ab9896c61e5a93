"""What the examples share: their flags, joining the job, and the training loop."""

import argparse
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import mixcomm.torch  # noqa: F401  (registers the backend "mixcomm")

OptionalGroup = dist.ProcessGroup | None
"""The ranks that train together. None is all of them."""


@dataclass
class Job:
    """One rank's part in training a model."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    training_loss: Callable[[], Tensor]
    """The loss on this rank's share of a new batch."""
    validation_loss: Callable[[], Tensor]
    """The loss on this rank's share of data that is never trained on."""
    group: OptionalGroup = None

    def step(self) -> float:
        self.optimizer.zero_grad()
        loss = self.training_loss()
        loss.backward()
        self.optimizer.step()
        return loss.item()

    @torch.no_grad()
    def validate(self) -> float:
        return self.mean_over_ranks(self.validation_loss().item())

    def mean_over_ranks(self, value: float) -> float:
        total = torch.tensor(value, dtype=torch.float64)
        dist.all_reduce(total, group=self.group)
        return total.item() / dist.get_world_size(self.group)


@dataclass
class History:
    """Losses by step, averaged over the ranks. `training` is the mean since the last entry."""

    training: dict[int, float] = field(default_factory=dict)
    validation: dict[int, float] = field(default_factory=dict)


def train(job: Job, steps: int, report_every: int) -> History:
    history = History(validation={0: job.validate()})
    log_on_rank_0(f"step     0  validation {history.validation[0]:.4f}")
    for done in range(0, steps, report_every):
        count, start = min(report_every, steps - done), time.perf_counter()
        total = sum(job.step() for _ in range(count))
        milliseconds = 1e3 * (time.perf_counter() - start) / count
        step = done + count
        history.training[step] = job.mean_over_ranks(total / count)
        history.validation[step] = job.validate()
        log_on_rank_0(
            f"step {step:5}  validation {history.validation[step]:.4f}  "
            f"training {history.training[step]:.4f}  {milliseconds:.1f} ms a step"
        )
    return history


def main(args: argparse.Namespace, prepare: Callable[[argparse.Namespace], Job]) -> History:
    if "RANK" in os.environ:
        dist.init_process_group(args.backend)
    else:
        dist.init_process_group(args.backend, store=dist.HashStore(), rank=0, world_size=1)
    history = train(prepare(args), args.steps, args.report_every)
    dist.destroy_process_group()
    return history


def new_parser(description: str | None, *, batch: int, lr: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--backend", choices=["mixcomm", "gloo"], default="mixcomm", help="who communicates")
    add("--steps", type=positive, default=500, help="optimizer steps")
    add("--report-every", type=positive, default=100, help="steps between validations")
    add("--batch", type=positive, default=batch, help="samples a step on each rank")
    add("--lr", type=float, default=lr, help="learning rate")
    add("--seed", type=int, default=0, help="fixes the first weights and the batches")
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not 1 or more")
    return int(text)


def local_part(batch: Tensor, group: OptionalGroup) -> Tensor:
    """This rank's rows of a batch that all ranks drew alike."""
    return batch.tensor_split(dist.get_world_size(group))[dist.get_rank(group)]


class AllToAll(torch.autograd.Function):
    """Sends `sent[r]` rows to rank r and gets `received[r]` from it. Gradients go back that way."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, sent: list[int], received: list[int], group: OptionalGroup
    ) -> Tensor:
        ctx.backward_args = received, sent, group
        out = x.new_empty(sum(received), *x.shape[1:])
        dist.all_to_all_single(out, x.contiguous(), received, sent, group)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return all_to_all(gradient, *ctx.backward_args), None, None, None


all_to_all = AllToAll.apply


def average_gradients_of_shard(shard: nn.Module, group: OptionalGroup) -> None:
    """A shard's gradients add up over all ranks' losses. Make them the mean, as DDP's are."""
    ranks = dist.get_world_size(group)
    for parameter in shard.parameters():
        parameter.register_hook(lambda gradient: gradient / ranks)


def log_on_rank_0(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)
