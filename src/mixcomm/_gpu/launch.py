"""Work that has been put on a stream: whether it has ended, and when it ran."""

import time
from collections.abc import Callable, Sequence
from functools import cache

import torch

from mixcomm import _core
from mixcomm._gpu import streams
from mixcomm.backends._common.polling import poll
from mixcomm.backends.base import Backend, Operation

# Seconds. An idle stream reaches an event in microseconds.
_LONGEST_WAIT = 0.005


class Launch(Operation):
    """It keeps `tensors` alive. A kernel of `backend` that waits for a lost rank spins for ever,
    so cancelling aborts that.
    """

    def __init__(
        self,
        group: _core.Group,
        device: int,
        backend: Backend[torch.Tensor] | None = None,
        tensors: object = None,
    ) -> None:
        self._group, self._device, self._backend = group, device, backend
        self._tensors = tensors
        self._entries: Sequence[_core.Entry] = ()
        self._began: streams.Event | None = None
        self._ended: streams.Event | None = None

    def record(
        self, work: Callable[[], None], entries: Sequence[_core.Entry] = ()
    ) -> streams.Event:
        """Have `work` queue itself on the current stream, timed if the log has `entries` for it."""
        self._entries = entries
        self._began = _stamp(self._device) if entries else None
        work()
        self._ended = _stamp(self._device) if entries else streams.mark(self._device)
        return self._ended

    def test(self) -> bool:
        # In this order, since an aborted kernel ends too.
        if self._ended and self._ended.query() and not self._group.failed:
            self._end_entries(self._ended)
            return True
        if self._backend and not self._group.failed:
            self._backend.check_async_error()
        return False

    def wait(self, timeout: float) -> bool:
        return poll(self.test, timeout)

    def wait_on_stream(self) -> None:
        if self._ended:
            streams.wait_for(self._ended, self._device)

    def cancel(self) -> None:
        for entry in self._entries:
            entry.end(False)
        if self._backend:
            self._backend.abort()

    def _end_entries(self, ended: streams.Event) -> None:
        """The GPU's times become the host's through an event that both have seen."""
        if self._began is None:
            return
        now = _stamp(_idle_stream(self._device))
        since_start = self._began.elapsed_time(now) if poll(now.query, _LONGEST_WAIT) else None
        duration = round(self._began.elapsed_time(ended) * 1e6)
        entered = time.monotonic_ns() - (
            duration if since_start is None else round(since_start * 1e6)
        )
        for entry in self._entries:
            entry.end_at(entered, entered + duration)


def _stamp(where: "int | torch.cuda.Stream") -> streams.Event:
    stream = torch.cuda.current_stream(where) if isinstance(where, int) else where
    return streams.mark_on(stream, timed=True)


@cache
def _idle_stream(device: int) -> "torch.cuda.Stream":
    return streams.new_stream(device)
