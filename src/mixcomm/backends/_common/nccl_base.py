"""What `nccl` and `torch-nccl` share: NCCL's limits, and the operations that it lacks."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from mixcomm._control import ControlPlane
from mixcomm.backends._common import nccl_sockets
from mixcomm.backends._common.gpu_memory import GpuMemory
from mixcomm.backends._common.polling import poll
from mixcomm.backends.base import Backend, Operation, Parts, Transfer, is_even, split

# Seconds that a closing rank stays for slower ones: its last data may not have left the host.
_LINGER = 5.0

Transfers = Sequence[Transfer[Tensor]]


class NcclBackend(Backend[Tensor]):
    """A call only queues its work, on the current stream. Any thread may `abort`, again too."""

    max_tag = 0
    any_source = False

    def __init__(self, control: ControlPlane) -> None:
        self.device = control.settings.device or 0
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

    def can_reduce(self, dtype: str, op: str) -> bool:
        """16-bit floats are left to NCCL although it rounds at each step: GPUs train on them."""
        if dtype in ("float16", "bfloat16", "float32", "float64"):
            return op in ("sum", "prod")
        return dtype in ("int8", "uint8", "int32", "int64") and op in ("sum", "prod", "min", "max")

    def barrier(self) -> None:
        self.all_reduce(self.memory.empty(4), "int32", "max")

    def all_gather(self, out: Tensor, x: Tensor, parts: Parts) -> None:
        if is_even(parts):
            self.all_gather_evenly(out, x)
        else:
            self.post([Transfer(x, peer) for peer in range(self.size)], _to_each(out, parts))

    def reduce_scatter(self, out: Tensor, x: Tensor, parts: Parts, dtype: str, op: str) -> None:
        if is_even(parts):
            self.reduce_scatter_evenly(out, x, dtype, op)
        else:
            super().reduce_scatter(out, x, parts, dtype, op)

    def all_to_all(self, out: Tensor, x: Tensor, received: Parts, sent: Parts, even: bool) -> None:  # noqa: ARG002
        self.post(_to_each(x, sent), _to_each(out, received))

    def post(self, sends: Transfers, receives: Transfers) -> list[Operation]:
        for out, x in zip(self._own(receives), self._own(sends), strict=True):
            self.memory.copy(out, x)
        sends, receives = self._foreign(sends), self._foreign(receives)
        if sends or receives:
            self.post_group(sends, receives)
        return []

    def flush(self) -> None:
        group, key = self.group, f"{type(self).__name__}/finished/"
        group.set_value(f"{key}{self.rank}", b"")

        def has_finished(rank: int) -> bool:
            return group.has_left(rank) or group.get_value(f"{key}{rank}", False) is not None

        poll(lambda: group.failed or all(map(has_finished, range(self.size))), _LINGER)

    def close(self) -> None:
        self.abort()

    def _own(self, transfers: Transfers) -> list[Tensor]:
        return [each.data for each in transfers if each.peer == self.rank]

    def _foreign(self, transfers: Transfers) -> Transfers:
        return [each for each in transfers if each.peer != self.rank and len(each.data)]


def _to_each(whole: Tensor, parts: Parts) -> Transfers:
    return [Transfer(part, peer) for peer, part in enumerate(split(whole, parts))]
