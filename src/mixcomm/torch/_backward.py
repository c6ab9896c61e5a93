"""Recognises the calls that DDP's C++ makes during backward, and runs Python when that ends."""

from collections.abc import Callable
from traceback import walk_stack
from types import FrameType

import torch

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
