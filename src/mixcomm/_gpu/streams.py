"""Streams and events. torch's classes for any accelerator cost far less than `torch.cuda`'s."""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator
from functools import cache

import torch
from torch import Event, Stream

from mixcomm import _core
from mixcomm import _torch_private as private
from mixcomm.backends._common.polling import poll

__all__ = ["Event", "Stream"]

# torch deals streams out in turn from a pool for each priority, so two may be one. Programs and
# torch's NCCL take other priorities: a copy queued behind a kernel of theirs could deadlock.
_PRIORITY = -2
_RELAXED_CAPTURE_MODE = 2  # in CUDA's enum and in HIP's

_making = threading.RLock()  # `cache` alone would let two threads each make a stream.

# torch's public wrappers of these take longer than the calls.
current: Callable[[int], Stream] = private.current_stream
current_device: Callable[[], int] = private.current_device
make_current: Callable[[Stream], None] = private.set_stream
"""It also makes the stream's GPU the current one."""


def mark(device: int) -> Event:
    """An event for all that the calling thread's stream has been given so far."""
    return mark_on(current(device))


def mark_on(stream: Stream, timed: bool = False) -> Event:
    event = Event(enable_timing=True) if timed else Event()
    event.record(stream)
    return event


def await_event(event: Event, group: _core.Group) -> None:
    """Unlike `synchronize`, this ends when the group fails or a signal comes."""
    poll(lambda: group.failed or event.query())
    group.check()


def is_capturing(stream: Stream) -> bool:
    """Whether work that is given to `stream` goes into a CUDA graph."""
    with using(stream):
        return torch.cuda.is_current_stream_capturing()


def refuse_capture(device: int, reason: str) -> None:
    if is_capturing(current(device)):
        raise ValueError(f"this call cannot be captured in a CUDA graph: {reason}")


@cache
def share_context(device: int) -> None:
    """Let the progress thread and the workers query the GPU's events, and drop them.

    A thread without a context would make one on GPU 0, and UCX fails on such a thread. In the
    default capture mode, each query would break a graph that another thread is capturing.
    """

    def enter() -> None:
        torch.cuda.set_device(device)
        mark(device)  # torch may skip the call above for GPU 0, but not this one.
        # torch has no binding for this, but has loaded the runtime for all to see.
        name = f"{'hip' if torch.version.hip else 'cuda'}ThreadExchangeStreamCaptureMode"
        getattr(ctypes.CDLL(None), name)(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE_MODE)))

    _core.add_poll(enter)
    _core.prepare_workers(enter)


@contextlib.contextmanager
def copying(device: int) -> Iterator[None]:
    """Queue local work, which is finished on leaving. This stream never waits for another."""
    stream, _ = unblocked(device)
    # Only in inference mode may a tensor that was made in it be written.
    with using(stream), torch.inference_mode():
        try:
            yield
        finally:
            stream.synchronize()


@contextlib.contextmanager
def using(stream: Stream) -> Iterator[None]:
    """`torch.cuda.stream`, which also makes the stream's GPU the current one."""
    # Unlike `make_current`, this goes back to an unused GPU without making a context on it.
    with torch.cuda.device(stream.device_index):
        before = current(stream.device_index)
        make_current(stream)
        try:
            yield
        finally:
            make_current(before)


def new_stream(device: int, priority: int = _PRIORITY) -> Stream:
    """One that may be made to wait for other ranks."""
    reserved = unblocked(device)
    while (stream := _from_pool(device, priority)) in reserved:
        pass
    return stream


def unblocked(device: int) -> tuple[Stream, Stream]:
    """Two streams that wait for nothing: one for copies, and one that stays idle."""
    with _making:
        return _unblocked(device)


@cache
def _unblocked(device: int) -> tuple[Stream, Stream]:
    return _from_pool(device, _PRIORITY), _from_pool(device, _PRIORITY)


def _from_pool(device: int, priority: int) -> Stream:
    return Stream(torch.device("cuda", device), priority=priority)
