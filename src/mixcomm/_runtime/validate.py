"""Checks the arguments of each call, and says what this rank reads and writes in it."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from mixcomm._buffers import Message, Tensor, readable, writable
from mixcomm._core import Buffer, Call, Group
from mixcomm.backends.base import MAX_TAG

REDUCTIONS = ("sum", "avg", "prod", "min", "max", "band", "bor", "bxor")

Counts = Iterable[int] | None


class Validator:
    """Each method raises `TypeError` or `ValueError`, or returns a call that is safe to run."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._rank = group.rank
        self._size = group.size

    def barrier(self) -> Call:
        return Call("barrier")

    def all_reduce(self, x: Tensor, op: str) -> Call:
        both = writable(x, "x")
        return self._sized(Call("all_reduce", both, both, _reduction(op, both, x)))

    def all_reduce_many(
        self, tensors: Iterable[Tensor], op: str, bucket_bytes: Callable[[int], int]
    ) -> list[Call]:
        """`bucket_bytes` is asked about the first tensor's device."""
        if hasattr(tensors, "dtype") or not isinstance(tensors, Iterable):
            raise TypeError(f"tensors must be a list of tensors, not {type(tensors).__name__}")
        # An empty list still takes a place in the order.
        listed = list(tensors) or [np.empty(0, np.float32)]

        def check(index: int) -> Buffer:
            buffer = writable(listed[index], f"tensors[{index}]")
            _reduction(op, buffer, listed[index])
            return buffer

        return Call.fuse(listed, op, bucket_bytes(check(0).device), check)

    def reduce(self, x: Tensor, root: int, op: str) -> Call:
        root = self._rank_in_group(root, "root")
        out = writable(x, "x") if root == self._rank else None
        source = out or readable(x, "x")
        return self._sized(Call("reduce", out, source, _reduction(op, source, x), root))

    def broadcast(self, x: Tensor, root: int) -> Call:
        root = self._rank_in_group(root, "root")
        if root == self._rank:
            return self._sized(Call("broadcast", None, readable(x, "x"), root=root))
        return self._sized(Call("broadcast", writable(x, "x"), None, root=root))

    def all_gather(self, out: Tensor, x: Tensor, counts: Counts) -> Call:
        return self._sized(Call("all_gather", writable(out, "out"), readable(x, "x")), counts)

    def gather(self, out: Tensor | None, x: Tensor, root: int, counts: Counts) -> Call:
        root = self._rank_in_group(root, "root")
        whole = writable(out, "out on the root") if root == self._rank else None
        return self._sized(Call("gather", whole, readable(x, "x"), root=root), counts)

    def reduce_scatter(self, out: Tensor, x: Tensor, op: str, counts: Counts) -> Call:
        part, whole = writable(out, "out"), readable(x, "x")
        return self._sized(Call("reduce_scatter", part, whole, _reduction(op, whole, x)), counts)

    def scatter(self, out: Tensor, x: Tensor | None, root: int, counts: Counts) -> Call:
        root = self._rank_in_group(root, "root")
        whole = readable(x, "x on the root") if root == self._rank else None
        return self._sized(Call("scatter", writable(out, "out"), whole, root=root), counts)

    def all_to_all(self, out: Tensor, x: Tensor, send_counts: Counts, recv_counts: Counts) -> Call:
        call = Call("all_to_all", writable(out, "out"), readable(x, "x"))
        return self._sized(call, send_counts, recv_counts)

    def send(self, x: Tensor, dst: int, tag: int) -> Message:
        return readable(x, "x"), self._rank_in_group(dst, "dst"), _tag(tag)

    def recv(self, x: Tensor, src: int | None, tag: int) -> Message:
        peer = None if src is None else self._rank_in_group(src, "src")
        return writable(x, "x"), peer, _tag(tag)

    def _rank_in_group(self, rank: int, name: str) -> int:
        rank = integer(rank, name)
        if not 0 <= rank < self._size:
            raise ValueError(f"{name}={rank} is not a rank of this group of {self._size}")
        return rank

    def _sized(self, call: Call, counts: Counts = None, recv_counts: Counts = None) -> Call:
        """Sizes are checked in C++, because a cached plan has to check them too."""
        call.set_sizes(self._group, counts, recv_counts)
        return call


def integer(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None


def _tag(tag: int) -> int:
    tag = integer(tag, "tag")
    if not 0 <= tag <= MAX_TAG:
        raise ValueError(f"tag={tag} is not between 0 and {MAX_TAG}")
    return tag


def _reduction(op: str, buffer: Buffer, tensor: Tensor) -> str:
    if not isinstance(op, str) or op not in REDUCTIONS:
        raise ValueError(f"op={op!r} is not one of {', '.join(REDUCTIONS)}")
    if not buffer.can_reduce(op):
        possible = ", ".join(filter(buffer.can_reduce, REDUCTIONS))
        raise TypeError(
            f"op={op!r} is not defined for dtype {getattr(tensor, 'dtype', buffer.dtype)}"
            + (f", which takes {possible}" if possible else ", which can only be copied")
        )
    return op
