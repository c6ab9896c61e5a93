"""Recognises the calls that DDP's C++ makes during backward, and runs Python when that ends."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from traceback import walk_stack
from types import FrameType

import torch
import torch.distributed as dist

from mixcomm.communicator import Communicator, context_of

# Seconds that a call waits for the end of backward, before a worker takes it after all.
_DELAY = 0.1

_ENGINE = torch.autograd.graph._engine_run_backward.__code__


def is_backward_itself(caller: FrameType | None) -> bool:
    """Whether `caller` is the outermost backward pass, so that the call came from its C++.

    An inner pass, as in reentrant checkpointing, ends early: a wait there would lose the overlap.
    """
    if caller is None or caller.f_code is not _ENGINE:
        return False
    return sum(frame.f_code is _ENGINE for frame, _ in walk_stack(caller)) == 1


def after_backward(callback: Callable[[], None]) -> None:
    """It runs before DDP's own final step, which is queued only after the last bucket."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@contextmanager
def awaited_after_backward(comm: Communicator) -> Iterator[None]:
    """Leave what is issued here to the thread that waits, if overlap would only slow it."""
    if _has_overlap_to_gain(comm):
        yield
        return
    queue = context_of(comm).queue
    queue.set_delay(_DELAY)
    try:
        yield
    finally:
        queue.set_delay(0)


def _has_overlap_to_gain(comm: Communicator) -> bool:
    """Within a host a call is all work for the CPU, so it needs a core that backward leaves."""
    if comm.local_size < comm.size:
        return True
    local_ranks = getattr(dist.group.WORLD, "comm", comm).local_size
    return len(os.sched_getaffinity(0)) > local_ranks * torch.get_num_threads()
