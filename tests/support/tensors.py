"""Tensors of any dtype and layout, set in storage that shows stray writes."""

import math

import ml_dtypes
import numpy as np
import torch

FLOATS = ("float64", "float32", "float16", "bfloat16")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
COMPLEX = ("complex64", "complex128")
FP8 = ("float8_e4m3fn", "float8_e5m2")
DTYPES = (*FLOATS, *INTEGERS, "bool", *COMPLEX, *FP8)
LIBRARIES = ("numpy", "torch")

# The dtypes for which each reduction has a meaning.
REDUCIBLE = {
    "sum": (*FLOATS, *INTEGERS, "bool", *COMPLEX),
    "avg": (*FLOATS, *COMPLEX),
    "prod": (*FLOATS, *INTEGERS, "bool", *COMPLEX),
    "min": (*FLOATS, *INTEGERS, "bool"),
    "max": (*FLOATS, *INTEGERS, "bool"),
    "band": (*INTEGERS, "bool"),
    "bor": (*INTEGERS, "bool"),
    "bxor": (*INTEGERS, "bool"),
}
REDUCTIONS = [(op, dtype) for op, dtypes in REDUCIBLE.items() for dtype in dtypes]

# Bytes on either side of a tensor: more than any vector store could overshoot by.
MARGIN = 128
# Its period is prime, so that no misplaced copy of the filler looks like the filler.
_FILLER = np.arange(3, 254, dtype=np.uint8)


def numpy_dtype(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def random_bits(rng, shape, dtype):
    """Any bit patterns at all, NaNs with payloads among them."""
    dtype = numpy_dtype(dtype)
    if dtype == np.bool_:
        return rng.integers(0, 2, shape, dtype=np.bool_)
    length = int(np.prod(shape)) * dtype.itemsize
    words = rng.bit_generator.random_raw(length // 8 + 1)
    return words.view(np.uint8)[:length].view(dtype).reshape(shape)


def _transposed(count):
    rows = math.gcd(count, 6)
    return (rows, count // rows), (1, rows), 0


def _sliced(count):
    rows = math.gcd(count, 6)
    return (rows, count // rows), (count // rows + 3, 1), 2


def _channels_last(count):
    batch = math.gcd(count, 2)
    channels = math.gcd(count // batch, 3)
    height = math.gcd(count // (batch * channels), 2)
    width = count // (batch * channels * height)
    strides = (channels * height * width, 1, channels * width, channels)
    return (batch, channels, height, width), strides, 0


# Element count -> shape, strides and offset, in elements.
LAYOUTS = {
    "contiguous": lambda count: ((count,), (1,), 0),
    "offset": lambda count: ((count,), (1,), 1),
    "squeezed": lambda count: ((), (), 0) if count == 1 else ((1, count, 1), (7, 1, 5), 0),
    "strided": lambda count: ((count,), (3,), 0),
    "reversed": lambda count: ((count,), (-1,), count),
    "transposed": _transposed,
    "sliced": _sliced,
    "channels_last": _channels_last,
}


class GuardedTensor:
    """`tensor` holds `values` in logical order, in the midst of storage that must not change."""

    def __init__(self, values, layout="contiguous", library="numpy", empty=np.empty):
        self._dtype = values.dtype
        self._shape, strides, offset = LAYOUTS[layout](values.size)
        itemsize = self._dtype.itemsize
        reach = sum(
            length * max(step, 0) for length, step in zip(self._shape, strides, strict=True)
        )
        self._strides = [step * itemsize for step in strides]
        self._offset = MARGIN + offset * itemsize
        length = self._offset + (reach + 1) * itemsize + MARGIN
        self._storage = empty(length, np.uint8)
        self._storage[:] = np.tile(_FILLER, length // _FILLER.size + 1)[:length]

        self.tensor = self._view(self._storage)
        self.tensor[...] = values.reshape(self._shape)
        self._original = self._storage.copy()
        if library == "torch" and layout != "reversed":  # torch has no negative strides.
            flat = torch.from_numpy(self._storage).view(getattr(torch, self._dtype.name))
            self.tensor = flat.as_strided(self._shape, strides, self._offset // itemsize)

    def read(self):
        """The values now, after checking that nothing around them was written."""
        values = self._view(self._storage)
        self._view(self._original)[...] = values
        assert np.array_equal(self._storage, self._original), "neighbouring storage was written"
        return values.flatten()

    def _view(self, storage):
        return np.ndarray(self._shape, self._dtype, storage, self._offset, self._strides)


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    wrong = np.flatnonzero(actual.view(np.uint8) != expected.view(np.uint8)) // actual.itemsize
    assert not wrong.size, (
        f"element {wrong[0]} of {actual.size} is {actual[wrong[0]]}, not {expected[wrong[0]]}"
    )
