"""torch's collectives that are more than one Communicator call."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mixcomm.communicator import Communicator
from mixcomm.errors import MismatchError
from mixcomm.torch._options import Factor


class Steps:
    """Each method blocks, and makes its calls on `backend`."""

    def __init__(self, comm: Communicator, backend: str | None) -> None:
        self._comm = comm
        self._backend = backend

    def all_gather(self, outs: Sequence[Tensor], x: Tensor) -> None:
        counts = self._counts("all_gather", outs, x)
        whole = x.new_empty(sum(counts))
        self._comm.all_gather(whole, x, counts=_unless_even(counts), backend=self._backend)
        _unpack(whole, outs)

    def gather(self, outs: Sequence[Tensor], x: Tensor, root: int) -> None:
        if self._comm.rank != root:
            self._comm.gather(None, x, root, backend=self._backend)
            return
        whole = x.new_empty(sum(self._counts("gather", outs, x, even=True)))
        self._comm.gather(whole, x, root, backend=self._backend)
        _unpack(whole, outs)

    def scatter(self, out: Tensor, xs: Sequence[Tensor], root: int) -> None:
        whole = None
        if self._comm.rank == root:
            self._counts("scatter", xs, out, even=True)
            whole = _pack(xs)
        self._comm.scatter(out, whole, root, backend=self._backend)

    def reduce_scatter(self, out: Tensor, xs: Sequence[Tensor], op: str, factor: Factor) -> None:
        counts = _unless_even(self._counts("reduce_scatter", xs, out))
        whole = _scaled(_pack(xs), factor)
        self._comm.reduce_scatter(out, whole, op=op, counts=counts, backend=self._backend)

    def all_to_all(self, outs: Sequence[Tensor], xs: Sequence[Tensor]) -> None:
        if not xs:
            raise ValueError("all_to_all: the list of inputs is empty")
        sent, received = (self._counts("all_to_all", tensors, xs[0]) for tensors in (xs, outs))
        whole = xs[0].new_empty(sum(received))
        self._comm.all_to_all(
            whole, _pack(xs), send_counts=sent, recv_counts=received, backend=self._backend
        )
        _unpack(whole, outs)

    def all_gather_each(
        self, outs_by_rank: Sequence[Sequence[Tensor]], xs: Sequence[Tensor]
    ) -> None:
        if any(len(outs) != len(xs) for outs in outs_by_rank):
            raise ValueError(f"all_gather: each rank's list of outputs must have {len(xs)} tensors")
        for index, x in enumerate(xs):
            self.all_gather([outs[index] for outs in outs_by_rank], x)

    def premultiplied_sum(self, xs: Sequence[Tensor], factor: Factor) -> None:
        products = [_scaled(x, factor) for x in xs]
        self._comm.all_reduce_many(products, backend=self._backend)
        for x, total in zip(xs, products, strict=True):
            x.copy_(total)

    def premultiplied_reduce(self, x: Tensor, root: int, factor: Factor) -> None:
        product = _scaled(x, factor)
        self._comm.reduce(product, root, backend=self._backend)
        if self._comm.rank == root:
            x.copy_(product)

    def premultiplied_reduce_scatter(
        self, outs: Sequence[Tensor], xs: Sequence[Tensor], factor: Factor
    ) -> None:
        for out, x in zip(outs, xs, strict=True):
            self._comm.reduce_scatter(out, _scaled(x, factor), backend=self._backend)

    def sparse_all_reduce(self, x: Tensor, op: str, factor: Factor) -> None:
        """Every rank gathers all entries and adds them up in the same order."""
        if op not in ("sum", "avg"):
            raise ValueError(
                f"all_reduce: a sparse tensor can be summed or averaged, but not take {op}"
            )
        comm, mine = self._comm, x.coalesce()
        indices, values = mine.indices().T, _scaled(mine.values(), factor)
        header = indices.new_tensor([len(indices), x.sparse_dim(), *x.shape])
        headers = header.new_empty(comm.size, len(header))
        comm.all_gather(headers, header, backend=self._backend)
        if (headers[:, 1:] != header[1:]).any():
            shapes = headers[:, 2:].tolist()
            message = f"sparse tensors differ in shape or layout: {shapes}"
            raise MismatchError(message, comm.world_ranks)
        lengths = headers[:, 0].tolist()

        def from_all(rows: Tensor) -> Tensor:
            whole, width = rows.new_empty(sum(lengths), *rows.shape[1:]), rows.shape[1:].numel()
            counts = [length * width for length in lengths]
            comm.all_gather(whole, rows, counts=counts, backend=self._backend)
            return whole

        entries = from_all(indices).T, from_all(values)
        total = torch.sparse_coo_tensor(*entries, x.shape, check_invariants=False).coalesce()
        x.copy_(total / comm.size if op == "avg" else total)

    def _counts(
        self, op: str, parts: Sequence[Tensor], like: Tensor, even: bool = False
    ) -> list[int]:
        counts = [part.numel() for part in parts]
        if len(parts) != self._comm.size:
            raise ValueError(f"{op}: a list has {len(parts)} tensors for {self._comm.size} ranks")
        if any(part.dtype != like.dtype or part.device != like.device for part in parts):
            raise ValueError(f"{op}: all tensors must be {like.dtype} and on {like.device}")
        if even and set(counts) != {like.numel()}:
            raise ValueError(
                f"{op}: each tensor must have {like.numel()} elements, but they have {counts}"
            )
        return counts


def _scaled(x: Tensor, factor: Factor) -> Tensor:
    return x if factor is None else torch.mul(x, factor).reshape(x.shape).to(x.dtype)


def _unless_even(counts: list[int]) -> list[int] | None:
    """A call without counts can run from the plan cache."""
    return None if min(counts) == max(counts) else counts


def _pack(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.reshape(-1) for part in parts])


def _unpack(whole: Tensor, parts: Sequence[Tensor]) -> None:
    start = 0
    for part in parts:
        part.copy_(whole[start : start + part.numel()].view(part.shape))
        start += part.numel()
