"""Turns memory that the host's ranks share into the tensor or array that `empty` returns."""

import math
import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

_MOST_BYTES = 2**62


class TensorSpec:
    """A shape and a dtype. Making it raises `TypeError` or `ValueError` for a bad one."""

    def __init__(self, shape: int | Sequence[int], dtype: Any) -> None:
        self._shape = _checked_shape(shape)
        torch = sys.modules.get("torch")
        self._torch = torch if torch is not None and isinstance(dtype, torch.dtype) else None
        self._dtype = dtype if self._torch else _checked_array_dtype(dtype)
        self.nbytes: int = math.prod(self._shape) * self._dtype.itemsize
        if self.nbytes >= _MOST_BYTES:
            raise ValueError(f"shape={self._shape} is impossibly large")

    def on(self, memory: "np.ndarray[Any, Any]") -> Any:
        """The tensor that lies in these bytes, and keeps them alive."""
        if (torch := self._torch) is None:
            return np.ndarray(self._shape, self._dtype, memory)
        storage = torch.from_numpy(memory).untyped_storage()
        return torch.empty(0, dtype=self._dtype, device="cpu").set_(storage, 0, self._shape)


def _checked_shape(shape: Any) -> tuple[int, ...]:
    try:
        lengths = tuple(map(operator.index, shape if np.ndim(shape) else [shape]))
    except (TypeError, ValueError):
        raise TypeError(
            f"shape must be an integer or a sequence of integers, not {shape!r}"
        ) from None
    if min(lengths, default=0) < 0:
        raise ValueError(f"shape={lengths} has a negative length")
    return lengths


def _checked_array_dtype(dtype: Any) -> "np.dtype[Any]":
    problem = TypeError(f"dtype must be a torch dtype or a NumPy dtype, not {dtype!r}")
    if dtype is None:
        raise problem
    try:
        checked: np.dtype[Any] = np.dtype(dtype)
    except (TypeError, ValueError):
        raise problem from None
    if checked.hasobject or checked.itemsize == 0:
        raise TypeError(f"the values of dtype {checked} do not lie in the array")
    return checked
