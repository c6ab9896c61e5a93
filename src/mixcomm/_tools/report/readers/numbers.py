"""Tables whose rows are bare numbers, so that only the heading tells a row from other output."""

import re
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import TypeVar

from mixcomm._tools.report.model import Row
from mixcomm._tools.report.readers.lines import INTEGER, START, Draft, Line, LogReader, letters

_VALUE = r"[0-9]{1,15}\.[0-9]{1,9}"
_LOOKS_LIKE_A_ROW = re.compile(rf"{START}{INTEGER} [0-9]{{1,15}}[.,][0-9]{{2}}\b")


@dataclass
class NumberTable(Draft):
    call: Row = field(default_factory=Row)
    foreign: bool = False  # It measures what we have no operation for.
    columns: list[str] = field(default_factory=list)
    row: re.Pattern[str] | None = None
    tag_letters: str = ""

    def set_columns(self, columns: list[str], patterns: dict[str, str], tag: str) -> None:
        """A column holds decimals, unless it is in `patterns`."""
        values = " ".join(f"({patterns.get(name, _VALUE)})" for name in columns)
        self.columns, self.tag_letters = columns, letters(tag)
        self.row = re.compile(rf"{START}{values}$")

    def set_foreign(self, title: str) -> None:
        self.foreign, self.run.notes = True, [f"{title} has no counterpart here"]


T = TypeVar("T", bound=NumberTable)


class NumberTableReader(LogReader[T]):
    @abstractmethod
    def _measurement(self, table: T, cells: dict[str, str]) -> Row: ...

    def _opening(self, kind: str, tag: str, line: Line) -> T:
        table = self._current(tag, line)
        if table.foreign and table.seen["heading"]:  # It is over, though it kept no rows.
            self._begin(tag, line)
        return super()._opening(kind, tag, line)

    def _row(self, line: Line) -> bool:
        latest = self.drafts[-1].row
        found = (latest and latest.search(line.text)) or _LOOKS_LIKE_A_ROW.search(line.text)
        if not found:
            return False
        tag = line.tag(found.start())
        table = self._current(tag, line)
        if table.foreign or not table.row:
            return table.foreign
        # A barrier has one row, so later lines like it are other output.
        lone_row = table.call.op == "barrier" and "group" not in table.columns
        # Words before a row that the heading lacked make it other output.
        if letters(tag) not in ("", table.tag_letters):
            if not lone_row:
                table.run.unread_lines.append(line.number)
        elif not (found := table.row.match(line.text, found.start())):
            table.run.unread_lines.append(line.number)
        elif not lone_row or len(table.run.rows) < table.seen["heading"]:
            cells = dict(zip(table.columns, found.groups(), strict=True))
            table.add(line, tag, self._measurement(table, cells))
        return True
