"""The coder whose every pass is one Triton kernel."""

import torch
from torch import Tensor

from mixcomm.compress._codecs import BLOCK, blocks_in
from mixcomm.compress._coder import Dither, Feedback, Flag, Rounding, ScratchPool
from mixcomm.compress._torch_coder import TorchCoder, reciprocal
from mixcomm.compress._triton import kernels
from mixcomm.compress._triton.tiles import TILE


class TritonCoder(TorchCoder):
    """It has the segments and the bits of its base, so ranks may differ in which they use."""

    def encode(
        self, x: Tensor, weight: float, rounding: Rounding[Tensor], payloads: Tensor, parts: int
    ) -> None:
        tiles, layout = _tiles(self._room(payloads)), self._layout(payloads, parts, len(x))
        kernels.encode(tiles, x, len(x), weight, *_unpacked(rounding), payloads, *layout)

    def merge(
        self,
        payloads: Tensor,
        count: int,
        divisor: float,
        rounding: Rounding[Tensor],
        payload: Tensor,
    ) -> None:
        parts, tiles = len(payloads) // len(payload), _tiles(self._room(payload))
        layout, factor = self._layout(payloads, parts, count), reciprocal(divisor)
        kernels.merge(tiles, payloads, count, factor, *_unpacked(rounding), payload, *layout)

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
        count, factor = len(own), reciprocal(divisor)
        layout = self._layout(payloads, parts, count)
        kernels.add_up(_tiles(count), payloads, own, own_part, count, weight, factor, out, *layout)

    def decode(self, payloads: Tensor, parts: int, x: Tensor) -> Flag:
        finite, layout = x.new_ones((), dtype=torch.bool), self._layout(payloads, parts, len(x))
        kernels.decode(_tiles(len(x)), payloads, x, len(x), finite, *layout)
        return finite

    def is_finite(self, x: Tensor) -> Flag:
        finite = x.new_ones((), dtype=torch.bool)
        kernels.check_finite(_tiles(len(x)), x, len(x), finite)
        return finite

    def commit(self, feedback: Feedback[Tensor], spares: ScratchPool, when: Flag) -> Tensor:  # noqa: ARG002
        """The new errors take the place of the old, so a call that counts copies nothing."""
        old, new = feedback.errors, feedback.updated
        if isinstance(when, bool):
            return new if when else old
        kernels.copy_unless(_tiles(len(old)), when, old, new, len(old))
        return new

    def clip(self, errors: Tensor, limit: float, when: Flag) -> None:
        assert isinstance(when, Tensor)
        kernels.clamp_if(_tiles(len(errors)), when, errors, len(errors), limit)

    def tried(self) -> "TritonCoder":
        """Itself, unless its kernels cannot be compiled or launched."""
        x, errors = (torch.zeros(BLOCK, dtype=torch.float32, device=self._device) for _ in range(2))
        payload = self.scratch("payloads", self.codec.block_bytes, "uint8")
        rounding = Feedback(errors, errors) if self.codec.has_feedback else None
        self.encode(x, 1, rounding, payload, 1)
        self.decode(payload, 1, x)
        return self

    def _room(self, payloads: Tensor) -> int:
        """The elements that they can hold. Blocks to spare are filled with zeros."""
        return len(payloads) // self.codec.block_bytes * BLOCK

    def _layout(self, payloads: Tensor, parts: int, count: int) -> tuple[int, int, str, int]:
        """The last arguments of each pass."""
        size = self.codec.block_bytes
        blocks, rest = divmod(len(payloads), parts * size)
        if rest or parts * blocks < blocks_in(count):
            raise ValueError(f"{parts} payloads of {len(payloads)} bytes do not fit {count} values")
        return parts, blocks, self.codec.name, size


def _tiles(count: int) -> int:
    return -(-count // int(TILE.value))


def _unpacked(rounding: Rounding[Tensor]) -> tuple[Tensor | None, Tensor | None, int, bool]:
    if isinstance(rounding, Feedback):
        return rounding.errors, rounding.updated, 0, False
    if isinstance(rounding, Dither):
        return None, None, (rounding.key + 2**31) % 2**32 - 2**31, True
    return None, None, 0, False
