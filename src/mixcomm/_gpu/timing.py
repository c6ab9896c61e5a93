"""Times a GPU library's calls for the log and the trace, by events that are read later."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from mixcomm import _core
from mixcomm._gpu import streams
from mixcomm._tracing import summary
from mixcomm.backends._common.polling import poll

# Seconds. An idle stream reaches an event in microseconds; if not, the calls are read later.
_LONGEST_WAIT = 0.005


class _Lap(NamedTuple):
    entries: Sequence[_core.Entry]
    group: _core.Group
    device: int
    start: streams.Event
    end: streams.Event


_laps: deque[_Lap] = deque()
_reading = threading.RLock()  # A finalizer may close a communicator on any thread.


@contextlib.contextmanager
def timed(entries: Sequence[_core.Entry], group: _core.Group, device: int) -> Iterator[None]:
    """Time what is queued within, on the current stream."""
    if not entries:
        yield
        return
    stream = streams.cuda.current_stream(device)
    start = _stamp(stream)
    try:
        yield
    except BaseException:
        for entry in entries:
            entry.end(False)
        raise
    _laps.append(_Lap(entries, group, device, start, _stamp(stream)))


def read_finished() -> None:
    """End the entries of the calls that the GPU has finished. It waits for no other work."""
    with _reading:
        now_on: dict[int, tuple[streams.Event, int] | None] = {}
        while _laps and _laps[0].end.query():
            lap = _laps[0]
            if not (now := now_on.get(lap.device) or _now(lap.device)):
                return
            now_on[lap.device] = event, host_time = now
            _laps.popleft()
            entered = host_time - round(lap.start.elapsed_time(event) * 1e6)
            ended = entered + round(lap.start.elapsed_time(lap.end) * 1e6)
            for entry in lap.entries:
                # An aborted kernel ends too.
                entry.end(False) if lap.group.failed else entry.end_at(entered, ended)


def _now(device: int) -> tuple[streams.Event, int] | None:
    """An event, and the host's time when the GPU reached it."""
    event = _stamp(_idle_stream(device))
    return (event, time.monotonic_ns()) if poll(event.query, _LONGEST_WAIT) else None


def _stamp(stream: Any) -> streams.Event:
    return stream.record_event(streams.cuda.Event(enable_timing=True))


@cache
def _idle_stream(device: int) -> Any:
    return streams.new_stream(device)


summary.LATE_SOURCES.append(read_finished)
