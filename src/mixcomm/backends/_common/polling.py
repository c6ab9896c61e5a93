"""Waiting for something that can only be asked after, such as a GPU."""

import math
import os
import time
from collections.abc import Callable

from mixcomm import _core

# Seconds. A sleep oversleeps by about 0.1 ms, so short waits are made without one.
_YIELD_TIME, _LONGEST_PAUSE = 0.001, 0.002
# Seconds that cover the skew between ranks that call in step. Even a CPU quota is spent on these.
_BRIEF_TIME = 10e-6


def poll(
    ready: Callable[[], object], timeout: float | None = None, longest_pause: float = _LONGEST_PAUSE
) -> bool:
    """Whether `ready()` came true in time. Pauses add at most a tenth to the wait."""
    start = time.monotonic()
    while not ready():
        waited = time.monotonic() - start
        if waited >= (math.inf if timeout is None else timeout):
            return False
        if waited < _BRIEF_TIME or (waited < _YIELD_TIME and _core.may_yield()):
            os.sched_yield()
        else:
            time.sleep(min(waited / 10, longest_pause))
    return True
