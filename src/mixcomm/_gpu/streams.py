"""The process's own streams on each GPU, apart from the program's own."""

import contextlib
import threading
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch

from mixcomm import _core
from mixcomm.backends._common.polling import poll

Event = Any
cuda: Any = torch.cuda  # Most of it has no type annotations.

# torch deals streams out in turn from a pool for each priority, so two may be one. Programs and
# torch's NCCL take other priorities: a copy queued behind a kernel of theirs could deadlock.
_PRIORITY = -2

_launching = threading.RLock()
_making = threading.RLock()  # `cache` alone would let two threads each make a pair.


def mark(device: int) -> Event:
    """An event for all that the calling thread's stream has been given so far."""
    return cuda.current_stream(device).record_event()


def enter(device: int) -> None:
    """Make the GPU's context current on a thread of our own."""
    cuda.set_device(device)
    mark(device)  # torch may skip the call above for GPU 0, but not this one.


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
    with _launching, _on(device, stream):
        stream.wait_event(after)
        yield


@contextlib.contextmanager
def copying(device: int) -> Iterator[None]:
    """Queue local work, which is finished on leaving. This stream never waits for another."""
    with _making:
        _, stream = _streams(device)
    with _on(device, stream):
        try:
            yield
        finally:
            stream.synchronize()


@cache
def _streams(device: int) -> tuple[Any, Any]:
    """For launching, and for copying."""
    return new_stream(device), new_stream(device)


def new_stream(device: int) -> Any:
    return cuda.Stream(device, priority=_PRIORITY)


@contextlib.contextmanager
def _on(device: int, stream: Any) -> Iterator[None]:
    # Only in inference mode may a tensor that was made in it be written.
    with cuda.device(device), cuda.stream(stream), torch.inference_mode():
        yield
