"""Reads the summary of DeepSpeed's comms logger. Each name in it is a run."""

import re

from mixcomm._tools.bench.sizes import parse_size
from mixcomm._tools.report.model import BenchmarkRun, Row
from mixcomm._tools.report.normalize import find_op
from mixcomm._tools.report.readers.fields import known_times
from mixcomm._tools.report.readers.lines import (
    DECIMAL,
    INTEGER,
    START,
    Draft,
    Line,
    LogReader,
    letters,
)
from mixcomm._tools.report.text import plain

_HEADING = re.compile(r"Comm\. Op Message Size Count Total (?:Latency|(?P<stragglers>comm lat))")
_NAME = re.compile(r"(?<!\w)([A-Za-z_]\w{0,60})(?: \[Caller Func: ([^\]]{1,80})\])?$")
_HEAD = re.compile(rf"{START}(0B|[0-9]{{1,4}}[.,][0-9]{{1,2}} [KMGT]?B)(?= [0-9])")
_FIGURES = re.compile(rf" ({INTEGER})((?: {DECIMAL}){{4}})$")
_VARIANT = re.compile(
    r"^(?:inference|monitored|log_summary)_|_(?:into_tensor|tensor|base|single|coalesced)$"
)
_POINT_TO_POINT = ("send", "recv", "isend", "irecv", "batch_isend_irecv")


class CommsLoggerReader(LogReader[Draft]):
    def __init__(self) -> None:
        super().__init__()
        self._tag_letters: str | None = None  # Of the heading, once there has been one.
        self._stragglers = False  # This is the second table, of the same calls.
        self._name = ""
        self._op: str | None = None
        self._rows: dict[tuple[str, str], Row] = {}  # Of this summary, by name and size.

    def _new(self, tag: str, line: Line) -> Draft:
        return Draft(BenchmarkRun("DeepSpeed", test=self._name), tag, line.number)

    def feed(self, line: Line) -> bool:
        if found := _HEADING.search(line.text):
            self._tag_letters = letters(line.tag(found.start()))
            self._stragglers, self._name, self._op = bool(found["stragglers"]), "", None
            if not self._stragglers:
                self._rows = {}
            return True
        if self._tag_letters is None:
            return False
        found = _HEAD.search(line.text) or _NAME.search(line.text)
        # Words before it that the heading lacked make it the training script's own output.
        if not found or letters(line.tag(found.start())) != self._tag_letters:
            return False
        if found.re is _NAME:
            name, caller = found.groups()
            self._name = plain(f"{name} in {caller}" if caller else name)
            self._op = "pt2pt" if name in _POINT_TO_POINT else find_op(_VARIANT.sub("", name))
            return False  # Any word may stand alone on a line, so only a row makes it a name.
        if "_object" not in self._name.partition(" ")[0]:  # Pickled objects are logged as 0 bytes.
            self._row(line, found)
        return True

    def _row(self, line: Line, head: re.Match[str]) -> None:
        tag, size = line.tag(head.start()), head[1]
        figures = _FIGURES.match(line.text, head.end()) if "," not in size else None
        if self._stragglers:
            if figures and (row := self._rows.get((self._name, size))):
                row.time_us |= known_times(fastest_rank=_microseconds(figures[2].split()[2]))
            return
        if not self._rows or self.drafts[-1].run.test != self._name:
            self._begin(tag, line)
        if not figures:
            self.drafts[-1].run.unread_lines.append(line.number)
            return
        calls = int(figures[1])
        total, mean = map(_microseconds, figures[2].split()[:2])
        row = self._rows[self._name, size] = Row(
            op=self._op,
            dist="deepspeed",
            listed_bytes=parse_size(size),
            time_us=known_times(mean=mean or total / max(calls, 1)),  # Below 5 µs, it prints 0.00.
            samples=calls,
        )
        self.drafts[-1].add(line, tag, row)


def _microseconds(milliseconds: str) -> float:
    return round(float(milliseconds) * 1e3, 6)
