"""Reads the table that `mixcomm bench` prints."""

import re
from dataclasses import dataclass, field, replace

from mixcomm.bench.dtypes import DTYPES, REDUCTIONS
from mixcomm.bench.operations import OPERATIONS
from mixcomm.bench.sizes import parse_size
from mixcomm.report.model import Row, Run
from mixcomm.report.readers.fields import known_times
from mixcomm.report.readers.lines import DECIMAL, INTEGER, START, Draft, Line, Reader
from mixcomm.report.words import plain

CONTENDER = r"(?<![\w-])(?P<dist>\w{1,20})/(?P<backend>[\w-]{1,20})"
CALL = (
    rf"\b(?P<op>{'|'.join(OPERATIONS)})(?: (?P<dtype>{'|'.join(DTYPES)}))?"
    rf"(?: (?P<reduction>{'|'.join(REDUCTIONS)}))?"
    r"(?: root (?P<root>[0-9]{1,7}))?(?P<async> async)?"
)
_TITLE = re.compile(r"mixcomm bench: ([1-9][0-9]{0,6}) ranks? on [0-9]{1,7} hosts?, (.{1,100})")
_LIBRARY = re.compile(rf"{CONTENDER} \(.{{1,200}}\) on ")
_CALL = re.compile(rf"{CALL}$")
_HEADING = "mean p50 p99 max b2b algbw busbw"
_ROW = re.compile(
    rf"{START}(?P<size>[0-9]{{1,4}}(?:\.[0-9]{{1,3}})? (?:[KMGT]i)?B|{INTEGER})(?: {CONTENDER})?"
    rf"(?P<times>(?: {DECIMAL}){{5}})(?: {DECIMAL}| -){{2}}(?: {DECIMAL}x){{0,2}}"
    rf" (?P<check>ok|-|{INTEGER} WRONG)$"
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


@dataclass
class _Table(Draft):
    ranks: int | None = None
    library: tuple[str | None, str | None] = (None, None)
    call: Row = field(default_factory=Row)


class TableReader(Reader[_Table]):
    def __init__(self) -> None:
        super().__init__()
        self._previous = ""

    def _new(self, tag: str, line: Line) -> _Table:
        return _Table(Run("mixcomm bench"), tag, line.number)

    def feed(self, line: Line) -> bool:
        previous, self._previous = self._previous, line.text
        if found := _TITLE.search(line.text):
            table = self._opening("title", line.tag(found.start()), line)
            table.ranks, table.run.hardware = int(found[1]), plain(found[2])
        elif (at := line.text.find(f"size {_HEADING}")) >= 0:
            call = _CALL.search(previous)
            self._current(line.tag(at), line).call = described(call) if call else Row()
            return True
        elif not self.drafts:
            return False
        elif found := _ROW.search(line.text):
            self._row(line, found)
        elif found := _LIBRARY.search(line.text):
            self._current(line.tag(found.start()), line).library = found["dist"], found["backend"]
        return found is not None

    def _row(self, line: Line, found: re.Match[str]) -> None:
        tag = line.tag(found.start())
        table = self._current(tag, line)
        check = found["check"].split()[0]
        row = replace(
            table.call,
            dist=found["dist"] or table.library[0],
            backend=found["backend"] or table.library[1],
            ranks=table.ranks,
            bytes=parse_size(found["size"]),
            time_us=known_times(
                **dict(zip(_TIMES, map(float, found["times"].split()), strict=True))
            ),
            wrong=None if check == "-" else 0 if check == "ok" else int(check),
        )
        table.add(line, tag, row)
