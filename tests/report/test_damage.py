"""Any file gives a whole report or a clear error. Fuzzing found the extreme figures."""

import io
import random
import re

import pytest
from rich.console import Console

from mixcomm._tools.report import export, page, terminal
from mixcomm._tools.report.findings import examine
from mixcomm._tools.report.readers import read_text
from tests.report.logs import SAMPLES, findings, rows, sample

ODD_VALUES = [
    "0",
    "-1",
    "N/A",
    "nan",
    "1e+999",
    "9" * 18,
    "0.000001",
    "null",
    "[]",
    '"x"',
    "",
    "\n",
]


def check_every_output(report):
    report.findings += examine(report.runs)
    shown, saved = io.StringIO(), io.StringIO()
    terminal.show(report, Console(file=shown, force_terminal=False))
    assert shown.getvalue().replace("\n", "").isprintable()
    page.write_page(report, io.StringIO())
    export.write_csv(report, io.StringIO())
    export.write_json(report, saved)
    assert rows(saved.getvalue()) == [row for run in report.runs for row in run.rows]


@pytest.mark.parametrize(
    ("size", "time"),
    [
        ("9" * 18, "5620.00"),  # No float holds this size.
        ("9" * 18, "0.000001"),  # Its bandwidth is beyond what a file may hold.
        ("0", "0.00"),
    ],
)
@pytest.mark.parametrize("test", ["Allreduce", "Allgather"])
def test_extreme_figures(test, size, time):
    log = f"# OSU MPI {test} Latency Test\n# Size Avg Latency(us)\n8 1.00\n{size} {time}\n"
    check_every_output(read_text(log, "log", ranks=64))


def test_a_row_without_a_time_does_not_vanish_silently():
    (finding,) = findings(sample("nccl.json").replace('"time": 61.75', '"time": "nan"'))
    assert finding.summary.startswith("No usable time at 1 MiB")


@pytest.mark.parametrize("name", sorted(path.name for path in SAMPLES.iterdir()))
def test_random_damage(name):
    generator, text, read = random.Random(name), sample(name), 0
    values = list(re.finditer(r'"[^"\n]*"(?=[,}\]])|[\d.]+', text))
    for value in generator.choices(values, k=12):
        damaged = text[: value.start()] + generator.choice(ODD_VALUES) + text[value.end() :]
        try:
            report = read_text(damaged, name)
        except ValueError as error:
            if not re.search("expected|should be|newer", str(error)):
                raise
        else:
            check_every_output(report)
            read += 1
    assert read


@pytest.mark.timeout(20)  # Quadratic time would take minutes.
@pytest.mark.parametrize("piece", ["1 ", "1", " ", "\x1b[", "[1;", "> ", "OSU MPI ", "{ ", "Size "])
def test_long_runs_of_what_a_pattern_starts_with(piece):
    with pytest.raises(ValueError, match="no results"):
        read_text(piece * 200_000, "log")
