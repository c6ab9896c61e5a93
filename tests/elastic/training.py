"""A small job, and the same training in one process to compare it with."""

import os
import signal
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

from mixcomm.elastic import DataParallel, Sampler

SAMPLES, BATCH = 50, 4


@dataclass
class Run:
    founders: int = 3
    steps: int = 12
    """After the job has taken in `joins` processes."""
    joins: int = 0
    micro_batches: int = 1
    max_norm: float | None = None
    width: int = 8
    options: dict = field(default_factory=dict)
    faults: dict = field(default_factory=dict)
    """For (step, founder's rank), what that process does before its `step`."""


def die(_job=None):
    os.kill(os.getpid(), signal.SIGKILL)


def mark(name):
    Path(os.environ["TEST_FOLDER"], name).touch()


class Training:
    def __init__(self, run, seed):
        torch.manual_seed(0)
        self.run, self.data = run, torch.randn(SAMPLES, 5)
        torch.manual_seed(seed)
        self.model = nn.Sequential(
            nn.Linear(5, run.width), nn.BatchNorm1d(run.width), nn.Tanh(), nn.Linear(run.width, 1)
        )
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(
            self.optimizer, range(0, 999, 3), 0.99
        )
        self.sampler = Sampler(SAMPLES, BATCH * run.micro_batches)
        self.counts = {"before": 0, "after": 0}

    def join(self):
        state = {"scheduler": self.scheduler, "counts": self.counts}
        return DataParallel(
            self.model, self.optimizer, state=state, sampler=self.sampler, **self.run.options
        )

    def backward(self, indices):
        for part in self.data[indices].split(BATCH):
            (self.model(part) - part[:, :1]).square().mean().backward()

    def state(self):
        values = {name: x.tolist() for name, x in self.model.state_dict().items()}
        return values | {"lr": self.optimizer.param_groups[0]["lr"]}


def train(run, seed=None):
    me = int(os.environ["RANK"]) if os.environ["WORLD_SIZE"] != "1" else None
    training = Training(run, seed=0 if 0 in (me, seed) else os.getpid())
    with training.join() as job:
        while job.steps < _last_step(run, job):
            training.counts["before"] += 1
            training.backward(training.sampler.indices())
            run.faults.get((job.steps, me), lambda _: None)(job)
            job.step(max_norm=run.max_norm)
            training.scheduler.step()
            training.counts["after"] += 1
            time.sleep(0.005 * bool(run.joins))
    assert training.counts == {"before": job.steps, "after": job.steps}
    return {"state": training.state(), "history": job.history, "steps": job.steps}


def _last_step(run, job):
    if not run.joins:
        return run.steps
    newcomers = set()
    for entry in job.history:
        newcomers |= {rank for rank in entry["world_ranks"] if rank >= run.founders}
        if len(newcomers) >= run.joins:
            return entry["step"] + run.steps
    return float("inf")


def replay(run, history, steps):
    """One host sums in the order of the ranks. The number of threads affects the bits too."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return _replay(run, history, steps)
    finally:
        torch.set_num_threads(threads)


def _replay(run, history, steps):
    training = Training(run, seed=0)
    model, sampler = training.model, training.sampler
    for step in range(steps):
        entry = [each for each in history if each["step"] <= step][-1]
        before = [buffer.clone() for buffer in model.buffers()]
        totals = None
        for rank in entry["ranks"]:
            _set(model.buffers(), before)
            model.zero_grad()
            sampler._bind(rank)
            training.backward(sampler.indices())
            grads = [param.grad for param in model.parameters()]
            if totals is None:
                totals, buffers = grads, [buffer.clone() for buffer in model.buffers()]
            else:
                totals = [total + grad for total, grad in zip(totals, grads, strict=True)]
        _set(model.buffers(), buffers)
        for param, total in zip(model.parameters(), totals, strict=True):
            param.grad = total / len(entry["ranks"])
        if run.max_norm:
            nn.utils.clip_grad_norm_(model.parameters(), run.max_norm)
        training.optimizer.step()
        training.scheduler.step()
        sampler._advance(entry["size"], entry["ranks"])
    return training.state()


def _set(tensors, values):
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value)


def check(run, processes):
    """All end alike, and as one process would from their history. Returns that history."""
    first, *others = [process.result() for process in processes]
    assert others == [first] * len(others)
    assert first["state"] == replay(run, first["history"], first["steps"])
    return [(entry["step"], entry["size"], entry["world_ranks"]) for entry in first["history"]]
