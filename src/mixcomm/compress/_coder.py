"""The arithmetic of a compressed all-reduce, and how it is done in host memory."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from mixcomm import _core
from mixcomm.compress._codecs import BLOCK, Codec

Array = Any
"""A flat NumPy array, or a flat torch tensor, as the coder has it."""
Flag = Any
"""A bool, or a tensor of one that stays on its device."""

# NumPy has no bfloat16, and only kernels look at the values.
HOST_DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": np.uint16}
_DTYPE_NAMES = {np.dtype(dtype): name for name, dtype in HOST_DTYPES.items()}
_CACHE_LINE = 64
# Measured on two hosts, on MPI: with half of this, hand-offs between threads added 18% at
# 10 Gbit/s; with twice this, a 1 Gbit/s link was idle for as much.
_SEGMENT_BYTES, _LEAST_MESSAGE_BYTES = 512 << 10, 32 << 10


class Feedback(NamedTuple):
    errors: Array = None
    """The accumulated rounding errors, padded to whole blocks; None if it is not kept."""
    backup: Array = None
    """It gets the errors as they were."""


class Coder(Protocol):
    """`payloads` are `parts` rows of bytes, which take the tensor's blocks round-robin."""

    codec: Codec

    def segment_blocks(self, parts: int) -> int:
        """The fewest blocks for each rank that are worth sending apart from the rest."""

    def scratch(self, purpose: str, count: int, dtype: str) -> Array:
        """Memory for the length of one call."""

    def to_device(self, errors: Array) -> Array:
        """Errors that any coder left, where this one can use them."""

    def encode(
        self, x: Array, weight: float, feedback: Feedback, payloads: Array, parts: int
    ) -> None:
        """Encode `weight * x + errors`."""

    def merge(
        self, payloads: Array, count: int, divisor: float, feedback: Feedback, payload: Array
    ) -> None:
        """Encode `count` elements of `sum(payloads) / divisor + errors`."""

    def decode(self, payloads: Array, parts: int, x: Array) -> Flag:
        """Fill `x`, and say whether it is finite."""

    def widen(self, x: Array) -> Array:
        """`x` in float32, which is `x` itself if it already is."""

    def restore(self, feedback: Feedback, unless: Flag) -> None:
        """Put the errors back as they were."""

    def clip(self, errors: Array, limit: float, when: Flag) -> None:
        """Bring the errors within `limit` of zero."""

    def may_be_false(self, flag: Flag) -> bool:
        """As far as can be told without waiting."""


class ScratchPool:
    """Scratch that grows to the largest call, for calls that run one at a time."""

    def __init__(self) -> None:
        self._areas: dict[str, Array] = {}

    def take(self, purpose: str, count: int, dtype: str) -> Array:
        nbytes = count * np.dtype(dtype).itemsize
        area = self._areas.get(purpose)
        if area is None or len(area) < nbytes:
            area = self._areas[purpose] = _aligned_zeros(nbytes)
        return area[:nbytes].view(dtype)

    def release(self) -> None:
        self._areas.clear()


class KernelCoder:
    def __init__(self, codec: Codec, memory: ScratchPool) -> None:
        self.codec = codec
        self.scratch = memory.take

    def segment_blocks(self, parts: int) -> int:
        return max(_SEGMENT_BYTES // parts, _LEAST_MESSAGE_BYTES) // self.codec.block_bytes

    def to_device(self, errors: Array) -> Array:
        return on_host(errors)

    def encode(
        self, x: Array, weight: float, feedback: Feedback, payloads: Array, parts: int
    ) -> None:
        dtype = _DTYPE_NAMES[x.dtype]
        _core.encode_blocks(self.codec.name, x, dtype, weight, *feedback, payloads, parts)

    def merge(
        self, payloads: Array, count: int, divisor: float, feedback: Feedback, payload: Array
    ) -> None:
        _core.merge_blocks(self.codec.name, payloads, count, divisor, *feedback, payload)

    def decode(self, payloads: Array, parts: int, x: Array) -> Flag:
        return _core.decode_blocks(self.codec.name, payloads, parts, x, _DTYPE_NAMES[x.dtype])

    def widen(self, x: Array) -> Array:
        if x.dtype == np.float32:
            return x
        # But for its ragged end, such a tensor is a payload of the codec of its dtype.
        codec = "fp16" if x.dtype == np.float16 else "bf16"
        wide, last = self.scratch("wide", len(x), "float32"), self.scratch("last", BLOCK, x.dtype)
        whole = len(x) - len(x) % BLOCK
        _core.decode_blocks(codec, x[:whole], 1, wide[:whole], "float32")
        if whole < len(x):
            last[: len(x) - whole] = x[whole:]
            _core.decode_blocks(codec, last, 1, wide[whole:], "float32")
        return wide

    def restore(self, feedback: Feedback, unless: Flag) -> None:
        if not unless:
            feedback.errors[:] = feedback.backup

    def clip(self, errors: Array, limit: float, when: Flag) -> None:
        if when:
            errors.clip(-limit, limit, out=errors)

    def may_be_false(self, flag: Flag) -> bool:
        return not flag


def on_host(array: Array) -> Array:
    """As a NumPy array, which shares its memory where it can."""
    return array if isinstance(array, np.ndarray) else array.detach().cpu().numpy()


def new_errors(count: int) -> Array:
    return _aligned_zeros(4 * count).view(np.float32)


def _aligned_zeros(nbytes: int) -> Array:
    area = np.zeros(nbytes + _CACHE_LINE, np.uint8)
    start = -area.ctypes.data % _CACHE_LINE
    return area[start : start + nbytes]
