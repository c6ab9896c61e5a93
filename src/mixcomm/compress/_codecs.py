"""The codecs. A new one is a class here, and its kernel in `csrc/kernels/codec_formats.h`.

The methods are the kernels again in torch operations, for tensors on a GPU. They work on a row
for each block, and never read a value back to the host.
"""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

BLOCK = 256
"""Elements that share a scale."""

_SMALLEST_NORMAL = 2.0**-126


def blocks_in(count: int) -> int:
    return -(-count // BLOCK)


class Codec(ABC):
    name: str
    block_bytes: int
    has_feedback: bool

    @abstractmethod
    def pack(self, values: "Tensor", valid: "Tensor") -> "Tensor":
        """Rows of bytes from rows of float32, which are zero wherever `valid` is false."""

    @abstractmethod
    def unpack(self, blocks: "Tensor") -> "Tensor":
        """Rows of float32 from rows of bytes."""


class OneBit(Codec):
    name = "1bit"
    block_bytes = 4 + BLOCK // 8
    has_feedback = True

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
        scale = _floats(blocks[:, :4])
        negative = (blocks[:, 4:, None] & _bit_values(blocks)).flatten(1) != 0
        return (-scale).where(negative, scale)


class Int8(Codec):
    name = "int8"
    block_bytes = 8 + BLOCK
    has_feedback = True

    def pack(self, values: "Tensor", valid: "Tensor") -> "Tensor":
        import torch

        values = values.where(valid, values[:, :1])
        low, high = values.aminmax(dim=1, keepdim=True)
        # Given a number, CUDA would multiply by its reciprocal, which can change the last bit.
        step = (high - low) / high.new_full((), 255)
        finite = step.isfinite()
        step = step.where(finite & (step >= _SMALLEST_NORMAL), 0)
        per_step = step.reciprocal().where(step != 0, 0)
        # Where zero is in range, the grid is moved by up to half a step so that zero is on it.
        base = ((low * per_step).round() * step).where((low <= 0) & (high >= 0), low)
        levels = ((values - base) * per_step).round_().clamp_(0, 255).nan_to_num_()
        header = torch.cat([(base + 0).where(finite, torch.nan), step], 1)
        return torch.cat([header.view(torch.uint8), levels.byte()], 1)

    def unpack(self, blocks: "Tensor") -> "Tensor":
        header = _floats(blocks[:, :8])
        return blocks[:, 8:] * header[:, 1:] + header[:, :1]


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

        return blocks.view(getattr(torch, self.dtype)).float()


CODECS: dict[str, Codec] = {
    codec.name: codec
    for codec in (OneBit(), Int8(), Cast("bf16", "bfloat16"), Cast("fp16", "float16"))
}


def codec_named(name: object) -> Codec:
    if not isinstance(name, str) or name not in CODECS:
        raise ValueError(f"codec={name!r} is not one of {', '.join(CODECS)}")
    return CODECS[name]


def _sum_by_halves(rows: "Tensor") -> "Tensor":
    """In the kernel's order, so that the bits agree."""
    while rows.shape[1] > 1:
        first, second = rows.chunk(2, dim=1)
        rows = first + second
    return rows


def _bit_values(like: "Tensor") -> "Tensor":
    import torch

    return 1 << torch.arange(8, dtype=torch.uint8, device=like.device)


def _floats(columns: "Tensor") -> "Tensor":
    import torch

    return columns.contiguous().view(torch.float32)
