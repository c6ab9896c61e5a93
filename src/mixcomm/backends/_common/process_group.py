"""torch's process-group classes, used directly: torch's global group is left alone."""

from abc import abstractmethod
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as c10d

from mixcomm import _core
from mixcomm import _torch_private as private
from mixcomm.backends._common.memory import Bytes
from mixcomm.backends.base import Backend, Parts, is_even

# The group's watchdog times every call, and knows whom to blame.
NO_TIMEOUT = timedelta(days=20)

OPS = {
    "sum": c10d.ReduceOp.SUM,
    "prod": c10d.ReduceOp.PRODUCT,
    "min": c10d.ReduceOp.MIN,
    "max": c10d.ReduceOp.MAX,
    "band": c10d.ReduceOp.BAND,
    "bor": c10d.ReduceOp.BOR,
    "bxor": c10d.ReduceOp.BXOR,
}


class ControlStore(c10d.Store):
    """Lets a process group meet over the control mesh, where a wait ends if a rank dies."""

    def __init__(self, group: _core.Group, prefix: str) -> None:
        super().__init__()
        self._group = group
        self._prefix = prefix + "/"

    def set(self, key: str, value: Any) -> None:
        data = value.encode() if isinstance(value, str) else bytes(value)
        self._group.set_value(self._prefix + key, data)

    def get(self, key: str) -> bytes:
        return self._group.get_value(self._prefix + key, True) or b""

    def wait(self, keys: Sequence[str], *_timeout: Any) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: Sequence[str]) -> bool:
        return all(self._group.get_value(self._prefix + key, False) is not None for key in keys)


class ProcessGroupBackend(Backend[Bytes]):
    """A subclass makes `process_group`, and says how to wait for it."""

    process_group: Any
    reduce_spares_inputs: ClassVar[bool] = False
    """Gloo uses every rank's tensor as scratch space."""

    @abstractmethod
    def tensor(self, x: Bytes, dtype: str = "uint8") -> torch.Tensor:
        """The same memory as a flat tensor."""

    @abstractmethod
    def finish(self, work: Any) -> None: ...

    def barrier(self) -> None:
        self.all_reduce(self.memory.empty(4), "int32", "max")

    def broadcast(self, x: Bytes, root: int) -> None:
        options = c10d.BroadcastOptions()
        options.rootRank = root
        self.finish(self.process_group.broadcast([self.tensor(x)], options))

    def all_reduce(self, x: Bytes, dtype: str, op: str) -> None:
        options: Any = c10d.AllreduceOptions()
        options.reduceOp = OPS[op]
        self.finish(self.process_group.allreduce([self.tensor(x, dtype)], options))

    def reduce(self, x: Bytes, root: int, dtype: str, op: str) -> None:
        options: Any = c10d.ReduceOptions()
        options.rootRank, options.reduceOp = root, OPS[op]
        tensor = self.tensor(x, dtype)
        if self.rank != root and not self.reduce_spares_inputs:
            tensor = tensor.clone()
        self.finish(self.process_group.reduce([tensor], options))

    def all_gather(self, out: Bytes, x: Bytes, parts: Parts) -> None:
        if not is_even(parts):
            Backend.all_gather(self, out, x, parts)
        elif len(x):
            all_gather = private.get(self.process_group, "all_gather")
            self.finish(all_gather(self.tensor(out), self.tensor(x)))

    def all_to_all(self, out: Bytes, x: Bytes, received: Parts, sent: Parts, even: bool) -> None:
        splits = ([], []) if even else (list(received), list(sent))
        options = c10d.AllToAllOptions()
        tensors = self.tensor(out), self.tensor(x)
        self.finish(self.process_group.alltoall_base(*tensors, *splits, options))
