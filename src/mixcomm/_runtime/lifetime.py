"""Closes a communicator that the program left open, when it is collected or the process ends."""

import contextlib
import os
import sys
import weakref
from collections.abc import Sequence
from typing import Protocol

from mixcomm import _core
from mixcomm.errors import CommError


class Companion(Protocol):
    """Makes calls for a communicator on others of its own, and ends with it."""

    @property
    def groups(self) -> Sequence[_core.Group]:
        """Those in which peers may be waiting for it."""

    def is_idle(self) -> bool: ...

    def abort(self, reason: str) -> None: ...

    def close(self) -> None: ...


def close_eventually(
    owner: object, engine: _core.Engine, group: _core.Group, companions: Sequence[Companion]
) -> weakref.finalize:  # type: ignore[type-arg]
    """Return a finalizer to detach if `owner` is closed by hand."""
    finalizer = weakref.finalize(owner, _close, engine, group, companions)
    # A child of `multiprocessing` may end with os._exit, which runs only these hooks.
    hooks = sys.modules.get("multiprocessing.util")
    if hooks is not None:
        hooks.Finalize(owner, finalizer, exitpriority=0)
    return finalizer


def close(engine: _core.Engine, companions: Sequence[Companion]) -> None:
    try:
        for companion in companions:
            companion.close()
    finally:
        engine.close()


def abort(group: _core.Group, companions: Sequence[Companion], reason: str) -> None:
    group.abort(reason)
    for companion in companions:
        companion.abort(reason)


def abandon_calls(
    engine: _core.Engine, group: _core.Group, companions: Sequence[Companion], error: BaseException
) -> None:
    """For a rank that is going down with `error`: its unfinished calls must not hold it up."""
    if isinstance(error, CommError) and error.ranks:
        for each in group, *(own for companion in companions for own in companion.groups):
            _pass_on(each, error)
    if not (engine.is_idle() and all(companion.is_idle() for companion in companions)):
        abort(group, companions, f"raised {type(error).__name__} with calls unfinished")


def _pass_on(group: _core.Group, error: CommError) -> None:
    """Peers that wait for this rank here should blame the cause, and not its first victim."""
    with contextlib.suppress(CommError):
        group.refuse_if_unusable()
        me = group.world_ranks[group.rank]
        message = f"rank {me} gave up after an error on another communicator: {error}"
        group.fail(type(error).__name__, message, error.ranks)
        group.check()  # The program knows of it, so closing need not raise it.


def _close(engine: _core.Engine, group: _core.Group, companions: Sequence[Companion]) -> None:
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    if uncaught is not None:
        abandon_calls(engine, group, companions, uncaught)
    try:
        close(engine, companions)
    except CommError as error:
        os.write(2, f"mixcomm: {type(error).__name__} while closing: {error}\n".encode())
        _core.fail_at_exit()
