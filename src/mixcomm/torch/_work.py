"""torch's `Work`, and its future."""

import contextlib
import sys
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mixcomm import _core
from mixcomm.communicator import Communicator, context_of
from mixcomm.errors import CommError, CommTimeoutError
from mixcomm.torch._backward import after_backward, awaited_after_backward, is_backward_itself
from mixcomm.torch._dynamo import never_compiled


@never_compiled
class TorchWork(dist.Work):
    """A call on `comm`. One that has ended needs no `request`."""

    _future: Any = None
    _completion: _core.Request | None = None

    def __init__(
        self, request: _core.Request | None, outputs: list[Tensor], comm: Communicator
    ) -> None:
        super().__init__()
        self.request = request
        self.outputs = outputs
        self._comm = comm

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Raise the call's failure. A `timeout`, unless zero, raises and leaves it running."""
        if self.request is not None:
            seconds = max(timeout.total_seconds(), 0) if timeout else None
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
        return self.outputs

    def source_rank(self) -> int:
        self.wait()
        source = None if self.request is None else self.request.source
        if source is None:
            raise RuntimeError("only a receive has a source rank")
        return source

    _source_rank = source_rank

    def get_future(self) -> Any:
        if self._future is None:
            gpus = list({x.device for x in self.outputs if x.is_cuda})
            ended: Any = torch.futures.Future(devices=gpus)  # type: ignore[arg-type]
            # C++ takes `set_exception` for a result, and DDP would go on; a `then` can really fail.
            self._future = ended.then(lambda done: done.wait())

            def complete() -> None:
                if not gpus:
                    return self._report_to(ended)
                # The future notes this stream's position, and the caller's own is not held up.
                with torch.cuda.stream(_side_stream(gpus[0])):
                    return self._report_to(ended)

            if for_ddp := is_backward_itself(sys._getframe().f_back):
                after_backward(self._wait_before_ddp)
            if self.request is None or self.request.is_stream_ordered:
                complete()
            elif for_ddp and not gpus:
                with awaited_after_backward(self._comm):
                    self._complete_in_turn(self.request, complete)
            else:
                self._complete_in_turn(self.request, complete)
        return self._future

    def _wait_before_ddp(self) -> None:
        """DDP's own wait, on the future, is deaf to Ctrl-C and makes any error a RuntimeError."""
        self.wait()
        if self._completion is not None:
            with contextlib.suppress(CommError):  # A later call's failure, which that call raises.
                self._completion.wait()

    def _complete_in_turn(self, request: _core.Request, complete: Callable[[], None]) -> None:
        future, queue = self._future, context_of(self._comm).queue

        def on_overtaken() -> None:
            # A future runs its callbacks in the order added, so this parts the early from the late.
            future.add_done_callback(lambda _: queue.mark_rest_of_callback_late())

        self._completion = request.on_done(complete, on_overtaken)

    def _report_to(self, future: Any) -> None:
        try:
            self.wait()
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(self.outputs)


@cache
def _side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
