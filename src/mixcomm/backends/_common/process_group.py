"""torch's process-group classes, used directly: torch's global group is left alone."""

from abc import abstractmethod
from collections.abc import Callable
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as c10d

from mixcomm import _torch_private as private
from mixcomm.backends._common.memory import Bytes
from mixcomm.backends.base import Backend, Parts, is_even

# The group's watchdog times every call, and knows whom to blame.
NO_TIMEOUT = timedelta(days=20)

OPS = {
    "sum": c10d.ReduceOp.SUM,
    "avg": c10d.ReduceOp.AVG,
    "prod": c10d.ReduceOp.PRODUCT,
    "min": c10d.ReduceOp.MIN,
    "max": c10d.ReduceOp.MAX,
    "band": c10d.ReduceOp.BAND,
    "bor": c10d.ReduceOp.BOR,
    "bxor": c10d.ReduceOp.BXOR,
}
_OPTIONS: dict[str, Any] = {
    "all_reduce": c10d.AllreduceOptions,
    "reduce": c10d.ReduceOptions,
    "broadcast": c10d.BroadcastOptions,
    "all_gather": private.AllgatherOptions,
    "reduce_scatter": c10d.ReduceScatterOptions,
    "all_to_all": c10d.AllToAllOptions,
}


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

    def collective(self, op: str, reduction: str = "none", root: int = -1) -> Callable[..., Any]:
        """It takes `out` and `x`, and for an all_to_all then the counts received and sent."""
        options = _OPTIONS[op]()
        options.asyncOp = False  # NCCL then runs on the current stream, and returns no Work.
        if reduction != "none":
            options.reduceOp = OPS[reduction]
        if root >= 0:
            options.rootRank = root
        match op:
            case "all_reduce":
                return lambda _out, x: self.process_group.allreduce([x], options)
            case "reduce":
                return lambda _out, x: self.process_group.reduce([x], options)
            case "broadcast":
                return lambda _out, x: self.process_group.broadcast([x], options)
            case "all_to_all":
                return lambda out, x, received, sent: self.process_group.alltoall_base(
                    _one_row(out), _one_row(x), received, sent, options
                )
        method = private.get(type(self.process_group), op)
        return lambda out, x: method(self.process_group, out, x, options)

    def barrier(self) -> None:
        self.all_reduce(self.memory.empty(4), "int32", "max")

    def broadcast(self, x: Bytes, root: int) -> None:
        self.finish(self.collective("broadcast", root=root)(None, self.tensor(x)))

    def all_reduce(self, x: Bytes, dtype: str, op: str) -> None:
        self.finish(self.collective("all_reduce", op)(None, self.tensor(x, dtype)))

    def reduce(self, x: Bytes, root: int, dtype: str, op: str) -> None:
        tensor = self.tensor(x, dtype)
        if self.rank != root and not self.reduce_spares_inputs:
            tensor = tensor.clone()
        self.finish(self.collective("reduce", op, root)(None, tensor))

    def all_gather(self, out: Bytes, x: Bytes, parts: Parts) -> None:
        if not is_even(parts):
            Backend.all_gather(self, out, x, parts)
        elif len(x):
            self.finish(self.collective("all_gather")(self.tensor(out), self.tensor(x)))

    def all_to_all(self, out: Bytes, x: Bytes, received: Parts, sent: Parts, even: bool) -> None:
        splits = ([], []) if even else (list(received), list(sent))
        self.finish(self.collective("all_to_all")(self.tensor(out), self.tensor(x), *splits))


def _one_row(x: torch.Tensor) -> torch.Tensor:
    """torch counts in slices of the first dimension."""
    return x if x.ndim == 1 else x.view(-1)
