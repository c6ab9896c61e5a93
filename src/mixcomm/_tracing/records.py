"""Calls and clock readings as NumPy records, laid out as the core writes them."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Records = NDArray[Any]

FORMAT, VERSION = "mixcomm-trace", 2

CALL = np.dtype(
    [
        ("kind", "u1"),
        ("outcome", "u1"),
        ("op", "u1"),
        ("backend", "u1"),
        ("dtype", "u1"),
        ("reduction", "u1"),
        ("on_gpu", "?"),
        ("uneven", "?"),
        ("number", "<u4"),
        ("ranks", "<i4"),
        ("communicator", "<u8"),
        ("bytes", "<u8"),
        ("entered", "<i8"),
        ("ended", "<i8"),
        ("peer", "<i4"),
        ("tag", "<i4"),
        ("site", "<u2"),
        ("codec", "u1"),
        ("is_async", "?"),
        ("compression", "<f4"),
    ]
)
IS_CALL, IS_NOTE, IS_WAIT = 1, 2, 3
UNFINISHED, DONE, FAILED, REJECTED = range(4)

READING = np.dtype([("at", "<i8"), ("offset", "<i8"), ("round_trip", "<i8")])

# A reading whose round trip took this much longer than the quickest has sat in a queue.
_SLOWEST_READING = 4


def join(pieces: Iterable[Records]) -> Records:
    """As raw bytes, since NumPy would copy them field by field at a tenth of the speed."""
    return np.concatenate(
        [np.empty(0, np.uint8), *(piece.view(np.uint8) for piece in pieces)]
    ).view(CALL)


def is_message(calls: Records, op_names: Sequence[str]) -> Records:
    """Which of the records are sends and receives."""
    op = calls["op"]
    found: Records = (op == op_names.index("send")) | (op == op_names.index("recv"))
    found &= calls["kind"] == IS_CALL
    return found


class Clock:
    """Turns one rank's nanoseconds into world rank 0's."""

    def __init__(self, readings: Records) -> None:
        self.error: int | None = None
        """How far off an aligned time may be; None if the clocks were never compared."""
        self._readings = readings[:0]
        if len(readings):
            round_trips = readings["round_trip"]
            good = readings[round_trips <= _SLOWEST_READING * round_trips.min()]
            # Ranks on one machine read one clock, and a correction would only add noise.
            is_shared = (np.abs(readings["offset"]) <= round_trips // 2 + 1).all()
            self._readings = good[:0] if is_shared else good
            self.error = 0 if is_shared else int(good["round_trip"].max()) // 2

    def align(self, times: Any) -> Any:
        if not len(self._readings):
            return times
        at, offset = self._readings["at"], self._readings["offset"]
        # Floats cannot hold whole offsets to the nanosecond.
        return times + offset[0] + np.interp(times, at, offset - offset[0]).astype(np.int64)

    def align_calls(self, calls: Records) -> None:
        """In place. A call keeps its duration, and an unfinished one ends as it is entered."""
        durations = (calls["ended"] - calls["entered"]).clip(0) * (calls["outcome"] != UNFINISHED)
        calls["entered"] = self.align(calls["entered"])
        calls["ended"] = calls["entered"] + durations
