"""The blocks of csrc/kernels/codec_formats.h.

A codec is a function that packs a tile and one that unpacks it, named in `pack` and `unpack`.
`blocks` are pointers to bytes, and `present` says which of them may be used. A block has `valid`
values and then zeros, and a block of zeros must become bytes of zero.
"""

import triton
import triton.language as tl

from mixcomm.compress._codecs import SMALLEST_NORMAL
from mixcomm.compress._triton.floats import (
    INFINITY,
    bits_of,
    divide,
    from_bits,
    narrow,
    nearest,
    root,
    widen,
)
from mixcomm.compress._triton.tiles import BLOCKS, RUN, RUNS, places, runs

_SMALLEST_NORMAL = tl.constexpr(SMALLEST_NORMAL)
_GOLDEN_RATIO = tl.constexpr(0x9E3779B9 - 2**32)


# The functions are named here, not passed in, because Triton 3.4 would go on using a kernel from
# its cache on disk after a function that was an argument has changed.
@triton.jit
def pack(
    codec: tl.constexpr,
    values: tl.tensor,
    valid: tl.tensor,
    is_ragged: tl.tensor,
    keys: tl.tensor,
    blocks: tl.tensor,
    present: tl.tensor,
) -> tl.tensor:
    """Returns what `unpack` will give. `keys` are those of stochastic rounding, or None.

    A tile `is_ragged` if some block of it is not whole.
    """
    if codec == "1bit":
        sent = _pack_signs(values, valid, blocks, present)
    elif codec == "int4":
        sent = _pack_levels(4, values, valid, is_ragged, keys, blocks, present)
    elif codec == "int8":
        sent = _pack_levels(8, values, valid, is_ragged, keys, blocks, present)
    elif codec == "bf16":
        sent = _pack_cast(tl.bfloat16, values, blocks, present)
    elif codec == "fp16":
        sent = _pack_cast(tl.float16, values, blocks, present)
    return sent


@triton.jit
def unpack(codec: tl.constexpr, blocks: tl.tensor, present: tl.tensor) -> tl.tensor:
    if codec == "1bit":
        values = _unpack_signs(blocks, present)
    elif codec == "int4":
        values = _unpack_levels(4, blocks, present)
    elif codec == "int8":
        values = _unpack_levels(8, blocks, present)
    elif codec == "bf16":
        values = _unpack_cast(tl.bfloat16, blocks, present)
    elif codec == "fp16":
        values = _unpack_cast(tl.float16, blocks, present)
    return values


@triton.jit
def _pack_signs(
    values: tl.tensor, valid: tl.tensor, blocks: tl.tensor, present: tl.tensor
) -> tl.tensor:
    # The squares may leave the range of a float, which the values need not have.
    rough = _sum_by_halves(values * values)
    shift = tl.where(rough < 2.0**-80, 2.0**80, tl.where(rough < INFINITY, 1.0, 2.0**-80))
    shifted = values * shift
    mean = divide(_sum_by_halves(shifted * shifted), tl.maximum(valid, 1))
    scale = bits_of(root(mean) * divide(1.0, shift))
    negative = (values < 0).to(tl.int32)
    signs = tl.sum(negative << tl.arange(0, RUN), 2, keep_dims=True)
    tl.store(_words(blocks), scale, present)
    tl.store(_words(blocks) + 1 + runs(RUNS), signs, present)
    return from_bits(scale ^ (negative << 31))


@triton.jit
def _unpack_signs(blocks: tl.tensor, present: tl.tensor) -> tl.tensor:
    scale = tl.load(_words(blocks), present, 0)
    quads = tl.load(blocks + 4 + runs(RUNS) * 4 + _quads() // 2, present, 0).to(tl.int32)
    signs = (quads >> (_quads() % 2 * 4))[:, :, :, None] >> tl.arange(0, 4) << 31
    return from_bits(scale ^ tl.reshape(signs, RUNS, BLOCKS, RUN))


@triton.jit
def _sum_by_halves(terms: tl.tensor) -> tl.tensor:
    """In the order of the CPU's kernel, which `tl.sum` keeps only for two terms."""
    for _ in tl.static_range(3):  # From 8 runs to one,
        terms = tl.sum(tl.reshape(terms, 2, terms.shape[0] // 2, BLOCKS, RUN), 0)
    for _ in tl.static_range(5):  # and from its 32 elements to one.
        terms = tl.sum(tl.reshape(terms, 1, BLOCKS, 2, terms.shape[2] // 2), 2)
    return terms


@triton.jit
def _pack_levels(
    bits: tl.constexpr,
    values: tl.tensor,
    valid: tl.tensor,
    is_ragged: tl.tensor,
    keys: tl.tensor,
    blocks: tl.tensor,
    present: tl.tensor,
) -> tl.tensor:
    top: tl.constexpr = (1 << bits) - 1
    if is_ragged:
        first = _block_sums(tl.where(places() == 0, values, 0.0))
        values = tl.where(places() < valid, values, first)
    low = tl.min(tl.min(values, 0, keep_dims=True), 2, keep_dims=True)
    high = tl.max(tl.max(values, 0, keep_dims=True), 2, keep_dims=True)
    has_zero = (low <= 0) & (high >= 0)
    # Stochastic rounding must cut no value off, so its grid has a step to spare.
    step = divide(high - low, top if keys is None else top - 1)
    finite = (step < INFINITY) & (_block_sums(values * 0.0) == 0)  # `max` passes over a NaN.
    step = tl.where(finite & (step >= _SMALLEST_NORMAL), step, 0.0)
    per_step = tl.where(step == 0, 0.0, divide(1.0, step))
    # Where zero is in range, the grid is moved so that zero is on it.
    if keys is None:
        base = tl.where(has_zero, nearest(low * per_step) * step, low)
        levels = nearest((values - base) * per_step)
    else:
        origin = tl.where(has_zero, 0.0, low)
        depth = (origin - low) * per_step
        below = nearest(depth)
        below += (below < depth).to(tl.float32)
        base = origin - below * step
        levels = nearest((values - origin) * per_step + _dither(keys)) + below
    levels = tl.minimum(tl.maximum(levels, 0.0), top)
    base = tl.where(finite, base + 0.0, float("nan"))
    header = tl.where(_quads() == 0, base, step)
    tl.store(_words(blocks) + _quads(), bits_of(header), present & (_quads() < 2))
    quads = tl.reshape(levels.to(tl.int32), 8 // bits, bits, BLOCKS, RUN // 4, 4)
    tl.store(_level_words(bits, blocks), tl.sum(tl.sum(quads << _shifts(bits), 4), 0), present)
    return levels * step + base


@triton.jit
def _unpack_levels(bits: tl.constexpr, blocks: tl.tensor, present: tl.tensor) -> tl.tensor:
    base, step = tl.load(_words(blocks), present, 0), tl.load(_words(blocks) + 1, present, 0)
    words = tl.load(_level_words(bits, blocks), present, 0)
    quads = (words[None, :, :, :, None] >> _shifts(bits)) & ((1 << bits) - 1)
    levels = tl.reshape(quads, RUNS, BLOCKS, RUN).to(tl.float32)
    values = levels * from_bits(step) + from_bits(base)
    # A CPU passes on the NaN in `base`.
    return tl.where(values == values, values, from_bits(base | 0x400000))


@triton.jit
def _level_words(bits: tl.constexpr, blocks: tl.tensor) -> tl.tensor:
    """With 4 bits, the block's last four runs share the bytes of its first four."""
    return _words(blocks) + 2 + runs(bits) * (RUN // 4) + _quads()


@triton.jit
def _shifts(bits: tl.constexpr) -> tl.tensor:
    """A level's place in its word, along [half of a byte, run, block, quad, element]."""
    return tl.arange(0, 8 // bits)[:, None, None, None, None] * 4 + tl.arange(0, 4) * 8


@triton.jit
def _dither(keys: tl.tensor) -> tl.tensor:
    first = keys.to(tl.uint32, bitcast=True)
    for _ in tl.static_range(2):
        first = (first ^ first >> 16) * 0x45D9F3B
    first = (first ^ first >> 16).to(tl.int32, bitcast=True)
    return (first + places() * _GOLDEN_RATIO).to(tl.float32) * 2.0**-32


@triton.jit
def _pack_cast(
    dtype: tl.constexpr, values: tl.tensor, blocks: tl.tensor, present: tl.tensor
) -> tl.tensor:
    stored = narrow(values, dtype)
    tl.store(_halves(dtype, blocks), stored, present)
    return widen(stored)


@triton.jit
def _unpack_cast(dtype: tl.constexpr, blocks: tl.tensor, present: tl.tensor) -> tl.tensor:
    return widen(tl.load(_halves(dtype, blocks), present, 0.0))


@triton.jit
def _halves(dtype: tl.constexpr, blocks: tl.tensor) -> tl.tensor:
    """A payload starts a whole number of blocks into an allocation, so these are aligned."""
    return tl.multiple_of(blocks.to(tl.pointer_type(dtype)), [8, 8, 8]) + places()


@triton.jit
def _words(blocks: tl.tensor) -> tl.tensor:
    return blocks.to(tl.pointer_type(tl.int32))


@triton.jit
def _quads() -> tl.tensor:
    """The groups of four elements in a run. Each is one thread's."""
    return tl.arange(0, RUN // 4)[None, None, :]


@triton.jit
def _block_sums(values: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(values, 0, keep_dims=True), 2, keep_dims=True)
