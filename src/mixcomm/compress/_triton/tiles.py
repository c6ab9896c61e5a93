"""The blocks that one program works on, and how they are read from a tensor and written to it.

Values have the shape [run, block, element], for a block's 8 runs of 32 elements. Triton then gives
a block to 8 threads rather than to a whole warp, which halves the instructions of an encoder for
sm_90. A tile starts at a 64-bit offset, and all offsets within it have 32 bits.
"""

import triton
import triton.language as tl

from mixcomm.compress import _codecs
from mixcomm.compress._triton.floats import narrow, widen

BLOCK = tl.constexpr(_codecs.BLOCK)
RUN = tl.constexpr(32)
RUNS = tl.constexpr(_codecs.BLOCK // 32)
# Each thread holds 32 values of each array, which fit in its registers. This is not tuned on a GPU.
WARPS = 4
BLOCKS = tl.constexpr(4 * WARPS)
TILE = tl.constexpr(4 * WARPS * _codecs.BLOCK)


@triton.jit
def runs(count: tl.constexpr) -> tl.tensor:
    return tl.arange(0, count)[:, None, None]


@triton.jit
def indices() -> tl.tensor:
    """Each block's index in the tensor."""
    return tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)[None, :, None]


@triton.jit
def places() -> tl.tensor:
    """Each value's index in its block."""
    return runs(RUNS) * RUN + _elements()[None, None, :]


@triton.jit
def remaining(count: tl.tensor) -> tl.tensor:
    """How many of the tile's values are among the tensor's first `count`."""
    return tl.minimum(tl.maximum(count - _start(), 0), TILE).to(tl.int32)


@triton.jit
def valid_in_blocks(count: tl.tensor) -> tl.tensor:
    """The same for each block."""
    starts = tl.arange(0, BLOCKS)[None, :, None] * BLOCK
    return tl.minimum(tl.maximum(remaining(count) - starts, 0), BLOCK)


@triton.jit
def load(x: tl.tensor, count: tl.tensor) -> tl.tensor:
    """In float32, with zeros from `count` on. Only an access without a mask is vectorised."""
    offsets, left = _offsets(), remaining(count)
    pointers = x + _start() + offsets
    stored = tl.load(pointers) if left == TILE else tl.load(pointers, offsets < left, 0.0)
    return tl.reshape(widen(stored), RUNS, BLOCKS, RUN)


@triton.jit
def store(x: tl.tensor, count: tl.tensor, values: tl.tensor) -> tl.tensor:
    """Returns what the dtype of `x` has kept, with a row for each run."""
    offsets, left = _offsets(), remaining(count)
    pointers = x + _start() + offsets
    stored = narrow(tl.reshape(values, RUNS * BLOCKS, RUN), x.dtype.element_ty)
    if left == TILE:
        tl.store(pointers, stored)
    else:
        tl.store(pointers, stored, offsets < left)
    return widen(stored)


@triton.jit
def _start() -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * TILE


@triton.jit
def _offsets() -> tl.tensor:
    """A row for each run. Given three axes, Triton 3.6 would spread a block over all warps."""
    rows = tl.arange(0, RUNS * BLOCKS)[:, None]
    return rows % BLOCKS * BLOCK + rows // BLOCKS * RUN + _elements()[None, :]


@triton.jit
def _elements() -> tl.tensor:
    """A thread takes four at a time whatever their dtype, so that all arrays have one layout."""
    return tl.max_contiguous(tl.multiple_of(tl.arange(0, RUN), 4), 4)
