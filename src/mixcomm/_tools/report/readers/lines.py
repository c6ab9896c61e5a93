"""Lines of a log as it was printed, from a log as it was pasted; and what text readers share.

No reader strips prefixes, since any launcher may invent one. Each looks for its own words or
columns anywhere in a line, and takes what stands before them as the line's *tag*.
"""

import html
import io
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from mixcomm._tools.report.model import BenchmarkRun, Row

# Every repeat in the readers' patterns is bounded, and so is a line: time stays linear.
_MAX_LINE = 2000
INTEGER = r"[0-9]{1,18}"
DECIMAL = r"[0-9]{1,18}(?:\.[0-9]{1,9})?"
START = r"(?<![\w.,+-])"  # Of a number, which may touch a tag such as "[1,0]<stdout>:".

_ESCAPES = re.compile(
    r"(?:\x1b|␛|\ufffd|\^\[|\\033|\\x1b|\\u001b|\\e)\[[0-9;?]{0,40}[A-Za-z]"
    r"|\[[0-9;]{1,20}m"  # A paste may lose the escape character itself.
    r"|\x1b\][^\x07\x1b\n]{0,300}(?:\x07|\x1b\\)|\x1b\(B|[\x00\u200b-\u200f\u2060\ufeff]"
)
_MARKUP = re.compile(r"[|`*│]|</?(?:br|pre|code|p) ?/?>")
_ENTITY = re.compile(r"&(?:nbsp|lt|gt|amp|quot|#[0-9]{2,3});")
_NCCL_MESSAGE = re.compile(r"NCCL (?:INFO |WARN |(?=version [0-9]))")
_CLOCK = re.compile(r"[0-9]{1,2}:[0-9]{2}:[0-9]{2}(?:[.,][0-9]{1,9})?")


class Line(NamedTuple):
    number: int
    text: str  # With single spaces between its words.
    nccl_message: str | None  # What NCCL printed, on a line of its own or into the middle of one.

    def tag(self, end: int) -> str:
        return _CLOCK.sub("", self.text[:end]).strip(" #\\")


def letters(tag: str) -> str:
    """What stays of a tag from line to line, while its numbers change."""
    return re.sub("[^a-zA-Z]", "", tag)


def clean_lines(text: str) -> Iterator[Line]:
    text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
    text = _MARKUP.sub(" ", _ESCAPES.sub("", text)).replace("\u2212", "-").replace("\\_", "_")
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line := " ".join(line[:_MAX_LINE].split()):
            if found := _NCCL_MESSAGE.search(line):
                yield Line(number, line[: found.start()], line[found.end() :])
            else:
                yield Line(number, line, None)


@dataclass
class Draft:
    """A run that is still being read."""

    run: BenchmarkRun
    tag: str
    first_line: int
    last_line: int = 0  # Of its rows.
    steady_tag: bool = False  # The rows carry it too, so it is no line number or the like.
    one_process: bool = False
    seen: Counter[str] = field(default_factory=Counter)  # Its lines other than rows, by kind.

    def add(self, line: Line, tag: str, *rows: Row) -> None:
        self.run.rows += rows
        self.last_line, self.steady_tag = line.number, tag == self.tag

    def repeats_rows(self) -> bool:
        calls = [
            (row.size, row.dtype, row.reduction, row.root, row.in_place)
            for row in self.run.rows
            if row.size
        ]
        return len(set(calls)) < len(calls)


D = TypeVar("D", bound=Draft)


class LogReader(ABC, Generic[D]):
    """Reads one tool's text. Lines go to the run that bears their tag, or else to the latest."""

    def __init__(self) -> None:
        self.drafts: list[D] = []
        self._tagged: dict[str, D] = {}

    @abstractmethod
    def feed(self, line: Line) -> bool:
        """Take the line, if it is this tool's."""

    def finish(self) -> None:
        """Complete the runs, after the last line."""
        for draft in self.drafts:
            if draft.seen["title"] > 1 and draft.repeats_rows():
                draft.run.jobs = draft.seen["title"]

    @abstractmethod
    def _new(self, tag: str, line: Line) -> D: ...

    def _begin(self, tag: str, line: Line) -> D:
        draft = self._tagged[tag] = self._new(tag, line)
        self.drafts.append(draft)
        return draft

    def _current(self, tag: str, line: Line) -> D:
        return self._tagged.get(tag) or (self.drafts[-1] if self.drafts else self._begin(tag, line))

    def _opening(self, kind: str, tag: str, line: Line) -> D:
        """The run for a line that comes before a run's rows."""
        draft = self._current(tag, line)
        if draft.run.rows or (draft.seen[kind] and draft.tag != tag):
            draft = self._begin(tag, line)
        draft.seen[kind] += 1
        return draft
