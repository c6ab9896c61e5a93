"""DDP's buckets, which its C++ issues during backward and waits for where we cannot see it."""

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from mixcomm import _core
from mixcomm import _torch_private as private
from mixcomm.communicator import Communicator, context_of

_T = TypeVar("_T")

# Seconds that a call waits for the end of backward, before a worker takes it after all.
_DELAY = 0.1


@cache
def can_wait_after_backward() -> bool:
    return private.has("graph_task_id", "autograd_node", "autograd_engine")


def is_within_node() -> bool:
    """Whether this thread is computing a gradient. The callbacks at a pass's end are not."""
    return private.autograd_node() is not None


def after_backward(wait: Callable[[], None], also_inner: Callable[[], bool]) -> None:
    """`wait` runs before DDP's own final step, which is queued only after the last bucket."""

    def at_end_of_pass() -> None:
        # An inner pass, as in reentrant checkpointing, ends within a node of the outer one.
        if not is_within_node() or also_inner():
            wait()

    private.autograd_engine.queue_callback(at_end_of_pass)


def trace_wait_after_backward(request: _core.Request) -> None:
    """A future that is taken in a backward pass is awaited at its end, where we cannot see it."""
    if can_wait_after_backward() and private.graph_task_id() >= 0:
        after_backward(request.trace_wait, also_inner=lambda: False)


class Buckets:
    """Those of one group. `local_ranks` counts the whole job's ranks on this host."""

    def __init__(self, comm: Communicator, local_ranks: int) -> None:
        self.models: list[weakref.ref[Any]] = []
        self._queue = context_of(comm).queue
        self._is_on_one_host = comm.local_size == comm.size
        self._local_ranks = local_ranks

    def watch(self, ddp: Any) -> None:
        if can_wait_after_backward():
            self.models = [model for model in self.models if model()] + [weakref.ref(ddp)]

    def is_being_issued(self) -> bool:
        """Whether a DDP on this group may be reducing a bucket by itself, without a hook."""
        if private.graph_task_id() < 0:
            return False
        node = private.autograd_node()
        if node is not None and not node.name().endswith("AccumulateGrad"):
            return False
        hooks = private.spelling("comm_hooks")
        return any((ddp := model()) and not getattr(ddp, hooks, None) for model in self.models)

    @contextmanager
    def held_back(self, bucket: Tensor) -> Iterator[None]:
        """Leave what is issued here to the thread that waits, if overlap would only slow it."""
        if self._has_overlap_to_gain(bucket):
            yield
            return
        self._queue.set_delay(_DELAY)
        try:
            yield
        finally:
            self._queue.set_delay(0)

    def issue(self, bucket: Tensor, call: Callable[[], _T]) -> _T:
        """DDP's reducer has no Python frame, so this one tells the trace whose call it is."""
        with self.held_back(bucket):
            return call()

    def wait_after_backward(self, bucket: Tensor, wait: Callable[[], None]) -> None:
        after_backward(wait, also_inner=lambda: not self._has_overlap_to_gain(bucket))

    def _has_overlap_to_gain(self, bucket: Tensor) -> bool:
        """Within a host a call is all work for the CPU, so it needs a core that backward leaves."""
        if not (bucket.is_cpu and self._is_on_one_host):
            return True
        return len(os.sched_getaffinity(0)) > self._local_ranks * torch.get_num_threads()
