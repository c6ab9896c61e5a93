"""The same arithmetic in torch operations, for a GPU without Triton. Nothing here waits for it."""

import numpy as np
import torch
from torch import Tensor

from mixcomm.compress._codecs import BLOCK, Codec, blocks_in, narrow
from mixcomm.compress._coder import AnyArray, Dither, Feedback, Flag, Rounding, ScratchPool

# Each operation is a launch, so segments are long. A temporary takes 64 to 128 MiB.
_SEGMENT_BLOCKS = 1 << 16


class TorchCoder:
    def __init__(self, codec: Codec, device: torch.device) -> None:
        self.codec = codec
        self._device = device

    def segment_blocks(self, parts: int) -> int:
        return -(-_SEGMENT_BLOCKS // parts)

    def scratch(self, purpose: str, count: int, dtype: str) -> Tensor:  # noqa: ARG002
        return torch.empty(count, dtype=getattr(torch, dtype), device=self._device)

    def scratch_like(self, purpose: str, count: int, like: Tensor) -> Tensor:  # noqa: ARG002
        return like.new_empty(count)

    def encode(
        self,
        x: Tensor,
        weight: float,
        rounding: Rounding[Tensor],
        payloads: Tensor,
        parts: int,
    ) -> None:
        blocks = self._pack(_rows(x.float() * weight), len(x), rounding)
        padded = torch.nn.functional.pad(blocks, (0, 0, 0, -len(blocks) % parts))
        self._in_tensor_order(payloads, parts).copy_(padded.view(-1, parts, blocks.shape[1]))

    def merge(
        self,
        payloads: Tensor,
        count: int,
        divisor: float,
        rounding: Rounding[Tensor],
        payload: Tensor,
    ) -> None:
        payload.zero_()
        if count == 0:
            return
        parts = self._unpack(payloads, len(payloads) // len(payload), count)
        merged = self._pack(_rows(sum(parts[1:], parts[0]) * reciprocal(divisor)), count, rounding)
        payload[: merged.numel()] = merged.flatten()

    def sum(
        self,
        payloads: Tensor,
        parts: int,
        own_part: int,
        own: Tensor,
        weight: float,
        divisor: float,
        out: Tensor,
    ) -> None:
        terms = self._unpack(payloads, parts, len(own))
        total = sum([*terms[:own_part], *terms[own_part + 1 :]], own.float() * weight)
        out.copy_(total * reciprocal(divisor))

    def decode(self, payloads: Tensor, parts: int, x: Tensor) -> Flag:
        blocks = self._in_tensor_order(payloads, parts).flatten(0, 1)
        values = self.codec.unpack(blocks).flatten()[: len(x)]
        return self.is_finite(x.copy_(narrow(values, x.dtype)))

    def widen(self, x: Tensor) -> Tensor:
        return x.float()

    def as_bytes(self, x: Tensor) -> Tensor:
        return x.view(torch.uint8)

    def is_finite(self, x: Tensor) -> Flag:
        return x.isfinite().all()

    def feedback(self, errors: AnyArray, spares: ScratchPool) -> Feedback[Tensor]:  # noqa: ARG002
        # A call runs in inference mode, but the DDP hook also changes its errors between calls.
        with torch.inference_mode(False):
            errors = torch.as_tensor(errors, device=self._device)
            return Feedback(errors, torch.empty_like(errors))

    def commit(self, feedback: Feedback[Tensor], spares: ScratchPool, when: Flag) -> Tensor:  # noqa: ARG002
        return feedback.errors.copy_(_select(when, feedback.updated, feedback.errors))

    def clip(self, errors: Tensor, limit: float, when: Flag) -> None:
        errors.copy_(_select(when, errors.clamp(-limit, limit), errors))

    def may_be_false(self, flag: Flag) -> bool:
        return flag is not True

    def _pack(self, values: Tensor, count: int, rounding: Rounding[Tensor]) -> Tensor:
        valid = _rows(values.new_ones(count, dtype=torch.bool))
        if rounding is None:
            return self.codec.pack(values, valid)
        if isinstance(rounding, Dither):
            return self.codec.pack_stochastically(values, valid, rounding.key)
        values = values + rounding.errors.view_as(values)
        blocks = self.codec.pack(values, valid)
        rounding.updated.copy_((values - self.codec.unpack(blocks)).where(valid, 0).flatten())
        return blocks

    def _unpack(self, payloads: Tensor, parts: int, count: int) -> Tensor:
        """A row of `count` values for each payload."""
        blocks = payloads.view(-1, self.codec.block_bytes)
        return self.codec.unpack(blocks).view(parts, -1)[:, :count]

    def _in_tensor_order(self, payloads: Tensor, parts: int) -> Tensor:
        return payloads.view(parts, -1, self.codec.block_bytes).transpose(0, 1)


def reciprocal(divisor: float) -> float:
    """Rounded as the kernels' is."""
    return float(np.float32(1) / np.float32(divisor))


def _select(flag: Flag, if_true: Tensor, if_false: Tensor) -> Tensor:
    if isinstance(flag, bool):
        return if_true if flag else if_false
    return torch.where(flag, if_true, if_false)


def _rows(flat: Tensor) -> Tensor:
    padding = blocks_in(len(flat)) * BLOCK - len(flat)
    return (torch.nn.functional.pad(flat, (0, padding)) if padding else flat).view(-1, BLOCK)
