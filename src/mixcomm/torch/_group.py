"""The ProcessGroup: torch's calls in the Communicator's terms."""

import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from mixcomm import _core
from mixcomm.communicator import Communicator
from mixcomm.torch import _steps as steps
from mixcomm.torch._backward import is_backward_itself
from mixcomm.torch._dynamo import never_compiled
from mixcomm.torch._monitoring import monitored_barrier
from mixcomm.torch._options import may_block, one_list, one_tensor, options, own_timeout, reduction
from mixcomm.torch._order import Order
from mixcomm.torch._work import Launched, Transfer, Work
from mixcomm.work import Handle, Series

NAME = "mixcomm"

# Its stubs give each method several overloads, which one signature cannot match.
_ProcessGroup: Any = dist.ProcessGroup
_OPTIONS: Any = c10d


@never_compiled
class Group(_ProcessGroup):  # type: ignore[misc]
    """Each collective takes torch's options object, or else the arguments of its short form."""

    supports_splitting = supports_coalescing = False

    def __init__(self, comm: Communicator, store: c10d.Store) -> None:
        super().__init__(comm.rank, comm.size)
        self.comm = comm
        self._store = store
        self._order = Order(comm)
        self._name = self._description = ""
        self._batch: list[Work] | None = None

    # Collectives

    def allreduce(self, tensors: Any, *given: Any, **named: Any) -> Work:
        opts = options(_OPTIONS.AllreduceOptions, "op timeout", given, named)
        x, (op, factor) = one_tensor(tensors), reduction(opts)
        if x.is_sparse:
            return self._in_steps([x], opts, steps.sparse_all_reduce, x, op, factor)
        if factor is not None:
            return self._in_steps([x], opts, steps.premultiplied_sum, [x], factor)
        if not may_block(opts) and x.is_cpu and is_backward_itself(sys._getframe().f_back):
            with self._order.awaited_after_backward():
                return self._call([x], opts, self.comm.all_reduce, x, op=op)
        return self._call([x], opts, self.comm.all_reduce, x, op=op)

    def allreduce_coalesced(self, tensors: list[Tensor], *given: Any, **named: Any) -> Work:
        opts = options(_OPTIONS.AllreduceCoalescedOptions, "op timeout", given, named)
        op, factor = reduction(opts)
        if factor is not None:
            return self._in_steps(tensors, opts, steps.premultiplied_sum, tensors, factor)
        return self._call(tensors, opts, self.comm.all_reduce_many, tensors, op=op)

    def reduce(self, tensors: Any, *given: Any, **named: Any) -> Work:
        opts = options(_OPTIONS.ReduceOptions, "root op timeout", given, named)
        x, (op, factor) = one_tensor(tensors), reduction(opts)
        if factor is not None:
            return self._in_steps([x], opts, steps.premultiplied_reduce, x, opts.rootRank, factor)
        return self._call([x], opts, self.comm.reduce, x, opts.rootRank, op=op)

    def broadcast(self, tensors: Any, *given: Any, **named: Any) -> Work:
        opts = options(_OPTIONS.BroadcastOptions, "root timeout", given, named)
        x = one_tensor(tensors)
        return self._call([x], opts, self.comm.broadcast, x, opts.rootRank)

    def allgather(self, outputs: Any, inputs: Any, *given: Any, **named: Any) -> Work:
        opts = options(_OPTIONS.AllgatherOptions, "timeout", given, named)
        outs = one_list(outputs)
        return self._in_steps(outs, opts, steps.all_gather, outs, one_tensor(inputs))

    def allgather_coalesced(self, outputs: Any, inputs: Any, *given: Any, **named: Any) -> Work:
        opts = options(_OPTIONS.AllgatherOptions, "timeout", given, named)
        outs = [out for of_one_rank in outputs for out in of_one_rank]
        return self._in_steps(outs, opts, steps.all_gather_each, outputs, inputs)

    def all_gather_single(self, out: Tensor, x: Tensor, *given: Any, **named: Any) -> Work:
        opts = options(_OPTIONS.AllgatherOptions, "timeout", given, named)
        return self._call([out], opts, self.comm.all_gather, out, x)

    def all_gather_single_coalesced(
        self, outs: list[Tensor], xs: list[Tensor], *given: Any, **named: Any
    ) -> Work:
        opts = options(_OPTIONS.AllgatherOptions, "timeout", given, named)
        return self._call_each(outs, xs, opts, self.comm.all_gather)

    def gather(self, outputs: Any, inputs: Any, *given: Any, **named: Any) -> Work:
        opts = options(_OPTIONS.GatherOptions, "root timeout", given, named)
        outs, x = one_list(outputs), one_tensor(inputs)
        return self._in_steps(outs, opts, steps.gather, outs, x, opts.rootRank, on_gpu=x.is_cuda)

    def gather_single(self, out: Tensor, x: Tensor, *given: Any, **named: Any) -> Work:
        opts = options(_OPTIONS.GatherOptions, "root timeout", given, named)
        whole = out if self.comm.rank == opts.rootRank else None
        return self._call([out], opts, self.comm.gather, whole, x, opts.rootRank)

    def scatter(self, outputs: Any, inputs: Any, *given: Any, **named: Any) -> Work:
        opts = options(_OPTIONS.ScatterOptions, "root timeout", given, named)
        out = one_tensor(outputs)
        return self._in_steps([out], opts, steps.scatter, out, one_list(inputs), opts.rootRank)

    def reduce_scatter(self, outputs: Any, inputs: Any, *given: Any, **named: Any) -> Work:
        opts = options(_OPTIONS.ReduceScatterOptions, "op timeout", given, named)
        out, xs = one_tensor(outputs), one_list(inputs)
        return self._in_steps([out], opts, steps.reduce_scatter, out, xs, *reduction(opts))

    def reduce_scatter_single(self, out: Tensor, x: Tensor, *given: Any, **named: Any) -> Work:
        return self.reduce_scatter_single_coalesced([out], [x], *given, **named)

    def reduce_scatter_single_coalesced(
        self, outs: list[Tensor], xs: list[Tensor], *given: Any, **named: Any
    ) -> Work:
        opts = options(_OPTIONS.ReduceScatterOptions, "op timeout", given, named)
        op, factor = reduction(opts)
        if factor is not None:
            return self._in_steps(outs, opts, steps.premultiplied_reduce_scatter, outs, xs, factor)
        return self._call_each(outs, xs, opts, partial(self.comm.reduce_scatter, op=op))

    def alltoall(self, outs: list[Tensor], xs: list[Tensor], *given: Any, **named: Any) -> Work:
        opts = options(_OPTIONS.AllToAllOptions, "timeout", given, named)
        return self._in_steps(outs, opts, steps.all_to_all, outs, xs)

    def all_to_all_single(
        self,
        out: Tensor,
        x: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        *given: Any,
        **named: Any,
    ) -> Work:
        opts = options(_OPTIONS.AllToAllOptions, "timeout", given, named)
        sent, received = _elements(input_split_sizes, x), _elements(output_split_sizes, out)
        call = self.comm.all_to_all
        return self._call([out], opts, call, out, x, send_counts=sent, recv_counts=received)

    def barrier(self, *given: Any, **named: Any) -> Work:
        opts = options(_OPTIONS.BarrierOptions, "timeout", given, named)
        return self._call([], opts, self.comm.barrier)

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        self._order.admit()
        timeout = timeout or timedelta(seconds=self.comm._control.timeout)
        monitored_barrier(self.comm, self._store, timeout, wait_all_ranks)

    # What torch's C++, and its Python before 2.13, calls them.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    # Sends and receives

    def send(self, tensors: list[Tensor], dst: int, tag: int = 0) -> Work:
        return self._transfer(self.comm.send, one_tensor(tensors), dst, tag)

    def recv(self, tensors: list[Tensor], src: int, tag: int = 0) -> Work:
        return self._transfer(self.comm.recv, one_tensor(tensors), src, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Work:
        return self._transfer(self.comm.recv, one_tensor(tensors), None, tag)

    def _start_coalescing(self, _device: torch.device) -> None:
        self._batch = []

    def _end_coalescing(self, _device: torch.device) -> Work:
        batch, self._batch = self._batch or [], None
        handles = [work.handle for work in batch if work.handle is not None]
        return Transfer(Series(handles), [x for work in batch for x in work.outputs], self._order)

    # The group itself

    def shutdown(self) -> None:
        self._order.drain()
        self.comm.close()

    def abort(self) -> None:
        self.comm.abort()
        self.comm.close()

    def set_timeout(self, timeout: timedelta) -> None:
        raise NotImplementedError(f"a group's timeout is fixed: make one with timeout={timeout!r}")

    def get_group_store(self) -> c10d.Store:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), *[torch.device("cuda")] * torch.cuda.is_available()]

    def _get_backend(self, _device: torch.device) -> "Group":
        return self

    # The base class keeps these in its C++ backends, and we have none.

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    _get_backend_name = getBackendName
    _set_group_name, _set_group_desc = setGroupName, setGroupDesc
    # Compiled code reads these, so they cannot use the methods, which are never compiled.
    group_name = property(lambda self: self._name)
    group_desc = property(lambda self: self._description)

    # The ways to make a call

    def _call(
        self, outputs: list[Tensor], opts: Any, call: Callable[..., Any], *args: Any, **named: Any
    ) -> Work:
        self._order.admit()
        if may_block(opts):
            call(*args, **named)
            return self._track(None, outputs, None)
        return self._track(call(*args, **named, async_op=True)._work, outputs, own_timeout(opts))

    def _call_each(
        self, outs: list[Tensor], xs: list[Tensor], opts: Any, call: Callable[..., Any]
    ) -> Work:
        pairs = list(zip(outs, xs, strict=True))
        if len(pairs) == 1:
            return self._call(outs, opts, call, *pairs[0])
        self._order.admit()
        handles = [call(out, x, async_op=True)._work for out, x in pairs]
        return self._track(Series(handles), outs, own_timeout(opts))

    def _in_steps(
        self,
        outputs: list[Tensor],
        opts: Any,
        function: Callable[..., None],
        *args: Any,
        on_gpu: bool = False,
    ) -> Work:
        self._order.admit()
        run = partial(function, self.comm, *args)
        # On a GPU the steps belong on the caller's stream, and a GPU library blocks only that.
        if may_block(opts) or on_gpu or any(x.is_cuda for x in outputs):
            with torch.no_grad():
                run()
            return self._track(None, outputs, None)
        return self._track(self._order.submit(run), outputs, own_timeout(opts))

    def _transfer(self, call: Callable[..., Any], x: Tensor, peer: int | None, tag: int) -> Work:
        return self._batched(
            Transfer(call(x, peer, tag=tag, async_op=True)._work, [x], self._order)
        )

    def _track(
        self, handle: Handle | None, outputs: list[Tensor], timeout: timedelta | None
    ) -> Work:
        if timeout:
            self._order.limit(timeout)
        launched = handle and outputs and outputs[0].is_cuda and not isinstance(handle, _core.Work)
        return self._batched((Launched if launched else Work)(handle, outputs, self._order))

    def _batched(self, work: Work) -> Work:
        if self._batch is not None:
            self._batch.append(work)
        return work


def _elements(rows: Sequence[int], x: Tensor) -> list[int] | None:
    if len(rows) == 0:
        return None
    width = x.shape[1:].numel()
    return [count * width for count in rows]
