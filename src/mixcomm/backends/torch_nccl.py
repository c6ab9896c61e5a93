"""The `torch-nccl` backend: torch's ProcessGroupNCCL, which is RCCL on ROCm."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as c10d
from torch import Tensor

from mixcomm import _core
from mixcomm import _torch_private as private
from mixcomm._control import ControlPlane
from mixcomm.backends._common.connecting import connect_aside
from mixcomm.backends._common.control_store import ControlStore
from mixcomm.backends._common.nccl_base import NcclBackend, Transfers
from mixcomm.backends._common.process_group import (
    NO_TIMEOUT,
    ProcessGroupBackend,
)

# torch reads these as it makes a group. Left alone, its watchdog would end the process at an
# error before ours had named the cause, and a blocking wait would hold up asynchronous calls.
_GROUP_VARIABLES = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    # Else the watchdog sleeps for a minute after an error, and the process cannot end.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
}
_serial_numbers = itertools.count()


class TorchNccl(NcclBackend, ProcessGroupBackend[Tensor]):
    # torch's communicators block while they connect, and cannot always be aborted there.
    cancellable = False
    capturable = True
    reduce_spares_inputs = True

    @classmethod
    def check(cls, control: ControlPlane) -> None:
        super().check(control)
        if not c10d.is_nccl_available():
            raise RuntimeError("this torch was built without NCCL: pip install torch")
        for method in (
            "abort",
            "eager_connect_single_device",
            private.spelling("start_coalescing"),
        ):
            if not hasattr(c10d.ProcessGroupNCCL, method):
                raise RuntimeError(
                    f"torch {torch.__version__} has no ProcessGroupNCCL.{method}: upgrade torch, "
                    'or use backend="nccl"'
                )

    def __init__(self, control: ControlPlane) -> None:
        super().__init__(control)
        kind: Any = c10d.ProcessGroupNCCL
        options = kind.Options()
        private.put(options, timeout=NO_TIMEOUT)
        options.group_name = f"mixcomm-{next(_serial_numbers)}"
        options.global_ranks_in_group = self.group.world_ranks  # for torch's messages
        self._store = ControlStore(self.group, "torch-nccl")
        with torch.cuda.device(self.device), _variables(_GROUP_VARIABLES):
            self.process_group = kind(self._store, self.rank, self.size, options)
        connect_aside(self.group, self._connect)  # Else the first send would take all ranks.

    def _connect(self) -> None:
        torch.cuda.set_device(self.device)
        self.process_group.eager_connect_single_device(torch.device("cuda", self.device))

    def tensor(self, x: Tensor, dtype: str = "uint8") -> Tensor:
        typed: Tensor = x.view(getattr(torch, dtype))
        return typed

    def finish(self, work: Any) -> None:
        """This makes the current stream wait, not the host."""
        if work is not None:
            work.wait()

    def direct_call(self, call: _core.Call) -> Callable[..., object] | None:
        reduction = "sum" if call.reduction == "none" else call.reduction  # torch knows the dtype.
        if call.op in ("barrier", "gather", "scatter") or not self.can_reduce(
            call.dtype, reduction
        ):
            return None
        return self.collective(call.op, call.reduction, call.root)

    def all_gather_evenly(self, out: Tensor, x: Tensor) -> None:
        self.finish(self.collective("all_gather")(out, x))

    def reduce_scatter_evenly(self, out: Tensor, x: Tensor, dtype: str, op: str) -> None:
        tensors = self.tensor(out, dtype), self.tensor(x, dtype)
        self.finish(self.collective("reduce_scatter", op)(*tensors))

    def post_group(self, sends: Transfers, receives: Transfers) -> None:
        group = self.process_group
        private.get(group, "start_coalescing")()
        try:
            for function, transfers in ((group.send, sends), (group.recv, receives)):
                for each in transfers:
                    function([each.data], each.peer, 0)
        finally:
            work = private.get(group, "end_coalescing")()
        self.finish(work)

    def check_async_error(self) -> None:
        # Older versions of torch do not tell, which leaves it to the timeout.
        ask = getattr(self.process_group, "get_error", None)
        if ask and (error := ask().name) != "SUCCESS":
            raise RuntimeError(f"torch reports {error}; NCCL_DEBUG=WARN shows NCCL's reason")

    def abort_communicator(self) -> None:
        self.process_group.abort()

    def flush(self) -> None:
        super().flush()
        # All calls have ended, but a watchdog that is checking one would take the abort for its
        # failure. Older versions of torch cannot be made to wait for that.
        if not self.group.failed and hasattr(
            self.process_group, private.spelling("await_watchdog")
        ):
            private.get(self.process_group, "await_watchdog")()

    def close(self) -> None:
        super().close()
        if not self.is_in_graph:
            del self.process_group  # This joins torch's watchdog, which may still use the store.


@contextlib.contextmanager
def _variables(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)
