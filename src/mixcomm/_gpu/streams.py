"""The process's own streams on each GPU, apart from the program's own."""

import contextlib
import threading
from collections.abc import Iterator
from functools import cache
from typing import Protocol

import torch

from mixcomm import _core
from mixcomm.backends._common.polling import poll

# torch deals streams out in turn from a pool for each priority, so two may be one. Programs and
# torch's NCCL take other priorities: a copy queued behind a kernel of theirs could deadlock.
_PRIORITY = -2

_launching = threading.RLock()
_making = threading.RLock()  # `cache` alone would let two threads each make a pair.


class Event(Protocol):
    """`torch.cuda.Event`, which has few type annotations."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...

    def elapsed_time(self, end: "Event", /) -> float: ...


def mark(device: int) -> Event:
    """An event for all that the calling thread's stream has been given so far."""
    return mark_on(torch.cuda.current_stream(device))


def mark_on(stream: "torch.cuda.Stream", timed: bool = False) -> Event:
    blank = torch.cuda.Event(enable_timing=True) if timed else None  # type: ignore[no-untyped-call]
    event: Event = stream.record_event(blank)
    return event


def wait_for(event: Event, device: int) -> None:
    """Hold up the current stream, not the host."""
    torch.cuda.current_stream(device).wait_event(event)  # type: ignore[arg-type]


@cache
def share_context(device: int) -> None:
    """Give the progress thread a context on the GPU.

    It would make one on GPU 0 to poll an event, and UCX fails on a thread that has none.
    """

    def enter() -> None:
        torch.cuda.set_device(device)
        mark(device)  # torch may skip the call above for GPU 0, but not this one.

    _core.add_poll(enter)


def await_event(event: Event, group: _core.Group) -> None:
    """Unlike `synchronize`, this ends when the group fails or a signal comes."""
    poll(lambda: group.failed or event.query())
    group.check()


@contextlib.contextmanager
def launching(device: int, after: Event) -> Iterator[None]:
    """Queue calls of GPU libraries.

    All communicators and libraries share the stream. Their kernels wait for peers while they
    hold part of the GPU, so ranks that started two in different orders could deadlock.
    """
    with _making:
        stream, _ = _streams(device)
    with _launching, using(device, stream):
        wait_for(after, device)
        yield


@contextlib.contextmanager
def copying(device: int) -> Iterator[None]:
    """Queue local work, which is finished on leaving. This stream never waits for another."""
    with _making:
        _, stream = _streams(device)
    with using(device, stream):
        try:
            yield
        finally:
            stream.synchronize()


@contextlib.contextmanager
def using(device: int, stream: "torch.cuda.Stream") -> Iterator[None]:
    # Only in inference mode may a tensor that was made in it be written.
    with torch.cuda.device(device), torch.cuda.stream(stream), torch.inference_mode():
        yield


def new_stream(device: int, priority: int = _PRIORITY) -> "torch.cuda.Stream":
    return torch.cuda.Stream(device, priority=priority)  # type: ignore[no-untyped-call]


@cache
def _streams(device: int) -> "tuple[torch.cuda.Stream, torch.cuda.Stream]":
    """For launching, and for copying."""
    return new_stream(device), new_stream(device)
