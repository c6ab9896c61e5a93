"""Turns SIGTERM into a wish to leave at the next step."""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType


class Sigterm:
    """Notes the signal, and passes it on to the program's own handler, if there is one."""

    def __init__(self) -> None:
        self.has_come = False
        self._pid = os.getpid()
        self._previous: Callable[[int, FrameType | None], object] | int | None = None
        if threading.current_thread() is threading.main_thread():
            self._previous = signal.signal(signal.SIGTERM, self._handle)

    def restore(self) -> None:
        is_ours = signal.getsignal(signal.SIGTERM) == self._handle
        if is_ours and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._previous or signal.SIG_DFL)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.has_come = True
        if callable(self._previous):
            self._previous(number, frame)
        elif os.getpid() != self._pid:  # A forked worker takes no steps, and should end.
            self.restore()
            signal.raise_signal(number)
