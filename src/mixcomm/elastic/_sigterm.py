"""Turns SIGTERM into a wish to leave at the next step."""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType

EXIT_STATUS = 128 + signal.SIGTERM


class Sigterm:
    """Notes the signal, and passes it on to the program's own handler.

    If there is none, the process ends after `patience` seconds, since no step may be left to take.
    """

    def __init__(self, patience: float) -> None:
        self.has_come = False
        self._timer = threading.Timer(patience, os._exit, [EXIT_STATUS])
        self._timer.daemon = True
        self._pid = os.getpid()
        self._previous: Callable[[int, FrameType | None], object] | int | None = None
        if threading.current_thread() is threading.main_thread():
            self._previous = signal.signal(signal.SIGTERM, self._handle)

    def restore(self) -> None:
        self._timer.cancel()
        is_ours = signal.getsignal(signal.SIGTERM) == self._handle
        if is_ours and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._previous or signal.SIG_DFL)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        is_first, self.has_come = not self.has_come, True
        if callable(self._previous):
            self._previous(number, frame)
        elif os.getpid() != self._pid:  # A forked worker takes no steps, and should end.
            self.restore()
            signal.raise_signal(number)
        elif is_first and self._previous != signal.SIG_IGN:
            self._timer.start()
