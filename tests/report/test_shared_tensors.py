"""Results on tensors from `comm.empty` are never taken for ordinary ones."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from mixcomm._tools.bench.formats.ds_bench import DsBenchPrinter
from mixcomm._tools.bench.formats.nccl_tests import NcclTestsPrinter
from mixcomm._tools.bench.formats.table import TablePrinter
from mixcomm._tools.bench.results import write_csv
from tests.bench.test_formats import OURS, printed
from tests.report.logs import BENCH_JSON, rows

BOTH = BENCH_JSON.with_name("results-v2.json")
RESULTS = [OURS, replace(OURS, shared_tensors=True)]


def kinds(text):
    return [row.shared_tensors for row in rows(text)]


def only(shared):
    document = json.loads(BOTH.read_text())
    document["results"] = [document["results"][shared]]
    path = Path(f"{shared}.json")
    path.write_text(json.dumps(document))
    return path


@pytest.mark.parametrize("printer", [TablePrinter, DsBenchPrinter, NcclTestsPrinter])
def test_the_label_reads_back_from_every_layout(printer):
    assert kinds("\n".join(printed(printer, [RESULTS]))) == [False, True]


def test_the_label_reads_back_from_files(tmp_path):
    write_csv(tmp_path / "results.csv", RESULTS)
    assert kinds((tmp_path / "results.csv").read_text()) == kinds(BOTH.read_text()) == [False, True]
    assert not any(kinds(BENCH_JSON.read_text()))


def test_the_report_shows_and_keeps_the_label(report):
    assert "mixcomm/auto@shared" in report(BOTH, "--json", "a.json", "--csv", "a.csv")
    assert json.loads(Path("a.json").read_text())["version"] == 2
    assert kinds(Path("a.json").read_text()) == kinds(Path("a.csv").read_text()) == [False, True]
    assert "mixcomm/auto@shared" in report(only(shared=True), "--html", "a.html")
    assert "mixcomm/auto@shared" in Path("a.html").read_text()


@pytest.mark.parametrize("shared", [False, True])
def test_one_kind_is_no_baseline_for_the_other(report, shared):
    assert "kind of tensor" in report(only(shared), "--baseline", only(not shared), status=1)
    assert "1 measurement compared, 1 only here" in report(BOTH, "--baseline", only(shared))
