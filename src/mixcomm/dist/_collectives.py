"""The collectives on tensors.

A blocking call that is one call of the Communicator goes straight there. The others go to the
ProcessGroup's methods, which have the steps and the futures.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch._C import _distributed_c10d
from torch.distributed import ReduceOp

from mixcomm.dist._groups import AnyGroup
from mixcomm.dist._groups import joined
from mixcomm.dist._groups import keep_place
from mixcomm.dist._groups import root_in
from mixcomm.dist._groups import routed
from mixcomm.torch._group import Group
from mixcomm.torch._options import _NAMES

Op = ReduceOp | ReduceOp.RedOpType

_c10d: Any = _distributed_c10d
# By identity, since hashing one of torch's enums takes as long as a small all-reduce.
_PLAIN_OPS = {
    id(getattr(ReduceOp, op.name)): name for op, name in _NAMES.items() if op.name != "PREMUL_SUM"
}


def all_reduce(
    tensor: Tensor,
    op: Op = ReduceOp.SUM,
    group: AnyGroup = None,
    async_op: bool = False,
    *,
    backend: str | None = None,
) -> Any:
    """Replace `tensor` on every rank with the reduction of all ranks' `tensor`."""
    if (group := joined(group)) is None:
        return None
    if not async_op and (name := _PLAIN_OPS.get(id(op))) and not getattr(tensor, "is_sparse", 0):
        return group.comm.all_reduce(tensor, op=name, backend=backend)
    opts = _reducing(_c10d.AllreduceOptions(), op, group, "all_reduce")
    return _run(routed(group, backend).allreduce, opts, async_op, [tensor])


def all_reduce_coalesced(
    tensors: Sequence[Tensor] | Tensor,
    op: Op = ReduceOp.SUM,
    group: AnyGroup = None,
    async_op: bool = False,
    *,
    backend: str | None = None,
) -> Any:
    """`all_reduce` each of `tensors`, fused. As in torch, `async_op` gives a future."""
    if (group := joined(group)) is None:
        return None
    listed = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    opts = _reducing(_c10d.AllreduceCoalescedOptions(), op, group, "all_reduce")
    work = _run(routed(group, backend).allreduce_coalesced, opts, async_op, listed)
    return work and work.get_future()


def reduce(
    tensor: Tensor,
    dst: int | None = None,
    op: Op = ReduceOp.SUM,
    group: AnyGroup = None,
    async_op: bool = False,
    group_dst: int | None = None,
    *,
    backend: str | None = None,
) -> Any:
    """Replace `tensor` on `dst` alone with the reduction of all ranks' `tensor`."""
    if (group := joined(group)) is None:
        return None
    root = root_in(group, "reduce", "dst", dst, group_dst)
    if not async_op and (name := _PLAIN_OPS.get(id(op))):
        return group.comm.reduce(tensor, root, op=name, backend=backend)
    opts = _reducing(_rooted(_c10d.ReduceOptions(), root), op, group, "reduce")
    return _run(routed(group, backend).reduce, opts, async_op, [tensor])


def broadcast(
    tensor: Tensor,
    src: int | None = None,
    group: AnyGroup = None,
    async_op: bool = False,
    group_src: int | None = None,
    *,
    backend: str | None = None,
) -> Any:
    """Copy `src`'s `tensor` into every other rank's."""
    if (group := joined(group)) is None:
        return None
    root = root_in(group, "broadcast", "src", src, group_src)
    if not async_op:
        return group.comm.broadcast(tensor, root, backend=backend)
    opts = _rooted(_c10d.BroadcastOptions(), root)
    return _run(routed(group, backend).broadcast, opts, async_op, [tensor])


def all_gather(
    tensor_list: list[Tensor],
    tensor: Tensor,
    group: AnyGroup = None,
    async_op: bool = False,
    *,
    backend: str | None = None,
) -> Any:
    """Fill `tensor_list` with every rank's `tensor`. Their sizes may differ."""
    if (group := joined(group)) is None:
        return None
    method = routed(group, backend).allgather
    return _run(method, _c10d.AllgatherOptions(), async_op, [tensor_list], [tensor])


def all_gather_into_tensor(
    output_tensor: Tensor,
    input_tensor: Tensor,
    group: AnyGroup = None,
    async_op: bool = False,
    *,
    backend: str | None = None,
) -> Any:
    """Fill `output_tensor` with every rank's `input_tensor`, in rank order."""
    if (group := joined(group)) is None:
        return None
    if not async_op:
        return group.comm.all_gather(output_tensor, input_tensor, backend=backend)
    method = routed(group, backend).all_gather_single
    return _run(method, _c10d.AllgatherOptions(), async_op, output_tensor, input_tensor)


def all_gather_coalesced(
    output_tensor_lists: list[list[Tensor]] | list[Tensor],
    input_tensor_list: list[Tensor],
    group: AnyGroup = None,
    async_op: bool = False,
    *,
    backend: str | None = None,
) -> Any:
    """Gather each input, into a list for each rank (torch) or a tensor for each input (MCR-DL)."""
    if (group := joined(group)) is None:
        return None
    group = routed(group, backend)
    flat = all(isinstance(output, Tensor) for output in output_tensor_lists)
    method = group.all_gather_single_coalesced if flat else group.allgather_coalesced
    work = _run(method, _c10d.AllgatherOptions(), async_op, output_tensor_lists, input_tensor_list)
    return work and work.get_future()


def gather(
    tensor: Tensor,
    gather_list: list[Tensor] | None = None,
    dst: int | None = None,
    group: AnyGroup = None,
    async_op: bool = False,
    group_dst: int | None = None,
    *,
    backend: str | None = None,
) -> Any:
    """Fill `gather_list` on `dst`, by default rank 0, with every rank's `tensor`."""
    if (group := joined(group)) is None:
        return None
    root = root_with_list(group, "gather", "dst", dst, group_dst, gather_list)
    opts = _rooted(_c10d.GatherOptions(), root)
    return _run(routed(group, backend).gather, opts, async_op, [gather_list or []], [tensor])


def scatter(
    tensor: Tensor,
    scatter_list: list[Tensor] | None = None,
    src: int | None = None,
    group: AnyGroup = None,
    async_op: bool = False,
    group_src: int | None = None,
    *,
    backend: str | None = None,
) -> Any:
    """Put entry r of `scatter_list` on `src`, by default rank 0, in rank r's `tensor`."""
    if (group := joined(group)) is None:
        return None
    root = root_with_list(group, "scatter", "src", src, group_src, scatter_list)
    opts = _rooted(_c10d.ScatterOptions(), root)
    return _run(routed(group, backend).scatter, opts, async_op, [tensor], [scatter_list or []])


def reduce_scatter(
    output: Tensor,
    input_list: list[Tensor],
    op: Op = ReduceOp.SUM,
    group: AnyGroup = None,
    async_op: bool = False,
    *,
    backend: str | None = None,
) -> Any:
    """Put the reduction of all ranks' `input_list[r]` in rank r's `output`."""
    if (group := joined(group)) is None:
        return None
    opts = _reducing(_c10d.ReduceScatterOptions(), op, group, "reduce_scatter")
    return _run(routed(group, backend).reduce_scatter, opts, async_op, [output], [input_list])


def reduce_scatter_tensor(
    output: Tensor,
    input: Tensor,
    op: Op = ReduceOp.SUM,
    group: AnyGroup = None,
    async_op: bool = False,
    *,
    backend: str | None = None,
) -> Any:
    """Reduce all ranks' `input`, and put part r of it in rank r's `output`."""
    if (group := joined(group)) is None:
        return None
    if not async_op and (name := _PLAIN_OPS.get(id(op))):
        return group.comm.reduce_scatter(output, input, op=name, backend=backend)
    opts = _reducing(_c10d.ReduceScatterOptions(), op, group, "reduce_scatter")
    return _run(routed(group, backend).reduce_scatter_single, opts, async_op, output, input)


def all_to_all(
    output_tensor_list: list[Tensor],
    input_tensor_list: list[Tensor],
    group: AnyGroup = None,
    async_op: bool = False,
    *,
    backend: str | None = None,
) -> Any:
    """Send input r to rank r, and receive output r from it."""
    if (group := joined(group)) is None:
        return None
    method = routed(group, backend).alltoall
    return _run(method, _c10d.AllToAllOptions(), async_op, output_tensor_list, input_tensor_list)


def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: AnyGroup = None,
    async_op: bool = False,
    *,
    backend: str | None = None,
) -> Any:
    """The same on parts of one tensor: even ones, or of so many rows."""
    if (group := joined(group)) is None:
        return None
    if not async_op and output_split_sizes is None and input_split_sizes is None:
        return group.comm.all_to_all(output, input, backend=backend)
    splits = [() if rows is None else rows for rows in (output_split_sizes, input_split_sizes)]
    method = routed(group, backend).all_to_all_single
    return _run(method, _c10d.AllToAllOptions(), async_op, output, input, *splits)


def barrier(
    group: AnyGroup = None,
    async_op: bool = False,
    device_ids: Sequence[int] | None = None,
    timeout: timedelta | None = None,
    *,
    backend: str | None = None,
) -> Any:
    """Wait for every rank. `device_ids` names the GPU that is current meanwhile."""
    if (group := joined(group)) is None:
        return None
    if device_ids is not None:
        if len(device_ids) != 1 or not 0 <= device_ids[0] < torch.cuda.device_count():
            keep_place(group, "barrier")
            raise ValueError(f"device_ids={device_ids} must name one GPU of this host")
        with torch.cuda.device(device_ids[0]):
            return barrier(group, async_op, timeout=timeout, backend=backend)
    if not async_op and timeout is None:
        return group.comm.barrier(backend=backend)
    opts = _c10d.BarrierOptions()
    if timeout is not None:
        opts.timeout = timeout
    return _run(routed(group, backend).barrier, opts, async_op)


def root_with_list(
    group: Group, call: str, name: str, rank: int | None, group_rank: int | None, entries: Any
) -> int:
    """The root of a gather or scatter, which alone has the list of `entries`."""
    unnamed = rank is None and group_rank is None
    root = root_in(group, call, name, 0 if unnamed else rank, group_rank)
    if len(entries or ()) != (group.size() if group.rank() == root else 0):
        keep_place(group, call)
        raise ValueError(f"{call}: {name} needs a list of {group.size()}, and other ranks none")
    return root


def _rooted(opts: Any, root: int) -> Any:
    opts.rootRank = root
    return opts


def _reducing(opts: Any, op: Op, group: Group, call: str) -> Any:
    if not isinstance(op, ReduceOp):
        keep_place(group, call)
        raise TypeError(f"op must be a ReduceOp, not {op!r}")
    opts.reduceOp = op
    return opts


def _run(method: Callable[..., Any], opts: Any, async_op: bool, *arguments: Any) -> Any:
    if hasattr(opts, "asyncOp"):  # Before torch 2.8 few options have it.
        opts.asyncOp = bool(async_op)
    work = method(*arguments, opts)
    if async_op:
        return work
    work.wait()
    return None
