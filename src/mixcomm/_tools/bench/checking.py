"""Inputs whose results are exact in any order of reduction, and the count of wrong outputs.

Values are hashed from rank, position and a seed. They repeat with a prime period, so that a buffer
of any size is written and compared with little extra memory, while a piece that lands a power of
two away from its place still shows.
"""

from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixcomm._tools.bench.buffer_pool import BufferSlot
from mixcomm._tools.bench.devices import Device, DeviceBytes
from mixcomm._tools.bench.operations import Case

_PERIOD = 8191
_BLOCK = 32 * _PERIOD  # Elements written or compared in one go.
# These would overflow, or settle on a constant, if more ranks than this gave to one element.
_FEW_CONTRIBUTORS = {"prod": 3, "band": 3, "bor": 3}
# A sum takes as many ranks to an element as leaves each of them this many values to choose from.
_SUM_CHOICES = 8
# Dividing by other than a power of two rounds, and libraries differ in where they divide.
_AVERAGE_ULPS = 4
_COMBINE: dict[str, Any] = {
    "sum": np.add,
    "avg": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}


class Check:
    """One checked call on one rank: `prepare`, make the call, then `count_wrong`."""

    def __init__(self, case: Case, rank: int, device: Device, seed: int) -> None:
        self._case, self._rank, self._device, self._seed = case, rank, device, seed
        self._reduction = case.reduction if case.operation.reduces else None
        self._period = min(max(case.elements, 1), _PERIOD)

    def prepare(self, slot: BufferSlot) -> None:
        covered = self._case.in_place and self._case.operation.input == "message"
        if slot.input is None or not covered:
            for buffer, expected in self._expectations(slot):
                self._fill(buffer, expected == 0)  # Differs everywhere, so a missed write shows.
        if slot.input is not None:  # Second, since it may lie inside the output.
            self._fill(slot.input, self._input_of(self._rank))

    def count_wrong(self, slot: BufferSlot) -> int:
        dtype, ranks = self._case.dtype, self._case.ranks
        rounds = self._reduction == "avg" and ranks & (ranks - 1) != 0
        tolerance = _AVERAGE_ULPS * 2.0 ** (1 - dtype.exact_bits)
        wrong = 0
        for buffer, expected in self._expectations(slot):
            for block, stored in self._blocks(buffer, expected):
                got = dtype.decode(self._device.read(block).view(dtype.storage))
                want = dtype.decode(stored)
                right = np.isclose(got, want, rtol=tolerance, atol=0) if rounds else got == want
                wrong += len(want) - int(np.count_nonzero(right))
        return wrong

    def prepare_for_timing(self, slots: list[BufferSlot]) -> None:
        """Write every slot, with inputs that no number of calls turns into inf or a denormal."""
        case, first = self._case, slots[0]
        values = self._input_of(self._rank)
        feeds_back = case.in_place or case.operation.in_place
        if feeds_back and self._reduction in ("sum", "prod"):
            values = np.full(self._period, int(self._reduction == "prod"))
        for buffer in first:
            if buffer is not None:
                self._fill(buffer, values)
        for slot in slots[1:]:
            for target, source in zip(slot, first, strict=True):
                if source is not None:
                    self._device.bind_copy(target, source)()

    def _expectations(self, slot: BufferSlot) -> Iterator[tuple[DeviceBytes, NDArray[Any]]]:
        """Each piece of the output, with one period of the numbers that belong there."""
        case = self._case
        if slot.output is None:
            return
        pieces = case.operation.expect(self._rank, range(case.ranks), case.root)
        at = 0
        for piece in pieces:
            numbers = reduce(_COMBINE[case.reduction], map(self._input_of, piece.ranks))
            if self._reduction == "avg":
                numbers = numbers / case.ranks
            start, size = (
                piece.part * (case.elements // case.ranks),
                len(slot.output) // len(pieces),
            )
            if case.operation.uneven:
                counts = case.send_counts(piece.ranks[0])
                start, size = sum(counts[: piece.part]), counts[piece.part] * case.dtype.itemsize
            if size:
                yield slot.output[at : at + size], np.roll(numbers, -start)
            at += size

    def _input_of(self, rank: int) -> NDArray[Any]:
        """One period of a rank's input."""
        dtype, ranks, reduction = self._case.dtype, self._case.ranks, self._reduction
        largest = 2**dtype.exact_bits - 1
        neutral = {"prod": 1, "band": largest, "min": largest}.get(reduction or "", 0)
        contributors = min(ranks, _FEW_CONTRIBUTORS.get(reduction or "", ranks))
        noise = _noise(self._seed * ranks + rank, self._period)
        if dtype.kind == "bool":
            contributors = min(ranks, 2) if reduction else ranks
            numbers = noise % 2
        else:
            if reduction in ("sum", "avg"):
                contributors = min(ranks, largest // _SUM_CHOICES)
                largest //= contributors
            elif reduction == "prod":
                largest = 2 ** (dtype.exact_bits // contributors) - 1
            numbers = 1 + noise % largest
        if dtype.kind == "complex":
            numbers = numbers + 1j * numbers[::-1]
        takes_part = (np.arange(self._period) + rank) % ranks < contributors
        values: NDArray[Any] = np.where(takes_part, numbers, neutral)
        return values.astype(bool) if dtype.kind == "bool" else values

    def _fill(self, buffer: DeviceBytes, period: NDArray[Any]) -> None:
        for block, stored in self._blocks(buffer, period):
            self._device.write(block, stored)

    def _blocks(
        self, buffer: DeviceBytes, period: NDArray[Any]
    ) -> Iterator[tuple[DeviceBytes, NDArray[Any]]]:
        itemsize = self._case.dtype.itemsize
        elements = len(buffer) // itemsize
        stored = np.resize(self._case.dtype.encode(period), min(elements, _BLOCK))
        for start in range(0, elements, _BLOCK):
            yield buffer[start * itemsize : (start + _BLOCK) * itemsize], stored[: elements - start]


def _noise(stream: int, length: int) -> NDArray[Any]:
    """SplitMix64, since NumPy's generators may differ between its versions."""
    state = np.arange(1, length + 1, dtype=np.uint64) + np.uint64(stream * _PERIOD)
    state *= np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(multiplier)
    return (state >> np.uint64(1)).astype(np.int64)
