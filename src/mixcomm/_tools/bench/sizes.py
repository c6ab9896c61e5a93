"""Ways to choose the sizes of a sweep.

Each applies its sizes to a case, smallest first, given the bytes that a rank's buffers may take.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from mixcomm._tools.bench.operations import Case

_MAX_SIZES = 100_000  # More would run for hours, and is surely a slip.


@dataclass(frozen=True)
class ByteRange:
    """nccl-tests' sweep: `first` to `last` bytes, by `factor` if above 1, else by `step`."""

    first: int
    last: int
    factor: int = 1
    step: int = 1 << 20

    def __post_init__(self) -> None:
        if self.first > self.last:
            raise ValueError(f"-b {self.first} is larger than -e {self.last}")
        if self.factor == 1 and self.last - self.first > self.step * _MAX_SIZES:
            raise ValueError(
                f"steps of {self.step} bytes make over {_MAX_SIZES} sizes; raise -i, or give -f"
            )

    def apply(self, case: Case, _memory: int, /) -> list[Case]:
        sizes = [self.first]
        while (size := self._after(sizes[-1])) <= self.last:
            sizes.append(size)
        return _distinct(with_bytes(case, size) for size in sizes)

    def _after(self, size: int) -> int:
        return max(size * self.factor, 1) if self.factor > 1 else size + max(self.step, 1)


@dataclass(frozen=True)
class Scan:
    """ds_bench's sweep: inputs of ranks * 2**p elements, for 0 < p < `maxsize`."""

    maxsize: int

    def apply(self, case: Case, _memory: int, /) -> list[Case]:
        inputs_in_message = case.ranks if case.operation.input == "part" else 1
        return [
            replace(case, elements=inputs_in_message * case.ranks << power)
            for power in range(1, self.maxsize)
        ]


@dataclass(frozen=True)
class Largest:
    """ds_bench's single size: the largest that the memory holds."""

    def apply(self, case: Case, memory: int, /) -> list[Case]:
        unit = replace(case, elements=case.ranks)
        return [replace(case, elements=max(memory // unit.footprint, 1) * case.ranks)]


Sizes = ByteRange | Scan | Largest


def with_bytes(case: Case, size: int) -> Case:
    """Round `size` down to whole elements and equal parts, but never down to nothing."""
    unit = case.ranks if case.operation.in_parts else 1
    units = max(size // (unit * case.dtype.itemsize), 1) if size else 0
    return replace(case, elements=units * unit)


def _distinct(cases: Iterable[Case]) -> list[Case]:
    return list({case.elements: case for case in cases}.values())


def parse_size(text: str) -> int:
    """Read "4096", "1.5k" or "64MiB". Units are powers of 1024."""
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?(?:([kmgt])i?)?b?", text.lower())
    if not found:
        raise ValueError(f"{text!r} is not a size such as 4096, 64K or 1.5G")
    return int(float(found[1]) * (1 << 10 * " kmgt".index(found[2] or " ")))


def scale_size(size: float) -> tuple[float, str]:
    """`size` in its natural unit, with that unit's prefix: 1536 gives (1.5, "K")."""
    power = min(max(int(size).bit_length() - 1, 0) // 10, 4)
    return size / 1024**power, " KMGT"[power].strip()


def format_size(size: float) -> str:
    value, prefix = scale_size(size)
    return f"{value:.4g} {prefix}{'iB' if prefix else 'B'}"


def describe_route(ranges: Iterable[tuple[int | None, str]]) -> str:
    """Such as "mpi up to 96 KiB, then gloo"."""
    return ", then ".join(
        backend if end is None else f"{backend} up to {format_size(end)}" for end, backend in ranges
    )
