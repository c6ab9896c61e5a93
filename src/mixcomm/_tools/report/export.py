"""The report as files: the JSON of `mixcomm bench` with a few more keys, and its CSV."""

import csv
import json
from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, TextIO

from mixcomm._files import check_writable
from mixcomm._tools.bench.results import FORMAT, FileVersion, Times
from mixcomm._tools.report.model import TIMES, BenchmarkRun, Report, Row

_ROW_KEYS = [field.name for field in fields(Row)]
_RUN_KEYS = [field.name for field in fields(BenchmarkRun) if field.name != "rows"]
_ALWAYS_PRESENT = dict.fromkeys(field.name for field in fields(Times))


def check_outputs(outputs: Sequence[Path], inputs: Sequence[Path]) -> None:
    """Refuse, before any work is done, what could not be written or would destroy something."""
    for at, output in enumerate(outputs):
        check_writable(output)
        if any(_same_file(output, each) for each in inputs):
            raise ValueError(f"will not write {output}: it is one of the inputs")
        if any(_same_file(output, each) for each in outputs[:at]):
            raise ValueError(f"{output} is named for two outputs")


def _same_file(one: Path, other: Path) -> bool:
    if one.exists() and other.exists():
        return one.samefile(other)
    return one.resolve() == other.resolve()


def write_json(report: Report, file: TextIO) -> None:
    version = _version(report)
    document = {
        "format": FORMAT,
        "version": version.number,
        "meta": {"runs": [{key: getattr(run, key) for key in _RUN_KEYS} for run in report.runs]},
        "results": [
            version.kept(_values(row)) | {"time_us": _ALWAYS_PRESENT | row.time_us, "run": index}
            for index, run in enumerate(report.runs)
            for row in run.rows
        ],
        "findings": report.findings,
        "links": report.links,
    }
    json.dump(document, file, indent=1, default=asdict)
    file.write("\n")


def write_csv(report: Report, file: TextIO) -> None:
    columns = [*_ROW_KEYS, "run", "tool", "test"]
    for key in _version(report).lacks:
        columns.remove(key)
    at = columns.index("time_us")
    columns[at : at + 1] = [f"{name}_us" for name in TIMES]
    writer = csv.DictWriter(file, columns, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    for run in report.runs:
        for row in run.rows:
            cells = _values(row) | {"run": run.name, "tool": run.tool, "test": run.test}
            cells |= {f"{name}_us": time for name, time in row.time_us.items()}
            writer.writerow({name: _escape_formula(value) for name, value in cells.items()})


def _version(report: Report) -> FileVersion:
    return FileVersion.oldest_for(row for run in report.runs for row in run.rows)


def _values(row: Row) -> dict[str, Any]:
    return {key: getattr(row, key) for key in _ROW_KEYS}


def _escape_formula(value: object) -> object:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@'")) else value
