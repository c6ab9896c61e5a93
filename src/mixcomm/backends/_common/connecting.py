"""A way out of a library that blocks while it connects, and would wait there for a lost rank."""

import threading
from collections.abc import Callable
from typing import TypeVar

from mixcomm import _core
from mixcomm.backends._common.polling import poll

_T = TypeVar("_T")

# Seconds for the thread to end by itself, as it does at once if it is waiting in the store. One
# that came back from torch while the interpreter was ending would abort the process.
_GRACE = 0.05


def connect_aside(group: _core.Group, connect: Callable[[], _T]) -> _T:
    """Run `connect` on a thread, which is left behind if the group fails or Ctrl-C comes.

    It is no worker, since it may never be free again.
    """
    results: list[_T] = []
    errors: list[Exception] = []

    def run() -> None:
        try:
            results.append(connect())
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=run, name="mixcomm-connect", daemon=True)
    thread.start()
    try:
        poll(lambda: results or errors or group.failed)
    finally:
        thread.join(_GRACE)
    if results:
        return results.pop()
    group.check()
    raise errors.pop()
