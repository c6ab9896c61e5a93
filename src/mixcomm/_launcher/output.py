"""Passes the ranks' output on to the launcher's."""

import contextlib
import os
import select
import selectors
import threading
import time

# An unfinished line is held back for this long, and up to this length.
_LINE_SECONDS, _LINE_BYTES = 0.25, 1 << 20


class OutputForwarder(threading.Thread):
    """Copies the ranks' output in whole lines, so that they need not buffer it and lose it.

    If a write fails, as on a full disk, the ranks go on: their work may be worth more than its log.
    """

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.has_lost_output = False
        self._selector = selectors.DefaultSelector()
        self._unfinished: dict[int, tuple[bytes, float]] = {}
        self._messages = self.pipe_to(2)
        # Nothing is written to this one. It keeps the thread going while no rank runs.
        self._idle = self.pipe_to(2)

    def say(self, message: str) -> None:
        """Put a line of our own between those of the ranks."""
        with contextlib.suppress(BrokenPipeError):
            os.write(self._messages, f"mixcomm: {message}\n".encode())

    def finish(self, message: str) -> None:
        """Pass on all output, which needs the ranks to be gone, and then any `message`."""
        os.close(self._messages)
        os.close(self._idle)
        self.join()
        if message:
            say_now(message)

    def pipe_to(self, target: int) -> int:
        source, sink = os.pipe()
        self._selector.register(source, selectors.EVENT_READ, target)
        return sink

    def run(self) -> None:
        while sources := self._selector.get_map():
            events = self._selector.select(_LINE_SECONDS if self._unfinished else None)
            ready = [key.fd for key, _ in events]
            for source in dict.fromkeys([*ready, *self._unfinished]):
                try:
                    more = self._copy(source, sources[source].data, source in ready)
                except ConnectionError:  # Our reader has gone; closing the pipe tells the rank.
                    more = False
                if not more:
                    self._unfinished.pop(source, None)
                    self._selector.unregister(source)
                    os.close(source)

    def _copy(self, source: int, target: int, readable: bool) -> bool:
        now = time.monotonic()
        text, since = self._unfinished.pop(source, (b"", now))
        fresh = os.read(source, _LINE_BYTES) if readable else b""
        ended = readable and not fresh
        text += fresh
        cut = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        if ended or (not cut and (now - since > _LINE_SECONDS or len(text) > _LINE_BYTES)):
            cut = len(text)
        if text[cut:]:
            self._unfinished[source] = text[cut:], now if cut else since
        try:
            _write(target, text[:cut])
        except ConnectionError:
            raise
        except OSError as error:
            if not self.has_lost_output:
                stream = "stdout" if target == 1 else "stderr"
                say_now(
                    f"the ranks' output is being lost: cannot write to {stream}: {error.strerror}"
                )
            self.has_lost_output = True
        return not ended


def say_now(message: str) -> None:
    """Write a line of our own. The job's status must not depend on whether that works."""
    with contextlib.suppress(OSError):
        _write(2, f"mixcomm: {message}\n".encode())


def _write(target: int, data: bytes) -> None:
    while data:
        select.select([], [target], [])  # Whoever shares it may have made it non-blocking.
        with contextlib.suppress(BlockingIOError):
            data = data[os.write(target, data) :]
