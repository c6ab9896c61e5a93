"""Reads the output of the OSU micro-benchmarks."""

import re
from dataclasses import dataclass, replace

from mixcomm._tools.report.model import BenchmarkRun, Row
from mixcomm._tools.report.normalize import MPI_DTYPES, find_op
from mixcomm._tools.report.readers.fields import known_times
from mixcomm._tools.report.readers.lines import INTEGER, Line
from mixcomm._tools.report.readers.numbers import NumberTable, NumberTableReader
from mixcomm._tools.report.text import plain

_TITLE = re.compile(
    r"OSU (?P<library>MPI|NCCL|RCCL|\w{1,12}?)(?:-(?P<device>CUDA|ROCM|OPENACC|SYCL))?"
    r"(?P<name>\b.{1,80}?|_.{1,80}?) Test\b"
)
_DATATYPE = re.compile(r"Datatype: MPI_(\w{1,20})")
_PAIRS = re.compile(r"\[ pairs: ([1-9][0-9]{0,6}) \]")
_COLUMN = r"[A-Z][A-Za-z0-9_. ]{1,24}? ?\((?:us|%|MB/s)\)|MB/s|Messages/s|Iterations|Validation"
_HEADING = re.compile(
    rf"\b(?:Size|(?=Avg Latency|Overall ?\())(?P<columns>(?: ?(?:{_COLUMN})){{1,16}})"
)
_PATTERNS = {"iterations": INTEGER, "validation": "Pass|Fail", "size": INTEGER}

_TIMES = {
    "latency(us)": "mean",
    "avglatency(us)": "mean",
    "averagelatency(us)": "mean",
    "purecomm.(us)": "mean",
    "minlatency(us)": "fastest_rank",
    "maxlatency(us)": "slowest_rank",
    "p50taillat(us)": "p50",
    "p99taillat(us)": "p99",
}
_RATES = ("bandwidth(mb/s)", "bi-bandwidth(mb/s)", "mb/s")
_POINT_TO_POINT = {
    "Latency": "pt2pt",
    "Multi Latency": "pt2pt",
    "Multi-threaded Latency": "pt2pt",
    "Multi-process Latency": "pt2pt",
    "Bandwidth": "pt2pt",
    "Multiple Bandwidth / Message Rate": "pt2pt",
    "Bi-Directional Bandwidth": "exchange",
}
_ANY_NUMBER_OF_PAIRS = ("Multi Latency", "Multiple Bandwidth / Message Rate")


@dataclass
class _OsuDraft(NumberTable):
    pairs: int = 1


class OsuReader(NumberTableReader[_OsuDraft]):
    def _new(self, tag: str, line: Line) -> _OsuDraft:
        return _OsuDraft(BenchmarkRun("OSU"), tag, line.number, call=Row(dist="OSU"))

    def feed(self, line: Line) -> bool:
        if found := _TITLE.search(line.text):
            _title(self._opening("title", line.tag(found.start()), line), found)
        elif ("(us)" in line.text or "MB/s" in line.text) and (found := _HEADING.search(line.text)):
            tag = line.tag(found.start())
            _heading(self._part("heading", tag, line), found, tag)
        elif not self.drafts:
            return False
        elif found := _DATATYPE.search(line.text):
            table = self._part("datatype", line.tag(found.start()), line)
            table.call.dtype = MPI_DTYPES.get(found[1], f"MPI_{found[1]}")
        elif found := _PAIRS.search(line.text):
            table = self._current(line.tag(found.start()), line)
            table.pairs = int(found[1])
            table.call.ranks = 2 * table.pairs
        else:
            return self._row(line)
        return True

    def _part(self, kind: str, tag: str, line: Line) -> _OsuDraft:
        """One title may have a table for each datatype. Any other second table is a new run."""
        table = self._current(tag, line)
        again = table.seen[kind] >= max(table.seen["title"], table.seen["datatype"])
        if kind == "heading" and table.run.rows and again:
            table = self._begin(tag, line)
        table.seen[kind] += 1
        return table

    def _measurement(self, table: _OsuDraft, cells: dict[str, str]) -> Row:
        size = int(cells.get("size", 0))
        times = {_TIMES[name]: float(value) for name, value in cells.items() if name in _TIMES}
        if rate := next((float(cells[name]) for name in _RATES if name in cells), None):
            # The rate is the sum over all pairs and directions, in bytes a microsecond.
            flows = table.pairs * (2 if table.call.op == "exchange" else 1)
            times["mean"] = times["back_to_back"] = flows * size / rate
        return replace(
            table.call,
            listed_bytes=size,
            time_us=known_times(**times),
            samples=int(cells["iterations"]) if "iterations" in cells else None,
            wrong={"Pass": 0, "Fail": 1}.get(cells.get("validation", "")),
        )


def _title(table: _OsuDraft, found: re.Match[str]) -> None:
    name, call = plain(found["name"]), table.call
    call.async_op = name.startswith("Non-blocking")
    collective = re.sub("^Non-blocking|Personalized Exchange|Latency$", "", name)
    call.op = _POINT_TO_POINT.get(name) or find_op(collective)
    call.backend = found["library"].lower()
    call.device = found["device"] and found["device"].lower()
    table.run.test = name if name in _POINT_TO_POINT else None
    if name in _POINT_TO_POINT:  # The others refuse to run on any number of ranks but two.
        call.ranks = None if name in _ANY_NUMBER_OF_PAIRS else 2
    table.foreign, table.run.notes = False, []
    if call.op is None:
        table.set_foreign(plain(found[0]))


def _heading(table: _OsuDraft, found: re.Match[str], tag: str) -> None:
    names = re.findall(rf" ?(Iterations|Validation|{_COLUMN})", found["columns"])
    columns = [name.lower().replace(" ", "") for name in names]
    table.set_columns(["size"] * found[0].startswith("Size") + columns, _PATTERNS, tag)
