"""Reads the table that `mixcomm bench` prints."""

import re
from dataclasses import dataclass, field, replace

from mixcomm._tools.bench.dtypes import DTYPES, REDUCTIONS
from mixcomm._tools.bench.operations import OPERATIONS
from mixcomm._tools.bench.sizes import parse_size
from mixcomm._tools.report.model import BenchmarkRun, LibraryId, Row
from mixcomm._tools.report.readers.fields import known_times
from mixcomm._tools.report.readers.lines import DECIMAL, INTEGER, START, Draft, Line, LogReader
from mixcomm._tools.report.text import plain

LIBRARY_LABEL = (
    r"(?<![\w-])(?P<dist>\w{1,20})/(?P<backend>[\w-]{1,20})"
    r"(?::(?P<streams>[0-9]{1,4}))?(?:\+(?P<codec>\w{1,20}))?(?P<shared>@shared)?"
)
CALL = (
    rf"\b(?P<op>{'|'.join(OPERATIONS)})(?: (?P<dtype>{'|'.join(DTYPES)}))?"
    rf"(?: (?P<reduction>{'|'.join(REDUCTIONS)}))?"
    r"(?: root (?P<root>[0-9]{1,7}))?(?P<async> async)?"
)
_TITLE = re.compile(r"mixcomm bench: ([1-9][0-9]{0,6}) ranks? on [0-9]{1,7} hosts?, (.{1,100})")
_LIBRARY = re.compile(rf"{LIBRARY_LABEL} \(.{{1,200}}\) on ")
_CALL = re.compile(rf"{CALL}$")
_HEADING = re.compile("size (?:mean p50 p99 max b2b algbw busbw|p50 b2b wire error)")
_SIZE = rf"[0-9]{{1,4}}(?:\.[0-9]{{1,3}})? (?:[KMGT]i)?B|{INTEGER}"
_ROW = re.compile(
    rf"{START}(?P<size>{_SIZE})(?: {LIBRARY_LABEL})?"
    rf"(?:(?P<times>(?: {DECIMAL}){{5}})(?: {DECIMAL}| -){{2}}(?: {DECIMAL}x){{0,2}}"
    rf"| (?P<p50>{DECIMAL}) (?P<b2b>{DECIMAL}) (?:{_SIZE}) \S{{1,9}} \S{{1,9}})"  # With --compress.
    rf" (?P<check>ok|-|{INTEGER} WRONG)(?:$| loses to | {DECIMAL}x as fast )"
)
_TIMES = ("mean", "p50", "p99", "max", "back_to_back")


def described(found: re.Match[str]) -> Row:
    """The call that a match of `CALL` describes."""
    return Row(
        op=found["op"],
        dtype=found["dtype"],
        reduction=found["reduction"],
        root=int(found["root"]) if found["root"] else None,
        async_op=bool(found["async"]),
    )


def library_of(found: re.Match[str]) -> LibraryId:
    """The library that a match of `LIBRARY_LABEL` names."""
    streams = int(found["streams"]) if found["streams"] else None
    return LibraryId(
        found["dist"], found["backend"], streams, found["codec"], bool(found["shared"])
    )


def _times(found: re.Match[str]) -> dict[str, float]:
    if found["times"]:
        return known_times(**dict(zip(_TIMES, map(float, found["times"].split()), strict=True)))
    back_to_back = float(found["b2b"])  # The only mean that the table of --compress has.
    return known_times(mean=back_to_back, p50=float(found["p50"]), back_to_back=back_to_back)


@dataclass
class _TableDraft(Draft):
    ranks: int | None = None
    library: LibraryId = field(default_factory=LibraryId)
    call: Row = field(default_factory=Row)


class TableReader(LogReader[_TableDraft]):
    def __init__(self) -> None:
        super().__init__()
        self._previous = ""

    def _new(self, tag: str, line: Line) -> _TableDraft:
        return _TableDraft(BenchmarkRun("mixcomm bench"), tag, line.number)

    def feed(self, line: Line) -> bool:
        previous, self._previous = self._previous, line.text
        if found := _TITLE.search(line.text):
            table = self._opening("title", line.tag(found.start()), line)
            table.ranks, table.run.hardware = int(found[1]), plain(found[2])
        elif found := _HEADING.search(line.text):
            call = _CALL.search(previous)
            self._current(line.tag(found.start()), line).call = described(call) if call else Row()
        elif not self.drafts:
            return False
        elif found := _ROW.search(line.text):
            self._row(line, found)
        elif found := _LIBRARY.search(line.text):
            self._current(line.tag(found.start()), line).library = library_of(found)
        return found is not None

    def _row(self, line: Line, found: re.Match[str]) -> None:
        tag = line.tag(found.start())
        table = self._current(tag, line)
        check = found["check"].split()[0]
        row = replace(
            table.call,
            ranks=table.ranks,
            bytes=parse_size(found["size"]),
            time_us=_times(found),
            wrong=None if check == "-" else 0 if check == "ok" else int(check),
        )
        row.library = library_of(found) if found["dist"] else table.library
        table.add(line, tag, row)
