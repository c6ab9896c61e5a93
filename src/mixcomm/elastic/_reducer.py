"""Averages a model's gradients in buckets, and keeps each rank's own until the step commits."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mixcomm import _torch_private as private
from mixcomm.communicator import Communicator, context_of
from mixcomm.compress._bucket import BucketAllReduce, commit_or_roll_back
from mixcomm.elastic._buckets import buckets_of
from mixcomm.elastic._buffers import Buffers
from mixcomm.elastic._transfer import host_backend
from mixcomm.errors import CommError
from mixcomm.torch._backward import Buckets
from mixcomm.torch._dynamo import never_compiled
from mixcomm.work import Work

# Steps without overlap, after one whose gradients changed once they had been sent.
_PAUSE_STEPS = 50


@never_compiled
class Reducer:
    """A bucket starts once its gradients have been added to as often as in the step before."""

    def __init__(self, model: nn.Module, buffers: Buffers, codec: str | None) -> None:
        self._codec, self._buffers = codec, buffers
        self._all_params = dict(model.named_parameters())
        self._device = next(model.parameters()).device
        self._comm: Communicator | None = None
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        self._names: list[str] = []
        """The parameters in the buckets. One that has ever been trained stays."""
        self._counts: list[int] = []
        """How often each gradient has been added to in this step."""
        self._expected: list[int] = []
        self._pause = 0
        self._overlaps = False
        self._build([name for name, param in self._all_params.items() if param.requires_grad])

    def attach(self, comm: Communicator) -> None:
        """A collective. It forgets what has been reduced in this step so far."""
        self._host_backend = host_backend(context_of(comm).settings)
        known, params = set(self._names), self._all_params.items()
        trained = np.array([n in known or x.requires_grad or x.grad is not None for n, x in params])
        comm.all_reduce(trained, op="max", backend=self._host_backend)
        names = list(itertools.compress(self._all_params, trained))
        if comm is not self._comm or names != self._names:
            if self._device.type == "cuda":
                torch.cuda.synchronize(self._device)  # For aborted kernels.
            if names != self._names:
                self._build(names)
            codec = self._codec
            self._compressors = [BucketAllReduce(comm, codec) for _ in self._buckets if codec]
            self._comm, self._scheduler = comm, Buckets(comm, comm.local_size)
        self._rewind()

    def reduce(self, numbers: Sequence[float]) -> list[float]:
        """Finish all averages, and return the sums of the ranks' `numbers`."""
        comm, self._overlaps = self._comm, False
        assert comm is not None
        while True:
            is_stale = self._is_stale()
            self._pause = _PAUSE_STEPS if is_stale else self._pause
            while self._started < len(self._buckets):
                self._start_next(comm)
            for work in self._works + self._buffers.broadcast(comm, self._host_backend):
                work.wait()
            used = [param.grad is not None for param in self._params]
            sums = np.array([is_stale, *used, *numbers], np.float64)
            comm.all_reduce(sums, backend=self._host_backend)
            if not sums[0]:
                break
            self.attach(comm)
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
            context_of(comm).group.check()  # A kernel that was aborted ends too.
        self._used = sums[1 : 1 + len(used)].tolist()
        return list(sums[1 + len(used) :].tolist())

    def commit(self) -> None:
        """Give the model the averages, and the first rank's buffers."""
        commit_or_roll_back(self._compressors)
        for bucket in self._buckets:
            for index, view in zip(bucket.indices, bucket.views, strict=True):
                self._params[index].grad = view if self._used[index] else None
        self._buffers.commit()

    def begin_step(self, overlap: bool) -> None:
        for param in self._all_params.values():
            param.grad = None
        self._expected = [
            now or before for now, before in zip(self._counts, self._expected, strict=True)
        ]
        self._counts = [0] * len(self._params)
        self._awaited = [sum(self._expected[i] > 0 for i in each.indices) for each in self._buckets]
        self._pause = max(self._pause - 1, 0)
        self._overlaps = overlap and not self._pause
        self._rewind()

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _build(self, names: list[str]) -> None:
        self.close()
        self._names, self._params = names, [self._all_params[name] for name in names]
        self._buckets = list(buckets_of(self._params))
        self._counts, self._expected = [0] * len(names), [0] * len(names)
        for number, bucket in enumerate(self._buckets):
            for index in bucket.indices:
                param: Any = self._params[index]
                hook, is_trainable = (
                    functools.partial(self._on_gradient, index, number),
                    param.requires_grad,
                )
                self._hooks.append(param.requires_grad_().register_post_accumulate_grad_hook(hook))
                param.requires_grad_(is_trainable)

    def _is_stale(self) -> bool:
        """Whether a gradient has changed since it was sent, or is in no bucket."""
        if any(x.grad is not grad or _version_of(grad) != was for x, grad, was in self._sent):
            return True
        others = self._all_params.keys() - self._names
        return any(self._all_params[name].grad is not None for name in others)

    def _rewind(self) -> None:
        self._started = 0
        self._works: list[Work] = []
        self._sent: list[tuple[Tensor, Tensor | None, int]] = []

    def _on_gradient(self, index: int, bucket: int, _param: Tensor) -> None:
        self._counts[index] += 1
        if not self._overlaps or self._counts[index] != self._expected[index]:
            return
        self._awaited[bucket] -= 1
        assert self._comm is not None
        try:
            while self._started < len(self._buckets) and not self._awaited[self._started]:
                self._start_next(self._comm)
        except CommError:  # The step meets it again, and recovers.
            self._overlaps = False

    @torch.no_grad()
    def _start_next(self, comm: Communicator) -> None:
        bucket = self._buckets[self._started]
        for index, view in zip(bucket.indices, bucket.views, strict=True):
            param = self._params[index]
            if param.grad is not None and param.grad.is_sparse:
                raise TypeError(f"{self._names[index]} has a sparse gradient: pass sparse=False")
            view.zero_() if param.grad is None else view.copy_(param.grad)
            self._sent.append((param, param.grad, _version_of(param.grad)))
        if self._compressors:
            work = self._compressors[self._started](bucket.flat, async_op=True)
        else:
            with self._scheduler.held_back(bucket.flat):
                work = comm.all_reduce(bucket.flat, op="avg", async_op=True)
        self._works.append(work)
        self._started += 1


def _version_of(grad: Tensor | None) -> int:
    """It grows with every change in place."""
    return 0 if grad is None else private.get(grad, "version")
