"""Where buffers live: in host memory, or on an accelerator that torch drives.

A buffer is a flat run of bytes: a NumPy array on the host, a torch tensor elsewhere.
"""

from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from mixcomm._bootstrap.environment import Placement
from mixcomm._tools.bench.memory import available_memory
from mixcomm._tools.bench.timing import BoundCall, EventTimer, HostTimer, Timer

DeviceBytes = Any
_PAGE = 4096


class Device(Protocol):
    kind: str
    index: int
    name: str
    timer: Timer

    def available_memory(self, sharers: int) -> int: ...

    def allocate(self, size: int) -> DeviceBytes:
        """Raises MemoryError where there is no room."""

    def write(self, buffer: DeviceBytes, values: NDArray[Any]) -> None: ...

    def read(self, buffer: DeviceBytes) -> NDArray[np.uint8]:
        """The bytes of `buffer`, once all work queued on it is done."""

    def bind_copy(self, target: DeviceBytes, source: DeviceBytes) -> BoundCall: ...


class Host:
    kind = name = "cpu"
    index = 0
    timer: Timer = HostTimer()

    def available_memory(self, sharers: int) -> int:
        return available_memory(sharers)

    def allocate(self, size: int) -> DeviceBytes:
        padded = np.empty(size + _PAGE, np.uint8)
        return padded[-padded.ctypes.data % _PAGE :][:size]

    def write(self, buffer: DeviceBytes, values: NDArray[Any]) -> None:
        buffer[:] = values.view(np.uint8)

    def read(self, buffer: DeviceBytes) -> NDArray[np.uint8]:
        return np.asarray(buffer)

    def bind_copy(self, target: DeviceBytes, source: DeviceBytes) -> BoundCall:
        return partial(np.copyto, target, source)


class Accelerator:
    def __init__(self, kind: str, index: int) -> None:
        try:
            import torch
        except ImportError:
            raise ValueError(f"--device {kind} needs torch: pip install torch") from None
        self._torch = torch
        self._module = getattr(torch, kind)
        count = self._module.device_count()
        if count == 0:
            raise ValueError(f"--device {kind}: torch {torch.__version__} sees no such device")
        # A launcher may show each rank only its own device.
        self.kind, self.index = kind, index % count
        self._module.set_device(self.index)
        self.name: str = self._module.get_device_name(self.index)
        self.timer: Timer = EventTimer(self._module)

    def available_memory(self, sharers: int) -> int:
        free, _total = self._module.mem_get_info(self.index)
        return int(free) // sharers

    def allocate(self, size: int) -> DeviceBytes:
        self._module.empty_cache()  # Libraries allocate outside torch's cache.
        try:
            return self._torch.empty(size, dtype=self._torch.uint8, device=self.kind)
        except self._torch.cuda.OutOfMemoryError as error:  # One class for every accelerator.
            raise MemoryError(str(error)) from None

    def write(self, buffer: DeviceBytes, values: NDArray[Any]) -> None:
        buffer.copy_(self._torch.from_numpy(values.view(np.uint8)))

    def read(self, buffer: DeviceBytes) -> NDArray[np.uint8]:
        self._module.synchronize()
        return np.asarray(buffer.cpu())

    def bind_copy(self, target: DeviceBytes, source: DeviceBytes) -> BoundCall:
        return partial(target.copy_, source)


def open_device(kind: str, index: int | None, placement: Placement) -> Device:
    """Without an `index`, the local rank picks the accelerator."""
    if index is None:
        index = placement.rank if placement.local_rank is None else placement.local_rank
    return Host() if kind == "cpu" else Accelerator(kind, index)
