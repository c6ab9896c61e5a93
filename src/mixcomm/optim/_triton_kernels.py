"""The passes of `_passes.py` as Triton kernels. One launch serves many tensors.

`table` has a `Row` for each of the `tensors`, and a program takes one tile of one of them. The
tensors have the type `dtype`. Their addresses, their lengths and their places in the flat buffers
are multiples of `width` elements, which is what lets a thread load that many at once.
Adam's divisor is `sqrt(variance + inner) + outer`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from mixcomm.compress._triton.floats import clamp, divide, narrow, root, widen
from mixcomm.compress._triton.launch import kernel

# Eight elements of each array for a thread, as in torch's own elementwise kernels. Not tuned.
TILE = tl.constexpr(1024)
_tiled = kernel(warps=4)


class Row(NamedTuple):
    """Each field takes 64 bits."""

    first_program: int
    first_tile: int
    """Among those of all parameters. A pass stores three figures for each tile."""
    start: int
    length: int
    data: int
    remainder: int
    anchor: int
    rate: float
    decay: float
    """The weights become `data * decay - update * rate`."""


_FIELDS = tl.constexpr(len(Row._fields))
_FIRST_PROGRAM, _FIRST_TILE, _START, _LENGTH, _DATA, _REMAINDER, _ANCHOR, _RATE, _DECAY = map(
    tl.constexpr, range(len(Row._fields))
)


@_tiled
def read_gradients(
    table: tl.tensor,
    tensors: tl.int32,
    scratch: tl.tensor,
    momentum: tl.tensor,
    variance: tl.tensor,
    inner: tl.float32,
    outer: tl.float32,
    figures: tl.tensor,
    scale: tl.tensor,
    factor: tl.float32,
    beta1: tl.float32,
    limit: tl.float32,
    stores: tl.constexpr,
    dtype: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """`stores` is "gradient", "update" or "nothing". The figure is the sum of squares."""
    row, index, flat, inside = _locate(table, tensors, width)
    values = widen(tl.load(_array(row + _DATA, dtype, width) + index, inside, 0.0))
    if stores == "update":
        old, frozen = tl.load(momentum + flat, inside), tl.load(variance + flat, inside)
    if scale is not None:
        values = divide(values, tl.load(scale))
    values *= factor
    if stores == "update":
        update = divide(_lerp(values, old, beta1), _divisor(frozen, inner, outer))
        tl.store(scratch + flat, clamp(update, limit), inside)
    elif stores == "gradient":
        tl.store(scratch + flat, values, inside)
    tl.store(_figures(figures, row), _squares(values, inside))


@_tiled
def exact_step(
    table: tl.tensor,
    tensors: tl.int32,
    scratch: tl.tensor,
    momentum: tl.tensor,
    variance: tl.tensor,
    inner: tl.float32,
    outer: tl.float32,
    alpha1: tl.float32,
    alpha2: tl.float32,
    beta2: tl.float32,
    descends: tl.constexpr,
    dtype: tl.constexpr,
    width: tl.constexpr,
) -> None:
    row, index, flat, inside = _locate(table, tensors, width)
    gradient = tl.load(scratch + flat, inside)
    first = _lerp(tl.load(momentum + flat, inside), gradient, alpha1)
    second = tl.load(variance + flat, inside) * beta2 + gradient * alpha2 * gradient
    if descends:
        weights = _load_weights(row, index, inside, dtype, width)
    tl.store(momentum + flat, first, inside)
    tl.store(variance + flat, second, inside)
    update = divide(first, _divisor(second, inner, outer))
    if descends:
        _descend(row, index, inside, weights, update, dtype, width)
    else:
        tl.store(scratch + flat, update, inside)


@_tiled
def frozen_step(
    table: tl.tensor,
    tensors: tl.int32,
    scratch: tl.tensor,
    momentum: tl.tensor,
    variance: tl.tensor,
    inner: tl.float32,
    outer: tl.float32,
    syncs: tl.constexpr,
    dtype: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """A step that `syncs` starts from the anchors, and its updates are masked already."""
    row, index, flat, inside = _locate(table, tensors, width)
    update, frozen = tl.load(scratch + flat, inside), tl.load(variance + flat, inside)
    if syncs:
        weights = tl.load(_anchors(row, dtype, width) + index, inside)
    else:
        weights = _load_weights(row, index, inside, dtype, width)
        update = tl.where(frozen == 0, 0.0, update)
    update = clamp(update, 1.0)
    tl.store(momentum + flat, update * _divisor(frozen, inner, outer), inside)
    _descend(row, index, inside, weights, update, dtype, width)


@_tiled
def descend(
    table: tl.tensor,
    tensors: tl.int32,
    scratch: tl.tensor,
    dtype: tl.constexpr,
    width: tl.constexpr,
) -> None:
    row, index, flat, inside = _locate(table, tensors, width)
    weights = _load_weights(row, index, inside, dtype, width)
    _descend(row, index, inside, weights, tl.load(scratch + flat, inside), dtype, width)


@_tiled
def clipped_step(
    table: tl.tensor,
    tensors: tl.int32,
    scratch: tl.tensor,
    momentum: tl.tensor,
    variance: tl.tensor,
    inner: tl.float32,
    outer: tl.float32,
    drift: tl.tensor,
    alpha: tl.float32,
    sample: tl.constexpr,
    descends: tl.constexpr,
    dtype: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """`sample` is what `scratch` holds for the momentum: "gradient", "normalized" or "nothing"."""
    row, index, flat, inside = _locate(table, tensors, width)
    first, frozen = tl.load(momentum + flat, inside), tl.load(variance + flat, inside)
    if sample != "nothing":
        gradient = tl.load(scratch + flat, inside)
    if drift is not None:
        drifted = tl.load(drift + flat, inside)
    if descends:
        weights = _load_weights(row, index, inside, dtype, width)
    divisor = _divisor(frozen, inner, outer)
    if sample != "nothing":
        first = _lerp(first, gradient * divisor if sample == "normalized" else gradient, alpha)
        tl.store(momentum + flat, first, inside)
    update = clamp(divide(first, divisor), 1.0)
    if drift is not None:
        tl.store(drift + flat, drifted + update * _number(row + _RATE, tl.float32), inside)
    if descends:
        _descend(row, index, inside, weights, update, dtype, width)


@_tiled
def set_anchors(
    table: tl.tensor, tensors: tl.int32, dtype: tl.constexpr, width: tl.constexpr
) -> None:
    row, index, _, inside = _locate(table, tensors, width)
    weights = _load_weights(row, index, inside, dtype, width)
    tl.store(_anchors(row, dtype, width) + index, weights, inside)


@_tiled
def measure_updates(
    table: tl.tensor,
    tensors: tl.int32,
    scratch: tl.tensor,
    momentum: tl.tensor,
    variance: tl.tensor,
    inner: tl.float32,
    outer: tl.float32,
    figures: tl.tensor,
    fresh_variance: tl.tensor,
    weight_decay: tl.float32,
    alpha: tl.float32,
    beta2: tl.float32,
    weight: tl.float32,
    is_frozen: tl.constexpr,
    dtype: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """The figures are two sums of squares, and if the variance `is_frozen` the largest ratio."""
    row, index, flat, inside = _locate(table, tensors, width)
    update, frozen = tl.load(scratch + flat, inside), tl.load(variance + flat, inside)
    weights = widen(tl.load(_array(row + _DATA, dtype, width) + index, inside))
    if is_frozen:
        old, fresh = tl.load(momentum + flat, inside), tl.load(fresh_variance + flat, inside)
        update, divisor = clamp(update, 1.0), _divisor(frozen, inner, outer)
        implied = old * (alpha - 1) + update * divisor
        fresh = fresh * beta2 + implied * weight * implied
        tl.store(momentum + flat, update * divisor, inside)
        ratios = divide(divisor, _divisor(fresh, inner, outer))
        tl.store(_figures(figures, row) + 2, tl.max(tl.where(inside, ratios, 0.0)))
    else:
        fresh = frozen
    decayed = update + weights * weight_decay
    tl.store(fresh_variance + flat, fresh, inside)
    tl.store(scratch + flat, decayed, inside)
    tl.store(_figures(figures, row), _squares(update if is_frozen else weights, inside))
    tl.store(_figures(figures, row) + 1, _squares(decayed, inside))


@_tiled
def combine_figures(bounds: tl.tensor, figures: tl.tensor, out: tl.tensor) -> None:
    """A program makes two norms and a maximum of the figures of the tiles within its `bounds`.

    Atomic additions would save this launch, but their order changes from run to run.
    """
    tensor = tl.program_id(0)
    first, end = tl.load(bounds + 2 * tensor), tl.load(bounds + 2 * tensor + 1)
    sums, other_sums = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
    largest = tl.zeros([TILE], tl.float32)
    while first < end:
        tiles = first + tl.arange(0, TILE)
        sums += tl.load(figures + 3 * tiles, tiles < end, 0.0)
        other_sums += tl.load(figures + 3 * tiles + 1, tiles < end, 0.0)
        largest = tl.maximum(largest, tl.load(figures + 3 * tiles + 2, tiles < end, 0.0))
        first += TILE
    tl.store(out + 3 * tensor, root(tl.sum(sums)))
    tl.store(out + 3 * tensor + 1, root(tl.sum(other_sums)))
    tl.store(out + 3 * tensor + 2, tl.max(largest))


@triton.jit
def _locate(table: tl.tensor, tensors: tl.tensor, width: tl.constexpr) -> tl.tuple:
    """The program's row, its 64-bit indices in the tensor and in the buffers, and their mask."""
    low, high = 0, tensors
    while high - low > 1:
        middle = (low + high) // 2
        started = tl.load(table + middle * _FIELDS + _FIRST_PROGRAM) <= tl.program_id(0)
        low, high = tl.where(started, middle, low), tl.where(started, high, middle)
    row = table + low * _FIELDS
    index = _tile(row) * TILE + tl.arange(0, TILE)
    start = tl.multiple_of(tl.load(row + _START), width)
    length = tl.multiple_of(tl.load(row + _LENGTH), width)
    return row, index, start + index, index < length


@triton.jit
def _tile(row: tl.tensor) -> tl.tensor:
    return tl.program_id(0) - tl.load(row + _FIRST_PROGRAM)


@triton.jit
def _figures(figures: tl.tensor, row: tl.tensor) -> tl.tensor:
    return figures + 3 * (tl.load(row + _FIRST_TILE) + _tile(row))


@triton.jit
def _array(field: tl.tensor, dtype: tl.constexpr, width: tl.constexpr) -> tl.tensor:
    pointer = tl.load(field).to(tl.pointer_type(dtype))
    return tl.multiple_of(pointer, width * dtype.primitive_bitwidth // 8)


@triton.jit
def _anchors(row: tl.tensor, dtype: tl.constexpr, width: tl.constexpr) -> tl.tensor:
    return _array(row + _ANCHOR, tl.float64 if dtype == tl.float64 else tl.float32, width)


@triton.jit
def _number(field: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.load(field).to(tl.float64, bitcast=True).to(dtype)


@triton.jit
def _load_weights(
    row: tl.tensor, index: tl.tensor, inside: tl.tensor, dtype: tl.constexpr, width: tl.constexpr
) -> tl.tensor:
    """In float32 at least. A pass loads them before it stores anything, to overlap all loads."""
    weights = tl.load(_array(row + _DATA, dtype, width) + index, inside)
    if dtype.primitive_bitwidth == 16:
        remainder = tl.load(_array(row + _REMAINDER, tl.float32, width) + index, inside)
        weights = widen(weights) + remainder
    return weights


@triton.jit
def _descend(
    row: tl.tensor,
    index: tl.tensor,
    inside: tl.tensor,
    weights: tl.tensor,
    update: tl.tensor,
    dtype: tl.constexpr,
    width: tl.constexpr,
) -> None:
    exact = weights * _number(row + _DECAY, weights.dtype)
    exact -= update * _number(row + _RATE, tl.float32)
    if dtype.primitive_bitwidth == 16:
        kept = narrow(exact, dtype)
        tl.store(_array(row + _REMAINDER, tl.float32, width) + index, exact - widen(kept), inside)
    else:
        kept = exact
    tl.store(_array(row + _DATA, dtype, width) + index, kept, inside)


@triton.jit
def _divisor(variance: tl.tensor, inner: tl.tensor, outer: tl.tensor) -> tl.tensor:
    return root(variance + inner) + outer


@triton.jit
def _lerp(start: tl.tensor, end: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """From the nearer end, as torch does it."""
    difference = end - start
    return tl.where(weight < 0.5, start + difference * weight, end + difference * (weight - 1))


@triton.jit
def _squares(values: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(inside, values * values, 0.0))
