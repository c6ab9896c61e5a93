"""Arithmetic with the bits of the CPU's kernels, where Triton's own would give others.

A GPU turns every NaN that it converts into one pattern, Triton's `/` and `sqrt` are approximate,
and its interpreter does not round to bfloat16.
"""

import triton
import triton.language as tl

INFINITY = tl.constexpr(float("inf"))
# Adding this to a float32 below 2^22 leaves no bits for its fraction.
_NO_FRACTION = tl.constexpr(1.5 * 2**23)


@triton.jit
def bits_of(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def widen(stored: tl.tensor) -> tl.tensor:
    """To float32. A NaN keeps its sign and its fraction."""
    if stored.dtype == tl.bfloat16:
        values = from_bits(stored.to(tl.int16, bitcast=True).to(tl.int32) << 16)
    elif stored.dtype == tl.float16:
        nan = stored.to(tl.int16, bitcast=True).to(tl.int32) << 13 | 0x7FC00000
        values = stored.to(tl.float32)
        values = tl.where(values == values, values, from_bits(nan))
    else:
        values = stored.to(tl.float32)
    return values


@triton.jit
def narrow(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """From float32, to nearest even."""
    bits = bits_of(values)
    if dtype == tl.bfloat16:
        half = tl.where(values == values, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        stored = half.to(tl.int16).to(dtype, bitcast=True)
    elif dtype == tl.float16:
        nan = (bits >> 16 & 0x8000 | 0x7E00 | bits >> 13 & 0x3FF).to(tl.int16)
        half = tl.where(values == values, values.to(dtype).to(tl.int16, bitcast=True), nan)
        stored = half.to(dtype, bitcast=True)
    else:
        stored = values
    return stored


@triton.jit
def divide(values: tl.tensor, divisors: tl.tensor) -> tl.tensor:
    """Triton 3.4 takes a subnormal for zero here, so decoding must not divide."""
    return tl.div_rn(values, tl.cast(divisors, tl.float32))


@triton.jit
def root(values: tl.tensor) -> tl.tensor:
    """Triton 3.4's `sqrt_rn` takes a subnormal for zero, so it is never given one."""
    tiny = values < 2.0**-64
    return tl.sqrt_rn(values * tl.where(tiny, 2.0**64, 1.0)) * tl.where(tiny, 2.0**-32, 1.0)


@triton.jit
def nearest(values: tl.tensor) -> tl.tensor:
    """To the even one of two, for magnitudes below 2^22."""
    return (values + _NO_FRACTION) - _NO_FRACTION


@triton.jit
def clamp(values: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """To within `limit` of zero. A NaN stays."""
    return tl.where(values > limit, limit, tl.where(values < -limit, -limit, values))
