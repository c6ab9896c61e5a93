"""torch's `Work`, and its future."""

import contextlib
import sys
import threading
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mixcomm.errors import CommError, CommTimeoutError
from mixcomm.torch._backward import after_backward, is_backward_itself
from mixcomm.torch._dynamo import never_compiled
from mixcomm.torch._order import Order
from mixcomm.work import Handle

# Seconds between a watching thread's checks that the program has not ended.
_WATCH_INTERVAL = 0.05


@never_compiled
class Work(dist.Work):
    """A collective in the queue of `order`, or one that has ended if there is no `handle`."""

    _future: Any = None
    _completion: Handle | None = None

    def __init__(self, handle: Handle | None, outputs: list[Tensor], order: Order) -> None:
        super().__init__()
        self.handle = handle
        self.outputs = outputs
        self._order = order

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Raise the call's failure. A `timeout`, unless zero, raises and leaves it running."""
        if self.handle is not None:
            seconds = max(timeout.total_seconds(), 0) if timeout else None
            if not self.handle.wait(seconds):
                raise CommTimeoutError(f"the call has not ended after {seconds:g} s, and goes on")
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self.handle is None or self.handle.is_completed()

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
            if self.is_completed():
                complete()
            elif for_ddp and not gpus:
                with self._order.awaited_after_backward():
                    self._when_ended(complete)
            else:
                self._when_ended(complete)
        return self._future

    def _wait_before_ddp(self) -> None:
        """DDP's own wait, on the future, is deaf to Ctrl-C and makes any error a RuntimeError."""
        self.wait()
        if self._completion is not None:
            with contextlib.suppress(CommError):  # A later call's failure, which that call raises.
                self._completion.wait()

    def _when_ended(self, complete: Any) -> None:
        self._completion = self._order.complete_in_turn(self._future, complete)

    def _report_to(self, future: Any) -> None:
        try:
            self.wait()
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(self.outputs)


@never_compiled
class Launched(Work):
    """A call that a GPU library has been given. Waiting for it holds up a stream, not the host."""

    def _when_ended(self, complete: Any) -> None:
        complete()


@never_compiled
class Transfer(Work):
    """Sends and receives, which end outside the queue."""

    def source_rank(self) -> int:
        self.wait()
        sender = None if self.handle is None else self.handle.sender()
        if sender is None:
            raise RuntimeError("only a receive has a source rank")
        return sender

    _source_rank = source_rank

    def _when_ended(self, complete: Any) -> None:
        # Not a daemon: one that takes the GIL while Python shuts down aborts the process.
        threading.Thread(target=self._watch, args=(complete,), name="mixcomm-future").start()

    def _watch(self, complete: Any) -> None:
        assert self.handle is not None
        try:
            while not self.handle.wait(_WATCH_INTERVAL):
                if not threading.main_thread().is_alive():
                    return
        except (CommError, ValueError):
            pass  # `complete` meets it again.
        complete()


@cache
def _side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
