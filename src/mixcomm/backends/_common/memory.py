"""The local steps of a collective, on the kind of memory that a library works on."""

from typing import TYPE_CHECKING, Protocol, TypeVar

import numpy as np

from mixcomm import _core

if TYPE_CHECKING:
    from torch import Tensor

Bytes = TypeVar("Bytes", memoryview, "Tensor")
"""Contiguous bytes: a memoryview on the host, and a flat uint8 tensor on a GPU."""
OtherBytes = TypeVar("OtherBytes", memoryview, "Tensor")

ITEMSIZES = {
    **dict.fromkeys(("bool", "int8", "uint8"), 1),
    **dict.fromkeys(("int16", "uint16", "float16", "bfloat16"), 2),
    **dict.fromkeys(("int32", "uint32", "float32"), 4),
    **dict.fromkeys(("int64", "uint64", "float64", "complex64"), 8),
    "complex128": 16,
}


class Memory(Protocol[Bytes]):
    def empty(self, length: int) -> Bytes: ...

    def copy(self, out: Bytes, x: Bytes) -> None: ...

    def reduce(self, out: Bytes, x: Bytes, parts: int, dtype: str, op: str) -> None:
        """Combine the `parts` equal parts of `x`, in order."""

    def divide(self, x: Bytes, dtype: str, divisor: int) -> None: ...


class HostMemory:
    def empty(self, length: int) -> memoryview:
        return np.empty(length, np.uint8).data

    def copy(self, out: memoryview, x: memoryview) -> None:
        out[:] = x

    def reduce(self, out: memoryview, x: memoryview, parts: int, dtype: str, op: str) -> None:
        _core.reduce_locally(out, x, parts, dtype, ITEMSIZES[dtype], op)

    def divide(self, x: memoryview, dtype: str, divisor: int) -> None:
        values = np.frombuffer(x, dtype)
        with np.errstate(all="ignore"):
            values /= divisor


HOST = HostMemory()
