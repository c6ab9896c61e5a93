"""`mixcomm report` as a user runs it: what it prints, writes and refuses."""

import csv
import gzip
import json
import os
import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest

from mixcomm._tools.report import export
from mixcomm._tools.report.readers import MAX_BYTES, read_files
from tests.report.logs import BENCH_JSON, SAMPLES, nccl_log, sample

NEW, DOCTOR = SAMPLES / "nccl-2025.log", SAMPLES / "doctor.json"
EVERY_SAMPLE = [*sorted(SAMPLES.glob("*.log")), SAMPLES / "nccl.json", DOCTOR, BENCH_JSON]


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)
    return name


def squeezed(text):
    return [" ".join(line.split()) for line in text.splitlines()]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data + "\n"

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


def test_runs_side_by_side(report):
    before = write("a/run.log", nccl_log([100, 200], first=1 << 20))
    after = write("b/run.log", nccl_log([50], first=1 << 21))
    assert squeezed(report(before, after))[3:] == [
        "all_reduce (float32, sum, 4 ranks, out of place)",
        "Time back to back in µs, and bandwidth in GB/s at that time. "
        "A ratio above 1 is slower than a/run.log.",
        "a/run.log b/run.log",
        "size time busbw time busbw ratio",
        "1 MiB 100.0 15.73",
        "2 MiB 200.0 15.73 50.00 62.91 0.25x",
    ]


def test_our_time_is_taken_as_the_other_tool_took_its_own(report):
    lines = squeezed(report(NEW, BENCH_JSON))
    assert "1 MiB 61.50 25.58 50.00 20.97 0.81x 1250 WRONG 20.33x" in lines


def test_no_figure_has_an_exponent_or_a_row_of_zeros(report):
    times = "1 10141.00\n2 90000000.00\n1000000000 3.29\n2000000000 99.00\n"
    printed = report(write("log", f"# OSU MPI Latency Test\n# Size Latency (us)\n{times}"))
    assert "<0.0001" in printed
    assert "303,951 GB/s" in printed
    assert not re.search(r"[0-9]e[+-][0-9]|0\.0{5}", printed)


def test_json_is_our_result_format_and_reads_back_whole(report):
    printed = report(*EVERY_SAMPLE, "--json", "one.json")
    assert report("one.json", "--json", "two.json") == printed
    document = json.loads(Path("one.json").read_text())
    assert json.loads(Path("two.json").read_text()) == document
    assert (document["format"], document["version"]) == ("mixcomm-bench", 1)
    ours = json.loads(BENCH_JSON.read_text())["results"][0]
    assert all(result.keys() >= ours.keys() for result in document["results"])
    plainest = next(result for result in document["results"] if result["dist"] == "ds_bench")
    assert plainest["time_us"].keys() == ours["time_us"].keys()
    assert plainest["time_us"]["p99"] is None


def test_version_1_is_written_as_it_always_was(report):
    log = write("osu.log", sample("osu.log").partition("65536")[0])
    report(log, "--json", "new.json")
    assert Path("new.json").read_text() == sample("report-v1.json")


@pytest.mark.parametrize("flag", ["--json", "--csv"])
def test_what_a_saved_report_lacks_can_be_given_later(report, flag):
    logs = [SAMPLES / "osu.log", SAMPLES / "nccl-2019.log"]
    report(*logs, flag, "saved")
    later, at_once = (read_files(each, "all_reduce", 4).runs for each in ([Path("saved")], logs))
    assert [run.rows for run in later] == [run.rows for run in at_once]


def test_the_page_has_curves_spread_a_heat_map_and_findings_and_loads_nothing(report):
    report(SAMPLES / "nccl.json", DOCTOR, "--html", "page.html")
    page = Page("page.html")
    for words in ("Latency", "Bus bandwidth", "Spread", "slow-link", "rank 4 to rank 0: 0.12 GB/s"):
        assert words in page.text
    assert len(page.all("polyline")) == 6
    heights = [float(point.split(",")[1]) for point in page.all("polyline")[0]["points"].split()]
    assert heights == sorted(set(heights), reverse=True)
    shades = [float(cell["fill-opacity"]) for cell in page.all("rect") if "fill-opacity" in cell]
    assert (len(shades), max(shades)) == (2 * 30, 1)
    assert not [
        tag for tag, attributes in page.tags if tag in ("script", "link") or "src" in attributes
    ]
    assert all(link["href"].startswith("#") for link in page.all("a"))


def test_the_doctors_findings_are_shown(report):
    lines = squeezed(report(DOCTOR))
    assert "0 - 4 96.00 0.12" in lines
    assert "ranks 4, 5; host node3; bandwidth GBps 0.12; others GBps 1.15" in lines
    healthy = write("well.json", '{"format": "mixcomm-doctor", "version": 1, "findings": []}')
    assert "No findings." in report(healthy, "--html", "page.html")


def test_text_from_a_log_stays_text(report, monkeypatch):
    hostile = '=1+1"><script>x</script>[red]\x1b]0;title\x1b[2J\x9b\u202e\ud800'
    results = json.loads(BENCH_JSON.read_text())
    results["results"][0] |= dict.fromkeys(("op", "dist", "backend", "dtype", "device"), hostile)
    results["meta"]["notes"] = [hostile]
    doctor = json.loads(DOCTOR.read_text())
    doctor["findings"][0] = {"kind": hostile, "evidence": {hostile: hostile}, "advice": hostile}
    log = sample("nccl-2025.log").replace("Example GPU", hostile[:-1])
    files = [write("@r.json", json.dumps(results)), write("d", json.dumps(doctor))]
    files.append(write("<img src=x>\x1b[2J.log", log))
    monkeypatch.setenv("FORCE_COLOR", "1")
    printed = report(*files, "--html", "page.html", "--csv", "rows.csv")
    assert "<script>x</script>[red]" in printed
    assert not any(each in printed for each in ("\x1b]", "\x1b[2J", "\x9b", "\u202e"))
    page = Page("page.html")
    assert "<script>x</script>" in page.text
    assert page.all("script") == page.all("img") == []
    cells = [cell for row in csv.reader(Path("rows.csv").read_text().splitlines()) for cell in row]
    assert "'@r.json" in cells
    assert not [cell for cell in cells if cell.startswith(tuple("=+-@"))]


def test_the_environment_in_nccl_tests_json_goes_nowhere(report):
    printed = report(SAMPLES / "nccl.json", "--json", "j", "--csv", "c", "--html", "h")
    assert "not-for-reports" not in printed + "".join(Path(name).read_text() for name in "jch")


def test_the_baseline_sets_the_exit_status(report):
    slow = write(
        "slow.log", sample("nccl-2025.log").replace("412.50", "825").replace("410.00", "820")
    )
    assert "Nothing is slower" in report(NEW, "--baseline", NEW, "--baseline", NEW)
    assert "Slower at 16 MiB" in report(slow, "--baseline", NEW, "--json", "out.json", status=3)
    assert json.loads(Path("out.json").read_text())["findings"][0]["kind"] == "regression"
    report(slow, "--baseline", NEW, "--tolerance", "150%")
    assert "wrong-results" in report(BENCH_JSON, "--baseline", BENCH_JSON, status=3)
    assert "shares no measurement" in report(NEW, "--baseline", DOCTOR, status=1)
    assert "needs --baseline" in report(NEW, "--tolerance", "5", status=1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no results; expected the output of nccl-tests (text or JSON), ds_bench"),
        (bytes(range(256)), "no results; expected"),
        (sample("nccl-2025.log").partition("   1024  ")[0].encode(), "at line 1 has no rows"),
        (b"This test requires at least two processes\n" * 4, "4 OSU processes each ran alone"),
        (gzip.compress(b"log"), "compressed"),
        (b'{"a": 1}', "no results in this JSON"),
        (sample("nccl.json")[:900].encode(), "damaged or cut short"),
        (b'{"a":' * 100_000, "nested too deeply"),
        (b'{"format": "mixcomm-bench", "version": 3}', "version 3 of mixcomm-bench"),
        (b'{"format": "mixcomm-doctor", "version": 2}', "use a newer mixcomm"),
        (b'{"format": "mixcomm-tuning", "version": 1}', "should be mixcomm-bench or"),
        (b'{"format": "mixcomm-bench", "version": 1, "results": []}', "no results"),
        (BENCH_JSON.read_bytes().replace(b"4096", b"-1"), "results[2].bytes should be a number"),
        (b"op,dist,bytes,mean_us\na,b,c\n", "line 2 has other columns"),
        (b"op,dist,bytes,mean_us\nTotal,,8,9\n", "line 2: dist should be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_named_with_the_cause_and_nothing_is_written(report, content, message):
    Path("bad").write_bytes(content)
    printed = report(NEW, "bad", "--json", "out.json", status=1)
    assert printed.startswith("mixcomm report: bad: ")
    assert message in printed
    assert os.listdir() == ["bad"]


def test_missing_and_oversized_files(report):
    assert "cannot read absent: No such file" in report("absent", status=1)
    os.truncate(write("huge", ""), MAX_BYTES + 1)
    assert "limit of 64 MiB" in report("huge", status=1)


def test_no_input_and_no_other_output_is_overwritten(report):
    log = write("run.log", sample("nccl-2025.log"))
    Path("link").symlink_to(log)
    assert "one of the inputs" in report(log, "--html", "link", status=1)
    assert "one of the inputs" in report(NEW, "--baseline", log, "--json", log, status=1)
    assert "two outputs" in report(log, "--json", "out", "--csv", "./out", status=1)
    assert "no directory" in report(log, "--csv", "absent/out", status=1)
    assert Path(log).read_text() == sample("nccl-2025.log")


def test_a_failed_write_leaves_the_old_file(report, monkeypatch):
    def fill_the_disk(_, file):
        file.write("half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(export, "write_json", fill_the_disk)
    assert "cannot write old: No space" in report(NEW, "--json", write("old", "kept"), status=1)
    assert (os.listdir(), Path("old").read_text()) == (["old"], "kept")


def test_a_redirected_input_is_not_overwritten(tmp_path):
    (log := tmp_path / "log").write_text(sample("osu.log"))
    with log.open() as file:
        command = [sys.executable, "-m", "mixcomm", "report", "-", "--json", log]
        done = subprocess.run(command, stdin=file, capture_output=True, text=True, timeout=60)
    assert "one of the inputs" in done.stderr
    assert log.read_text() == sample("osu.log")


def test_from_a_pipe_to_an_ascii_terminal():
    done = subprocess.run(
        [sys.executable, "-m", "mixcomm", "report", "-", "--op", "AllReduce"],
        input=sample("nccl-2019.log"),
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "all_reduce (stdin, float32, sum, 4 ranks)" in done.stdout
