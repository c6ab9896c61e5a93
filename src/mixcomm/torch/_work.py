"""torch's `Work`, and its future."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from mixcomm import _core
from mixcomm.communicator import Communicator, context_of
from mixcomm.errors import CommError, CommTimeoutError
from mixcomm.torch._backward import Buckets, trace_wait_after_backward
from mixcomm.torch._dynamo import never_compiled

_init_work = dist.Work.__init__
_side_streams: "weakref.WeakKeyDictionary[Communicator, dict[int, Any]]" = (
    weakref.WeakKeyDictionary()
)


class _Probe(threading.local):
    found: "list[TorchWork] | None" = None


_probe = _Probe()


@never_compiled
class TorchWork(dist.Work):
    """A call on `comm`. One that has ended needs no `request`."""

    buckets: Buckets | None = None
    """Set if the call is one of them."""
    source: int | None = None
    """Set for a receive that names its sender."""
    _future: Any = None
    _completion: _core.Request | None = None

    def __init__(
        self, request: _core.Request | None, outputs: Sequence[Tensor], comm: Communicator
    ) -> None:
        _init_work(self)
        self.request = request
        self.outputs = outputs
        self._comm = comm

    def wait(self, timeout: timedelta | float | None = None) -> bool:
        """Raise the call's failure. A `timeout`, unless zero, raises and leaves it running."""
        if self.request is None:
            return True
        if not timeout:
            return self.request.wait()
        seconds = max(timeout.total_seconds() if isinstance(timeout, timedelta) else timeout, 0)
        if not self.request.wait(seconds):
            raise CommTimeoutError(f"the call has not ended after {seconds:g} s, and goes on")
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self.request is None or self.request.test()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        try:
            if self.is_completed():
                self.wait()
        except Exception as error:
            return error
        return None

    def result(self) -> list[Tensor]:
        self.wait()
        return list(self.outputs)

    def source_rank(self) -> int:
        self.wait()
        source = self.source
        if source is None and self.request is not None:
            source = self.request.source
        if source is None:
            raise RuntimeError("only a receive has a source rank")
        return source

    _source_rank = source_rank

    def get_future(self) -> Any:
        if _probe.found is not None:
            _probe.found.append(self)
            return Future()
        if self._future is None:
            gpus = list({x.device for x in self.outputs if x.is_cuda})
            if not gpus and self.buckets is None and self._succeeds_at_once():
                self._future = Future()
                self._future.set_result(list(self.outputs))
            else:
                self._start_future(gpus)
        return self._future

    def _succeeds_at_once(self) -> bool:
        try:
            return self.request is None or (self.request.finish_if_brief() and self.request.wait())
        except Exception:
            return False  # The future will report it.

    def _start_future(self, gpus: list[Any]) -> None:
        ended: Any = Future(devices=gpus)
        on_stream = self.request is None or self.request.is_stream_ordered

        def complete() -> bool:
            if not gpus:
                return self._report_to(ended)
            with on_side_stream(self._comm, gpus[0].index):
                return self._report_to(ended)

        # C++ takes `set_exception` for a result, and DDP would go on; a `then` can really fail.
        # On a GPU that holds up a stream from the program's pool, so it is avoided.
        self._future = ended if on_stream and complete() else ended.then(lambda done: done.wait())
        if self.buckets is not None and self.buckets.is_being_issued():
            self.buckets.wait_after_backward(self.outputs[0], self._wait_before_ddp)
            if self.request is not None and not on_stream:
                with self.buckets.held_back(self.outputs[0]):
                    self._complete_in_turn(self.request, complete)
        elif self.request is not None:
            if not on_stream:
                self._complete_in_turn(self.request, complete)
            if context_of(self._comm).group.recorder.is_tracing:
                trace_wait_after_backward(self._completion or self.request)

    def _wait_before_ddp(self) -> None:
        """DDP's own wait, on the future, is deaf to Ctrl-C and makes any error a RuntimeError."""
        self.wait()
        if self._completion is not None:
            with contextlib.suppress(CommError):  # A later call's failure, which that call raises.
                self._completion.wait()

    def _complete_in_turn(self, request: _core.Request, complete: Callable[[], object]) -> None:
        future, queue = self._future, context_of(self._comm).queue

        def on_overtaken() -> None:
            # A future runs its callbacks in the order added, so this parts the early from the late.
            future.add_done_callback(lambda _: queue.mark_rest_of_callback_late())

        self._completion = request.on_done(complete, on_overtaken)

    def _report_to(self, future: Any) -> bool:
        """Whether the call has succeeded."""
        try:
            if self.request is not None:
                self.request.wait_for_future()
        except Exception as error:
            future.set_exception(error)
            return False
        future.set_result(list(self.outputs))
        return True


def joint_work(works: Sequence[TorchWork], comm: Communicator) -> TorchWork:
    requests = [work.request for work in works if work.request is not None]
    request = _core.Request.all_of(context_of(comm).group, requests)
    return TorchWork(request, [x for work in works for x in work.outputs], comm)


def work_within(holder: dist.Work) -> TorchWork | None:
    """The call behind a Work of torch's that passes on `get_future`, if it is one of ours."""
    _probe.found = found = list[TorchWork]()
    try:
        with contextlib.suppress(RuntimeError):  # Not every Work has a future.
            holder.get_future()
    finally:
        _probe.found = None
    return found[0] if found else None


def on_side_stream(comm: Communicator, device: int) -> contextlib.AbstractContextManager[None]:
    """For ending a future, which notes the stream's position. The caller's is not held up.

    Each group has its own, or its futures would wait for other groups' calls too.
    """
    from mixcomm._gpu import streams

    if device not in (own := _side_streams.setdefault(comm, {})):
        own[device] = streams.new_stream(device)
    return streams.using(own[device])
