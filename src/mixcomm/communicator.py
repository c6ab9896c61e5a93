"""The Communicator: a group of ranks, and the calls among them."""

import functools
from collections.abc import Callable, Iterable, Sequence
from types import TracebackType
from typing import Any, TypeVar, cast

from mixcomm import _core
from mixcomm._buffers import Message, Tensor
from mixcomm._runtime import lifetime
from mixcomm._runtime.context import Context
from mixcomm._runtime.shared_tensors import TensorSpec
from mixcomm._runtime.shrink import shrink
from mixcomm._runtime.validate import Counts, Validator, integer
from mixcomm._tracing import summary
from mixcomm.work import Work

Method = TypeVar("Method", bound=Callable[..., Any])


def _cached(tensors: int = 0, *, lists: int = 0) -> Callable[[Method], Method]:
    """Run the method once for each kind of call. If it returns a `Plan`, C++ repeats that.

    Its first arguments are so many `tensors`, or so many `lists` of them.
    C++ also keeps the place of a collective that raises before it is queued, for any reason.
    """

    def wrap(method: Method) -> Method:
        op = method.__name__.removesuffix("_many")
        collective = None if op in ("send", "recv", "exchange") else op
        wrapped = _core.with_plan_cache(method, tensors + lists, bool(lists), collective)
        return cast(Method, functools.wraps(method)(wrapped))

    return wrap


class Communicator:
    """A group of ranks. `mixcomm.init`, `split` and `shrink` make one.

    Every rank must make the same collectives in the same order. A call with `async_op=True`
    returns a `Work` at once. A bad argument raises `TypeError` or `ValueError` and does no harm;
    after a `CommError` the call's outputs are undefined, and all later calls but `shrink` raise.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._check = Validator(context.group)
        self._plan_cache = _core.PlanCache(context.engine)
        lifetime.close_eventually(self, context)

    @property
    def rank(self) -> int:
        return self._context.group.rank

    @property
    def size(self) -> int:
        return self._context.group.size

    @property
    def local_rank(self) -> int:
        """This rank's place among the group's ranks on its host."""
        hosts = self._context.control.hosts
        return hosts[: self.rank].count(hosts[self.rank])

    @property
    def local_size(self) -> int:
        hosts = self._context.control.hosts
        return hosts.count(hosts[self.rank])

    @property
    def host_index(self) -> int:
        """This host's place among the group's hosts, in order of their first ranks."""
        hosts = self._context.control.hosts
        return list(dict.fromkeys(hosts)).index(hosts[self.rank])

    @property
    def world_ranks(self) -> tuple[int, ...]:
        """What each rank is called in the communicator that `init` returned."""
        return tuple(self._context.group.world_ranks)

    @property
    def backends(self) -> tuple[str, ...]:
        """The backends that every rank can use."""
        return self._context.dispatcher.backends.usable

    @_cached(tensors=1)
    def all_reduce(
        self, x: Tensor, *, op: str = "sum", backend: str | None = None, async_op: bool = False
    ) -> Any:
        """Replace `x` on every rank with the reduction of all ranks' `x`."""
        return self._collective(self._check.all_reduce, backend, async_op, x, op)

    @_cached(lists=1)
    def all_reduce_many(
        self,
        tensors: Iterable[Tensor],
        *,
        op: str = "sum",
        backend: str | None = None,
        async_op: bool = False,
    ) -> Any:
        """`all_reduce` each of `tensors`, with the small ones fused into few calls."""
        context, dispatcher = self._context, self._context.dispatcher
        bucket_bytes = functools.partial(dispatcher.bucket_bytes, backend)
        calls = self._check.all_reduce_many(tensors, op, bucket_bytes)
        routed = [(c, dispatcher.choose(backend, c.op, c.device, c.nbytes)) for c in calls]
        on_host = all(call.device < 0 for call in calls)

        def run() -> None:
            with context.keeping_place("all_reduce"):
                for call, name in routed:
                    dispatcher.run(call, name)

        work = None
        if async_op:
            with context.keeping_place("all_reduce"):
                requests = [dispatcher.submit(call, name) for call, name in routed]
            work = Work(_core.Request.all_of(context.group, requests), self)
        elif on_host and len(routed) > 1:  # Calls on a GPU belong on the caller's stream.
            context.run_together(run)
        else:
            run()
        if not on_host:
            return work
        route = dispatcher.route(backend, "all_reduce", 0)
        return _core.Plan.all_reduce_many(work, op, bucket_bytes(-1), route, bool(async_op))

    @_cached(tensors=1)
    def reduce(
        self,
        x: Tensor,
        root: int,
        *,
        op: str = "sum",
        backend: str | None = None,
        async_op: bool = False,
    ) -> Any:
        """Replace `x` on `root` alone with the reduction of all ranks' `x`."""
        return self._collective(self._check.reduce, backend, async_op, x, root, op)

    @_cached(tensors=1)
    def broadcast(
        self, x: Tensor, root: int, *, backend: str | None = None, async_op: bool = False
    ) -> Any:
        """Copy `root`'s `x` into every other rank's."""
        return self._collective(self._check.broadcast, backend, async_op, x, root)

    @_cached(tensors=2)
    def all_gather(
        self,
        out: Tensor,
        x: Tensor,
        *,
        counts: Counts = None,
        backend: str | None = None,
        async_op: bool = False,
    ) -> Any:
        """Fill `out` with every rank's `x` in rank order; rank r gives `counts[r]` elements."""
        return self._collective(self._check.all_gather, backend, async_op, out, x, counts)

    @_cached(tensors=2)
    def reduce_scatter(
        self,
        out: Tensor,
        x: Tensor,
        *,
        op: str = "sum",
        counts: Counts = None,
        backend: str | None = None,
        async_op: bool = False,
    ) -> Any:
        """Reduce all ranks' `x`, and put part r of it, `counts[r]` elements, in rank r's `out`."""
        return self._collective(self._check.reduce_scatter, backend, async_op, out, x, op, counts)

    @_cached(tensors=2)
    def all_to_all(
        self,
        out: Tensor,
        x: Tensor,
        *,
        send_counts: Counts = None,
        recv_counts: Counts = None,
        backend: str | None = None,
        async_op: bool = False,
    ) -> Any:
        """Send part r of `x` to rank r, and receive part r of `out` from it.

        Either every rank passes counts or none does.
        """
        return self._collective(
            self._check.all_to_all, backend, async_op, out, x, send_counts, recv_counts
        )

    @_cached(tensors=2)
    def gather(
        self,
        out: Tensor | None,
        x: Tensor,
        root: int,
        *,
        counts: Counts = None,
        backend: str | None = None,
        async_op: bool = False,
    ) -> Any:
        """Fill `root`'s `out` with every rank's `x`. Other ranks' `out` is not used."""
        return self._collective(self._check.gather, backend, async_op, out, x, root, counts)

    @_cached(tensors=2)
    def scatter(
        self,
        out: Tensor,
        x: Tensor | None,
        root: int,
        *,
        counts: Counts = None,
        backend: str | None = None,
        async_op: bool = False,
    ) -> Any:
        """Put part r of `root`'s `x` in rank r's `out`. Other ranks' `x` is not used."""
        return self._collective(self._check.scatter, backend, async_op, out, x, root, counts)

    @_cached(tensors=0)
    def barrier(self, *, backend: str | None = None, async_op: bool = False) -> Any:
        """Wait until every rank has got here."""
        return self._collective(self._check.barrier, backend, async_op)

    @_cached(tensors=1)
    def send(
        self,
        x: Tensor,
        dst: int,
        *,
        tag: int = 0,
        backend: str | None = None,
        async_op: bool = False,
    ) -> Any:
        """Send `x` to `dst`. It may block until a receive with the same tag matches it."""
        return self._transfer([self._check.send(x, dst, tag)], [], backend, async_op)

    @_cached(tensors=1)
    def recv(
        self,
        x: Tensor,
        src: int | None,
        *,
        tag: int = 0,
        backend: str | None = None,
        async_op: bool = False,
    ) -> Any:
        """Receive into `x` from `src`, or from any rank if it is None; return the sender's rank."""
        message = self._check.recv(x, src, tag)
        return self._transfer([], [message], backend, async_op)

    @_cached(lists=2)
    def exchange(
        self,
        sends: Iterable[tuple[Tensor, int]],
        recvs: Iterable[tuple[Tensor, int]],
        *,
        backend: str | None = None,
        async_op: bool = False,
    ) -> Any:
        """Make all these sends and receives, each a (tensor, peer) with tag 0, at the same time."""
        outgoing = [self._check.send(x, dst, 0) for x, dst in _pairs(sends, "sends")]
        incoming = [self._check.recv(x, src, 0) for x, src in _pairs(recvs, "recvs")]
        return self._transfer(outgoing, incoming, backend, async_op, is_exchange=True)

    @_cached(tensors=0)
    def empty(self, shape: int | Sequence[int], dtype: Any) -> Any:
        """An uninitialised tensor that this host's other ranks reach with no copy. A collective.

        A torch dtype gives a torch tensor, and a NumPy dtype an array. Shapes may differ by rank.
        """
        spec = TensorSpec(shape, dtype)
        return spec.on(self._context.allocate(spec.nbytes))

    @_cached(tensors=0)
    def split(self, color: int | None, *, key: int | None = None) -> "Communicator | None":
        """Make a communicator of the ranks that pass the same `color`, ordered by `key`, then rank.

        A rank that passes None takes part in the call, and gets None.
        """
        color = None if color is None else integer(color, "color")
        child = self._context.split(color, self.rank if key is None else integer(key, "key"))
        return None if child is None else Communicator(child)

    def shrink(self) -> "Communicator":
        """After an error, agree with the other survivors on who is left, and go on with them.

        All get a communicator of the same ranks, in their old order, and this one is closed.
        A rank that was shut out, or that cannot reach a majority, gets a `CommError`.
        """
        return Communicator(shrink(self._context))

    def stats(self) -> dict[str, Any]:
        """Calls and bytes by backend and op, and the routes of `auto`. The keys are provisional."""
        return self._context.dispatcher.stats()

    @property
    def logging(self) -> bool:
        """Whether calls are added to this communicator's log. It can be set at any time."""
        return self._context.group.recorder.is_logging

    @logging.setter
    def logging(self, on: bool) -> None:
        if not isinstance(on, bool):
            raise TypeError(f"logging must be True or False, not {on!r}")
        self._context.group.refuse_forked_child()
        self._context.group.set_logging(on)

    @_cached(tensors=0)
    def log_summary(self, *, show_straggler: bool = False) -> list[dict[str, Any]]:
        """Return the call log by op, backend and size, and print it on rank 0. A collective.

        It covers the communicators split from this one. `show_straggler` tells waiting from
        transfer, and names the late rank.
        """
        summarize = functools.partial(
            summary.summarize, self._context.control, bool(show_straggler)
        )
        rows = self._context.engine.run_body(_core.Call("log_summary"), "none", summarize)
        self._context.final_summary.note_printed()
        if self.rank == 0:
            print(summary.format_summary(rows), flush=True)
        return rows

    def abort(self) -> None:
        """Make every call on this communicator raise, on all ranks. Any thread may call it."""
        self._context.group.abort("aborted the communicator")

    def close(self) -> None:
        """Finish the calls in flight and leave the group. Receives not yet matched are given up.

        It raises if one of this rank's calls failed and nothing has said so yet.
        """
        lifetime.close(self._context)

    def __enter__(self) -> "Communicator":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if lifetime.is_failure(error):
            lifetime.close_and_report(self._context, error)
        else:
            self.close()

    def __repr__(self) -> str:
        return f"<mixcomm.Communicator: rank {self.rank} of {self.size}>"

    def _collective(
        self, check: Callable[..., _core.Call], name: str | None, async_op: bool, *arguments: Any
    ) -> Any:
        dispatcher, call = self._context.dispatcher, check(*arguments)
        chosen = dispatcher.choose(name, call.op, call.device, call.nbytes)
        work = None
        if async_op:
            work = Work(dispatcher.submit(call, chosen), self)
        else:
            dispatcher.run(call, chosen)
        return dispatcher.plan(work, call, name, chosen, bool(async_op))

    def _transfer(
        self,
        sends: list[Message],
        recvs: list[Message],
        name: str | None,
        async_op: bool,
        is_exchange: bool = False,
    ) -> Work | _core.Plan | int | None:
        dispatcher = self._context.dispatcher
        name, device = dispatcher.choose_for_transfers(name, sends, recvs)
        try:
            request = dispatcher.post(sends, recvs, name, device, bool(async_op))
            work = Work(request, self, returns_sender=not is_exchange and not sends)
            result = work if async_op else work.wait()
        except (KeyboardInterrupt, SystemExit):
            # A receive that stayed posted would take the message of the next one.
            self._context.group.abort("was interrupted in a send or receive")
            raise
        if device >= 0 or not (sends or recvs):
            return result
        backend = dispatcher.backends.running[name]
        if is_exchange:
            return _core.Plan.exchange(result, backend, bool(async_op))
        ((_, peer, tag),) = *sends, *recvs
        return _core.Plan.message(result, bool(sends), peer, tag, backend, bool(async_op))


def context_of(comm: Communicator) -> Context:
    """For the fronts. Not public."""
    return comm._context  # noqa: SLF001


def _pairs(entries: Iterable[tuple[Tensor, int]], name: str) -> list[tuple[Tensor, int]]:
    pairs = list(entries)
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise TypeError(f"{name} must be a list of (tensor, peer) pairs")
    return pairs
