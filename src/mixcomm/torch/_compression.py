"""A DDP communication hook that averages gradients with a compressed all-reduce."""

import warnings
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import GradBucket
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from mixcomm.backends.registry import check_name
from mixcomm.compress._bucket import BucketAllReduce, commit_or_roll_back
from mixcomm.compress._codecs import codec_named
from mixcomm.compress._coder import HOST_DTYPES
from mixcomm.compress._executor import Executor
from mixcomm.compress._state import check_format
from mixcomm.torch._dynamo import never_compiled
from mixcomm.torch._lookup import communicator_of
from mixcomm.torch._work import side_stream
from mixcomm.work import request_of

FORMAT, VERSION = "mixcomm-ddp-compression", 1

Names = tuple[str, ...]


def register_compression(
    ddp: DistributedDataParallel, codec: str, *, backend: str | None = None
) -> "CompressionHook":
    """Make `ddp` compress its gradients. All its ranks must call this, before the first backward.

    The result has `state_dict` and `load_state_dict`, for each rank's own errors.
    """
    if not isinstance(ddp, DistributedDataParallel):
        raise TypeError(f"ddp must be a DistributedDataParallel, not {type(ddp).__name__}")
    codec_named(codec)
    if backend is not None:
        check_name(backend)
    hook = CompressionHook(ddp, codec, backend)
    ddp.register_comm_hook(hook, CompressionHook._on_bucket)
    return hook


class _PendingBucket(NamedTuple):
    """A bucket that DDP has handed over, and the future that it waits on."""

    names: Names
    buffer: Tensor
    future: Future[Tensor]


@never_compiled
class CompressionHook:
    """Errors belong to a group of parameters. When DDP regroups them, the errors follow."""

    def __init__(self, ddp: DistributedDataParallel, codec: str, backend: str | None) -> None:
        # A parameter that was frozen after DDP was made is still in its buckets.
        params = {
            name: param
            for name, param in ddp.module.named_parameters()
            if name not in ddp.parameters_to_ignore
        }
        for name, param in params.items():
            if param.requires_grad and str(param.dtype).removeprefix("torch.") not in HOST_DTYPES:
                raise TypeError(
                    f"{name} has dtype {param.dtype}, "
                    f"but only {', '.join(HOST_DTYPES)} can be compressed"
                )
        self._names = {id(param): name for name, param in params.items()}
        self._sizes = {name: param.numel() for name, param in params.items()}
        self._steps_before_rebuild = (
            2 if ddp.static_graph else 0 if ddp.find_unused_parameters else 1
        )
        """Steps that DDP has yet to take with its first grouping."""
        self._provisional = False
        """Whether `_buckets` are of that grouping."""
        self._group = ddp.process_group
        self._comm = communicator_of(ddp.process_group)
        self._executor = Executor.of(self._comm)
        self._codec = codec
        self._backend = backend
        self._buckets: dict[Names, BucketAllReduce] = {}
        self._residuals: dict[str, Tensor] = {}
        """Errors of buckets that are gone, to be added to each parameter's next gradient."""
        self._applied: list[str] = []
        self._last_index: int | None = None
        self._resuming = False
        self._deferred: list[_PendingBucket] = []

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's errors. Take it between steps."""
        self._end_step()
        return {
            "format": FORMAT,
            "version": VERSION,
            "codec": self._codec,
            "place": [self._comm.rank, self._comm.size],
            "provisional": self._provisional,
            "buckets": [
                {"parameters": list(names), "state": bucket.state_dict()}
                for names, bucket in self._buckets.items()
            ],
            "owed": {name: residual.clone() for name, residual in self._residuals.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume. A state from another rank or world size resets the errors, with a warning."""
        check_format(state, FORMAT, VERSION, ("codec", "place", "buckets", "owed"))
        if state["codec"] != self._codec:
            raise ValueError(f"the state is for codec={state['codec']!r}, not {self._codec!r}")
        buckets, notice = {}, None
        for saved in state["buckets"]:
            names = tuple(saved["parameters"])
            if unknown := [name for name in names if name not in self._sizes]:
                raise ValueError(f"the state is for another model: this one trains no {unknown[0]}")
            buckets[names] = bucket = BucketAllReduce(self._comm, self._codec)
            bucket._count = sum(self._sizes[name] for name in names)
            notice = bucket._load(saved["state"]) or notice
        own = notice is None and list(state["place"]) == [self._comm.rank, self._comm.size]
        self._end_step()
        self._buckets = buckets
        self._residuals = {name: residual.cpu() for name, residual in state["owed"].items() if own}
        self._provisional = state.get("provisional", False)
        self._resuming = bool(buckets and self._steps_before_rebuild)
        if not own:
            rank, size = state["place"]
            saved_by = f"the compression errors were reset: they are those of rank {rank} of {size}"
            warnings.warn(notice or saved_by, stacklevel=2)
        elif self._provisional and codec_named(self._codec).has_feedback:
            warnings.warn(
                "the compression state was saved before DDP had rebuilt its buckets. No error is "
                "lost, but the run will not go on bit for bit: for that, save after the second "
                "step, or with static_graph the third",
                stacklevel=2,
            )

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "a DDP with compression holds a communicator: copy or save its module, and the "
            "hook's state_dict()"
        )

    # DDP checks these annotations.
    def _on_bucket(self, bucket: GradBucket) -> Future[Tensor]:
        if self._last_index is not None and bucket.index() <= self._last_index:
            self._end_step()
        if self._last_index is None:
            self._begin_step()
        self._last_index = bucket.index()
        buffer = bucket.buffer()
        future: Future[Tensor] = Future(devices=[buffer.device] if buffer.is_cuda else None)
        # C++ takes `set_exception` for a result, and DDP would go on; a `then` can really fail.
        result: Future[Tensor] = future.then(lambda done: done.wait())
        pending = _PendingBucket(
            tuple(self._names[id(p)] for p in bucket.parameters()), buffer, future
        )
        if buffer.is_sparse:
            work = dist.all_reduce(buffer.div_(self._comm.size), group=self._group, async_op=True)
            result = work.get_future().then(lambda done: done.wait()[0])
        elif self._resuming and pending.names not in self._buckets:
            self._deferred.append(pending)
        else:
            self._start(pending)
        if bucket.is_last():
            self._reduce_deferred()
        return result

    def _begin_step(self) -> None:
        """Saved buckets will do only if all ranks have loaded them, which a new rank has not."""
        if self._steps_before_rebuild:
            digest = zlib.crc32(repr(list(self._buckets)).encode()) if self._resuming else -1
            bounds = np.array([digest, -digest])
            self._executor.run(lambda: self._executor.everyone.all_reduce(bounds, op="max"))
            self._resuming = self._resuming and not bounds.sum()
        else:
            self._resuming = False
        if not self._resuming:
            self._provisional = self._steps_before_rebuild > 0

    def _start(self, pending: _PendingBucket) -> None:
        names, buffer, future = pending
        if names not in self._buckets:
            self._regroup(names)
        self._apply_residuals(names, buffer)
        work = self._buckets[names](buffer, backend=self._backend, async_op=True)

        def complete() -> None:
            try:
                work.wait()
            except Exception as error:
                future.set_exception(error)  # type: ignore[arg-type]  # torch says Tensor
            else:
                future.set_result(buffer)

        if buffer.is_cuda:
            # The future notes this stream's position, and the backward pass is not held up.
            with torch.cuda.stream(side_stream(buffer.device)):
                complete()
        else:
            request_of(work).on_done(complete)

    def _reduce_deferred(self) -> None:
        """A resumed DDP starts with its first grouping again: reduce by the saved one instead."""
        deferred, self._deferred = self._deferred, []
        parts = {
            name: part for each in deferred for name, part in self._parts(each.names, each.buffer)
        }
        saved = [names for names in self._buckets if set(names) <= parts.keys()]
        if sum(map(len, saved)) != len(parts):
            for pending in deferred:
                self._start(pending)
            return
        for names in saved:
            flat = torch.cat([parts[name] for name in names])
            self._apply_residuals(names, flat)
            self._buckets[names](flat, backend=self._backend)
            for name, part in self._parts(names, flat):
                parts[name].copy_(part)
        for pending in deferred:
            pending.future.set_result(pending.buffer)

    def _regroup(self, names: Names) -> None:
        for old in [old for old in self._buckets if not set(old).isdisjoint(names)]:
            if (residual := self._buckets.pop(old)._residual()) is not None:
                for name, part in self._parts(old, torch.from_numpy(residual)):
                    self._residuals[name] = part + self._residuals.get(name, 0)
        self._buckets[names] = BucketAllReduce(self._comm, self._codec)

    def _apply_residuals(self, names: Names, flat: Tensor) -> None:
        for name, part in self._parts(names, flat) if self._residuals else ():
            if name in self._residuals:
                part.add_(self._residuals[name].to(part.device))
                self._applied.append(name)

    def _end_step(self) -> None:
        """A step with an overflow in any bucket is skipped, so it must leave no trace in any."""
        if self._last_index is None:
            return
        self._executor.drain()
        finite = commit_or_roll_back(list(self._buckets.values()))
        if self._applied and finite:  # In this order, since asking a GPU waits for it.
            for name in self._applied:
                del self._residuals[name]
        self._applied, self._last_index = [], None
        self._steps_before_rebuild = max(self._steps_before_rebuild - 1, 0)

    def _parts(self, names: Names, flat: Tensor) -> list[tuple[str, Tensor]]:
        return list(zip(names, torch.split(flat, [self._sizes[n] for n in names]), strict=True))
