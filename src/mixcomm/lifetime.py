"""Closes a communicator that the program left open, when it is collected or the process ends."""

import os
import sys
import weakref

from mixcomm import _core
from mixcomm.errors import CommError


def close_eventually(owner: object, engine: _core.Engine, group: _core.Group) -> weakref.finalize:  # type: ignore[type-arg]
    """Return a finalizer to detach if `owner` is closed by hand."""
    finalizer = weakref.finalize(owner, _close, engine, group)
    # A child of `multiprocessing` may end with os._exit, which runs only these hooks.
    hooks = sys.modules.get("multiprocessing.util")
    if hooks is not None:
        hooks.Finalize(owner, finalizer, exitpriority=0)
    return finalizer


def abandon_calls(engine: _core.Engine, group: _core.Group, error: BaseException) -> None:
    """For a rank that is going down with `error`: its unfinished calls must not hold it up."""
    if not engine.is_idle():
        group.abort(f"raised {type(error).__name__} with calls unfinished")


def _close(engine: _core.Engine, group: _core.Group) -> None:
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    if uncaught is not None:
        abandon_calls(engine, group, uncaught)
    try:
        engine.close()
    except CommError as error:
        os.write(2, f"mixcomm: {type(error).__name__} while closing: {error}\n".encode())
        _core.fail_at_exit()
