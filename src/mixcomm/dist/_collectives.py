"""The collectives on tensors.

A blocking call that is one call of the Communicator goes straight there. The others go to the
backend's methods, which have the steps and the futures.

A tensor that is optional in a signature may come by MCR-DL's name instead, as a keyword.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from mixcomm.dist._groups import AnyGroup, joined, root_in
from mixcomm.torch._collectives import Collectives
from mixcomm.torch._dispatcher import dispatch, may_bypass
from mixcomm.torch._lookup import collectives_of
from mixcomm.torch._options import NO_TIME, OP_NAMES, Options

Op = ReduceOp | ReduceOp.RedOpType
T = TypeVar("T")

# By identity, since hashing one of torch's enums takes as long as a small all-reduce.
_PLAIN_OPS = {
    id(getattr(ReduceOp, name)): OP_NAMES[hash(op)]
    for name, op in ReduceOp.RedOpType.__members__.items()
    if hash(op) in OP_NAMES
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
    if (calls := joined(group)) is None:
        return None
    name = _PLAIN_OPS.get(id(op))
    if name and not async_op and may_bypass(tensor) and not getattr(tensor, "is_sparse", False):
        return calls.comm.all_reduce(tensor, op=name, backend=backend)
    opts = _reducing(calls, "all_reduce", async_op, op)
    return _run(calls.on(backend).allreduce, opts, [tensor])


def all_reduce_coalesced(
    tensors: Sequence[Tensor] | Tensor,
    op: Op = ReduceOp.SUM,
    group: AnyGroup = None,
    async_op: bool = False,
    *,
    backend: str | None = None,
) -> Any:
    """`all_reduce` each of `tensors`, fused. As in torch, `async_op` gives a future."""
    if (calls := joined(group)) is None:
        return None
    listed = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    opts = _reducing(calls, "all_reduce", async_op, op)
    work = _run(calls.on(backend).allreduce_coalesced, opts, listed)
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
    if (calls := joined(group)) is None:
        return None
    root = root_in(group, "reduce", "dst", dst, group_dst)
    if not async_op and (name := _PLAIN_OPS.get(id(op))) and may_bypass(tensor):
        return calls.comm.reduce(tensor, root, op=name, backend=backend)
    opts = _reducing(calls, "reduce", async_op, op, root)
    return _run(calls.on(backend).reduce, opts, [tensor])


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
    if (calls := joined(group)) is None:
        return None
    root = root_in(group, "broadcast", "src", src, group_src)
    if not async_op and may_bypass(tensor):
        return calls.comm.broadcast(tensor, root, backend=backend)
    opts = Options(async_op, rootRank=root)
    return _run(calls.on(backend).broadcast, opts, [tensor])


def all_gather(
    tensor_list: list[Tensor],
    tensor: Tensor,
    group: AnyGroup = None,
    async_op: bool = False,
    *,
    backend: str | None = None,
) -> Any:
    """Fill `tensor_list` with every rank's `tensor`. Their sizes may differ."""
    if (calls := joined(group)) is None:
        return None
    method = calls.on(backend).allgather
    return _run(method, Options(async_op), [tensor_list], [tensor])


def all_gather_into_tensor(
    output_tensor: Tensor,
    input_tensor: Tensor | None = None,
    group: AnyGroup = None,
    async_op: bool = False,
    *,
    tensor: Tensor | None = None,
    backend: str | None = None,
) -> Any:
    """Fill `output_tensor` with every rank's `input_tensor`, in rank order."""
    if (calls := joined(group)) is None:
        return None
    if input_tensor is None or tensor is not None:
        input_tensor = _either(calls, "all_gather", input_tensor=input_tensor, tensor=tensor)
    if not async_op and may_bypass(output_tensor, input_tensor):
        return calls.comm.all_gather(output_tensor, input_tensor, backend=backend)
    method = calls.on(backend).all_gather_single
    return _run(method, Options(async_op), output_tensor, input_tensor)


def all_gather_coalesced(
    output_tensor_lists: list[list[Tensor]] | list[Tensor] | None = None,
    input_tensor_list: list[Tensor] | None = None,
    group: AnyGroup = None,
    async_op: bool = False,
    *,
    output_tensors: list[Tensor] | None = None,
    input_tensors: list[Tensor] | None = None,
    backend: str | None = None,
) -> Any:
    """Gather each input, into a list for each rank (torch) or a tensor for each input (MCR-DL)."""
    if (calls := joined(group)) is None:
        return None
    outputs = _either(
        calls, "all_gather", output_tensor_lists=output_tensor_lists, output_tensors=output_tensors
    )
    inputs = _either(
        calls, "all_gather", input_tensor_list=input_tensor_list, input_tensors=input_tensors
    )
    calls = calls.on(backend)
    flat = all(isinstance(output, Tensor) for output in outputs)
    method = calls.all_gather_single_coalesced if flat else calls.allgather_coalesced
    work = _run(method, Options(async_op), outputs, inputs)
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
    if (calls := joined(group)) is None:
        return None
    root = root_with_list(group, "gather", "dst", dst, group_dst, gather_list)
    opts = Options(async_op, rootRank=root)
    return _run(calls.on(backend).gather, opts, [gather_list or []], [tensor])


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
    if (calls := joined(group)) is None:
        return None
    root = root_with_list(group, "scatter", "src", src, group_src, scatter_list)
    opts = Options(async_op, rootRank=root)
    return _run(calls.on(backend).scatter, opts, [tensor], [scatter_list or []])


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
    if (calls := joined(group)) is None:
        return None
    opts = _reducing(calls, "reduce_scatter", async_op, op)
    return _run(calls.on(backend).reduce_scatter, opts, [output], [input_list])


def reduce_scatter_tensor(
    output: Tensor | None = None,
    input: Tensor | None = None,
    op: Op = ReduceOp.SUM,
    group: AnyGroup = None,
    async_op: bool = False,
    *,
    output_tensor: Tensor | None = None,
    tensor: Tensor | None = None,
    backend: str | None = None,
) -> Any:
    """Reduce all ranks' `input`, and put part r of it in rank r's `output`."""
    if (calls := joined(group)) is None:
        return None
    if output is None or output_tensor is not None:
        output = _either(calls, "reduce_scatter", output=output, output_tensor=output_tensor)
    if input is None or tensor is not None:
        input = _either(calls, "reduce_scatter", input=input, tensor=tensor)
    if not async_op and (name := _PLAIN_OPS.get(id(op))) and may_bypass(output, input):
        return calls.comm.reduce_scatter(output, input, op=name, backend=backend)
    opts = _reducing(calls, "reduce_scatter", async_op, op)
    return _run(calls.on(backend).reduce_scatter_single, opts, output, input)


def all_to_all(
    output_tensor_list: list[Tensor],
    input_tensor_list: list[Tensor],
    group: AnyGroup = None,
    async_op: bool = False,
    *,
    backend: str | None = None,
) -> Any:
    """Send input r to rank r, and receive output r from it."""
    if (calls := joined(group)) is None:
        return None
    method = calls.on(backend).alltoall
    return _run(method, Options(async_op), output_tensor_list, input_tensor_list)


def all_to_all_single(
    output: Tensor,
    input: Tensor | None = None,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: AnyGroup = None,
    async_op: bool = False,
    *,
    tensor: Tensor | None = None,
    backend: str | None = None,
) -> Any:
    """The same on parts of one tensor: even ones, or of so many rows."""
    if (calls := joined(group)) is None:
        return None
    if input is None or tensor is not None:
        input = _either(calls, "all_to_all", input=input, tensor=tensor)
    splits = [() if rows is None else rows for rows in (output_split_sizes, input_split_sizes)]
    method = calls.on(backend).all_to_all_single
    return _run(method, Options(async_op), output, input, *splits)


def barrier(
    group: AnyGroup = None,
    async_op: bool = False,
    device_ids: Sequence[int] | None = None,
    timeout: timedelta | None = None,
    *,
    backend: str | None = None,
) -> Any:
    """Wait for every rank. `device_ids` names the GPU whose current stream is awaited first."""
    if (calls := joined(group)) is None:
        return None
    if device_ids is not None:
        if len(device_ids) != 1 or not 0 <= device_ids[0] < torch.cuda.device_count():
            calls.keep_place("barrier")
            raise ValueError(f"device_ids={device_ids} must name one GPU of this host")
        with torch.cuda.device(device_ids[0]):
            options = Options(async_op, timeout=timeout or NO_TIME, device_ids=device_ids)
            return _run(calls.on(backend).barrier, options)
    if not async_op and timeout is None and may_bypass() and calls.gpu_to_await() is None:
        return calls.comm.barrier(backend=backend)
    return _run(calls.on(backend).barrier, Options(async_op, timeout=timeout or NO_TIME))


def monitored_barrier(
    group: AnyGroup = None,
    timeout: timedelta | float | None = None,
    wait_all_ranks: bool = False,
    *,
    backend: str | None = None,
) -> None:
    """A barrier that fails the group after `timeout`, naming the first absent rank, or all."""
    if (calls := joined(group)) is None:
        return
    if timeout is None:
        timeout = NO_TIME
    else:
        timeout = timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout)
        if timeout <= NO_TIME:
            raise ValueError(f"timeout={timeout!r} must be positive")
    calls.on(backend).monitored_barrier(Options(timeout=timeout), wait_all_ranks)


def root_with_list(
    group: AnyGroup, call: str, name: str, rank: int | None, group_rank: int | None, entries: Any
) -> int:
    """The root of a gather or scatter, which alone has the list of `entries`."""
    calls, unnamed = collectives_of(group), rank is None and group_rank is None
    root = root_in(group, call, name, 0 if unnamed else rank, group_rank)
    if len(entries or ()) != (calls.comm.size if calls.comm.rank == root else 0):
        calls.keep_place(call)
        raise ValueError(f"{call}: {name} needs a list of {calls.comm.size}, and other ranks none")
    return root


def _either(calls: Collectives, call: str, **spellings: T | None) -> T:
    """The value of an argument that has two names: torch's, and then MCR-DL's."""
    given = [value for value in spellings.values() if value is not None]
    if len(given) != 1:
        calls.keep_place(call)
        problem = "not both" if given else "as neither was given"
        raise TypeError("{}: give {} or MCR-DL's {}, {}".format(call, *spellings, problem))
    return given[0]


def _reducing(calls: Collectives, call: str, async_op: bool, op: Op, root: int = 0) -> Options:
    if not isinstance(op, ReduceOp):
        calls.keep_place(call)
        raise TypeError(f"op must be a ReduceOp, not {op!r}")
    return Options(async_op, op, root)


def _run(method: Callable[..., Any], opts: Options, *arguments: Any) -> Any:
    work = dispatch(method, *arguments, opts)
    if opts.asyncOp:
        return work
    if work is not None:
        work.wait()
    return None
