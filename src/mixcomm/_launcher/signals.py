"""Passes the launcher's signals on to its supervisor."""

import contextlib
import os
import select
import signal
import threading

from mixcomm._launcher.ranks import ENDING_SIGNALS, PASSING_SIGNALS


class SignalForwarder:
    """While entered, it collects the signals that are meant for the ranks, as bytes in a pipe.

    A handler would not do. Any thread may take a signal, such as one of NumPy's, and Python then
    runs the handler only once the main thread wakes for some other reason.
    """

    def __init__(self) -> None:
        self._caught: set[int] = set()
        self._seen: set[int] = set()

    def __enter__(self) -> "SignalForwarder":
        with contextlib.ExitStack() as undo:
            self._source, sink = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            undo.callback(os.close, self._source)
            undo.callback(os.close, sink)
            if threading.current_thread() is threading.main_thread():
                self._caught = {*ENDING_SIGNALS, *PASSING_SIGNALS}
                if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # nohup
                    self._caught.remove(signal.SIGHUP)
                undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(sink))
            for number in self._caught:
                undo.callback(signal.signal, number, signal.signal(number, lambda *_: None))
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo.close()

    def forward(self, signal_pipe: int) -> None:
        """Until the supervisor exits, which closes its end of `signal_pipe`."""
        poll = select.poll()
        poll.register(self._source, select.POLLIN)
        poll.register(signal_pipe, select.POLLERR)
        while signal_pipe not in dict(poll.poll()):
            numbers = self._read()
            with contextlib.suppress(BrokenPipeError):
                os.write(signal_pipe, numbers)
            if numbers.rfind(signal.SIGTSTP) > numbers.rfind(signal.SIGCONT):
                signal.raise_signal(signal.SIGSTOP)

    def asked_to_end(self) -> bool:
        """Whether an ending signal has come, even since the last supervisor exited."""
        with contextlib.suppress(BlockingIOError):
            self._read()
        return not self._seen.isdisjoint(ENDING_SIGNALS)

    def _read(self) -> bytes:
        numbers = bytes(number for number in os.read(self._source, 4096) if number in self._caught)
        self._seen.update(numbers)
        return numbers
