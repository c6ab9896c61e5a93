"""The one file to which all processes of a run, and whoever plants the faults, add events."""

import contextlib
import json
import os
import time
from types import SimpleNamespace


class Log:
    def __init__(self, folder):
        self._file = os.open(folder / "log", os.O_RDWR | os.O_CREAT | os.O_APPEND)
        self._offset = 0
        self.events = []

    def add(self, kind, process, **details):
        event = {"time": time.monotonic(), "kind": kind, "process": process, **details}
        # The first newline ends the line of a process that was killed as it wrote.
        os.write(self._file, f"\n{json.dumps(event)}\n".encode())

    def read(self):
        """Extend `events`, and return the new ones."""
        data = os.pread(self._file, os.fstat(self._file).st_size - self._offset, self._offset)
        lines, known = data[: data.rfind(b"\n") + 1], len(self.events)
        self._offset += len(lines)
        for line in filter(None, lines.splitlines()):
            with contextlib.suppress(ValueError):
                self.events.append(SimpleNamespace(**json.loads(line)))
        return self.events[known:]

    def of(self, *kinds, process=None):
        return [e for e in self.events if e.kind in kinds and process in (None, e.process)]

    def close(self):
        os.close(self._file)
