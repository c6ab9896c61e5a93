"""The codecs. A new one is a class here, and its kernels in `csrc/kernels/codec_formats.h` and
`_triton/formats.py`.

The methods are the kernels again in torch operations, for a GPU without Triton. They work on a row
for each block, and never read a value back to the host. CUDA's arithmetic gives every NaN the same
bits and a CPU's does not, so `unpack` makes its NaNs from integers.
"""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch
    from torch import Tensor

BLOCK = 256
"""Elements that share a scale."""

SMALLEST_NORMAL = 2.0**-126


def blocks_in(count: int) -> int:
    return -(-count // BLOCK)


class Codec(ABC):
    name: str
    block_bytes: int
    has_feedback: bool
    needs_feedback = False
    """Whether it is of no use without."""

    @abstractmethod
    def pack(self, values: "Tensor", valid: "Tensor") -> "Tensor":
        """Rows of bytes from rows of float32, which are zero wherever `valid` is false."""

    def pack_stochastically(self, values: "Tensor", valid: "Tensor", key: int) -> "Tensor":  # noqa: ARG002
        """The same without bias, if the codec is coarse enough to need that."""
        return self.pack(values, valid)

    @abstractmethod
    def unpack(self, blocks: "Tensor") -> "Tensor":
        """Rows of float32 from rows of bytes."""


class OneBit(Codec):
    name = "1bit"
    block_bytes = 4 + BLOCK // 8
    has_feedback = needs_feedback = True

    def pack(self, values: "Tensor", valid: "Tensor") -> "Tensor":
        import torch

        # The squares may leave the range of a float, which the values need not have.
        rough = _sum_by_halves(values.square())
        shift = torch.where(rough < 2.0**-80, 2.0**80, torch.where(rough.isfinite(), 1.0, 2.0**-80))
        shift = shift.float()
        mean = _sum_by_halves((values * shift).square()) / valid.sum(1, keepdim=True)
        # Not every build of torch rounds the root of a float32 correctly.
        scale = mean.double().sqrt().float() / shift
        negative = (values < 0).view(len(values), -1, 8)
        signs = (negative * _bit_values(values)).sum(2, dtype=torch.uint8)
        return torch.cat([scale.view(torch.uint8), signs], 1)

    def unpack(self, blocks: "Tensor") -> "Tensor":
        import torch

        scale = _words(blocks[:, :4])
        negative = (blocks[:, 4:, None] & _bit_values(blocks)).flatten(1) != 0
        return (scale ^ -(2**31)).where(negative, scale).view(torch.float32)


class _Grid:
    """Each block's range, in equal steps."""

    def __init__(self, values: "Tensor", steps: int) -> None:
        self.low, high = values.aminmax(dim=1, keepdim=True)
        self.has_zero = (self.low <= 0) & (high >= 0)
        # Given a number, CUDA would multiply by its reciprocal, which can change the last bit.
        step = (high - self.low) / high.new_full((), steps)
        self.finite = step.isfinite()
        self.step = step.where(self.finite & (step >= SMALLEST_NORMAL), 0)
        self.per_step = self.step.reciprocal().where(self.step != 0, 0)


class Linear(Codec):
    has_feedback = True

    def __init__(self, bits: int) -> None:
        self.name = f"int{bits}"
        self.block_bytes = 8 + BLOCK * bits // 8
        self._bits, self._top = bits, (1 << bits) - 1

    def pack(self, values: "Tensor", valid: "Tensor") -> "Tensor":
        values = values.where(valid, values[:, :1])
        grid = _Grid(values, self._top)
        # Where zero is in range, the grid is moved by up to half a step so that zero is on it.
        base = ((grid.low * grid.per_step).round() * grid.step).where(grid.has_zero, grid.low)
        return self._store(grid, base, ((values - base) * grid.per_step).round_())

    def pack_stochastically(self, values: "Tensor", valid: "Tensor", key: int) -> "Tensor":
        values = values.where(valid, values[:, :1])
        # A value that was cut off would be biased, so the grid has a step to spare for that move.
        grid = _Grid(values, self._top - 1)
        origin = grid.low.where(~grid.has_zero, 0)
        below = (-grid.low * grid.per_step).ceil().where(grid.has_zero, 0)
        levels = ((values - origin) * grid.per_step + _dither(values, key)).round_() + below
        return self._store(grid, origin - below * grid.step, levels)

    def unpack(self, blocks: "Tensor") -> "Tensor":
        import torch

        header, levels = _words(blocks[:, :8]), blocks[:, 8:]
        if self._bits == 4:
            levels = torch.cat([levels & self._top, levels >> 4], 1)
        base, step = header.view(torch.float32).chunk(2, dim=1)
        return _with_nan(levels * step + base, header[:, :1] | 0x400000)

    def _store(self, grid: _Grid, base: "Tensor", levels: "Tensor") -> "Tensor":
        import torch

        header = torch.cat([(base + 0).where(grid.finite, torch.nan), grid.step], 1)
        levels = levels.clamp_(0, self._top).nan_to_num_().byte()
        if self._bits == 4:
            levels = levels[:, : BLOCK // 2] | levels[:, BLOCK // 2 :] << 4
        return torch.cat([header.view(torch.uint8), levels], 1)


class Cast(Codec):
    block_bytes = 2 * BLOCK
    has_feedback = False

    def __init__(self, name: str, dtype: str) -> None:
        self.name = name
        self.dtype = dtype

    def pack(self, values: "Tensor", valid: "Tensor") -> "Tensor":  # noqa: ARG002
        import torch

        return values.to(getattr(torch, self.dtype)).view(torch.uint8)

    def unpack(self, blocks: "Tensor") -> "Tensor":
        import torch

        halves = blocks.view(torch.int16).int()
        if self.dtype == "bfloat16":
            return (halves << 16).view(torch.float32)
        return _with_nan(blocks.view(torch.float16).float(), halves << 13 | 0x7FC00000)


CODECS: dict[str, Codec] = {
    codec.name: codec
    for codec in (OneBit(), Linear(4), Linear(8), Cast("bf16", "bfloat16"), Cast("fp16", "float16"))
}


def codec_named(name: object, argument: str = "codec") -> Codec:
    if not isinstance(name, str) or name not in CODECS:
        raise ValueError(f"{argument}={name!r} is not one of {', '.join(CODECS)}")
    return CODECS[name]


def stateless_codec_named(name: object, argument: str = "codec") -> Codec:
    """For a use that has no error feedback."""
    if (codec := codec_named(name, argument)).needs_feedback:
        raise ValueError(
            f"{argument}={name!r} works only with error feedback, which is not kept here: use "
            + ", ".join(each.name for each in CODECS.values() if not each.needs_feedback)
        )
    return codec


def narrow(values: "Tensor", dtype: "torch.dtype") -> "Tensor":
    """From float32, with the NaNs that the kernels give."""
    import torch

    if dtype == torch.float32:
        return values
    if dtype == torch.bfloat16:
        return _with_nan(values.to(dtype), values.new_full((), 0x7FC0, dtype=torch.int16))
    bits = values.view(torch.int32)
    return _with_nan(values.to(dtype), (bits >> 16 & -0x8000 | 0x7E00 | bits >> 13 & 0x3FF).short())


def _with_nan(values: "Tensor", bits: "Tensor") -> "Tensor":
    """With `bits` in place of each NaN."""
    return bits.where(values.isnan(), values.view(bits.dtype)).view(values.dtype)


def _sum_by_halves(rows: "Tensor") -> "Tensor":
    """In the kernel's order, so that the bits agree."""
    while rows.shape[1] > 1:
        first, second = rows.chunk(2, dim=1)
        rows = first + second
    return rows


def _dither(like: "Tensor", key: int) -> "Tensor":
    """The kernel's `Dither`, for each row. torch's int32 has a sign, so it works in int64."""
    import torch

    first = torch.arange(key, key + len(like), device=like.device) & 0xFFFFFFFF
    for _ in range(2):
        first = (first ^ first >> 16) * 0x45D9F3B & 0xFFFFFFFF
    offsets = torch.arange(BLOCK, device=like.device) * 0x9E3779B9
    return ((first ^ first >> 16).int()[:, None] + offsets.int()).float() * 2.0**-32


def _bit_values(like: "Tensor") -> "Tensor":
    import torch

    return 1 << torch.arange(8, dtype=torch.uint8, device=like.device)


def _words(columns: "Tensor") -> "Tensor":
    import torch

    return columns.contiguous().view(torch.int32)
