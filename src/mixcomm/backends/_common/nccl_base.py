"""What `nccl` and `torch-nccl` share: NCCL's limits, and the operations that it lacks."""

import threading
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from mixcomm import _core
from mixcomm._control import ControlPlane
from mixcomm.backends._common import nccl_sockets
from mixcomm.backends._common.gpu_memory import GpuMemory
from mixcomm.backends._common.polling import poll
from mixcomm.backends.base import Backend, Operation, Parts, Transfer, is_even, split
from mixcomm.errors import CommTimeoutError

_WATCH_INTERVAL = 0.1  # seconds, as for torch's watchdog

Transfers = Sequence[Transfer[Tensor]]


class NcclBackend(Backend[Tensor]):
    """A call only queues its work, on the current stream. Any thread may `abort`, again too."""

    cancellable_start = True
    max_tag = 0
    any_source = False
    capturable: ClassVar[bool] = False
    """Whether its calls can go into a CUDA graph."""
    is_in_graph = False

    def __init__(self, control: ControlPlane) -> None:
        self.device = control.settings.device or 0
        self._may_post_abort, self._is_aborted = True, False
        self._aborting = threading.Lock()
        super().__init__(control, GpuMemory(self.device))

    @classmethod
    def check(cls, control: ControlPlane) -> None:
        nccl_sockets.configure(control.settings, control.interface)
        if not torch.cuda.is_available():
            raise RuntimeError("torch sees no GPU: check the driver and CUDA_VISIBLE_DEVICES")
        if (device := control.settings.device or 0) >= (count := torch.cuda.device_count()):
            raise ValueError(f"device={device} was asked for, but torch sees {count} GPUs")

    @abstractmethod
    def post_group(self, sends: Transfers, receives: Transfers) -> None:
        """There is at least one transfer, and none is empty or this rank's own."""

    @abstractmethod
    def all_gather_evenly(self, out: Tensor, x: Tensor) -> None: ...

    @abstractmethod
    def reduce_scatter_evenly(self, out: Tensor, x: Tensor, dtype: str, op: str) -> None: ...

    @abstractmethod
    def abort_communicator(self) -> None:
        """It stops its kernels at once, but returns only when other communicators' have ended."""

    def direct_call(self, call: _core.Call) -> Callable[..., object] | None:  # noqa: ARG002
        """What makes calls like this one on contiguous tensors of the program's, of any size."""
        return None

    def note_capture(self) -> None:
        """A replay is no call of ours, so only this ends one that waits for a dead rank."""

        def watch() -> float | None:
            if not self.group.failed:
                return _WATCH_INTERVAL
            self.abort()
            return None

        if not self.is_in_graph:
            self.is_in_graph = True
            _core.add_poll(watch)

    def can_reduce(self, dtype: str, op: str) -> bool:
        """16-bit floats are left to NCCL although it rounds at each step: GPUs train on them."""
        if op == "avg":
            # NCCL multiplies by the reciprocal first, which is exact only for a power of two.
            is_exact = self.size > 1 and self.size.bit_count() == 1
            return is_exact and dtype in ("bfloat16", "float32", "float64")
        if dtype in ("float16", "bfloat16", "float32", "float64"):
            return op in ("sum", "prod")
        return dtype in ("int8", "uint8", "int32", "int64") and op in ("sum", "prod", "min", "max")

    def barrier(self) -> None:
        self.all_reduce(self.memory.empty(4), "int32", "max")

    def all_gather(self, out: Tensor, x: Tensor, parts: Parts) -> None:
        if is_even(parts):
            self.all_gather_evenly(out, x)
        else:
            self.post([Transfer(x, peer) for peer in range(self.size)], to_each(out, parts))

    def reduce_scatter(self, out: Tensor, x: Tensor, parts: Parts, dtype: str, op: str) -> None:
        if is_even(parts):
            self.reduce_scatter_evenly(out, x, dtype, op)
        else:
            super().reduce_scatter(out, x, parts, dtype, op)

    def gather(self, out: Tensor | None, x: Tensor, parts: Parts, root: int) -> None:
        self.post([Transfer(x, root)], [] if out is None else to_each(out, parts))

    def scatter(self, out: Tensor, x: Tensor | None, parts: Parts, root: int) -> None:
        self.post([] if x is None else to_each(x, parts), [Transfer(out, root)])

    def post(self, sends: Transfers, receives: Transfers) -> list[Operation]:
        for out, x in zip(self._own(receives), self._own(sends), strict=True):
            self.memory.copy(out, x)
        sends, receives = self._foreign(sends), self._foreign(receives)
        if sends or receives:
            self.post_group(sends, receives)
        return []

    def flush(self) -> None:
        """Peers would wait for ever in a replay whose kernel had died with this process."""
        if not self.is_in_graph:
            return
        group, ended = self.group, torch.cuda.current_stream(self.device).record_event()
        if not poll(lambda: group.failed or ended.query(), group.timeout):
            me = group.world_ranks[self.rank]
            message = (
                f"rank {me} is closing, and its GPU has not finished in {group.timeout:g} s: "
                "has it replayed a CUDA graph that another rank has not?"
            )
            group.fail(CommTimeoutError(message, [me]))
        if group.failed:
            group.mark_affected()  # Nothing tells whether that has spoilt a replay.
        else:
            self._may_post_abort = False  # A group that has closed counts as failed too.

    def abort(self) -> None:
        """On a worker, since the caller may be the thread that has to abort the others."""
        if self._may_post_abort:
            self._may_post_abort = False
            # NCCL also waits until all its graphs are deleted, which may be never.
            (_core.run_on_worker if self.is_in_graph else _core.run_before_exit)(self._abort_once)

    def close(self) -> None:
        if self.is_in_graph:
            _core.leak(self)
            self.abort()
        else:
            self._abort_once()

    def _abort_once(self) -> None:
        with self._aborting:
            if not self._is_aborted:
                self._is_aborted = True
                self.abort_communicator()

    def _own(self, transfers: Transfers) -> list[Tensor]:
        return [each.data for each in transfers if each.peer == self.rank]

    def _foreign(self, transfers: Transfers) -> Transfers:
        return [each for each in transfers if each.peer != self.rank and each.data.numel()]


def to_each(whole: Tensor, parts: Parts) -> Transfers:
    return [Transfer(part, peer) for peer, part in enumerate(split(whole, parts))]
