"""Puts what runs beside a group's collectives at the same place in their order on every rank."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from mixcomm.communicator import Communicator
from mixcomm.errors import CommError
from mixcomm.work import Handle

_ADDED_LATE = (
    "made a collective from a future's callback that was added after the group's next call, "
    "so ranks could order the two differently: add the callback before that call"
)
# Seconds that a call waits for the end of backward, before the worker takes it after all.
_DELAY = 0.1


class Order:
    """A callback on a future runs in the future's turn, or, if that has passed, at once.

    Either way its collectives come before the caller's next one, unless the caller made that
    before adding the callback. Then their place would depend on timing, and `admit` refuses them.
    """

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._engine = comm._engine
        self._group = comm._control.group
        self._open: dict[int, torch._C.Future] = {}  # type: ignore[type-arg]
        """The pending futures that no call has come after."""
        self._completing_thread: int | None = None
        self._callbacks_are_late = False

    def admit(self) -> None:
        """To be called before each collective."""
        if self._completing_thread == threading.get_ident():
            if self._callbacks_are_late:
                self._group.abort(_ADDED_LATE)
                self._group.check()
        elif self._open:
            passed, self._open = self._open, {}
            for future in list(passed.values()):
                future.add_done_callback(self._mark_the_rest_late)

    def submit(self, steps: Callable[[], None]) -> Handle:
        """Run `steps`, which makes blocking calls, as one asynchronous call."""
        turn = _Turn(steps)
        turn.handle = self._engine.submit_callback(turn.run)
        return turn

    def complete_in_turn(
        self, future: "torch._C.Future[object]", how: Callable[[], None]
    ) -> Handle | None:
        def complete() -> None:
            self._open.pop(id(future), None)
            outer = self._completing_thread, self._callbacks_are_late
            self._completing_thread, self._callbacks_are_late = threading.get_ident(), False
            try:
                how()
            finally:
                self._completing_thread, self._callbacks_are_late = outer

        self._open[id(future)] = future
        return self._after_the_queue(complete)

    @contextmanager
    def awaited_after_backward(self) -> Iterator[None]:
        """Leave what is issued here to the thread that waits, if overlap would only slow it."""
        if self._has_overlap_to_gain():
            yield
            return
        self._engine.set_delay(_DELAY)
        try:
            yield
        finally:
            self._engine.set_delay(0)

    def _has_overlap_to_gain(self) -> bool:
        """Within a host a call is all work for the CPU, so it needs a core that backward leaves."""
        if self._comm.local_size < self._comm.size:
            return True
        neighbours = getattr(dist.group.WORLD, "comm", self._comm).local_size
        return len(os.sched_getaffinity(0)) > neighbours * torch.get_num_threads()

    def limit(self, timeout: timedelta) -> None:
        """Fail the group unless the calls made so far end within `timeout`."""
        seconds = timeout.total_seconds()
        message = f"a call on rank {self._comm.world_ranks[self._comm.rank]} did not end within "
        failure = "CommTimeoutError", f"{message}its {seconds:g} s", self._comm.world_ranks
        timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), self._group.fail, failure)
        timer.daemon = True
        timer.start()
        self._after_the_queue(timer.cancel)

    def drain(self) -> None:
        """Wait for the queue, since the calls that it has yet to make are refused by `close`."""
        try:
            last = self._engine.submit_callback(lambda: None)
        except CommError:
            return
        last.wait()

    def _after_the_queue(self, callback: Callable[[], None]) -> Handle | None:
        try:
            return self._engine.submit_callback(callback)
        except CommError:  # The group has failed or closed, so the queue ends at once.
            callback()
            return None

    def _mark_the_rest_late(self, _future: object) -> None:
        if self._completing_thread == threading.get_ident():
            self._callbacks_are_late = True


class _Turn:
    """The handle of steps in the queue. A bad argument among them must not fail the group."""

    handle: Handle

    def __init__(self, steps: Callable[[], None]) -> None:
        self._steps: Callable[[], None] | None = steps
        self._error: Exception | None = None
        self._inference = torch.is_inference_mode_enabled()

    def run(self) -> None:
        steps, self._steps = self._steps, None
        assert steps is not None
        try:
            with torch.inference_mode(self._inference), torch.no_grad():
                steps()
        except Exception as error:
            self._error = error

    def is_completed(self) -> bool:
        return self.handle.is_completed()

    def wait(self, timeout: float | None = None) -> bool:
        if not self.handle.wait(timeout):
            return False
        if self._error:
            raise self._error
        return True

    def sender(self) -> None:
        return None
