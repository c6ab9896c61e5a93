"""Error feedback for DDP's buckets, which DDP regroups after its first step."""

import warnings
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed import GradBucket
from torch.nn.parallel import DistributedDataParallel

from mixcomm.communicator import Communicator
from mixcomm.compress._bucket import BucketAllReduce, commit_or_roll_back
from mixcomm.compress._codecs import codec_named
from mixcomm.compress._executor import Executor
from mixcomm.torch._averaging import BucketAverage
from mixcomm.torch._dynamo import never_compiled

Names = tuple[str, ...]


def parameters_of(ddp: DistributedDataParallel) -> dict[str, Tensor]:
    """With the frozen ones: one that was frozen after DDP was made is still in its buckets."""
    named = ddp.module.named_parameters()
    return {name: param for name, param in named if name not in ddp.parameters_to_ignore}


@never_compiled
class BucketFeedback:
    """Errors belong to a group of parameters. When DDP regroups them, the errors follow."""

    def __init__(
        self, ddp: DistributedDataParallel, comm: Communicator, codec: str, backend: str | None
    ) -> None:
        params = parameters_of(ddp)
        self._names = {id(param): name for name, param in params.items()}
        self._sizes = {name: param.numel() for name, param in params.items()}
        self._steps_before_rebuild = (
            2 if ddp.static_graph else 0 if ddp.find_unused_parameters else 1
        )
        """Steps that DDP has yet to take with its first grouping."""
        self._provisional = False
        """Whether `_buckets` are of that grouping."""
        self._comm = comm
        self._executor = Executor.of(comm)
        self._codec = codec
        self._backend = backend
        self._buckets: dict[Names, BucketAllReduce] = {}
        self._residuals: dict[str, Tensor] = {}
        """Errors of buckets that are gone, to be added to each parameter's next gradient."""
        self._applied: list[str] = []
        self._resuming = False
        self._deferred: list[tuple[Names, BucketAverage]] = []

    def state_dict(self) -> dict[str, Any]:
        return {
            "place": [self._comm.rank, self._comm.size],
            "provisional": self._provisional,
            "buckets": [
                {"parameters": list(names), "state": bucket.state_dict()}
                for names, bucket in self._buckets.items()
            ],
            "owed": {name: residual.clone() for name, residual in self._residuals.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        buckets, notice = {}, None
        for saved in state["buckets"]:
            names = tuple(saved["parameters"])
            if unknown := [name for name in names if name not in self._sizes]:
                raise ValueError(f"the state is for another model: this one trains no {unknown[0]}")
            buckets[names] = bucket = BucketAllReduce(self._comm, self._codec)
            bucket._count = sum(self._sizes[name] for name in names)
            notice = bucket._load(saved["state"]) or notice
        own = notice is None and list(state["place"]) == [self._comm.rank, self._comm.size]
        self._buckets = buckets
        self._residuals = {name: residual.cpu() for name, residual in state["owed"].items() if own}
        self._provisional = state.get("provisional", False)
        self._resuming = bool(buckets and self._steps_before_rebuild)
        if buckets and not own:
            rank, size = state["place"]
            saved_by = f"the compression errors were reset: they are those of rank {rank} of {size}"
            warnings.warn(notice or saved_by, stacklevel=3)
        elif buckets and self._provisional and codec_named(self._codec).has_feedback:
            warnings.warn(
                "the compression state was saved before DDP had rebuilt its buckets. No error is "
                "lost, but the run will not go on bit for bit: for that, save after the second "
                "step, or with static_graph the third",
                stacklevel=3,
            )

    def begin_step(self) -> None:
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

    def start(self, bucket: GradBucket, average: BucketAverage) -> None:
        names = tuple(self._names[id(param)] for param in bucket.parameters())
        if self._resuming and names not in self._buckets:
            self._deferred.append((names, average))
        else:
            self._start(names, average)

    def reduce_deferred(self) -> None:
        """A resumed DDP starts with its first grouping again: reduce by the saved one instead."""
        deferred, self._deferred = self._deferred, []
        parts = {
            name: part for names, each in deferred for name, part in self._parts(names, each.buffer)
        }
        saved = [names for names in self._buckets if set(names) <= parts.keys()]
        if sum(map(len, saved)) != len(parts):
            for names, average in deferred:
                self._start(names, average)
            return
        for names in saved:
            flat = torch.cat([parts[name] for name in names])
            self._apply_residuals(names, flat)
            self._buckets[names](flat, backend=self._backend)
            for name, part in self._parts(names, flat):
                parts[name].copy_(part)
        for _, average in deferred:
            average.finish()

    def end_step(self) -> None:
        """A step with an overflow in any bucket is skipped, so it must leave no trace in any."""
        self._executor.drain()
        finite = commit_or_roll_back(list(self._buckets.values()))
        if self._applied and finite:  # In this order, since asking a GPU waits for it.
            for name in self._applied:
                del self._residuals[name]
        self._applied = []
        self._steps_before_rebuild = max(self._steps_before_rebuild - 1, 0)

    def _start(self, names: Names, average: BucketAverage) -> None:
        if names not in self._buckets:
            self._regroup(names)
        self._apply_residuals(names, average.buffer)
        average.follow(self._buckets[names](average.buffer, backend=self._backend, async_op=True))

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

    def _parts(self, names: Names, flat: Tensor) -> list[tuple[str, Tensor]]:
        return list(zip(names, torch.split(flat, [self._sizes[n] for n in names]), strict=True))
