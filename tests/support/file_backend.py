"""A whole backend in one file and one registry line. Each message is a file."""

import shutil
import tempfile
import time
from collections import Counter
from pathlib import Path

from mixcomm.backends._common.memory import HOST
from mixcomm.backends.base import Backend, Operation, split
from mixcomm.backends.registry import register

register("files", "messages as files", f"{__name__}:Files")


class Files(Backend):
    any_source = False

    def __init__(self, control):
        super().__init__(control, HOST)
        self._inbox = Path(tempfile.mkdtemp(dir=control.settings.store))
        self._inboxes = [Path(path) for path in control.all_gather(str(self._inbox))]
        self._counts = Counter()

    def all_to_all(self, out, x, received, sent, even):
        for peer, part in enumerate(split(x, sent)):
            self._send(part, peer, "collective", eager=True)
        for peer, part in enumerate(split(out, received)):
            receive = self._receive(part, peer, "collective")
            while not receive.wait(0.02):
                self.group.check()

    def post(self, sends, receives):
        incoming = [self._receive(each.data, each.peer, each.tag) for each in receives]
        return incoming + [self._send(each.data, each.peer, each.tag, each.eager) for each in sends]

    def close(self):
        shutil.rmtree(self._inbox, ignore_errors=True)

    def _path(self, side, source, target, tag):
        self._counts[key := (side, source, target, tag)] += 1
        return self._inboxes[target] / f"{source}-{tag}-{self._counts[key]}"

    def _send(self, data, peer, tag, eager):
        path = self._path("send", self.rank, peer, tag)
        path.with_suffix(".new").write_bytes(data)
        path.with_suffix(".new").rename(path)
        return Polled(lambda: eager or not path.exists())

    def _receive(self, data, peer, tag):
        path = self._path("receive", peer, self.rank, tag)

        def take():
            if arrived := path.exists():
                with path.open("rb") as file:
                    assert file.readinto(data) == path.stat().st_size == len(data)
                path.unlink()
            return arrived

        return Polled(take)


class Polled(Operation):
    def __init__(self, attempt):
        self._attempt = attempt

    def wait(self, timeout):
        deadline = time.monotonic() + timeout
        while not self._attempt():
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.0001)
        return True

    def cancel(self):
        """Nothing happens between polls."""
