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
    """Copies the ranks' output in whole lines, so that they need not buffer it and lose it."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self._selector = selectors.DefaultSelector()
        self._unfinished: dict[int, tuple[bytes, float]] = {}
        self._messages = self.pipe_to(2)
        # Nothing is written to this one. It keeps the thread going while no rank runs.
        self._idle = self.pipe_to(2)

    def say(self, message: str) -> None:
        """Put a line of our own between those of the ranks."""
        with contextlib.suppress(BrokenPipeError):
            os.write(self._messages, f"mixcomm: {message}\n".encode())

    def finish(self) -> None:
        """Wait until all output is passed on, which needs the ranks to be gone."""
        os.close(self._messages)
        os.close(self._idle)
        self.join()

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
                except OSError:  # Our reader has gone; closing the pipe tells the rank.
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
        lines = text[:cut]
        while lines:
            select.select([], [target], [])  # Whoever shares it may have made it non-blocking.
            lines = lines[os.write(target, lines) :]
        return not ended
