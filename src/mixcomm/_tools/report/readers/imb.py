"""Reads the output of the Intel MPI Benchmarks. Each table is a run."""

import re
from dataclasses import dataclass, replace

from mixcomm._tools.report.model import BenchmarkRun, Row
from mixcomm._tools.report.normalize import MPI_DTYPES, find_op
from mixcomm._tools.report.readers.fields import known_times
from mixcomm._tools.report.readers.lines import INTEGER, START, Line
from mixcomm._tools.report.readers.numbers import NumberTable, NumberTableReader

_COLUMN = r"t(?:_\w{1,5})?\[usec\]|overlap\[%\]|Mbytes/sec|Msg/sec|defects"
_REMARK = re.compile(
    r"Intel ?\(R\) MPI Benchmark(?:s| Suite) V?(?P<version>[0-9]{1,4})"
    r"|MPI_Datatype for reductions ?: MPI_(?P<dtype>\w{1,20})"
    r"|(?P<title>Benchmarking (?P<name>[A-Z][\w-]{1,40}))$"
    r"|(?:\bprocesses = |groups of )(?P<ranks>[1-9][0-9]{0,6})(?:$|;| processes each)"
    rf"|(?P<heading>(?:Group )?(?:#?bytes )?#?repetitions(?: (?:{_COLUMN})){{1,8}})"
    rf"|(?P<gave_up>{START}(?P<size>{INTEGER}) (?P<why>time-out|out-of-mem|int-overflow))"
)
_WHOLE_NUMBERS = dict.fromkeys(("group", "bytes", "repetitions", "Msg/sec"), INTEGER)
_TIMES = {
    "t[usec]": "mean",
    "t_avg[usec]": "mean",
    "t_pure[usec]": "mean",
    "t_min[usec]": "fastest_rank",
    "t_max[usec]": "slowest_rank",
}
_POINT_TO_POINT = {
    **dict.fromkeys(("PingPong", "Uniband", "Sendrecv"), "pt2pt"),
    **dict.fromkeys(("PingPing", "Biband", "Exchange"), "exchange"),
}
_MOST_DEFECTS = 0.01  # IMB's own limit. The column is a relative error, and not a count.
_PARTS_SINCE = 2019  # Until then Reduce_scatter listed the whole message, and not a rank's part.


@dataclass
class _ImbDraft(NumberTable):
    sizes_in_message: int | None = None  # Where that is not the tool's rule for the operation.


class ImbReader(NumberTableReader[_ImbDraft]):
    def __init__(self) -> None:
        super().__init__()
        self._version: int | None = None
        self._reduced_dtype: str | None = None

    def _new(self, tag: str, line: Line) -> _ImbDraft:
        return _ImbDraft(BenchmarkRun("IMB"), tag, line.number, call=Row(dist="IMB", backend="mpi"))

    def feed(self, line: Line) -> bool:
        if not (found := _REMARK.search(line.text)):
            return bool(self.drafts) and self._row(line)
        kind, tag = found.lastgroup, line.tag(found.start())
        if kind == "version":
            self._version = int(found[kind])
        elif kind == "dtype":
            self._reduced_dtype = MPI_DTYPES.get(found[kind], f"MPI_{found[kind]}")
        elif kind == "title":
            self._title(self._opening(kind, tag, line), found["name"])
        elif kind == "heading":
            self._heading(found[kind], tag, line)
        elif not self.drafts:
            return False
        elif kind == "ranks":
            self._current(tag, line).call.ranks = int(found[kind])
        elif kind == "gave_up":
            note = f"IMB did not measure {found['size']} bytes: {found['why']}."
            self._current(tag, line).run.notes.append(note)
        return True

    def finish(self) -> None:
        # Other programs print "Benchmarking", too.
        self.drafts = [table for table in self.drafts if table.seen["heading"]]
        super().finish()

    def _title(self, table: _ImbDraft, title: str) -> None:
        name = re.sub("^Multi-|_pure$|(?:Any|Specific)Source$", "", title)
        async_op = name.startswith("I")  # As in Iallreduce.
        op = _POINT_TO_POINT.get(name) or find_op(name.removeprefix("I"))
        table.call = replace(table.call, op=op, async_op=async_op, dtype=None, reduction=None)
        table.run.test, table.foreign, table.run.notes = title, False, []
        if op is None:
            table.set_foreign(f"IMB's {title}")
        elif "reduce" in op:
            table.call.dtype, table.call.reduction = self._reduced_dtype, "sum"
        lists_whole = op == "reduce_scatter" and (self._version or _PARTS_SINCE) < _PARTS_SINCE
        # Exchange sends a message to each of two neighbours.
        table.sizes_in_message = 2 if name == "Exchange" else 1 if lists_whole else None

    def _heading(self, heading: str, tag: str, line: Line) -> None:
        table = self._current(tag, line)
        if table.run.rows and table.seen["heading"] >= table.seen["title"]:
            table = self._begin(tag, line)
        table.seen["heading"] += 1
        columns = heading.replace("#", "").replace("Group", "group").split()
        table.set_columns(columns, _WHOLE_NUMBERS, tag)

    def _measurement(self, table: _ImbDraft, cells: dict[str, str]) -> Row:
        size, call = int(cells.get("bytes", 0)), table.call
        times = {_TIMES[name]: float(value) for name, value in cells.items() if name in _TIMES}
        if not times and call.ranks and (rate := int(cells.get("Msg/sec", 0))):
            # Uniband and Biband give only the sum over all pairs and directions.
            flows = call.ranks // 2 * (2 if call.op == "exchange" else 1)
            times["mean"] = times["back_to_back"] = flows * 1e6 / rate
        return replace(
            call,
            bytes=table.sizes_in_message and size * table.sizes_in_message,
            listed_bytes=size,
            time_us=known_times(**times),
            samples=int(cells["repetitions"]),
            wrong=int(float(cells["defects"]) > _MOST_DEFECTS) if "defects" in cells else None,
        )
