"""The local steps of a collective on a GPU, whose bytes are flat uint8 torch tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_COMBINE: dict[str, Callable[..., Any]] = {
    "sum": torch.add,
    "avg": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}
# torch has no arithmetic on these.
_SIGNED = {"uint16": "int16", "uint32": "int32", "uint64": "int64"}


class GpuMemory:
    """Each step is queued on the current stream."""

    def __init__(self, device: int) -> None:
        self.device = torch.device("cuda", device)

    def empty(self, length: int) -> Tensor:
        return torch.empty(length, dtype=torch.uint8, device=self.device)

    def copy(self, out: Tensor, x: Tensor) -> None:
        out.copy_(x)

    def reduce(self, out: Tensor, x: Tensor, parts: int, dtype: str, op: str) -> None:
        if not len(out):
            return
        kind = getattr(torch, _SIGNED.get(dtype, dtype))
        result, rows = out.view(kind), x.view(kind).view(parts, -1)
        # With its top bit flipped, an unsigned number compares as a signed one does.
        flip = dtype in _SIGNED and op in ("min", "max")
        if flip:
            rows.bitwise_xor_(torch.iinfo(kind).min)
        narrow = dtype in ("float16", "bfloat16")
        total = self.empty(2 * len(out)).view(torch.float32) if narrow else result
        total.copy_(rows[0])
        for part in range(1, parts):
            _COMBINE[op](total, rows[part], out=total)
        if op == "avg":
            _divide(torch.view_as_real(total) if total.is_complex() else total, parts)
        if flip:
            total.bitwise_xor_(torch.iinfo(kind).min)
        if narrow:
            result.copy_(total)

    def divide(self, x: Tensor, dtype: str, divisor: int) -> None:
        _divide(x.view(getattr(torch, dtype)), divisor)


def _divide(x: Tensor, divisor: int) -> None:
    """For a number, CUDA would multiply by its rounded reciprocal. 16 bits do not show that."""
    is_exact = divisor.bit_count() == 1 or x.itemsize == 2
    x.div_(divisor if is_exact else x.new_full((), divisor))
