"""`log_summary`: the ranks' call logs, merged into one table."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mixcomm import _core
from mixcomm._bandwidth import algbw, busbw
from mixcomm._control import ControlPlane
from mixcomm._tracing.arrivals import Arrivals, compare_arrivals
from mixcomm._tracing.records import CALL, READING, Clock

Row = dict[str, Any]

_KEY = ("op", "backend", "ranks", "bytes", "rounded")
# Rank 0 compares this many calls of all ranks together, or 64 MiB.
_MOST_COMPARED = 1 << 20


def summarize(control: ControlPlane, show_straggler: bool) -> list[Row]:
    """Within a collective's turn. Rank 0 does the work, and all ranks get its rows."""
    group = control.group
    show_straggler = any(control.all_gather(show_straggler))
    _core.poll_here()  # A call on a GPU is logged when it is seen to have ended.
    totals = _gather_at_root(group, json.dumps(group.recorder.totals()).encode())
    latest = _gather_at_root(group, _latest_calls(group)) if show_straggler else []
    if group.rank != 0:
        return list(json.loads(group.receive_message(0)[0]))

    rows = _merge([json.loads(own) for own in totals])
    if show_straggler:
        calls = (np.frombuffer(own, CALL) for own in latest)
        calls_of = dict(zip(group.world_ranks, calls, strict=True))
        names = _core.names_in_records()
        arrivals = compare_arrivals(calls_of, names["op"])
        rows = [row | _lateness(row, arrivals, names) for row in rows]
    for peer in range(1, group.size):
        group.send_message(peer, json.dumps(rows).encode())
    return rows


def _gather_at_root(group: _core.Group, mine: bytes) -> list[bytes]:
    if group.rank != 0:
        group.send_message(0, mine)
        return []
    return [mine, *(group.receive_message(peer)[0] for peer in range(1, group.size))]


def _latest_calls(group: _core.Group) -> bytes:
    calls = np.frombuffer(group.recorder.latest(_MOST_COMPARED // group.size), CALL).copy()
    Clock(np.frombuffer(group.clock_readings(), READING)).align_calls(calls)
    return calls.tobytes()


def _merge(totals_of_ranks: Sequence[list[Any]]) -> list[Row]:
    """Each row is that of the rank that spent longest: a root may be done before its data is."""
    slowest: dict[tuple[Any, ...], tuple[int, int, int]] = {}
    for totals in totals_of_ranks:
        for *key, count, nbytes, nanoseconds in totals:
            total = nanoseconds, count, nbytes
            slowest[tuple(key)] = max(total, slowest.get(tuple(key), total))
    rows = []
    for key, (nanoseconds, count, nbytes) in sorted(slowest.items()):
        row = dict(zip(_KEY, key, strict=True))
        total_us = max(nanoseconds, 1) / 1e3
        row |= {"count": count, "total_us": total_us, "mean_us": total_us / count}
        row["algbw_GBps"] = algbw(nbytes, total_us)
        row["busbw_GBps"] = busbw(row["op"], nbytes, total_us, row["ranks"])
        rows.append(row)
    return rows


def _lateness(row: Row, arrivals: Arrivals, names: dict[str, list[str]]) -> Row:
    calls = arrivals.calls
    mine = arrivals.select(
        (calls["op"] == names["op"].index(row["op"]))
        & (calls["backend"] == names["backend"].index(row["backend"]))
        & (calls["ranks"] == row["ranks"])
        & (calls["bytes"] == row["bytes"])
        & (calls["uneven"] == row["rounded"])
    )
    compared = len(mine.calls)
    late_rank, late_share = mine.latest_rank()
    return {
        "compared": compared,
        "wait_us": float(mine.wait.mean()) / 1e3 if compared else None,
        "transfer_us": float(mine.transfer.mean()) / 1e3 if compared else None,
        "late_rank": late_rank,
        "late_share": None if late_rank is None else late_share,
    }


def _number(key: str, digits: int, scale: float = 1) -> Callable[[Row], str]:
    return lambda row: "-" if row[key] is None else f"{row[key] * scale:,.{digits}f}"


def _rate(key: str) -> Callable[[Row], str]:
    return lambda row: np.format_float_positional(row[key], 3, fractional=False, trim="-")


def _late(row: Row) -> str:
    return "-" if row["late_rank"] is None else f"{row['late_rank']} ({row['late_share']:.0%})"


_COLUMNS: dict[str, Callable[[Row], str]] = {
    "op": lambda row: row["op"],
    "backend": lambda row: row["backend"],
    "ranks": _number("ranks", 0),
    "bytes": lambda row: f"{'<= ' if row['rounded'] else ''}{row['bytes']:,}",
    "count": _number("count", 0),
    "total ms": _number("total_us", 2, 1e-3),
    "mean us": _number("mean_us", 1),
    "algbw GB/s": _rate("algbw_GBps"),
    "busbw GB/s": _rate("busbw_GBps"),
}
_STRAGGLER_COLUMNS: dict[str, Callable[[Row], str]] = {
    "wait us": _number("wait_us", 1),
    "transfer us": _number("transfer_us", 1),
    "late rank": _late,
}


def format_summary(rows: Sequence[Row]) -> str:
    if not rows:
        return (
            "mixcomm: no calls were logged. MIXCOMM_LOG=1 or comm.logging = True turns the log on."
        )
    columns = _COLUMNS | (_STRAGGLER_COLUMNS if "compared" in rows[0] else {})
    padded = []
    for title, cell in columns.items():
        cells = [title, *map(cell, rows)]
        width = max(map(len, cells))
        pad = str.ljust if title in ("op", "backend") else str.rjust
        padded.append([pad(text, width) for text in cells])
    return "\n".join("  ".join(line) for line in zip(*padded, strict=True))
