"""Averages a model's gradients in buckets, and keeps each rank's own until the step commits."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from mixcomm import _torch_private as private
from mixcomm.communicator import Communicator, context_of
from mixcomm.compress._bucket import BucketAllReduce, commit_or_roll_back
from mixcomm.compress._codecs import codec_named
from mixcomm.elastic._transfer import host_backend
from mixcomm.errors import CommError
from mixcomm.torch._backward import Buckets
from mixcomm.torch._compressible import check_gradients
from mixcomm.torch._dynamo import never_compiled
from mixcomm.work import Work

# DDP's sizes. The first is small, so that the link has work early in the backward pass.
_FIRST_BUCKET_BYTES, _BUCKET_BYTES = 1 << 20, 25 << 20
# Steps without overlap, after one whose gradients changed once they had been sent.
_PAUSE_STEPS = 50


class Bucket:
    """Flat memory with a view for each of `tensors`, which share a dtype and a device."""

    def __init__(self, tensors: Sequence[Tensor], indices: Sequence[int]) -> None:
        self.indices = indices
        own = [tensors[index] for index in indices]
        self.flat = own[0].new_zeros(sum(x.numel() for x in own))
        # Fused optimizers need a gradient to have its parameter's strides.
        self.views = [
            part.as_strided(x.shape, torch.empty_like(x, device="meta").stride())
            for x, part in zip(own, torch.split(self.flat, [x.numel() for x in own]), strict=True)
        ]


@never_compiled
class Reducer:
    """A bucket starts once its gradients have been added to as often as in the step before."""

    def __init__(self, model: nn.Module, codec: str | None) -> None:
        if codec is not None:
            codec_named(codec)
            check_gradients(model.named_parameters())
        self._codec = codec
        self._all_params = dict(model.named_parameters())
        self._buffer_owners = [m for m in model.modules() if any(True for _ in m.buffers(False))]
        self._comm: Communicator | None = None
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        self._params: list[nn.Parameter] = []
        self._compressors: list[BucketAllReduce] = []
        self._counts: list[int] = []
        """How often each gradient has been added to in this step."""
        self._expected: list[int] = []
        self._pause = 0
        self._overlaps = False
        self._build()

    def attach(self, comm: Communicator) -> None:
        """A collective. It forgets what has been reduced in this step so far."""
        if comm is not self._comm or self._has_new_parameters():
            if self._buckets and self._buckets[0].flat.is_cuda:
                torch.cuda.synchronize(self._buckets[0].flat.device)  # For aborted kernels.
            if self._has_new_parameters():
                self._build()
            codec = self._codec
            self._compressors = [BucketAllReduce(comm, codec) for _ in self._buckets if codec]
            self._host_backend = host_backend(context_of(comm).settings)
            self._comm, self._scheduler = comm, Buckets(comm, comm.local_size)
        self._rewind()

    def reduce(self, flags: Sequence[int]) -> list[int]:
        """Finish all averages, and return the ranks' largest value of each of `flags`."""
        comm, self._overlaps = self._comm, False
        assert comm is not None
        while True:
            is_stale = any(
                param.grad is not grad or _version_of(grad) != version
                for param, grad, version in self._sent
            )
            self._pause = _PAUSE_STEPS if is_stale else self._pause
            while self._started < len(self._buckets):
                self._start_next(comm)
            self._start_buffers(comm)
            for work in self._works:
                work.wait()
            used = [param.grad is not None for param in self._params]
            agreed = np.array([is_stale or self._has_new_parameters(), *used, *flags], np.int32)
            comm.all_reduce(agreed, op="max", backend=self._host_backend)
            if not agreed[0]:
                break
            self.attach(comm)
        if self._buckets and self._buckets[0].flat.is_cuda:
            torch.cuda.current_stream(self._buckets[0].flat.device).synchronize()
            context_of(comm).group.check()  # A kernel that was aborted ends too.
        self._used, largest = agreed[1 : 1 + len(used)].tolist(), agreed[1 + len(used) :].tolist()
        return list(largest)

    @torch.no_grad()
    def commit(self) -> None:
        """Give the model the averages, and the first rank's buffers."""
        commit_or_roll_back(self._compressors)
        for bucket in self._buckets:
            for index, view in zip(bucket.indices, bucket.views, strict=True):
                self._params[index].grad = view if self._used[index] else None
        buffers = self._buffers()
        for bucket in self._buffer_buckets:
            for index, view in zip(bucket.indices, bucket.views, strict=True):
                buffers[index].copy_(view)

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

    def _build(self) -> None:
        self.close()
        self._names = [name for name, param in self._all_params.items() if param.requires_grad]
        self._params = [self._all_params[name] for name in self._names]
        self._buckets = list(_buckets_of(self._params))
        self._buffer_buckets = list(_buckets_of(self._buffers()))
        self._counts, self._expected = [0] * len(self._params), [0] * len(self._params)
        for number, bucket in enumerate(self._buckets):
            for index in bucket.indices:
                hook = functools.partial(self._on_gradient, index, number)
                self._hooks.append(self._params[index].register_post_accumulate_grad_hook(hook))  # type: ignore[no-untyped-call]

    def _has_new_parameters(self) -> bool:
        return self._names != [name for name, x in self._all_params.items() if x.requires_grad]

    def _buffers(self) -> list[Tensor]:
        return [buffer for module in self._buffer_owners for buffer in module.buffers(False)]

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

    @torch.no_grad()
    def _start_buffers(self, comm: Communicator) -> None:
        buffers = self._buffers()
        for bucket in self._buffer_buckets:
            for index, view in zip(bucket.indices, bucket.views, strict=True):
                view.copy_(buffers[index])
            backend = self._host_backend if bucket.flat.is_cpu else None
            self._works.append(comm.broadcast(bucket.flat, 0, backend=backend, async_op=True))


def _version_of(grad: Tensor | None) -> int:
    """It grows with every change in place."""
    return 0 if grad is None else private.get(grad, "version")


def _buckets_of(tensors: Sequence[Tensor]) -> Iterator[Bucket]:
    """Last tensor first, which is about the order in which backward reaches them."""
    filling: dict[object, list[int]] = {}
    filled: dict[object, int] = {}
    limit = _FIRST_BUCKET_BYTES
    for index, x in reversed(list(enumerate(tensors))):
        kind = x.dtype, x.device
        filling.setdefault(kind, []).append(index)
        filled[kind] = filled.get(kind, 0) + x.nbytes
        if filled[kind] >= limit:
            yield Bucket(tensors, filling.pop(kind))
            filled[kind], limit = 0, _BUCKET_BYTES
    for indices in filling.values():
        yield Bucket(tensors, indices)
