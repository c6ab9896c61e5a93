"""Reads the CSV of `mixcomm bench` and `mixcomm report`, also as a spreadsheet saves it again."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice

from mixcomm._tools.report.model import TIMES, BenchmarkRun, Row
from mixcomm._tools.report.readers.fields import Fields
from mixcomm._tools.report.readers.own_files import read_row

_REQUIRED = {"op", "dist", "bytes", "mean_us"}
_COUNTS = [key for key, kind in Row.__annotations__.items() if kind == int | None]
_DECIMALS = [key for key, kind in Row.__annotations__.items() if kind == float | None]
_TIMES = [f"{name}_us" for name in TIMES]
_THOUSANDS = re.compile(r"[0-9]{1,3}[.,][0-9]{3}")

_Cells = dict[str, str]


def read(text: str) -> list[BenchmarkRun] | None:
    """None if it is not our CSV."""
    if not (heading := _find_heading(text)):
        return None
    runs: dict[tuple[str, str], BenchmarkRun] = {}
    marks: set[str] = set()
    for where, cells in _records(text, *heading):
        values: dict[str, object] = {**cells, **_numbers(cells, marks, where)}
        values["time_us"] = {name: values.get(f"{name}_us") for name in TIMES}
        fields = Fields(values, f"{where}: ")
        if "dist" not in fields:  # Such as a row of totals.
            raise fields.refuse("dist", "a library's name")
        name, tool = fields.text("run") or "", fields.text("tool") or "mixcomm bench"
        run = BenchmarkRun(tool, name, test=fields.text("test"))
        runs.setdefault((name.lower(), tool.lower()), run).rows.append(read_row(fields))
    if not runs:
        raise ValueError("no results; expected rows under the CSV heading")
    return list(runs.values())


def _find_heading(text: str) -> tuple[int, str, list[str]] | None:
    """The number of its line, its delimiter and its columns."""
    for number, line in enumerate(io.StringIO(text[:4096], newline=None), 1):
        try:
            delimiter = csv.Sniffer().sniff(line, ",;\t|").delimiter
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        except csv.Error:
            continue
        columns = ["_".join(name.lower().split()).replace("_gbps", "_GBps") for name in names]
        if not (missing := _REQUIRED.difference(columns)):
            return number, delimiter, columns
        if len(missing) == 1 and "dist" in columns:
            raise ValueError(f"the CSV heading in line {number} lacks the column {missing.pop()}")
    return None


def _records(
    text: str, skipped: int, delimiter: str, columns: list[str]
) -> Iterator[tuple[str, _Cells]]:
    """Each row's place, and its cells that are not empty."""
    lines = islice(io.StringIO(text, newline=None), skipped, None)
    table = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in table:
            where = f"line {skipped + table.line_num}"
            if not "".join(cells).strip(" `\t"):
                continue
            if len(cells) != len(columns):
                raise ValueError(f"{where} has other columns than the heading")
            texts = (cell.strip().removeprefix("'") for cell in cells)
            yield where, {key: text for key, text in zip(columns, texts, strict=True) if text}
    except csv.Error as error:
        raise ValueError(f"line {skipped + table.line_num} is not CSV: {error}") from None


def _numbers(cells: _Cells, marks: set[str], where: str) -> _Cells:
    """The numbers, with decimal points. `marks` gathers the file's points and commas.

    We never separate thousands, so one mark throughout is the decimal mark. Anything else is
    refused, since a wrong choice would put a value off by a factor of 1000.
    """
    numbers = {key: cells[key] for key in (*_COUNTS, *_TIMES, *_DECIMALS) if key in cells}
    for key, cell in numbers.items():
        marks.update(mark for mark in ".," if mark in cell)
        if len(marks) > 1 or (key in _COUNTS and _THOUSANDS.fullmatch(cell)):
            wanted = "a number with no thousands separator, and one decimal mark in all the file"
            raise Fields(cells, f"{where}: ").refuse(key, wanted)
    return {key: cell.replace(",", ".") for key, cell in numbers.items()}
