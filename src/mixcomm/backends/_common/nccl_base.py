"""What `nccl` and `torch-nccl` share: NCCL's limits, and the operations that it lacks."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch

from mixcomm._control import ControlPlane
from mixcomm.backends._common.gpu_memory import GpuMemory
from mixcomm.backends._common.memory import Bytes
from mixcomm.backends.base import Collectives, Parts, is_even, split

Parcel = tuple[Bytes, int]
"""The data of a send or receive, and its peer."""


class GpuLibrary(Collectives):
    """A call only queues its work, on the current stream."""

    def __init__(self, control: ControlPlane, device: int) -> None:
        super().__init__(control)
        self.device = device
        self.memory = GpuMemory(device)

    @classmethod
    def check(cls, control: ControlPlane) -> None:  # noqa: ARG003
        if not torch.cuda.is_available():
            raise RuntimeError("torch sees no GPU: check the driver and CUDA_VISIBLE_DEVICES")

    @abstractmethod
    def transfer_grouped(self, sends: Sequence[Parcel], receives: Sequence[Parcel]) -> None:
        """There is at least one parcel, and none is empty or this rank's own."""

    @abstractmethod
    def all_gather_evenly(self, out: Bytes, x: Bytes) -> None: ...

    @abstractmethod
    def reduce_scatter_evenly(self, out: Bytes, x: Bytes, dtype: str, op: str) -> None: ...

    @abstractmethod
    def raise_background_error(self) -> None:
        """Raise what has gone wrong since a call returned, if anything has."""

    @abstractmethod
    def abort(self) -> None:
        """End the kernels in flight and let go of everything. Any thread may call it, again too."""

    def can_reduce(self, dtype: str, op: str) -> bool:
        """16-bit floats are left to NCCL although it rounds at each step: GPUs train on them."""
        if dtype in ("float16", "bfloat16", "float32", "float64"):
            return op in ("sum", "prod")
        return dtype in ("int8", "uint8", "int32", "int64") and op in ("sum", "prod", "min", "max")

    def barrier(self) -> None:
        self.all_reduce(self.memory.empty(4), "int32", "max")

    def all_gather(self, out: Bytes, x: Bytes, parts: Parts) -> None:
        if is_even(parts):
            self.all_gather_evenly(out, x)
        else:
            self.transfer([(x, peer) for peer in range(self.size)], _parcels(out, parts))

    def reduce_scatter(self, out: Bytes, x: Bytes, parts: Parts, dtype: str, op: str) -> None:
        if is_even(parts):
            self.reduce_scatter_evenly(out, x, dtype, op)
        else:
            super().reduce_scatter(out, x, parts, dtype, op)

    def all_to_all(self, out: Bytes, x: Bytes, received: Parts, sent: Parts, even: bool) -> None:  # noqa: ARG002
        self.transfer(_parcels(x, sent), _parcels(out, received))

    def transfer(self, sends: Sequence[Parcel], receives: Sequence[Parcel]) -> None:
        """Queue sends and receives that make progress together."""
        for out, x in zip(self._own(receives), self._own(sends), strict=True):
            self.memory.copy(out, x)
        sends, receives = self._foreign(sends), self._foreign(receives)
        if sends or receives:
            self.transfer_grouped(sends, receives)

    def _own(self, parcels: Sequence[Parcel]) -> list[Any]:
        return [data for data, peer in parcels if peer == self.rank]

    def _foreign(self, parcels: Sequence[Parcel]) -> list[Parcel]:
        return [(data, peer) for data, peer in parcels if peer != self.rank and len(data)]


def _parcels(whole: Bytes, parts: Parts) -> list[Parcel]:
    return [(part, peer) for peer, part in enumerate(split(whole, parts))]
