"""Reads nccl-tests' text, and `mixcomm bench --format nccl-tests`.

A row is a *head* (size, count, type, and in most eras a reduction and a root) and the figures of
two placements. Each of the three is printed apart, so other output can land between them. Some
forks measure only one placement.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from mixcomm._tools.report.model import LARGEST, BenchmarkRun, LibraryId, Row
from mixcomm._tools.report.normalize import DTYPE_NAMES
from mixcomm._tools.report.readers import nccl_checks, nccl_rows
from mixcomm._tools.report.readers.fields import known_times
from mixcomm._tools.report.readers.lines import DECIMAL, INTEGER, START, Draft, Line, LogReader
from mixcomm._tools.report.readers.nccl_rows import LoggedDevice
from mixcomm._tools.report.readers.own_table import LIBRARY_LABEL, library_of
from mixcomm._tools.report.text import plain

_TYPES = "|".join(sorted([*DTYPE_NAMES, "none"], key=len, reverse=True))
_HEAD = re.compile(
    rf"{START}(?P<size>{INTEGER}) {INTEGER} "
    rf"(?:(?P<type>[a-z]\w{{1,20}})(?= |$)|(?P<touched_type>{_TYPES}))"
    r"(?: (?P<reduction>sum|prod|max|min|avg|mulsum|none|band|bor|bxor))?"
)
_FIGURE = re.compile(rf"-1|N/A|-?nan|inf|{DECIMAL}(?:e[+-][0-9]{{2,3}})?")
_TOUCHED_FIGURE = re.compile(rf"-1|N/A|[0-9](?:\.[0-9]{{1,5}})?e[+-][0-9]{{2}}|0|{INTEGER}")
_CONTINUATION = re.compile(rf"{START}(?<![0-9]:)(?:(?:{_FIGURE.pattern}) ){{3}}(?:[0-9]|N/A)")
_REMARK = re.compile(
    r"(?P<version>nccl-tests version )"
    rf"|mixcomm bench of (?P<library>{LIBRARY_LABEL})"
    r"|Collective test starting: (?P<program>\S{1,80})"
    r"|(?P<settings>nThread (?P<threads>[0-9]{1,5}) nGpus (?P<gpus>[0-9]{1,5}) )"
    r"|(?P<blocking>Blocking Enabled)"
    r"|(?P<devices>Using devices)"
    r"|(?P<device>Rank (?P<rank>[0-9]{1,7}) (?:Group (?P<group>[0-9]{1,9}) )?"
    r"(?:Pid (?P<pid>[0-9]{1,9}) )?on (?P<host>.{1,200}?) device [0-9]{1,4} "
    r"\[(?P<bus>[^\]]{0,40})\] ?(?P<name>.{0,100}))"
    r"|(?P<heading>(?:size count|bytes N) type [^0-9]{0,40}time algbw busbw .{1,200})"
    r"|Out of bounds values ?: (?P<footer>[0-9]{1,9})"
)
_PLACEMENTS = re.compile(r"\b(out-of|in)-place\b.{0,60}$")
_OPENINGS = ("version", "library", "program", "settings")
_LEAST_ALGBW = 0.5  # With two decimals, that is exact to 1%.
_DEVIATION = re.compile(r"[0-9]e[+-][0-9]{2,3}")


@dataclass
class _Partial:
    line: Line
    tag: str
    call: Row
    figures: list[str]


@dataclass
class _NcclDraft(Draft):
    program: str | None = None
    library: LibraryId | None = None
    per_process: int = 1
    devices: list[LoggedDevice] = field(default_factory=list)
    device_type: str | None = None
    heading: list[str] = field(default_factory=list)
    first_in_place: bool | None = None  # Which placement the title over the heading starts with.
    partial: _Partial | None = None
    deviations: list[tuple[Row, str]] = field(default_factory=list)
    unfinished_before: int = 0  # Jobs that began earlier, and whose rows may still come.

    @property
    def open_jobs(self) -> int:
        return max(self.seen["settings"], 1) + self.unfinished_before - self.seen["footer"]


class NcclTestsReader(LogReader[_NcclDraft]):
    def __init__(self, op: str | None) -> None:
        super().__init__()
        self._op = op
        self._first_in_place: bool | None = None
        self._hosts: set[str] = set()

    def _new(self, tag: str, line: Line) -> _NcclDraft:
        draft = _NcclDraft(BenchmarkRun("nccl-tests"), tag, line.number)
        if (before := self._tagged.get(tag)) and before.seen["settings"]:
            draft.unfinished_before = max(before.open_jobs, 0)
        return draft

    def feed(self, line: Line) -> bool:
        if (head := _HEAD.search(line.text)) and self._head(line, head):
            return True
        if remark := _REMARK.search(line.text):
            self._remark(line, remark)
            return True
        if title := _PLACEMENTS.search(line.text):  # It counts only if a heading follows.
            self._first_in_place = title[1] == "in"
        return bool(self.drafts) and self._continuation(line)

    def _remark(self, line: Line, found: re.Match[str]) -> None:
        kind, tag = found.lastgroup or "", line.tag(found.start())
        if self.drafts:
            _take_lone_placement(self._current(tag, line))
        if kind in _OPENINGS:
            draft = self._opening(kind, tag, line)
        else:
            draft = self._current(tag, line)
            awaited = draft.seen[kind] < draft.seen["settings"]
            if kind in ("devices", "heading") and draft.run.rows and not awaited:
                draft = self._begin(tag, line)
            draft.seen[kind] += 1
        if kind == "library":
            draft.library = library_of(found)
        elif kind == "program":
            draft.program = plain(found[kind].rpartition("/")[2])
        elif kind == "settings":
            draft.per_process = max(int(found["threads"]) * int(found["gpus"]), 1)
        elif kind == "device":
            self._device(draft, found)
        elif kind == "heading":
            draft.heading, draft.first_in_place = found[kind].split(), self._first_in_place
        elif kind == "footer":
            draft.run.failed_checks = (draft.run.failed_checks or 0) + int(found[kind])

    def _device(self, draft: _NcclDraft, found: re.Match[str]) -> None:
        rank, group, pid = (int(found[name] or 0) for name in ("rank", "group", "pid"))
        if rank == 0:  # Any list before this one is another job's.
            draft.devices.clear()
        self._hosts.add(found["host"])
        name = plain(found["name"]) or None
        draft.devices.append(LoggedDevice(rank, group, pid or None, plain(found["host"]), name))
        draft.device_type = plain(found["bus"])

    def _head(self, line: Line, head: re.Match[str]) -> bool:
        dtype, rest = head["type"] or head["touched_type"], line.text[head.end() :]
        words = rest.split() if rest.startswith(" ") else []
        figures = _leading_figures(words)
        if dtype not in DTYPE_NAMES and len(figures) < 8:
            return False
        tag = line.tag(head.start())
        draft = self._current(tag, line)
        if draft.open_jobs <= 0:
            draft = self._begin(tag, line)
        _abandon(draft)
        call = nccl_rows.call(int(head["size"]), dtype, head["reduction"], None)
        draft.partial = _Partial(line, tag, call, [])
        self._extend(draft, draft.partial, words)
        return True

    def _continuation(self, line: Line) -> bool:
        """Take the figures of a row that was broken off, from behind whatever tag they have."""
        if not (found := _CONTINUATION.search(line.text)):
            return False
        words = line.text[found.start() :].split()
        draft = self._current(line.tag(found.start()), line)
        if draft.partial is None:
            return False
        numbered = len(_leading_figures(words)) % 4 == 1  # The tag is a line number.
        self._extend(draft, draft.partial, words[numbered:])
        return True

    def _extend(self, draft: _NcclDraft, partial: _Partial, words: list[str]) -> None:
        figures, heading = partial.figures, draft.heading
        new = _leading_figures(words)
        figures += new
        # A piece ends with a root or a check, and other output may touch that.
        ends_piece = {int("root" in heading)} if heading else {0, 1}
        if len(new) < len(words) and (len(figures) + 1) % 4 in ends_piece:
            figures += filter(None, [self._untouch(words[len(new)])])
        has_root, width = _layout(draft, figures)
        if len(figures) >= has_root + 2 * width:
            draft.seen["both placements"] += 1
            _take(draft, partial, (False, True))

    def _untouch(self, word: str) -> str | None:
        """The figure at the start of a word such as "-1node7:52:52". Host names may be digits."""
        name = word.partition(":")[0]
        for cut in range(min(len(name), 12)):
            if name[cut:] in self._hosts and (cut == 0 or _FIGURE.fullmatch(name[:cut])):
                return name[:cut] or None
        found = _TOUCHED_FIGURE.match(word)
        return found[0] if found and word[found.end() : found.end() + 1] not in ".," else None

    def finish(self) -> None:
        for draft in self.drafts:
            _finish(draft, self._op)


def _leading_figures(words: list[str]) -> list[str]:
    end = next((at for at, word in enumerate(words) if not _FIGURE.fullmatch(word)), len(words))
    return words[:end]


def _layout(draft: _NcclDraft, figures: list[str]) -> tuple[bool, int]:
    """Whether a root comes first, and how many figures a placement has."""
    if heading := draft.heading:
        return "root" in heading, 8 if "i_p99" in heading else 4
    return len(figures) % 4 == 1, 8 if len(figures) >= 16 else 4


def _take(draft: _NcclDraft, partial: _Partial, placements: Sequence[bool | None]) -> None:
    draft.partial, figures = None, partial.figures
    has_root, width = _layout(draft, figures)
    try:
        if len(figures) != has_root + len(placements) * width:
            raise ValueError("too many figures")
        if has_root and (root := int(figures.pop(0))) >= 0:
            partial.call.root = root
        rows = [
            _placement(draft, replace(partial.call, in_place=in_place), figures[at : at + width])
            for in_place, at in zip(placements, (0, width), strict=False)
        ]
    except ValueError:
        draft.run.unread_lines.append(partial.line.number)
    else:
        draft.add(partial.line, partial.tag, *(_measured(rows) if draft.library else rows))


def _take_lone_placement(draft: _NcclDraft) -> None:
    """A row that ends after one placement is whole, unless others in its table have two."""
    partial = draft.partial
    if partial and not draft.seen["both placements"]:
        has_root, width = _layout(draft, partial.figures)
        if len(partial.figures) == has_root + width:
            _take(draft, partial, [draft.first_in_place])


def _abandon(draft: _NcclDraft) -> None:
    _take_lone_placement(draft)
    if draft.partial:
        draft.run.unread_lines.append(draft.partial.line.number)
        draft.partial = None


def _placement(draft: _NcclDraft, row: Row, figures: list[str]) -> Row:
    time, row.algbw_GBps, row.busbw_GBps, check, *spread = map(_number, figures)
    heading = draft.heading
    # Until 2019 times were in milliseconds, and only then did they have three decimals.
    if time and ("res" in heading if heading else figures[0][-4:-3] == "."):
        time = round(time * 1e3, 6)
    row.time_us = known_times(**dict(zip(("min", "max", "p99"), spread, strict=False)))
    if "cputime" in heading:
        nccl_rows.time_from_algbw(draft.run, row, time, _LEAST_ALGBW)
    else:
        row.time_us |= known_times(mean=time)
    if figures[3] == "N/A":
        return row
    # A large count has an exponent too, but never one below 6.
    is_count = "#wrong" in heading if heading else not re.search(r"e-|e\+0[0-5]", figures[3])
    if check is None:
        row.wrong = 1
    elif figures[3] == "0" or (is_count and not draft.deviations):
        row.wrong = int(check)
    elif _DEVIATION.fullmatch(figures[3]):
        draft.deviations.append((row, figures[3]))
    else:
        raise ValueError("a deviation that was cut short, as 2 from 2e-07")
    return row


def _number(figure: str) -> float | None:
    if figure == "-1":
        raise ValueError("a root among the measurements")
    return float(figure) if figure != "N/A" and float(figure) < LARGEST else None


def _measured(rows: list[Row]) -> list[Row]:
    """Our own benchmark repeats one placement's figures, unchecked, for one that it lacks."""
    checked = [row for row in rows if row.wrong is not None]
    return checked if checked and rows[0].time_us == rows[-1].time_us else rows


def _finish(draft: _NcclDraft, op: str | None) -> None:
    _abandon(draft)
    run, seen = draft.run, draft.seen
    blocking = bool(seen["blocking"])
    nccl_rows.complete(run, draft.program, draft.devices, draft.per_process, blocking=blocking)
    run.complete = True if seen["footer"] else False if seen["settings"] else None
    run.jobs = max(seen["footer"], seen["settings"] if draft.repeats_rows() else 1, 1)
    draft.one_process = len({(device.host, device.pid) for device in draft.devices}) == 1
    if run.rows and not draft.library:
        nccl_checks.judge(run, draft.deviations, op)
    if draft.library:
        run.tool, run.test, draft.one_process = "mixcomm bench", None, False
        for row in run.rows:
            row.library, row.device = draft.library, draft.device_type
