"""Checks the arguments of each call, and says what this rank reads and writes in it."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from mixcomm._buffers import Message, Tensor, readable, writable
from mixcomm._core import Buffer, Call
from mixcomm.backends.base import MAX_TAG

REDUCTIONS = ("sum", "avg", "prod", "min", "max", "band", "bor", "bxor")

Counts = Iterable[int] | None


class Validator:
    """Each method raises `TypeError` or `ValueError`, or returns a call that is safe to run."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank = rank
        self._size = size

    def barrier(self) -> Call:
        return Call("barrier")

    def all_reduce(self, x: Tensor, op: str) -> Call:
        both = writable(x, "x")
        return Call("all_reduce", both, both, both.count, _reduction(op, both, x))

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
        return Call("reduce", out, source, source.count, _reduction(op, source, x), root)

    def broadcast(self, x: Tensor, root: int) -> Call:
        root = self._rank_in_group(root, "root")
        if root == self._rank:
            source = readable(x, "x")
            return Call("broadcast", None, source, source.count, root=root)
        out = writable(x, "x")
        return Call("broadcast", out, None, out.count, root=root)

    def all_gather(self, out: Tensor, x: Tensor, counts: Counts) -> Call:
        whole, part = writable(out, "out"), readable(x, "x")
        total, uneven = self._parts(counts, part, "x", whole, "out")
        return Call("all_gather", whole, part, total, counts=uneven)

    def gather(self, out: Tensor | None, x: Tensor, root: int, counts: Counts) -> Call:
        root = self._rank_in_group(root, "root")
        whole = writable(out, "out on the root") if root == self._rank else None
        part = readable(x, "x")
        total, uneven = self._parts(counts, part, "x", whole, "out")
        return Call("gather", whole, part, total, root=root, counts=uneven)

    def reduce_scatter(self, out: Tensor, x: Tensor, op: str, counts: Counts) -> Call:
        part, whole = writable(out, "out"), readable(x, "x")
        total, uneven = self._parts(counts, part, "out", whole, "x")
        return Call("reduce_scatter", part, whole, total, _reduction(op, whole, x), counts=uneven)

    def scatter(self, out: Tensor, x: Tensor | None, root: int, counts: Counts) -> Call:
        root = self._rank_in_group(root, "root")
        whole = readable(x, "x on the root") if root == self._rank else None
        part = writable(out, "out")
        total, uneven = self._parts(counts, part, "out", whole, "x")
        return Call("scatter", part, whole, total, root=root, counts=uneven)

    def all_to_all(self, out: Tensor, x: Tensor, send_counts: Counts, recv_counts: Counts) -> Call:
        target, source = writable(out, "out"), readable(x, "x")
        _same_dtype(target, "out", source, "x")
        sent = self._split(send_counts, "send_counts", source, "x")
        received = self._split(recv_counts, "recv_counts", target, "out")
        if send_counts is None and recv_counts is None:
            if target.count != source.count:
                raise ValueError(f"out has {target.count} elements, but x has {source.count}")
            return Call("all_to_all", target, source, source.count)
        if sent[self._rank] != received[self._rank]:
            raise ValueError(
                f"this rank sends itself {sent[self._rank]} elements by send_counts, "
                f"but expects {received[self._rank]} by recv_counts"
            )
        return Call("all_to_all", target, source, counts=sent, recv_counts=received)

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

    def _counts(self, counts: Iterable[int], name: str) -> list[int]:
        try:
            values = list(map(operator.index, counts))
        except TypeError:
            raise TypeError(f"{name} must be a sequence of integers, not {counts!r}") from None
        if len(values) != self._size:
            raise ValueError(f"{name} has {len(values)} entries for {self._size} ranks")
        if min(values) < 0 or sum(values) >= 2**56:
            raise ValueError(f"{name}={values} holds a negative or impossibly large count")
        return values

    def _split(self, counts: Counts, name: str, whole: Buffer, whole_name: str) -> list[int]:
        """Elements per rank of `whole`: `counts`, or an even split."""
        if counts is None:
            if whole.count % self._size:
                raise ValueError(
                    f"{whole_name} has {whole.count} elements, which {self._size} ranks "
                    f"cannot share evenly: pass {name}"
                )
            return [whole.count // self._size] * self._size
        values = self._counts(counts, name)
        if sum(values) != whole.count:
            raise ValueError(
                f"{name} add up to {sum(values)}, but {whole_name} has {whole.count} elements"
            )
        return values

    def _parts(
        self, counts: Counts, part: Buffer, part_name: str, whole: Buffer | None, whole_name: str
    ) -> tuple[int, list[int]]:
        """The elements in all, and per rank unless the parts are even."""
        if counts is None:
            total, uneven = part.count * self._size, []
            reason = f"{self._size} ranks with {part.count} in {part_name} need {total}"
        else:
            values = self._counts(counts, "counts")
            if values[self._rank] != part.count:
                raise ValueError(
                    f"counts[{self._rank}] is {values[self._rank]}, "
                    f"but {part_name} has {part.count} elements"
                )
            total, uneven = sum(values), values if min(values) != max(values) else []
            reason = f"counts add up to {total}"
        if whole is not None:
            _same_dtype(whole, whole_name, part, part_name)
            if whole.count != total:
                raise ValueError(f"{whole_name} has {whole.count} elements, but {reason}")
        return total, uneven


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


def _same_dtype(a: Buffer, a_name: str, b: Buffer, b_name: str) -> None:
    if a.dtype != b.dtype:
        raise TypeError(f"{a_name} has dtype {a.dtype}, but {b_name} has {b.dtype}")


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
