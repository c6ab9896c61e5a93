"""Flat memory for many tensors, so that one call moves them all."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

# DDP's sizes. The first is small, so that the link has work early in the backward pass.
_FIRST_BUCKET_BYTES, _BUCKET_BYTES = 1 << 20, 25 << 20


class Bucket:
    """It has a view for each of those `tensors`, which share a dtype and a device."""

    def __init__(self, tensors: Sequence[Tensor], indices: Sequence[int]) -> None:
        self.indices = indices
        own = [tensors[index] for index in indices]
        self.flat = own[0].new_zeros(sum(x.numel() for x in own))
        self.views = [
            part.as_strided(x.shape, dense_strides(x))
            for x, part in zip(own, torch.split(self.flat, [x.numel() for x in own]), strict=True)
        ]


def buckets_of(tensors: Sequence[Tensor]) -> Iterator[Bucket]:
    """Last tensor first, which is about the order in which backward reaches them."""
    filling: dict[object, list[int]] = {}
    filled: dict[object, int] = {}
    limit = _FIRST_BUCKET_BYTES
    for index, x in reversed(list(enumerate(tensors))):
        kind = x.dtype, x.device
        filling.setdefault(kind, []).append(index)
        filled[kind] = filled.get(kind, 0) + x.nbytes
        if filled[kind] >= limit:
            yield Bucket(tensors, filling.pop(kind))
            filled[kind], limit = 0, _BUCKET_BYTES
    for indices in filling.values():
        yield Bucket(tensors, indices)


def dense_strides(x: Tensor) -> tuple[int, ...]:
    """Fused optimizers take it for granted that all of a parameter's tensors have its strides."""
    return torch.empty_like(x, device="meta").stride()
