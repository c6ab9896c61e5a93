"""The passes of the compressed collectives, for any codec. Each goes through memory once.

Payloads are `parts` rows of `part_blocks` blocks, each of `block_bytes`.
"""

import triton
import triton.language as tl

from mixcomm.compress._triton.floats import clamp
from mixcomm.compress._triton.formats import pack, unpack
from mixcomm.compress._triton.launch import kernel
from mixcomm.compress._triton.tiles import (
    BLOCK,
    TILE,
    WARPS,
    indices,
    load,
    places,
    remaining,
    store,
    valid_in_blocks,
)

_tiled = kernel(WARPS, unaligned=("payloads", "payload", "flag"))


@_tiled
def encode(
    x: tl.tensor,
    count: tl.int64,
    weight: tl.float32,
    errors: tl.tensor,
    updated: tl.tensor,
    key: tl.int32,
    dithers: tl.constexpr,
    payloads: tl.tensor,
    parts: tl.int32,
    part_blocks: tl.int32,
    codec: tl.constexpr,
    block_bytes: tl.constexpr,
) -> None:
    values = load(x, count) * weight
    blocks = _dealt(payloads, parts, part_blocks, block_bytes)
    present = indices() < parts * part_blocks
    _emit(codec, values, count, errors, updated, key, dithers, blocks, present)


@_tiled
def merge(
    payloads: tl.tensor,
    count: tl.int64,
    reciprocal: tl.float32,
    errors: tl.tensor,
    updated: tl.tensor,
    key: tl.int32,
    dithers: tl.constexpr,
    payload: tl.tensor,
    parts: tl.int32,
    part_blocks: tl.int32,
    codec: tl.constexpr,
    block_bytes: tl.constexpr,
) -> None:
    present = indices() < part_blocks
    total = unpack(codec, _block(payloads, 0, indices(), part_blocks, block_bytes), present)
    total = _add_parts(codec, total, payloads, 0, parts, part_blocks, block_bytes)
    blocks = _block(payload, 0, indices(), part_blocks, block_bytes)
    _emit(codec, total * reciprocal, count, errors, updated, key, dithers, blocks, present)


@_tiled
def add_up(
    payloads: tl.tensor,
    own: tl.tensor,
    own_part: tl.int32,
    count: tl.int64,
    weight: tl.float32,
    reciprocal: tl.float32,
    out: tl.tensor,
    parts: tl.int32,
    part_blocks: tl.int32,
    codec: tl.constexpr,
    block_bytes: tl.constexpr,
) -> None:
    total = load(own, count) * weight
    total = _add_parts(codec, total, payloads, own_part, parts, part_blocks, block_bytes)
    store(out, count, total * reciprocal)


@_tiled
def decode(
    payloads: tl.tensor,
    x: tl.tensor,
    count: tl.int64,
    flag: tl.tensor,
    parts: tl.int32,
    part_blocks: tl.int32,
    codec: tl.constexpr,
    block_bytes: tl.constexpr,
) -> None:
    blocks = _dealt(payloads, parts, part_blocks, block_bytes)
    kept = store(x, count, unpack(codec, blocks, valid_in_blocks(count) > 0))
    # Padding decodes to zero, or to a magnitude that the block has anyway.
    _clear_unless_finite(flag, kept)


@_tiled
def check_finite(x: tl.tensor, count: tl.int64, flag: tl.tensor) -> None:
    _clear_unless_finite(flag, load(x, count))


@_tiled
def copy_unless(flag: tl.tensor, source: tl.tensor, target: tl.tensor, count: tl.int64) -> None:
    if tl.load(flag) == 0:
        store(target, count, load(source, count))


@_tiled
def clamp_if(flag: tl.tensor, x: tl.tensor, count: tl.int64, limit: tl.float32) -> None:
    if tl.load(flag) != 0:
        store(x, count, clamp(load(x, count), limit))


@triton.jit
def _emit(
    codec: tl.constexpr,
    values: tl.tensor,
    count: tl.tensor,
    errors: tl.tensor,
    updated: tl.tensor,
    key: tl.tensor,
    dithers: tl.constexpr,
    blocks: tl.tensor,
    present: tl.tensor,
) -> None:
    """Encode the tile. `errors` and `updated` are whole blocks, or None."""
    valid, is_ragged = valid_in_blocks(count), remaining(count) < TILE
    padded = (count + (BLOCK - 1)) // BLOCK * BLOCK
    if errors is not None:
        values += load(errors, padded)
    if is_ragged:
        values = tl.where(places() < valid, values, 0.0)
    keys = key + indices() if dithers else None
    sent = pack(codec, values, valid, is_ragged, keys, blocks, present)
    if errors is not None:
        store(updated, padded, tl.where(places() < valid, values - sent, 0.0))


@triton.jit
def _add_parts(
    codec: tl.constexpr,
    total: tl.tensor,
    payloads: tl.tensor,
    omitted: tl.tensor,
    parts: tl.tensor,
    part_blocks: tl.tensor,
    block_bytes: tl.constexpr,
) -> tl.tensor:
    """Add all parts but one, in order."""
    added = 0
    while added < parts - 1:  # Triton 3.6 cannot interpret `range(parts)` with NumPy 2.4.
        part = added + (added >= omitted).to(tl.int32)
        blocks = _block(payloads, part, indices(), part_blocks, block_bytes)
        total += unpack(codec, blocks, indices() < part_blocks)
        added += 1
    return total


@triton.jit
def _clear_unless_finite(flag: tl.tensor, values: tl.tensor) -> None:
    tl.store(flag, False, tl.sum(tl.sum(values * 0.0, 0)) != 0)


@triton.jit
def _dealt(
    payloads: tl.tensor, parts: tl.tensor, part_blocks: tl.tensor, block_bytes: tl.constexpr
) -> tl.tensor:
    """The parts take the tensor's blocks in turn."""
    return _block(payloads, indices() % parts, indices() // parts, part_blocks, block_bytes)


@triton.jit
def _block(
    payloads: tl.tensor,
    part: tl.tensor,
    index: tl.tensor,
    part_blocks: tl.tensor,
    block_bytes: tl.constexpr,
) -> tl.tensor:
    return payloads + (part * part_blocks + index).to(tl.int64) * block_bytes
