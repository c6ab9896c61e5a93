"""One rank's trace file. Its calls stay on disk, and are read a chunk at a time."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mixcomm._tracing.header import NAMED_FIELDS, read_header
from mixcomm._tracing.notes import Notes
from mixcomm._tracing.records import (
    CALL,
    FAILED,
    IS_CALL,
    IS_NOTE,
    IS_WAIT,
    REJECTED,
    UNFINISHED,
    Records,
    join,
)

_CHUNK = 1 << 14  # Records. They fit in a core's cache, where NumPy reads their fields fastest.
_MOST_INCOMPLETE = 1 << 12
_LATEST_NS = 1 << 61  # 73 years after boot. Below this, sums of times cannot overflow.


class RankTrace:
    """Times are nanoseconds on world rank 0's clock. Raises `ValueError` for a damaged file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.header = read_header(path)
        self.length = 0
        """The file's records of all kinds. A running job's later ones are left out."""
        self.count = 0
        """The calls among them."""
        self.backends = set[int]()
        self.used_gpu = False
        self.incomplete: Records = np.empty(0, CALL)
        """The first of the calls that failed or did not finish."""
        self.last_call: Records | None = None
        self.open_wait: Records | None = None
        """The wait in which the program was last, if that did not finish."""
        notes = Notes(self.header.version)
        try:
            first_seen, last_seen = self._scan(notes)
        except ValueError as error:
            raise ValueError(f"{path} is damaged: {error}") from None

        self._clock = clock = notes.clock()
        self.clock_error = clock.error
        self.first_seen = int(clock.align(first_seen))
        self.last_seen = int(clock.align(last_seen))
        """A rank that is alive notes the time every few seconds, even within a call."""
        self.notes = [note._replace(time=int(clock.align(note.time))) for note in notes.events]
        self.failures = [each._replace(time=int(clock.align(each.time))) for each in notes.failures]
        self.members, self.sites, self.link = notes.members, notes.sites, notes.link
        self.starved_share = notes.starved_share()
        clock.align_calls(self.incomplete)
        self.last_call, self.open_wait = map(self._aligned, (self.last_call, self.open_wait))

    def chunks(self, size: int = _CHUNK, start: int = 0, waits: bool = False) -> Iterator[Records]:
        """The calls in each `size` records from `start` on, in about the order entered.

        `peer` is a rank within the call's communicator.
        """
        for at in range(start, self.length, size):
            records = self._read(at, min(size, self.length - at))
            wanted = (records["kind"] == IS_CALL) | (waits & (records["kind"] == IS_WAIT))
            calls = records.compress(wanted)
            self._clock.align_calls(calls)
            yield calls

    def find(self, **fields: int) -> Records:
        """All the calls whose fields have these values, in one array."""
        found = []
        for calls in self.chunks():
            for name, value in fields.items():
                calls = calls.compress(calls[name] == value)
            found.append(calls)
        return join(found)

    def has_grown(self) -> bool:
        """Whether the rank has entered another call since its file was opened."""
        return IS_CALL in self._read(self.length, _CHUNK)["kind"]

    def site(self, call: Records) -> str:
        """The "file:line" that made a call or waited, or "" if that is not known."""
        site = self.sites.get(int(call["site"]))
        return site.place if site else ""

    def _read(self, start: int, count: int) -> Records:
        # Opened anew each time, since a job may have more ranks than this process has descriptors.
        offset = self.header.length + start * CALL.itemsize
        data = np.fromfile(self._path, np.uint8, count * CALL.itemsize, offset=offset)
        records = data[: len(data) - len(data) % CALL.itemsize].view(
            CALL
        )  # A copy may be cut short.
        if self.header.version == 1:  # These bytes held the number of elements.
            is_call = records["kind"] == IS_CALL
            for name in ("site", "codec", "is_async", "compression"):
                records[name][is_call] = 0
        return records

    def _scan(self, notes: Notes) -> tuple[int, int]:
        """Check the records and take in the notes. Returns the first and the last time seen."""
        first_seen, last_seen = _LATEST_NS, 0
        for start in range(0, self._path.stat().st_size // CALL.itemsize, _CHUNK):
            records = self._read(start, _CHUNK)
            kinds = records["kind"].copy()
            notes.read(records.compress(kinds == IS_NOTE))
            calls, waits = records.compress(kinds == IS_CALL), records.compress(kinds == IS_WAIT)
            for timed in (calls, waits):
                if len(timed):
                    self._check(timed)
                    first_seen = min(first_seen, int(timed["entered"].min()))
                    last_seen = max(
                        last_seen, int(timed["entered"].max()), int(timed["ended"].max())
                    )
            if len(calls):
                self.count += len(calls)
                self.backends.update(np.flatnonzero(np.bincount(calls["backend"])).tolist())
                self.used_gpu |= bool(calls["on_gpu"].any())
                self.last_call = calls[-1].copy()
                outcome = calls["outcome"]
                incomplete = calls.compress((outcome == UNFINISHED) | (outcome == FAILED))
                self.incomplete = join([self.incomplete, incomplete])[:_MOST_INCOMPLETE]
            if len(waits):
                self.open_wait = waits[-1].copy() if waits["outcome"][-1] == UNFINISHED else None
            if used := len(kinds.tobytes().rstrip(b"\0")):
                self.length = start + used
        if notes.first_time is not None:
            first_seen = min(first_seen, notes.first_time)
        last_seen = max(last_seen, notes.last_time)
        return min(first_seen, last_seen), last_seen

    def _check(self, calls: Records) -> None:
        for field in NAMED_FIELDS:
            if calls[field].max() >= len(self.header.names[field]):
                raise ValueError(f"a call has an unknown {field}")
        if calls["outcome"].max() > REJECTED:
            raise ValueError("a call has an unknown outcome")
        if any(calls[end].view(np.uint64).max() >= _LATEST_NS for end in ("entered", "ended")):
            raise ValueError("a call has an impossible time")

    def _aligned(self, call: Records | None) -> Records | None:
        if call is None:
            return None
        calls = np.array([call], CALL)
        self._clock.align_calls(calls)
        aligned: Records = calls[0]
        return aligned
