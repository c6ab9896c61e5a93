"""mixcomm itself."""

from functools import partial
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from typing import Any

import numpy as np

from mixcomm._startup import init
from mixcomm._tools.bench.adapters.base import (
    LibraryAdapter,
    UnsupportedError,
    arguments,
    as_tensor,
)
from mixcomm._tools.bench.devices import Device, DeviceBytes
from mixcomm._tools.bench.dtypes import DType
from mixcomm._tools.bench.operations import Case
from mixcomm._tools.bench.timing import BoundCall
from mixcomm._tools.bench.transports import Transport, backends_in_use, transport_of
from mixcomm.errors import CommError

# Gloo's barrier lets ranks go as much as a millisecond apart.
_COORDINATOR_ORDER = {"native": 0, "gloo": 2}


class MixcommAdapter(LibraryAdapter):
    """A communicator of its own with `backend` as its default, so that calls need not name it."""

    dist = "mixcomm"
    unsupported_errors = (TypeError,)

    def __init__(
        self,
        backend: str,
        device: Device,
        tuning: str | None = None,
        tcp_streams: int | None = None,
    ) -> None:
        self.tcp_streams = tcp_streams
        self._has_torch = find_spec("torch") is not None
        if self._has_torch:
            import_module("torch")  # Here all ranks wait for it together, and none in a barrier.
        self.arrays = "torch tensors" if self._has_torch else "NumPy arrays"
        try:
            self.version = version("mixcomm")
        except PackageNotFoundError:
            self.version = "from source"
        gpu = device.index if device.kind == "cuda" else None
        self._comm = comm = init(
            backend=backend, tuning=tuning, device=gpu, tcp_streams=tcp_streams
        )
        super().__init__(backend, device, comm.rank, comm.size)
        routes = comm.stats()["routes"].get(device.kind, {}) if backend == "auto" else {}
        self._used = backends_in_use(comm, backend, device.kind)
        barrier = routes["barrier"][0]["backend"] if routes else backend
        self.coordinator_order = _COORDINATOR_ORDER.get(barrier, 1)
        if self._used == ["native"] and device.kind == "cpu":
            self.scratch = 0.0  # Data streams through buffers of a fixed size.

    def transports(self) -> dict[str, Transport]:
        return {name: transport_of(self._comm, name) for name in self._used}

    def wrap(self, buffer: DeviceBytes, dtype: DType) -> Any:
        if self._has_torch:
            return as_tensor(buffer, dtype)
        if dtype.stored_as is None:
            return buffer.view(dtype.storage)
        if find_spec("ml_dtypes") is None:
            raise UnsupportedError(f"{dtype.name} needs torch or ml_dtypes")
        return buffer.view(getattr(import_module("ml_dtypes"), dtype.name))

    def bind_collective(self, case: Case, input: Any, output: Any) -> BoundCall:
        method = getattr(self._comm, case.operation.name)
        if case.operation.uneven and not case.async_op:
            sent, received = case.send_counts(self.rank), case.recv_counts(self.rank)
            # Cheaper than `partial`, which copies its keywords on every call.
            return lambda: method(output, input, send_counts=sent, recv_counts=received)
        return partial(method, *arguments(case, input, output), **_keywords(case, self.rank))

    def bind_transfer(self, case: Case, tensor: Any, peer: int, *, sending: bool) -> BoundCall:
        method: Any = self._comm.send if sending else self._comm.recv
        return partial(method, tensor, peer, **_keywords(case, self.rank))

    def close(self, *, failed: bool) -> None:
        if failed:
            self._comm.abort()
        else:
            self._comm.close()


class SharedTensorAdapter(MixcommAdapter):
    """Its buffers come from its own communicator's `empty`, the only one that they are fast on."""

    shared_tensors = True

    def __init__(self, backend: str, device: Device, tcp_streams: int | None) -> None:
        super().__init__(backend, device, tcp_streams=tcp_streams)
        self.arrays += " from comm.empty"

    def allocate_shared(self, size: int, /) -> DeviceBytes:
        try:
            return self._comm.empty(size, np.uint8)
        except CommError as error:
            self._comm.barrier()  # It raises unless the memory alone was refused.
            raise MemoryError(str(error)) from error


def _keywords(case: Case, rank: int) -> dict[str, Any]:
    """Only what differs from the defaults: `partial` pays for keywords on every call."""
    keywords: dict[str, Any] = {"async_op": True} if case.async_op else {}
    if case.operation.reduces and case.reduction != "sum":
        keywords["op"] = case.reduction
    if case.operation.counted or case.operation.uneven:
        keywords |= {"send_counts": case.send_counts(rank), "recv_counts": case.recv_counts(rank)}
    return keywords
