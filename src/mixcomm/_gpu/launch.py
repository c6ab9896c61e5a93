"""Work that has been put on a stream: whether it has ended, and when it ran."""

import threading
import time
from collections.abc import Callable, Sequence

import torch

from mixcomm import _core
from mixcomm._gpu import streams
from mixcomm.backends._common.polling import poll
from mixcomm.backends.base import Backend, Operation

# Seconds. An idle stream reaches an event in microseconds.
_LONGEST_WAIT = 0.005

Entries = Sequence[_core.Entry]


class Launch(Operation):
    """It keeps `tensors` alive until it ends or the program waits for it.

    A kernel of `backend` that waits for a lost rank spins for ever, so cancelling aborts that.
    """

    stream: streams.Stream | None = None
    ended: streams.Event | None = None
    is_captured = False
    """Whether it has gone into a CUDA graph, and so runs only when that is replayed."""
    _entries: Entries = ()
    _began: streams.Event | None = None
    _is_timed = False
    _waits: Sequence[tuple[int, streams.Event]] = ()
    """The call site of each wait on another stream, and when that stream got there."""

    def __init__(
        self,
        group: _core.Group,
        device: int,
        backend: Backend[torch.Tensor] | None = None,
        tensors: object = None,
    ) -> None:
        self._group, self._device, self._backend = group, device, backend
        self._tensors = tensors

    def record(
        self,
        work: Callable[[], object],
        beside: streams.Stream | None = None,
        after: "Launch | None" = None,
        entries: Entries = (),
    ) -> streams.Event:
        """Have `work` queue itself on the current stream, or behind that on the one `beside` it.

        It also follows the launch `after`, and is timed if the log has `entries` for it.
        """
        if streams.current_device() != self._device:
            with torch.cuda.device(self._device):
                return self.record(work, beside, after, entries)
        stream = caller = streams.current(self._device)
        self.is_captured = torch.cuda.is_current_stream_capturing()
        if beside is not None and beside != caller:
            (stream := beside).wait_stream(caller)
            streams.make_current(stream)
        try:
            # A graph cannot wait for what is outside it. Within it, NCCL keeps its calls in order.
            if after and after.ended and after.stream != stream and not self.is_captured:
                after.ended.wait(stream)
            if entries:
                self._begin_entries(entries, stream, is_async=stream is not caller)
            self._is_timed = not self.is_captured and (
                bool(entries) or self._group.recorder.is_tracing
            )
            work()
            self.stream, self.ended = stream, streams.mark_on(stream, self._is_timed)
            return self.ended
        finally:
            if stream is not caller:
                streams.make_current(caller)

    def test(self) -> bool:
        if self.is_captured:  # Its event cannot be queried.
            return self.stream is not None and not streams.is_capturing(self.stream)
        # In this order, since an aborted kernel ends too.
        if self.ended and self.ended.query() and not self._group.failed:
            self._tensors = None
            if self._began or self._waits:
                self._end_entries(self.ended)
            return True
        if self._backend and not self._group.failed:
            self._backend.check_async_error()
        return False

    def wait(self, timeout: float) -> bool:
        return poll(self.test, timeout)

    def wait_on_stream(self, release_tensors: bool) -> None:
        if self.ended and (stream := streams.current(self._device)) != self.stream:
            self.ended.wait(stream)
        if release_tensors:
            self._tensors = None

    def trace_wait(self, site: int) -> None:
        """The current stream is about to wait for this."""
        stream = streams.current(self._device)
        if self._is_timed and stream != self.stream and not streams.is_capturing(stream):
            self._waits = [*self._waits, (site, streams.mark_on(stream, timed=True))]

    def cancel(self) -> None:
        for entry in self._entries:
            entry.end(False)
        if self._backend:
            self._backend.abort()

    def _begin_entries(self, entries: Entries, stream: streams.Stream, is_async: bool) -> None:
        for entry in entries if is_async else ():
            entry.mark_async()
        if self.is_captured:
            for entry in entries:
                entry.end(True)
        else:
            self._entries, self._began = entries, streams.mark_on(stream, timed=True)

    def _end_entries(self, ended: streams.Event) -> None:
        """The GPU's times become the host's through an event that both have seen."""
        _, idle = streams.unblocked(self._device)
        now = streams.mark_on(idle, timed=True)
        since_end = _nanoseconds(ended, now) if poll(now.query, _LONGEST_WAIT) else 0
        end = time.monotonic_ns() - since_end
        if self._began:
            for entry in self._entries:
                entry.end_at(end - _nanoseconds(self._began, ended), end)
        for site, reached in self._waits:
            # A stream that gets there later has not had to wait.
            if reached.query() and (waited := _nanoseconds(reached, ended)) > 0:
                self._group.recorder.add_wait(site, end - waited, end)


def _nanoseconds(first: streams.Event, last: streams.Event) -> int:
    return round(first.elapsed_time(last) * 1e6)


class LaunchOrder:
    """One communicator's calls into GPU libraries on one GPU, each behind the one before.

    As in torch, a blocking call runs on the caller's stream, and any other on the communicator's.
    """

    def __init__(self, device: int) -> None:
        self.stream = streams.new_stream(device)
        self._last: Launch | None = None
        self._lock = threading.RLock()  # Any thread may send, but NCCL takes one at a time.
        streams.share_context(device)

    def queue(
        self, launch: Launch, work: Callable[[], object], async_op: bool, entries: Entries
    ) -> None:
        with self._lock:
            launch.record(work, self.stream if async_op else None, self._last, entries)
            if not launch.is_captured:
                self._last = launch
