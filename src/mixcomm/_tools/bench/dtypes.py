"""The element types that can be measured, described without torch."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

_ARITHMETIC = ("sum", "prod", "max", "min", "avg")
REDUCTIONS = (*_ARITHMETIC, "band", "bor", "bxor")

Kind = Literal["bool", "integer", "float", "complex", "fp8"]
_MEANINGFUL: dict[Kind, set[str]] = {
    "bool": set(REDUCTIONS) - {"avg"},
    "integer": set(REDUCTIONS) - {"avg"},
    "float": set(_ARITHMETIC),
    "complex": {"sum", "prod", "avg"},
    "fp8": set(),
}


@dataclass(frozen=True)
class DType:
    name: str  # torch's
    kind: Kind
    exact_bits: int  # Every whole number below 2**exact_bits is exact.
    nccl_name: str | None = None
    stored_as: str | None = None  # What holds the bits where NumPy lacks the type.

    @property
    def storage(self) -> np.dtype[Any]:
        return np.dtype(self.stored_as or self.name)

    @property
    def itemsize(self) -> int:
        return self.storage.itemsize

    def can_reduce(self, reduction: str) -> bool:
        return reduction in _MEANINGFUL[self.kind]

    def encode(self, numbers: NDArray[Any]) -> NDArray[Any]:
        """Store `numbers`. fp8 is only ever copied, so there they stand for bit patterns."""
        if self.name == "bfloat16":
            return (numbers.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
        return numbers.astype(self.storage)

    def decode(self, stored: NDArray[Any]) -> NDArray[Any]:
        if self.name == "bfloat16":
            return (stored.astype(np.uint32) << 16).view(np.float32)
        return stored


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("int8", "integer", 7, "int8"),
        DType("uint8", "integer", 8, "uint8"),
        DType("int16", "integer", 15),
        DType("uint16", "integer", 16),
        DType("int32", "integer", 31, "int32"),
        DType("uint32", "integer", 32, "uint32"),
        DType("int64", "integer", 62, "int64"),
        DType("uint64", "integer", 62, "uint64"),
        DType("float16", "float", 11, "half"),
        DType("float32", "float", 24, "float"),
        DType("float64", "float", 53, "double"),
        DType("bfloat16", "float", 8, "bfloat16", stored_as="uint16"),
        DType("float8_e4m3fn", "fp8", 6, "f8e4m3", stored_as="uint8"),
        DType("float8_e5m2", "fp8", 6, "f8e5m2", stored_as="uint8"),
        DType("complex64", "complex", 22),  # Two bits are spare for the cross terms of a product.
        DType("complex128", "complex", 51),
        DType("bool", "bool", 1),
    )
}
_ALIASES = {dtype.nccl_name: dtype.name for dtype in DTYPES.values()} | {
    "short": "int16",
    "int": "int32",
    "long": "int64",
    "cfloat": "complex64",
    "cdouble": "complex128",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "fp64": "float64",
}


def find_dtypes(names: Iterable[str]) -> list[DType]:
    """Look types up by torch's or nccl-tests' names. "all" means what it does in nccl-tests."""
    found = []
    for name in map(str.lower, names):
        if name == "all":
            found += [dtype for dtype in DTYPES.values() if dtype.nccl_name]
        elif (dtype := DTYPES.get(_ALIASES.get(name, name))) is not None:
            found.append(dtype)
        else:
            raise ValueError(f"unknown dtype {name!r}; choose from {', '.join(DTYPES)}, all")
    return list(dict.fromkeys(found))


def find_reductions(names: Iterable[str]) -> list[str]:
    found: list[str] = []
    for name in map(str.lower, names):
        if name not in (*REDUCTIONS, "all"):
            raise ValueError(
                f"unknown reduction {name!r}; choose from {', '.join(REDUCTIONS)}, all"
            )
        found += _ARITHMETIC if name == "all" else [name]
    return list(dict.fromkeys(found))
