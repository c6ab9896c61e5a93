"""Trace files made without a job, so that a test chooses every time in them."""

import json
from pathlib import Path

import numpy as np

from mixcomm import _core
from mixcomm._tracing.records import CALL, DONE, FORMAT, IS_CALL, IS_NOTE, IS_WAIT, VERSION, join

NAMES = _core.names_in_records()
MS = 1_000_000


def record(op, entered, ended, **fields):
    """A finished call on `native`, or with `op` None a wait. Named fields are given by name."""
    usual = {"kind": IS_WAIT} if op is None else {"kind": IS_CALL, "op": op, "backend": "native"}
    usual |= {"outcome": DONE, "dtype": "float32", "reduction": "sum", "peer": -1}
    made = np.zeros(1, CALL)
    for name, value in (usual | fields | {"entered": entered, "ended": ended}).items():
        made[name] = NAMES[name].index(value) if name in NAMES else value
    return made


def write_rank(folder, rank, size, records, *notes, host=0):
    header = {"format": FORMAT, "version": VERSION, "run": "run", "started": 0.0, "names": NAMES}
    header |= {"rank": rank, "size": size, "host": f"node{host}", "host_index": host}
    header |= {"cores": [rank], "torch_threads": 1}
    with Path(folder, f"run.rank{rank}.trace").open("wb") as file:
        file.write(json.dumps(header).encode() + b"\n")
        for note in notes:
            text, width = note.encode() + b"\0", CALL.itemsize - 1
            for at in range(0, len(text), width):
                file.write(bytes([IS_NOTE]) + text[at : at + width].ljust(width, b"\0"))
        file.write(join(records).tobytes())


class Job:
    """Ranks that run one program. Durations are in ms, and may be a list with one for each rank."""

    def __init__(self, size=2, hosts=None):
        self.size, self.hosts = size, hosts or size
        self.now = np.zeros(size)
        self.records = [[] for _ in range(size)]
        self.notes = [f"members 0 0 {' '.join(map(str, range(size)))}"]
        self._queue_free, self._number, self._sites = np.zeros(size), 0, {}

    def compute(self, ms):
        self.now = self.now + np.array(ms) * MS

    def call(self, op, nbytes, ms, line=1, wrapper="", **fields):
        self._number += 1
        entered = np.maximum(self.now, self._queue_free)
        self._queue_free = entered.max() + np.full(self.size, MS) * np.array(ms)
        fields |= {"bytes": nbytes, "number": self._number, "ranks": self.size}
        fields["site"] = self._site(line, wrapper)
        for own, start, end in zip(self.records, entered, self._queue_free, strict=True):
            own.append(record(op, start, end, **fields))
        if not fields.get("is_async"):
            self.now = self._queue_free

    def wait(self):
        for own, start, end in zip(self.records, self.now, self._queue_free, strict=True):
            own += [record(None, start, end)] if start < end else []
        self.now = np.maximum(self.now, self._queue_free)

    def write(self, folder, repeats=1):
        """The program so far, `repeats` times over."""
        for rank, own in enumerate(self.records):
            once = join(sorted(own, key=lambda each: each["entered"][0]))
            records, repeat = join([once] * repeats), np.arange(repeats).repeat(len(once))
            for field, stride in (("entered", self.now.max()), ("ended", self.now.max())):
                records[field] += repeat * int(stride)
            records["number"] += (repeat * self._number).astype(np.uint32)
            write_rank(folder, rank, self.size, [records], *self.notes, host=rank % self.hosts)
        return folder

    def _site(self, line, wrapper):
        if line and (line, wrapper) not in self._sites:
            self._sites[line, wrapper] = number = len(self._sites) + 1
            site = {"id": number, "file": "train.py", "line": line, "wrapper": wrapper}
            self.notes.append(f"site 0 0 {json.dumps(site)}")
        return self._sites.get((line, wrapper), 0)
