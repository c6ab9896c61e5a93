"""Walks all the ranks' traces side by side, one span of time after another, in bounded memory."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mixcomm._tracing.records import CALL, Records, is_message, join
from mixcomm._tracing.trace import Trace

_WINDOW = 1 << 17  # Records of all ranks together.
_MARGIN = 128  # Records of each rank.
_NEVER = np.iinfo(np.int64).max


class Window(NamedTuple):
    start: int
    end: int
    records_of: dict[int, Records]
    """Each rank's calls and waits, with a margin on both sides for those that cross an edge."""


class Channels:
    """Makes the n-th send from a rank to a peer, and the n-th receive, look like a collective."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._counts = Counter[tuple[int, int]]()
        self.members = dict(trace.communicators)
        """The world ranks of each communicator, and of each channel seen so far."""

    def renumber(self, rank: int, records: Records) -> Records:
        """In place. A message's `peer` becomes a world rank, and its `op` that of a send."""
        ops = self._trace.names["op"]
        for rows in group_rows(records, is_message(records, ops), "communicator", "peer", "op"):
            communicator, peer, op = records[["communicator", "peer", "op"]][rows[0]].tolist()
            members = self._trace.communicators.get(communicator, ())
            peer = members[peer] if 0 <= peer < len(members) else -1
            ends = (rank, peer) if ops[op] == "send" else (peer, rank)
            channel = abs(hash((communicator, *ends)))
            self.members[channel] = ends
            numbers = self._counts[rank, channel] + np.arange(len(rows))
            self._counts[rank, channel] += len(rows)
            changes = {"communicator": channel, "number": numbers, "ranks": 2, "peer": peer}
            for field, value in (changes | {"op": ops.index("send")}).items():
                records[field][rows] = value
        return records


def group_rows(records: Records, among: Records, *keys: str | Records) -> list[Records]:
    """The rows that agree in all `keys`, which are fields or arrays. Each group is in order."""
    if not len(rows := np.flatnonzero(among)):
        return []
    columns = [(records[key] if isinstance(key, str) else key)[rows] for key in keys]
    order = np.lexsort(columns)
    changes = np.any([np.diff(column[order]) != 0 for column in columns], axis=0)
    return np.split(rows[order], np.flatnonzero(changes) + 1)


def windows(trace: Trace, channels: Channels) -> Iterator[Window]:
    size = max(_WINDOW // len(trace.ranks), 8 * _MARGIN)
    cursors = {rank: _Cursor(trace, rank, size, channels) for rank in trace.ranks}
    start = -_NEVER
    while start < _NEVER:
        end = max(start, min(cursor.fill() for cursor in cursors.values()))
        yield Window(start, end, {rank: cursor.advance(end) for rank, cursor in cursors.items()})
        start = end


class _Cursor:
    """A place in one rank's trace."""

    def __init__(self, trace: Trace, rank: int, size: int, channels: Channels) -> None:
        chunks = trace.ranks[rank].chunks(size, waits=True)
        self._chunks = (channels.renumber(rank, chunk) for chunk in chunks)
        self._size = size
        self._behind = self._ahead = np.empty(0, CALL)

    def fill(self) -> int:
        """Reads on, and returns the time up to which this rank's records are then at hand."""
        while len(self._ahead) < self._size:
            if (chunk := next(self._chunks, None)) is None:
                return _NEVER
            self._ahead = join([self._ahead, chunk])
        return int(self._ahead["entered"][: self._size - _MARGIN].max())

    def advance(self, end: int) -> Records:
        # Threads and GPUs may write slightly out of order.
        cut = int(np.maximum.accumulate(self._ahead["entered"]).searchsorted(end, "right"))
        records = join([self._behind, self._ahead[: cut + _MARGIN]])
        passed = records[: len(self._behind) + cut]
        older, latest = passed[:-_MARGIN], passed[-_MARGIN:]
        self._behind = join([older.compress(older["ended"] > end)[-_MARGIN:], latest])
        self._ahead = self._ahead[cut:]
        return records
