"""Turns GPU tensors of any layout into flat bytes and back, with work on the current stream."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mixcomm import _torch_private as private
from mixcomm._buffers import Message
from mixcomm._core import Buffer, Call
from mixcomm.backends._common.gpu_memory import GpuMemory

# torch copies these bit for bit on every device, which it does not promise for other types.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Packer:
    """Stands flat bytes in for the tensors of one call: their own memory where that will do."""

    def __init__(self, device: int) -> None:
        self._memory = GpuMemory(device)
        self._copies: list[tuple[Tensor, Tensor]] = []

    def collective(self, call: Call, in_place: bool = False) -> tuple[Tensor | None, Tensor | None]:
        """The call's `out` and `x`. They overlap only `in_place`, or to reduce one tensor."""
        if fused := call.fused:
            bucket = self._update([buffer.owner for buffer in fused])
            return bucket, bucket
        out, x = call.out, call.x
        if out and call.op in ("all_reduce", "reduce"):
            both = _flat(out.owner) if _is_flat(out.owner) else self._update([out.owner])
            return both, both
        target = None if out is None else self._target(out)
        return target, None if x is None else self._source(x, [out] if out and not in_place else [])

    def messages(
        self, sends: Sequence[Message], receives: Sequence[Message]
    ) -> tuple[list[Tensor], list[Tensor]]:
        targets = [buffer for buffer, _, _ in receives]
        outgoing = [self._source(buffer, targets) for buffer, _, _ in sends]
        return outgoing, [self._target(buffer) for buffer in targets]

    def write_back(self) -> None:
        _copy_all(self._copies, packing=False)

    def _source(self, buffer: Buffer, targets: Sequence[Buffer]) -> Tensor:
        tensor = buffer.owner
        if _is_flat(tensor) and not any(map(buffer.overlaps, targets)):
            return _flat(tensor)
        copy = self._memory.empty(buffer.nbytes)
        _copy_all([(tensor, copy)], packing=True)
        return copy

    def _target(self, buffer: Buffer) -> Tensor:
        if _is_flat(buffer.owner):
            return _flat(buffer.owner)
        copy = self._memory.empty(buffer.nbytes)
        self._copies.append((buffer.owner, copy))
        return copy

    def _update(self, tensors: Sequence[Tensor]) -> Tensor:
        """One copy of all `tensors`, end to end, that will be written back."""
        lengths = [tensor.nbytes for tensor in tensors]
        bucket = self._memory.empty(sum(lengths))
        copies = list(zip(tensors, torch.split(bucket, lengths), strict=True))
        _copy_all(copies, packing=True)
        self._copies += copies
        return bucket


def as_host_buffer(data: Tensor, like: Buffer) -> Buffer:
    """Describe `data` to code that knows nothing of GPUs, as elements of `like`'s dtype."""
    dtype = like.owner.dtype
    name, size = str(dtype).removeprefix("torch."), dtype.itemsize
    return Buffer(data, data.data_ptr(), name, size, [len(data) // size], [size])


def _is_lazy(tensor: Tensor) -> bool:
    return tensor.is_neg() or tensor.is_conj()


def _is_flat(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not _is_lazy(tensor)


def _flat(tensor: Tensor) -> Tensor:
    # `view(-1)` would keep the stride of a lone element, which a view as bytes refuses.
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


def _copy_all(pairs: Sequence[tuple[Tensor, Tensor]], packing: bool) -> None:
    """Copy each tensor to its bytes, or back. The flat ones share a kernel."""
    together: list[tuple[Tensor, Tensor]] = []
    for tensor, data in pairs:
        if not len(data):
            continue
        if _is_flat(tensor):
            together.append((data, _flat(tensor)) if packing else (_flat(tensor), data))
            continue
        if not _is_lazy(tensor):
            tensor = tensor.view(_INTEGERS.get(tensor.itemsize, tensor.dtype))
        shaped = data.view(tensor.dtype).view(tensor.shape)
        target, source = (shaped, tensor) if packing else (tensor, shaped)
        target.copy_(source)
    if together:
        targets, sources = zip(*together, strict=True)
        private.foreach_copy(targets, sources)
