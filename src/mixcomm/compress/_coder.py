"""The arithmetic of the compressed collectives, and how it is done in host memory."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from mixcomm import _core
from mixcomm.compress._codecs import BLOCK, Codec, blocks_in

if TYPE_CHECKING:
    from torch import Tensor

HostArray: TypeAlias = NDArray[Any]
AnyArray: TypeAlias = "HostArray | Tensor"
Array = TypeVar("Array", HostArray, "Tensor")
"""The flat arrays of one coder: all NumPy's, or all torch's."""
Flag: TypeAlias = "bool | Tensor"
"""A tensor stays on its device, since reading it would wait for the GPU."""

# NumPy has no bfloat16, and only kernels look at the values.
HOST_DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": np.uint16}
_DTYPE_NAMES = {np.dtype(dtype): name for name, dtype in HOST_DTYPES.items()}
_CACHE_LINE = 64
# Measured on two hosts, on MPI: with half of this, hand-offs between threads added 18% at
# 10 Gbit/s; with twice this, a 1 Gbit/s link was idle for as much.
_SEGMENT_BYTES, _LEAST_MESSAGE_BYTES = 512 << 10, 32 << 10


@dataclass(frozen=True)
class Feedback(Generic[Array]):
    """The state of error feedback."""

    errors: Array
    """The accumulated rounding errors, padded to whole blocks."""
    updated: Array
    """It gets the new errors, so that a call which must not count leaves the old ones."""

    def part(self, start: int, count: int) -> "Feedback[Array]":
        span = slice(start, start + blocks_in(count) * BLOCK)
        return Feedback(self.errors[span], self.updated[span])


@dataclass(frozen=True)
class Dither:
    """Stochastic rounding. Block i draws its random numbers from `key + i`."""

    key: int

    def part(self, start: int, count: int) -> "Dither":  # noqa: ARG002
        return Dither((self.key + start // BLOCK) % 2**32)


Rounding: TypeAlias = Feedback[Array] | Dither | None
"""None is to nearest."""


class Coder(Protocol[Array]):
    """`payloads` are `parts` rows of bytes, which take the tensor's blocks round-robin."""

    codec: Codec

    def segment_blocks(self, parts: int) -> int:
        """The fewest blocks for each rank that are worth sending apart from the rest."""

    def scratch(self, purpose: str, count: int, dtype: str) -> Array:
        """Memory for the length of one call."""

    def scratch_like(self, purpose: str, count: int, like: Array) -> Array:
        """The same, with the dtype of `like`."""

    def encode(
        self, x: Array, weight: float, rounding: Rounding[Array], payloads: Array, parts: int
    ) -> None:
        """Encode `weight * x + errors`."""

    def merge(
        self,
        payloads: Array,
        count: int,
        divisor: float,
        rounding: Rounding[Array],
        payload: Array,
    ) -> None:
        """Encode `count` elements of `sum(payloads) / divisor + errors`."""

    def sum(
        self,
        payloads: Array,
        parts: int,
        own_part: int,
        own: Array,
        weight: float,
        divisor: float,
        out: Array,
    ) -> None:
        """Put `sum(payloads) / divisor` in `out`, with `weight * own` in place of one payload."""

    def decode(self, payloads: Array, parts: int, x: Array) -> Flag:
        """Fill `x`, and say whether it is finite."""

    def widen(self, x: Array) -> Array:
        """`x` in float32, which is `x` itself if it already is."""

    def as_bytes(self, x: Array) -> Array:
        """A view of `x`."""

    def is_finite(self, x: Array) -> Flag:
        """Whether all of `x`, which is float32, is finite."""

    def feedback(self, errors: AnyArray, spares: "ScratchPool") -> Feedback[Array]:
        """For errors that any coder left. In host memory, `spares` has room for the new ones."""

    def commit(self, feedback: Feedback[Array], spares: "ScratchPool", when: Flag) -> Array:
        """The errors to go on with: the updated ones, or else the old."""

    def clip(self, errors: Array, limit: float, when: Flag) -> None:
        """Bring the errors within `limit` of zero."""

    def may_be_false(self, flag: Flag) -> bool:
        """As far as can be told without waiting."""


class ScratchPool:
    """Scratch that grows to the largest call, for calls that run one at a time."""

    def __init__(self) -> None:
        self._areas: dict[str, HostArray] = {}

    def take(self, purpose: str, count: int, dtype: str) -> HostArray:
        nbytes = count * np.dtype(dtype).itemsize
        area = self._areas.get(purpose)
        if area is None or len(area) < nbytes:
            area = self._areas[purpose] = _aligned_zeros(nbytes)
        return area[:nbytes].view(dtype)

    def keep(self, purpose: str, instead_of: HostArray) -> HostArray:
        """What was last taken, for good. An array of the area's size is swapped for it."""
        taken = self.take(purpose, len(instead_of), instead_of.dtype.name)
        if taken.nbytes < len(self._areas[purpose]):
            instead_of[:] = taken
            return instead_of
        self._areas[purpose] = instead_of.view(np.uint8)
        return taken

    def release(self) -> None:
        self._areas.clear()


class KernelCoder:
    def __init__(self, codec: Codec, memory: ScratchPool) -> None:
        self.codec = codec
        self._memory = memory

    def segment_blocks(self, parts: int) -> int:
        return max(_SEGMENT_BYTES // parts, _LEAST_MESSAGE_BYTES) // self.codec.block_bytes

    def scratch(self, purpose: str, count: int, dtype: str) -> HostArray:
        return self._memory.take(purpose, count, dtype)

    def scratch_like(self, purpose: str, count: int, like: HostArray) -> HostArray:
        return self._memory.take(purpose, count, like.dtype.name)

    def encode(
        self,
        x: HostArray,
        weight: float,
        rounding: Rounding[HostArray],
        payloads: HostArray,
        parts: int,
    ) -> None:
        dtype = _DTYPE_NAMES[x.dtype]
        _core.encode_blocks(
            self.codec.name, x, dtype, weight, *_unpacked(rounding), payloads, parts
        )

    def merge(
        self,
        payloads: HostArray,
        count: int,
        divisor: float,
        rounding: Rounding[HostArray],
        payload: HostArray,
    ) -> None:
        _core.merge_blocks(self.codec.name, payloads, count, divisor, *_unpacked(rounding), payload)

    def sum(
        self,
        payloads: HostArray,
        parts: int,
        own_part: int,
        own: HostArray,
        weight: float,
        divisor: float,
        out: HostArray,
    ) -> None:
        mine, result = (own, _DTYPE_NAMES[own.dtype]), (out, _DTYPE_NAMES[out.dtype])
        _core.sum_blocks(
            self.codec.name, payloads, parts, own_part, *mine, weight, divisor, *result
        )

    def decode(self, payloads: HostArray, parts: int, x: HostArray) -> Flag:
        return _core.decode_blocks(self.codec.name, payloads, parts, x, _DTYPE_NAMES[x.dtype])

    def widen(self, x: HostArray) -> HostArray:
        if x.dtype == np.float32:
            return x
        # But for its ragged end, such a tensor is a payload of the codec of its dtype.
        codec = "fp16" if x.dtype == np.float16 else "bf16"
        wide = self.scratch("wide", len(x), "float32")
        whole = len(x) - len(x) % BLOCK
        _core.decode_blocks(codec, x[:whole], 1, wide[:whole], "float32")
        if whole < len(x):
            last = self.scratch("last", BLOCK, x.dtype.name)
            last[: len(x) - whole] = x[whole:]
            _core.decode_blocks(codec, last, 1, wide[whole:], "float32")
        return wide

    def as_bytes(self, x: HostArray) -> HostArray:
        return x.view(np.uint8)

    def is_finite(self, x: HostArray) -> Flag:
        return bool(np.isfinite(x).all())

    def feedback(self, errors: AnyArray, spares: ScratchPool) -> Feedback[HostArray]:
        return Feedback(on_host(errors), spares.take("errors", len(errors), "float32"))

    def commit(self, feedback: Feedback[HostArray], spares: ScratchPool, when: Flag) -> HostArray:
        return spares.keep("errors", instead_of=feedback.errors) if when else feedback.errors

    def clip(self, errors: HostArray, limit: float, when: Flag) -> None:
        if when:
            errors.clip(-limit, limit, out=errors)

    def may_be_false(self, flag: Flag) -> bool:
        return not flag


def on_host(array: AnyArray) -> HostArray:
    """As a NumPy array, which shares its memory where it can."""
    return array if isinstance(array, np.ndarray) else array.detach().cpu().numpy()


def new_errors(count: int) -> HostArray:
    return _aligned_zeros(4 * count).view(np.float32)


def _unpacked(
    rounding: Rounding[HostArray],
) -> tuple[HostArray | None, HostArray | None, int | None]:
    if isinstance(rounding, Feedback):
        return rounding.errors, rounding.updated, None
    return None, None, rounding.key if rounding else None


def _aligned_zeros(nbytes: int) -> HostArray:
    area = np.zeros(nbytes + _CACHE_LINE, np.uint8)
    start = -area.ctypes.data % _CACHE_LINE
    return area[start : start + nbytes]
