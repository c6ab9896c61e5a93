"""torch's calls in the Communicator's terms, for every version of torch and for `mixcomm.dist`."""

import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mixcomm import _core
from mixcomm.communicator import Communicator, context_of
from mixcomm.torch._backward import Buckets
from mixcomm.torch._dynamo import never_compiled
from mixcomm.torch._monitoring import monitored_barrier
from mixcomm.torch._options import DEFAULTS, NO_TIME, reduction, seconds_of
from mixcomm.torch._pairs import Batch, Messages, Pairs
from mixcomm.torch._steps import Steps
from mixcomm.torch._work import TorchWork, joint_work
from mixcomm.work import request_of

NAME = "mixcomm"

Tensors = Sequence[Tensor]
Result = TorchWork | None
"""As on torch's NCCL, a blocking collective on a GPU may have no Work."""

alive: "weakref.WeakSet[Collectives]" = weakref.WeakSet()


@never_compiled
class Collectives:
    """The methods of a `c10d.Backend`, on plain tensors. All calls go to `backend`, if given."""

    def __init__(
        self, comm: Communicator, buckets: Buckets, pairs: Pairs, backend: str | None = None
    ) -> None:
        self.comm = comm
        self.buckets = buckets
        self.pairs = pairs
        self.issued = 0
        """The number of collectives so far."""
        self.replaces: set[str] = set()
        """The backends of torch's that the group stands in for."""
        self._backend = backend
        self._context = context_of(comm)
        self._steps = Steps(comm, backend)
        self._routed: dict[str, Collectives] = {}
        self._batch: list[TorchWork] | None = None
        self._sends: Messages = []
        self._receives: Messages = []
        alive.add(self)

    def on(self, backend: str | None) -> "Collectives":
        """The same group, in the same order, with every call on `backend`."""
        if backend is None:
            return self
        if backend not in self._routed:
            self._routed[backend] = Collectives(self.comm, self.buckets, self.pairs, backend)
        return self._routed[backend]

    # Collectives

    def allreduce(self, tensors: Tensors, opts: Any = DEFAULTS) -> Result:
        x, (op, factor) = self._only("all_reduce", tensors), reduction(opts)
        if x.is_sparse:
            steps = self._steps.sparse_all_reduce
            return self._in_steps("all_reduce", [x], opts, steps, x, op, factor)
        if factor is not None:
            return self.allreduce_coalesced([x], opts)
        if self.buckets.models and self.buckets.is_being_issued():
            call = partial(self._call, [x], opts, self.comm.all_reduce, x, op=op)
            work = self.buckets.issue(x, call)
            if work is not None:
                work.buckets = self.buckets
            return work
        return self._call([x], opts, self.comm.all_reduce, x, op=op)

    allreduce_sparse = allreduce

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = DEFAULTS) -> Result:
        op, factor = reduction(opts)
        if factor is not None:
            steps = self._steps.premultiplied_sum
            return self._in_steps("all_reduce", tensors, opts, steps, tensors, factor)
        return self._call(tensors, opts, self.comm.all_reduce_many, tensors, op=op)

    def reduce(self, tensors: Tensors, opts: Any = DEFAULTS) -> Result:
        x, (op, factor) = self._only("reduce", tensors), reduction(opts)
        if factor is not None:
            steps = self._steps.premultiplied_reduce
            return self._in_steps("reduce", [x], opts, steps, x, opts.rootRank, factor)
        return self._call([x], opts, self.comm.reduce, x, opts.rootRank, op=op)

    def broadcast(self, tensors: Tensors, opts: Any = DEFAULTS) -> Result:
        x = self._only("broadcast", tensors)
        return self._call([x], opts, self.comm.broadcast, x, opts.rootRank)

    def allgather(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = DEFAULTS
    ) -> Result:
        outs, x = self._only("all_gather", outputs), self._only("all_gather", inputs)
        return self._in_steps("all_gather", outs, opts, self._steps.all_gather, outs, x)

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = DEFAULTS
    ) -> Result:
        outs = [out for of_one_rank in outputs for out in of_one_rank]
        steps = self._steps.all_gather_each
        return self._in_steps("all_gather", outs, opts, steps, outputs, inputs)

    def all_gather_single(self, out: Tensor, x: Tensor, opts: Any = DEFAULTS) -> Result:
        return self._call([out], opts, self.comm.all_gather, out, x)

    def all_gather_single_coalesced(
        self, outs: Tensors, xs: Tensors, opts: Any = DEFAULTS
    ) -> Result:
        return self._call_each("all_gather", outs, xs, opts)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = DEFAULTS) -> Result:
        outs, x = self._only("gather", outputs or [[]]), self._only("gather", inputs)
        steps = self._steps.gather
        return self._in_steps("gather", outs, opts, steps, outs, x, opts.rootRank, inputs=[x])

    def gather_single(self, out: Tensor, x: Tensor, opts: Any = DEFAULTS) -> Result:
        whole = out if self.comm.rank == opts.rootRank else None
        return self._call([out], opts, self.comm.gather, whole, x, opts.rootRank)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = DEFAULTS) -> Result:
        out, xs = self._only("scatter", outputs), self._only("scatter", inputs or [[]])
        return self._in_steps("scatter", [out], opts, self._steps.scatter, out, xs, opts.rootRank)

    def reduce_scatter(
        self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = DEFAULTS
    ) -> Result:
        out, xs = self._only("reduce_scatter", outputs), self._only("reduce_scatter", inputs)
        steps = self._steps.reduce_scatter
        return self._in_steps("reduce_scatter", [out], opts, steps, out, xs, *reduction(opts))

    def reduce_scatter_single(self, out: Tensor, x: Tensor, opts: Any = DEFAULTS) -> Result:
        op, factor = reduction(opts)
        if factor is not None:
            return self.reduce_scatter_single_coalesced([out], [x], opts)
        return self._call([out], opts, self.comm.reduce_scatter, out, x, op=op)

    def reduce_scatter_single_coalesced(
        self, outs: Tensors, xs: Tensors, opts: Any = DEFAULTS
    ) -> Result:
        op, factor = reduction(opts)
        if factor is not None:
            steps = self._steps.premultiplied_reduce_scatter
            return self._in_steps("reduce_scatter", outs, opts, steps, outs, xs, factor)
        return self._call_each("reduce_scatter", outs, xs, opts, op=op)

    def alltoall(self, outs: Tensors, xs: Tensors, opts: Any = DEFAULTS) -> Result:
        return self._in_steps("all_to_all", outs, opts, self._steps.all_to_all, outs, xs)

    def all_to_all_single(
        self,
        out: Tensor,
        x: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = DEFAULTS,
    ) -> Result:
        """It always passes counts: a rank with even parts cannot know that all others have."""
        try:
            sent = _elements(input_split_sizes, x, "input", self.comm.size)
            received = _elements(output_split_sizes, out, "output", self.comm.size)
        except Exception:
            self.keep_place("all_to_all")
            raise
        call = self.comm.all_to_all
        return self._call([out], opts, call, out, x, send_counts=sent, recv_counts=received)

    def barrier(self, opts: Any = DEFAULTS) -> Result:
        if (gpu := self.gpu_to_await(opts.device_ids)) is None:
            return self._call([], opts, self.comm.barrier)
        with self._context.keeping_place("barrier"):
            self._context.dispatcher.gpu.check_barrier(gpu)
            await_gpu = self._context.dispatcher.gpu.catching_up(gpu)

        def steps() -> None:
            await_gpu()
            self.comm.barrier(backend=self._backend)

        return self._in_steps("barrier", [], opts, steps)

    def monitored_barrier(self, opts: Any = DEFAULTS, wait_all_ranks: bool = False) -> None:
        self.issued += 1
        own, usual = opts.timeout, self._context.group.timeout
        seconds = own.total_seconds() if own > NO_TIME else usual
        if "gloo" in self.replaces and self.comm.rank != 0:
            seconds = max(seconds, usual)  # There rank 0 alone keeps the time, and may be late.
        monitored_barrier(self.comm, seconds, wait_all_ranks, self._backend)

    # Sends and receives

    def send(self, tensors: Tensors, dst: int, tag: int = 0) -> TorchWork:
        return self._transfer(Communicator.send, self._sends, tensors, dst, tag)

    def recv(self, tensors: Tensors, src: int | None, tag: int = 0) -> TorchWork:
        return self._transfer(Communicator.recv, self._receives, tensors, src, tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> TorchWork:
        return self.recv(tensors, None, tag)

    def start_coalescing(self) -> None:
        self._batch, self._sends, self._receives = [], [], []

    def end_coalescing(self) -> TorchWork:
        """One Work for all the calls since `start_coalescing`."""
        batch, sends, receives = self._batch or [], self._sends, self._receives
        self._batch, self._sends, self._receives = None, [], []
        for comm, *messages in self._route_batch(sends, receives):
            work = comm.exchange(*messages, backend=self._backend, async_op=True)
            batch.append(TorchWork(request_of(work), [], self.comm))
        return joint_work(batch, self.comm)

    # The group itself

    def eager_connect_single_device(self, device: torch.device) -> None:
        """torch's word for starting NCCL now, which it does for `device_id=`."""
        self._context.start_gpu_backends(device.index)

    def set_timeout(self, timeout: timedelta) -> None:
        self._context.set_timeout(seconds_of(timeout))

    _set_default_timeout = set_timeout

    def shutdown(self) -> None:
        alive.discard(self)
        self.pairs.close()
        self.comm.close()

    def abort(self) -> None:
        self.comm.abort()
        self.shutdown()

    def gpu_to_await(self, device_ids: Sequence[int] = ()) -> int | None:
        """The GPU that a barrier waits for, as it does on torch's NCCL and does not on Gloo."""
        gpu = self._context.dispatcher.nccl_device()
        is_in_use = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        if not is_in_use or (gpu is None and self.replaces == {"gloo"}):
            return None
        if device_ids:
            return device_ids[0]
        return torch.cuda.current_device() if gpu is None else gpu

    def keep_place(self, op: str) -> None:
        """For a refused collective. Else the peers' call would be paired with the one after it."""
        self._context.engine.reject(op)

    # The ways to make a call

    def _only(self, op: str | None, entries: Sequence[Any]) -> Any:
        """The tensor, or list of tensors, that torch wraps in a list with an entry per device."""
        if len(entries) == 1:
            return entries[0]
        if op is not None:
            self.keep_place(op)
        raise ValueError(f"a rank passes one tensor, or one list of them, not {len(entries)}")

    def _call(
        self, outputs: Tensors, opts: Any, call: Callable[..., Any], *args: Any, **named: Any
    ) -> Result:
        if self._backend is not None:
            named["backend"] = self._backend
        timeout = opts.timeout
        if opts.asyncOp or timeout > NO_TIME:
            named["async_op"] = True
            return self._track(request_of(call(*args, **named)), outputs, timeout)
        call(*args, **named)
        if outputs and is_on_gpu(outputs[0]):
            self.issued += 1
            return None
        return self._track(None, outputs)

    def _call_each(self, op: str, /, outs: Tensors, xs: Tensors, opts: Any, **named: Any) -> Result:
        call = partial(getattr(self.comm, op), **named, backend=self._backend)
        with self._context.keeping_place(op):
            pairs = list(zip(outs, xs, strict=True))
            if len(pairs) == 1:
                return self._call(outs, opts, call, *pairs[0])
            requests = [request_of(call(out, x, async_op=True)) for out, x in pairs]
        return self._track(_core.Request.all_of(self._context.group, requests), outs, opts.timeout)

    def _in_steps(
        self,
        op: str,
        outputs: Tensors,
        opts: Any,
        steps: Callable[..., None],
        *args: Any,
        inputs: Tensors = (),
    ) -> TorchWork:
        """Run `steps`, which makes blocking calls, as the one collective `op`."""
        context, inference = self._context, torch.is_inference_mode_enabled()

        def run() -> None:
            with context.keeping_place(op), torch.inference_mode(inference), torch.no_grad():
                steps(*args)

        gpu = next((x.get_device() for x in (*outputs, *inputs) if x.is_cuda), None)
        if not (opts.asyncOp or opts.timeout > NO_TIME):
            context.run_together(run) if gpu is None else run()
            return self._track(None, outputs)
        args = _copied(args)
        context.engine.refuse_if_unusable()
        if gpu is not None:
            request = context.dispatcher.gpu.submit_steps(run, gpu)
        else:
            with context.keeping_place(op):
                request = context.queue.submit(run)
        return self._track(request, outputs, opts.timeout)

    def _track(
        self, request: _core.Request | None, outputs: Tensors, timeout: timedelta = NO_TIME
    ) -> TorchWork:
        self.issued += 1
        if request is not None and timeout > NO_TIME:
            request.set_deadline(timeout.total_seconds())
        work = TorchWork(request, tuple(outputs), self.comm)
        if self._batch is not None:
            self._batch.append(work)
        return work

    def _route_batch(self, sends: Messages, receives: Messages) -> Iterable[Batch]:
        if not (sends or receives):
            return []
        if self._backend is None and self.pairs.are_needed():
            device = (sends or receives)[0][0].device
            # torch's NCCL would have started in a barrier too, so only some ranks may be here.
            if "nccl" in self.replaces and self.issued:
                return self.pairs.route_batch(sends, receives, device.index)
            self.eager_connect_single_device(device)  # As in torch, this takes all ranks.
        return [(self.comm, sends, receives)]

    def _transfer(
        self,
        call: Callable[..., Any],
        deferred: Messages,
        tensors: Tensors,
        peer: int | None,
        tag: int,
    ) -> TorchWork:
        x, request = self._only(None, tensors), None
        if "nccl" in self.replaces and is_on_gpu(x):
            tag = 0  # Programs rely on torch's NCCL ignoring it.
        is_for_nccl = is_on_gpu(x) and tag == 0
        if self._batch is not None and is_for_nccl and peer is not None:
            # Started one by one, a send in NCCL would hold up the receive behind it.
            deferred.append((x, peer))
        else:
            comm, rank = self.comm, peer
            if is_for_nccl and peer is not None and self._backend is None:
                comm, rank = self.pairs.route(peer, x.get_device())
            request = request_of(call(comm, x, rank, tag=tag, backend=self._backend, async_op=True))
        work = TorchWork(request, [x], self.comm)
        if deferred is self._receives:
            work.source = peer
        if self._batch is not None:
            self._batch.append(work)
        return work


def is_on_gpu(x: object) -> bool:
    """`mixcomm.dist` also passes arrays."""
    return getattr(x, "is_cuda", False)


def _copied(value: Any) -> Any:
    """With lists of our own, since the caller may refill its lists while a call waits its turn."""
    return [_copied(each) for each in value] if isinstance(value, list | tuple) else value


def _elements(rows: Sequence[int], x: Tensor, name: str, ranks: int) -> list[int]:
    """torch splits a tensor between its rows: into `rows`, or else evenly."""
    if x.ndim == 0:
        raise ValueError(f"all_to_all_single: the {name} has no dimension to split")
    length = x.shape[0]
    if len(rows) == 0:
        if length % ranks:
            raise ValueError(
                f"all_to_all_single: the {name} has {length} rows, which {ranks} ranks cannot "
                f"share evenly: pass {name}_split_sizes"
            )
        return [math.prod(x.shape) // ranks] * ranks
    if len(rows) != ranks or sum(rows) != length:
        raise ValueError(
            f"all_to_all_single: {name}_split_sizes={list(rows)} must have {ranks} entries that "
            f"add up to the {name}'s {length} rows"
        )
    width = math.prod(x.shape[1:])
    return [count * width for count in rows]
