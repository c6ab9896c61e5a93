"""The memory that calls work on. All adapters on ordinary tensors get the very same bytes."""

from collections.abc import Callable
from typing import NamedTuple

from mixcomm._tools.bench.devices import Device, DeviceBytes
from mixcomm._tools.bench.operations import Case, Extent

_ALIGNMENT = 256  # As from cudaMalloc, and a whole number of cache lines.
# Calls rotate through slots, so that none finds its data in the cache from the last call. Together
# the slots should outgrow a last-level cache, but each has to be bound, which limits their number.
_ROTATION_BYTES = 64 << 20
_MAX_SLOTS = 256


class BufferSlot(NamedTuple):
    """The buffers of one call. One that this rank has no use for is None."""

    input: DeviceBytes | None
    output: DeviceBytes | None


class BufferPool:
    """One allocation, kept from case to case so that its pages fault in only once."""

    def __init__(
        self, device: Device, rank: int, allocate: Callable[[int], DeviceBytes] | None = None
    ) -> None:
        """`allocate` replaces the device's. It may be collective, since all ranks grow together."""
        self._device = device
        self._allocate = allocate or device.allocate
        self._rank = rank
        self._memory: DeviceBytes = device.allocate(0)

    def allocate_slots(self, case: Case, room: int) -> list[BufferSlot]:
        """Slots for `case`: as many as are useful within `room` bytes, and at least one."""
        operation = case.operation
        output_at = 0 if case.in_place else _aligned(case.bytes_of(operation.input))
        stride = output_at + _aligned(
            case.bytes_of("message" if case.in_place else operation.output)
        )
        count = max(1, min(min(room, _ROTATION_BYTES) // max(stride, 1), _MAX_SLOTS))
        if len(self._memory) < count * stride:
            self._memory = self._device.allocate(0)  # Never hold the old and the new together.
            self._memory = self._allocate(count * stride)

        def view(start: int, extent: Extent) -> DeviceBytes:
            size = case.bytes_of(extent)
            if case.in_place and extent == "part":
                start += self._rank * size
            return self._memory[start : start + size]

        sends = operation.moves_data and operation.senders(self._rank, case.root)
        receives = operation.moves_data and operation.receivers(self._rank, case.root)
        return [
            BufferSlot(
                view(index * stride, operation.input) if sends else None,
                view(index * stride + output_at, operation.output) if receives else None,
            )
            for index in range(count)
        ]


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
