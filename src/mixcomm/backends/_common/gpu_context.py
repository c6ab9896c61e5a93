"""Gives the threads that poll MPI a GPU context, once MPI has been handed a GPU pointer.

MPI moves a transfer on whichever thread enters it, and UCX fails on one that has no context.
"""

import threading
from collections.abc import Callable

_enter: Callable[[], None] | None = None
_thread = threading.local()


def offer(enter: Callable[[], None]) -> None:
    """`enter` makes a GPU's context current on the thread that calls it."""
    global _enter
    _enter = _enter or enter


def adopt() -> None:
    """For threads of our own, before each poll."""
    if _enter and not hasattr(_thread, "has_context"):
        _enter()
        _thread.has_context = True
