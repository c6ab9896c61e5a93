"""Closes a communicator that the program left open, when it is collected or the program ends."""

import atexit
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable

from mixcomm import _core
from mixcomm._runtime.context import Context
from mixcomm.errors import CommError

_open: dict[Context, Callable[[], object]] = {}
"""Each with what cancels its finalizer."""
_workers_error: BaseException | None = None


def close_eventually(owner: object, context: Context) -> None:
    _watch_exit(os.getpid())
    forget(context)  # It has one owner, the latest.
    finalizer = weakref.finalize(owner, _close_collected, context)
    finalizer.atexit = False
    _open[context] = finalizer.detach


def forget(context: Context) -> None:
    """Somebody else closes it."""
    if detach := _open.pop(context, None):
        detach()


def close(context: Context) -> None:
    forget(context)
    if is_failure(sys.exc_info()[1]):
        context.final_summary.is_patient = False
    if context.is_running_here():  # It cannot wait for the call that it is in.
        _core.run_before_exit(functools.partial(close_and_report, context, None))
    else:
        context.close()


def close_and_report(context: Context, error: BaseException | None) -> bool:
    """Close where nobody could catch a failure, and return whether there was none.

    `error` is what the program is going down with, if anything.
    """
    if error is not None:
        context.final_summary.is_patient = False
        context.abandon_calls(error)
    try:
        close(context)
    except CommError as failure:
        os.write(2, f"mixcomm: {type(failure).__name__} while closing: {failure}\n".encode())
        _core.fail_at_exit()
        return False
    return True


def is_failure(error: BaseException | None) -> bool:
    return error is not None and not (isinstance(error, SystemExit) and not error.code)


def _close_collected(context: Context) -> None:
    forget(context)
    if _core.in_background_thread():  # The calls in flight may need this very thread.
        _core.run_before_exit(functools.partial(close_and_report, context, uncaught()))
    else:
        close_and_report(context, uncaught())


def _close_all(error: BaseException | None) -> bool:
    closed = [close_and_report(context, error) for context in reversed(list(_open))]
    _core.leave_python()
    return all(closed)


def uncaught() -> BaseException | None:
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


@functools.cache
def _watch_exit(_pid: int) -> None:
    """Threads, executors and exit handlers may communicate to the last, so we close after them."""
    atexit.register(_AfterExitHandlers())
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process():
        # A worker that was forked ends with os._exit, which runs no exit handlers but these.
        is_forked = multiprocessing.get_start_method() != "spawn"
        end = _end_forked_worker if is_forked else _note_workers_error
        multiprocessing.util.Finalize(None, end, exitpriority=-sys.maxsize)


class _AfterExitHandlers:
    """`atexit` runs its handlers in reverse, but lets go of them only when all have run."""

    def __init__(self) -> None:
        self._owner = os.getpid()
        self._is_exiting = False

    def __call__(self) -> None:
        self._is_exiting = self._owner == os.getpid()

    def __del__(self) -> None:
        if self._is_exiting:
            _close_all(_workers_error or uncaught())


def _note_workers_error() -> None:
    """Older Pythons run this in a `finally` around the worker's function, which shows its error."""
    global _workers_error
    error = sys.exc_info()[1]
    _workers_error = error if is_failure(error) else None


def _end_forked_worker() -> None:
    _note_workers_error()
    # What the worker would do next: end the executors, and join the threads.
    threading._shutdown()  # type: ignore[attr-defined]
    if not _close_all(_workers_error) and _workers_error is None:
        sys.stdout.flush()
        os._exit(1)
