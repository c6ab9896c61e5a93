"""Reads the tables of ds_bench, of MCR-DL's benchmarks and of `mixcomm bench --format ds_bench`."""

import re
from dataclasses import dataclass, field, replace

from mixcomm._tools.report.model import LARGEST, BenchmarkRun, Row
from mixcomm._tools.report.normalize import find_op
from mixcomm._tools.report.readers.fields import known_times
from mixcomm._tools.report.readers.lines import DECIMAL, INTEGER, START, Draft, Line, LogReader
from mixcomm._tools.report.readers.own_table import CALL, LIBRARY_LABEL, described, library_of

_TITLE = re.compile(r"[-\u2014 ]{0,6}Performance of ([\w -]{1,40}?) on ([1-9][0-9]{0,6}) devices")
_HEADING = re.compile(r"Size \(Bytes\) Description Duration .{0,40}BusBW \((?P<unit>G[bB]ps)\)")
_OURS = re.compile(rf"{LIBRARY_LABEL}: {CALL}$")
# The size column is rounded, so the size is taken from the description: elements x bytes of each.
_HEAD = re.compile(rf"{START}{DECIMAL} ?(?:[KMGT]?B)? ({INTEGER})x([0-9]{{1,2}})(?= |$)")
_FIGURES = re.compile(rf" ({DECIMAL}) ?(us|µs|μs|ms)? {DECIMAL} ({DECIMAL})(?![0-9.,])")


@dataclass
class _DsBenchDraft(Draft):
    call: Row = field(default_factory=lambda: Row(dist="ds_bench"))
    bus_unit: float | None = None


class DsBenchReader(LogReader[_DsBenchDraft]):
    def _new(self, tag: str, line: Line) -> _DsBenchDraft:
        return _DsBenchDraft(BenchmarkRun("ds_bench"), tag, line.number)

    def feed(self, line: Line) -> bool:
        if found := _HEAD.search(line.text):
            return self._row(line, found)
        if "Performance of" in line.text and (found := _TITLE.search(line.text)):
            table = self._opening("title", line.tag(found.start()), line)
            table.call.op, table.call.ranks = find_op(found[1]), int(found[2])
            table.run.test = None if table.call.op else found[1]
        elif found := _HEADING.search(line.text):
            tag = line.tag(found.start())
            table = self._current(tag, line)
            if table.run.rows and table.seen["heading"] >= table.seen["title"]:
                table = self._begin(tag, line)
            table.seen["heading"] += 1
            table.bus_unit = 1 / 8 if found["unit"] == "Gbps" else 1
        elif "/" in line.text and (found := _OURS.search(line.text)):
            table = self._opening("library", line.tag(found.start()), line)
            table.call = described(found)
            table.call.library = library_of(found)
        return found is not None

    def _row(self, line: Line, head: re.Match[str]) -> bool:
        figures = _FIGURES.match(line.text, head.end())
        if not figures and not self.drafts:
            return False
        tag = line.tag(head.start())
        table = self._current(tag, line)
        if not figures or (size := int(head[1]) * int(head[2])) >= LARGEST:
            table.run.unread_lines.append(line.number)
            return True
        time = round(float(figures[1]) * (1e3 if figures[2] == "ms" else 1), 6)
        row = replace(
            table.call,
            listed_bytes=size,
            time_us=known_times(mean=time, back_to_back=time),
            busbw_GBps=table.bus_unit and float(figures[3]) * table.bus_unit,
        )
        table.add(line, tag, row)
        return True
