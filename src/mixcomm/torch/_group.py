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
from mixcomm.communicator import Communicator, context_of
from mixcomm.torch import _steps as steps
from mixcomm.torch._backward import awaited_after_backward, is_backward_itself
from mixcomm.torch._dynamo import never_compiled
from mixcomm.torch._monitoring import monitored_barrier
from mixcomm.torch._options import may_block, one_list, one_tensor, options, own_timeout, reduction
from mixcomm.torch._work import TorchWork
from mixcomm.work import request_of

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
        self._context = context_of(comm)
        self._name = self._description = ""
        self._batch: list[TorchWork] | None = None

    # Collectives

    def allreduce(self, tensors: Any, *given: Any, **named: Any) -> TorchWork:
        opts = options(_OPTIONS.AllreduceOptions, "op timeout", given, named)
        x, (op, factor) = one_tensor(tensors), reduction(opts)
        if x.is_sparse:
            return self._in_steps("all_reduce", [x], opts, steps.sparse_all_reduce, x, op, factor)
        if factor is not None:
            return self._in_steps("all_reduce", [x], opts, steps.premultiplied_sum, [x], factor)
        if not may_block(opts) and x.is_cpu and is_backward_itself(sys._getframe().f_back):
            with awaited_after_backward(self.comm):
                return self._call([x], opts, self.comm.all_reduce, x, op=op)
        return self._call([x], opts, self.comm.all_reduce, x, op=op)

    def allreduce_coalesced(self, tensors: list[Tensor], *given: Any, **named: Any) -> TorchWork:
        opts = options(_OPTIONS.AllreduceCoalescedOptions, "op timeout", given, named)
        op, factor = reduction(opts)
        if factor is not None:
            return self._in_steps(
                "all_reduce", tensors, opts, steps.premultiplied_sum, tensors, factor
            )
        return self._call(tensors, opts, self.comm.all_reduce_many, tensors, op=op)

    def reduce(self, tensors: Any, *given: Any, **named: Any) -> TorchWork:
        opts = options(_OPTIONS.ReduceOptions, "root op timeout", given, named)
        x, (op, factor) = one_tensor(tensors), reduction(opts)
        if factor is not None:
            return self._in_steps(
                "reduce", [x], opts, steps.premultiplied_reduce, x, opts.rootRank, factor
            )
        return self._call([x], opts, self.comm.reduce, x, opts.rootRank, op=op)

    def broadcast(self, tensors: Any, *given: Any, **named: Any) -> TorchWork:
        opts = options(_OPTIONS.BroadcastOptions, "root timeout", given, named)
        x = one_tensor(tensors)
        return self._call([x], opts, self.comm.broadcast, x, opts.rootRank)

    def allgather(self, outputs: Any, inputs: Any, *given: Any, **named: Any) -> TorchWork:
        opts = options(_OPTIONS.AllgatherOptions, "timeout", given, named)
        outs = one_list(outputs)
        return self._in_steps("all_gather", outs, opts, steps.all_gather, outs, one_tensor(inputs))

    def allgather_coalesced(
        self, outputs: Any, inputs: Any, *given: Any, **named: Any
    ) -> TorchWork:
        opts = options(_OPTIONS.AllgatherOptions, "timeout", given, named)
        outs = [out for of_one_rank in outputs for out in of_one_rank]
        return self._in_steps("all_gather", outs, opts, steps.all_gather_each, outputs, inputs)

    def all_gather_single(self, out: Tensor, x: Tensor, *given: Any, **named: Any) -> TorchWork:
        opts = options(_OPTIONS.AllgatherOptions, "timeout", given, named)
        return self._call([out], opts, self.comm.all_gather, out, x)

    def all_gather_single_coalesced(
        self, outs: list[Tensor], xs: list[Tensor], *given: Any, **named: Any
    ) -> TorchWork:
        opts = options(_OPTIONS.AllgatherOptions, "timeout", given, named)
        return self._call_each("all_gather", outs, xs, opts)

    def gather(self, outputs: Any, inputs: Any, *given: Any, **named: Any) -> TorchWork:
        opts = options(_OPTIONS.GatherOptions, "root timeout", given, named)
        outs, x = one_list(outputs), one_tensor(inputs)
        return self._in_steps(
            "gather", outs, opts, steps.gather, outs, x, opts.rootRank, on_gpu=x.is_cuda
        )

    def gather_single(self, out: Tensor, x: Tensor, *given: Any, **named: Any) -> TorchWork:
        opts = options(_OPTIONS.GatherOptions, "root timeout", given, named)
        whole = out if self.comm.rank == opts.rootRank else None
        return self._call([out], opts, self.comm.gather, whole, x, opts.rootRank)

    def scatter(self, outputs: Any, inputs: Any, *given: Any, **named: Any) -> TorchWork:
        opts = options(_OPTIONS.ScatterOptions, "root timeout", given, named)
        out = one_tensor(outputs)
        return self._in_steps(
            "scatter", [out], opts, steps.scatter, out, one_list(inputs), opts.rootRank
        )

    def reduce_scatter(self, outputs: Any, inputs: Any, *given: Any, **named: Any) -> TorchWork:
        opts = options(_OPTIONS.ReduceScatterOptions, "op timeout", given, named)
        out, xs = one_tensor(outputs), one_list(inputs)
        return self._in_steps(
            "reduce_scatter", [out], opts, steps.reduce_scatter, out, xs, *reduction(opts)
        )

    def reduce_scatter_single(self, out: Tensor, x: Tensor, *given: Any, **named: Any) -> TorchWork:
        return self.reduce_scatter_single_coalesced([out], [x], *given, **named)

    def reduce_scatter_single_coalesced(
        self, outs: list[Tensor], xs: list[Tensor], *given: Any, **named: Any
    ) -> TorchWork:
        opts = options(_OPTIONS.ReduceScatterOptions, "op timeout", given, named)
        op, factor = reduction(opts)
        if factor is not None:
            return self._in_steps(
                "reduce_scatter", outs, opts, steps.premultiplied_reduce_scatter, outs, xs, factor
            )
        return self._call_each("reduce_scatter", outs, xs, opts, op=op)

    def alltoall(
        self, outs: list[Tensor], xs: list[Tensor], *given: Any, **named: Any
    ) -> TorchWork:
        opts = options(_OPTIONS.AllToAllOptions, "timeout", given, named)
        return self._in_steps("all_to_all", outs, opts, steps.all_to_all, outs, xs)

    def all_to_all_single(
        self,
        out: Tensor,
        x: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        *given: Any,
        **named: Any,
    ) -> TorchWork:
        opts = options(_OPTIONS.AllToAllOptions, "timeout", given, named)
        sent, received = _elements(input_split_sizes, x), _elements(output_split_sizes, out)
        call = self.comm.all_to_all
        return self._call([out], opts, call, out, x, send_counts=sent, recv_counts=received)

    def barrier(self, *given: Any, **named: Any) -> TorchWork:
        opts = options(_OPTIONS.BarrierOptions, "timeout", given, named)
        return self._call([], opts, self.comm.barrier)

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        timeout = timeout or timedelta(seconds=self._context.settings.timeout)
        monitored_barrier(self.comm, self._store, timeout, wait_all_ranks)

    # What torch's C++, and its Python before 2.13, calls them.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    # Sends and receives

    def send(self, tensors: list[Tensor], dst: int, tag: int = 0) -> TorchWork:
        return self._transfer(self.comm.send, one_tensor(tensors), dst, tag)

    def recv(self, tensors: list[Tensor], src: int, tag: int = 0) -> TorchWork:
        return self._transfer(self.comm.recv, one_tensor(tensors), src, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> TorchWork:
        return self._transfer(self.comm.recv, one_tensor(tensors), None, tag)

    def _start_coalescing(self, _device: torch.device) -> None:
        self._batch = []

    def _end_coalescing(self, _device: torch.device) -> TorchWork:
        batch, self._batch = self._batch or [], None
        requests = [work.request for work in batch if work.request is not None]
        request = _core.Request.all_of(self._context.group, requests)
        return TorchWork(request, [x for work in batch for x in work.outputs], self.comm)

    # The group itself

    def shutdown(self) -> None:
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
    ) -> TorchWork:
        if may_block(opts):
            call(*args, **named)
            return self._batched(TorchWork(None, outputs, self.comm))
        return self._track(request_of(call(*args, **named, async_op=True)), outputs, opts)

    def _call_each(
        self, op: str, /, outs: list[Tensor], xs: list[Tensor], opts: Any, **named: Any
    ) -> TorchWork:
        call = partial(getattr(self.comm, op), **named)
        with self._context.keeping_place(op):
            pairs = list(zip(outs, xs, strict=True))
            if len(pairs) == 1:
                return self._call(outs, opts, call, *pairs[0])
            requests = [request_of(call(out, x, async_op=True)) for out, x in pairs]
        return self._track(_core.Request.all_of(self._context.group, requests), outs, opts)

    def _in_steps(
        self,
        op: str,
        outputs: list[Tensor],
        opts: Any,
        function: Callable[..., None],
        *args: Any,
        on_gpu: bool = False,
    ) -> TorchWork:
        """Run `function`, which makes blocking calls, as the one collective `op`."""
        context, inference = self._context, torch.is_inference_mode_enabled()

        def run() -> None:
            with context.keeping_place(op), torch.inference_mode(inference), torch.no_grad():
                function(self.comm, *args)

        # On a GPU the steps belong on the caller's stream, and a GPU library blocks only that.
        on_gpu = on_gpu or any(x.is_cuda for x in outputs)
        if on_gpu or may_block(opts):
            run() if on_gpu else context.run_together(run)
            return self._batched(TorchWork(None, outputs, self.comm))
        context.engine.refuse_if_unusable()
        with context.keeping_place(op):
            request = context.queue.submit(run)
        return self._track(request, outputs, opts)

    def _transfer(
        self, call: Callable[..., Any], x: Tensor, peer: int | None, tag: int
    ) -> TorchWork:
        request = request_of(call(x, peer, tag=tag, async_op=True))
        return self._batched(TorchWork(request, [x], self.comm))

    def _track(self, request: _core.Request, outputs: list[Tensor], opts: Any) -> TorchWork:
        if timeout := own_timeout(opts):
            request.set_deadline(timeout.total_seconds())
        return self._batched(TorchWork(request, outputs, self.comm))

    def _batched(self, work: TorchWork) -> TorchWork:
        if self._batch is not None:
            self._batch.append(work)
        return work


def _elements(rows: Sequence[int], x: Tensor) -> list[int] | None:
    if len(rows) == 0:
        return None
    width = x.shape[1:].numel()
    return [count * width for count in rows]
