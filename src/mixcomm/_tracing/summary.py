"""`log_summary`: the ranks' call logs, merged into one table."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mixcomm import _core
from mixcomm._bandwidth import algbw, busbw
from mixcomm._control import ControlPlane
from mixcomm._tracing.arrivals import Arrivals, compare_arrivals
from mixcomm._tracing.records import CALL, READING, Clock, Records

Row = dict[str, Any]
Totals = tuple[str, str, int, int, bool, str, int, int, int, int]
"""Of one kind of call on one rank: the `_KEY`, the calls, bytes, nanoseconds and bytes saved."""

_KEY = ("op", "backend", "ranks", "bytes", "rounded", "codec")
# Rank 0 compares this many calls of all ranks together, or 64 MiB.
_MOST_COMPARED = 1 << 20
_SMALLEST_RATE = 0.001


def summarize(control: ControlPlane, show_straggler: bool) -> list[Row]:
    """Within a collective's turn. Rank 0 does the work, and all ranks get its rows."""
    group = control.group
    show_straggler = any(control.all_gather(show_straggler))
    _core.poll_here()  # A call on a GPU is logged when it is seen to have ended.
    totals = _gather_at_root(group, json.dumps(group.recorder.totals()).encode())
    latest, sites = [], []
    if show_straggler:
        calls = _latest_calls(group)
        latest = _gather_at_root(group, calls.tobytes())
        places = {site: _core.call_site(site) for site in np.unique(calls["site"]).tolist()}
        sites = _gather_at_root(group, json.dumps(places).encode())
    if group.rank != 0:
        return list(json.loads(group.receive_message(0)[0]))

    rows = merge([json.loads(own) for own in totals])
    if show_straggler:
        ranks = group.world_ranks
        calls_of = {rank: np.frombuffer(own, CALL) for rank, own in zip(ranks, latest, strict=True)}
        sites_of = dict(zip(ranks, map(json.loads, sites), strict=True))
        names = _core.names_in_records()
        arrivals = compare_arrivals(calls_of, names["op"])
        rows = [row | _lateness(row, arrivals, names, sites_of) for row in rows]
    for peer in range(1, group.size):
        group.send_message(peer, json.dumps(rows).encode())
    return rows


def _gather_at_root(group: _core.Group, mine: bytes) -> list[bytes]:
    if group.rank != 0:
        group.send_message(0, mine)
        return []
    return [mine, *(group.receive_message(peer)[0] for peer in range(1, group.size))]


def _latest_calls(group: _core.Group) -> Records:
    calls = np.frombuffer(group.recorder.latest(_MOST_COMPARED // group.size), CALL).copy()
    Clock(np.frombuffer(group.clock_readings(), READING)).align_calls(calls)
    return calls


def merge(totals_of_ranks: Sequence[list[Any]]) -> list[Row]:
    """Each row is that of the rank that spent longest: a root may be done before its data is."""
    slowest: dict[tuple[Any, ...], list[int]] = {}
    for totals in totals_of_ranks:
        own: dict[tuple[Any, ...], Any] = defaultdict(int)
        for *key, count, nbytes, nanoseconds, saved in totals:
            own[tuple(key)] += np.array([nanoseconds, count, nbytes, saved])
        for kind, total in own.items():
            slowest[kind] = max(total.tolist(), slowest.get(kind, []))
    rows = []
    for kind, (nanoseconds, count, nbytes, saved) in sorted(slowest.items()):
        row = dict(zip(_KEY, kind, strict=True))
        row |= {"codec": row["codec"] or None, "saved_bytes": saved}
        total_us = max(nanoseconds, 1) / 1e3
        row |= {"count": count, "total_us": total_us, "mean_us": total_us / count}
        row["algbw_GBps"] = algbw(nbytes, total_us)
        row["busbw_GBps"] = busbw(row["op"], nbytes, total_us, row["ranks"])
        rows.append(row)
    return rows


def _lateness(
    row: Row, arrivals: Arrivals, names: dict[str, list[str]], sites_of: dict[int, dict[str, str]]
) -> Row:
    calls = arrivals.calls
    mine = arrivals.select(
        (calls["op"] == names["op"].index(row["op"]))
        & (calls["backend"] == names["backend"].index(row["backend"]))
        & (calls["ranks"] == row["ranks"])
        & (calls["bytes"] == row["bytes"])
        & (calls["uneven"] == row["rounded"])
        & (calls["codec"] == names["codec"].index(row["codec"] or ""))
    )
    compared = len(mine.calls)
    late_rank, late_share = mine.latest_rank()
    late_site = None
    if late_rank is not None:
        late = mine.select(mine.late_rank == late_rank)
        late_site = sites_of[late_rank][str(np.bincount(late.calls["site"], late.wait).argmax())]
    return {
        "compared": compared,
        "wait_us": float(mine.wait.mean()) / 1e3 if compared else None,
        "transfer_us": float(mine.transfer.mean()) / 1e3 if compared else None,
        "late_rank": late_rank,
        "late_share": None if late_rank is None else late_share,
        "late_site": late_site or None,
    }


def _number(key: str, digits: int, scale: float = 1) -> Callable[[Row], str]:
    return lambda row: "-" if row[key] is None else f"{row[key] * scale:,.{digits}f}"


def _rate(key: str) -> Callable[[Row], str]:
    def cell(row: Row) -> str:
        if row[key] < _SMALLEST_RATE:
            return f"< {_SMALLEST_RATE}" if row[key] else "-"
        return np.format_float_positional(row[key], 3, fractional=False, trim="-")

    return cell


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
_CODEC_COLUMNS: dict[str, Callable[[Row], str]] = {
    "codec": lambda row: row["codec"] or "-",
    "bytes saved": lambda row: f"{row['saved_bytes']:,}" if row["codec"] else "-",
}
_STRAGGLER_COLUMNS: dict[str, Callable[[Row], str]] = {
    "wait us": _number("wait_us", 1),
    "transfer us": _number("transfer_us", 1),
    "late rank": _late,
    "late at": lambda row: row["late_site"] or "-",
}


def format_summary(rows: Sequence[Row]) -> str:
    if not rows:
        return (
            "mixcomm: no calls were logged. MIXCOMM_LOG=1 or comm.logging = True turns the log on."
        )
    columns = _COLUMNS | (_CODEC_COLUMNS if any(row["codec"] for row in rows) else {})
    columns |= _STRAGGLER_COLUMNS if "compared" in rows[0] else {}
    padded = []
    for title, cell in columns.items():
        cells = [title, *map(cell, rows)]
        width = max(map(len, cells))
        pad = str.ljust if title in ("op", "backend", "codec", "late at") else str.rjust
        padded.append([pad(text, width) for text in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))
