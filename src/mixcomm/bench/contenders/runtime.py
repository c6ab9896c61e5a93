"""mixcomm itself."""

from functools import partial
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from typing import Any

from mixcomm.bench.contenders.base import Contender, UnsupportedError, arguments, as_tensor
from mixcomm.bench.devices import Buffer, Device
from mixcomm.bench.dtypes import DType
from mixcomm.bench.operations import Case
from mixcomm.bench.timing import Call
from mixcomm.startup import init


class Runtime(Contender):
    """A communicator of its own with `backend` as its default, so that calls need not name it."""

    dist = "mixcomm"
    referee_order = 0
    refusals = (TypeError,)

    def __init__(self, backend: str, device: Device) -> None:
        self._has_torch = find_spec("torch") is not None
        if self._has_torch:
            import_module("torch")  # Here all ranks wait for it together, and none in a barrier.
        self.arrays = "torch tensors" if self._has_torch else "NumPy arrays"
        try:
            self.version = version("mixcomm")
        except PackageNotFoundError:
            self.version = "from source"
        self._comm = comm = init(backend=backend, backends=[] if backend == "auto" else [backend])
        super().__init__(backend, device, comm.rank, comm.size)
        one_host = comm.local_size == comm.size and device.kind == "cpu"
        if backend == "native" or (backend == "auto" and one_host):
            self.scratch = 0.0  # Data streams through buffers of a fixed size.

    def wrap(self, buffer: Buffer, dtype: DType) -> Any:
        if self._has_torch:
            return as_tensor(buffer, dtype)
        if dtype.stored_as is None:
            return buffer.view(dtype.storage)
        if find_spec("ml_dtypes") is None:
            raise UnsupportedError(f"{dtype.name} needs torch or ml_dtypes")
        return buffer.view(getattr(import_module("ml_dtypes"), dtype.name))

    def bind_collective(self, case: Case, input: Any, output: Any) -> Call:
        method = getattr(self._comm, case.operation.name)
        return partial(method, *arguments(case, input, output), **_keywords(case))

    def bind_transfer(self, case: Case, tensor: Any, peer: int, *, sending: bool) -> Call:
        method: Any = self._comm.send if sending else self._comm.recv
        return partial(method, tensor, peer, **_keywords(case))

    def close(self, *, failed: bool) -> None:
        if failed:
            self._comm.abort()
        else:
            self._comm.close()


def _keywords(case: Case) -> dict[str, Any]:
    """Only what differs from the defaults: `partial` pays for keywords on every call."""
    keywords: dict[str, Any] = {"async_op": True} if case.async_op else {}
    if case.operation.reduces and case.reduction != "sum":
        keywords["op"] = case.reduction
    return keywords
