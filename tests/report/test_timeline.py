"""A trace becomes a timeline whose slices Perfetto can lay out."""

import json
import re
import shutil
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import pytest

from mixcomm._tracing.records import DONE, FAILED, UNFINISHED
from tests.support.scripts import run_script
from tests.support.traces import Job, record, write_rank

SAMPLE = Path(__file__).parents[1] / "tracing" / "trace-v1"


def write_calls(rank, calls, *notes, size=2):
    """Each call is (op, entered, ended, outcome)."""
    records = [record(op, start, end, outcome=outcome) for op, start, end, outcome in calls]
    write_rank(".", rank, size, records, *notes)


def slices(path):
    """Checks that no two on one track overlap, and that every track has a name."""
    events = json.loads(Path(path).read_text())["traceEvents"]
    tracks = defaultdict(list)
    for event in events:
        if event["ph"] in "XB":
            tracks[event["tid"]].append(event)
    assert tracks.keys() == {event["tid"] for event in events if event["name"] == "thread_name"}
    for track in tracks.values():
        for one, following in pairwise(track):
            assert one["pid"] == following["pid"]
            assert round(one["ts"] + one.get("dur", float("inf")), 3) <= following["ts"]
    return [event for event in events if event["ph"] in "XB"]


def test_a_real_run_with_overlapping_and_unfinished_calls(report, tmp_path):
    script = """
        import os, numpy as np, mixcomm
        comm, x = mixcomm.init(), np.ones(4, np.float32)
        backwards = comm.split(0, key=-comm.rank)
        backwards.broadcast(x, 0)
        if comm.rank == 0:
            works = [comm.recv(x.copy(), 1, tag=tag, async_op=True) for tag in range(4)]
        comm.all_reduce(x, op="max")
        for tag in range(3):
            comm.send(x, 0, tag=tag) if comm.rank else works[tag].wait()
        comm.barrier()
        if comm.rank == 0:
            os._exit(0)
        comm.recv(x, 0)
    """
    run_script(script, 2, env={"MIXCOMM_TRACE": str(tmp_path / "trace")})
    assert "Ranks with unfinished calls: 0." in report("trace")
    (merged,) = Path("trace").glob("*.perfetto.json")
    first = [event for event in slices(merged) if event["pid"] == 1]
    receives = [event for event in first if event["name"].startswith("recv")]
    assert [(each["name"], each["ph"], each["args"]["tag"]) for each in receives] == [
        *(("recv", "X", tag) for tag in range(3)),
        ("recv (unfinished)", "B", 3),
    ]
    assert len({each["tid"] for each in receives}) == 4
    details = {event["name"]: event["args"] for event in first}
    assert (details["broadcast"]["root"], details["broadcast"]["communicator"]) == (1, 1)
    assert {"bytes": 16, "reduction": "max"}.items() <= details["all_reduce"].items()


def test_clocks_are_aligned_and_tracks_are_reused(report):
    ahead = 7_000_000_000
    write_calls(0, [("barrier", 1000, 3500, DONE)])
    spans = [(2000, 3500, DONE), (3000, 5000, FAILED), (3500, 4000, DONE), (6000, 0, UNFINISHED)]
    calls = [("barrier", start + ahead, end + ahead, outcome) for start, end, outcome in spans]
    write_calls(1, calls, f"clock 0 {ahead + 1500} {-ahead} 400")
    assert "aligned to within 0.2 µs" in report(".", "--json", "merged.json")
    found = slices("merged.json")
    assert [(each["name"], each["ts"], each.get("dur")) for each in found] == [
        ("barrier", 0, 2.5),
        ("barrier", 1, 1.5),
        ("barrier (failed)", 2, 2),
        ("barrier", 2.5, 0.5),
        ("barrier (unfinished)", 5, None),
    ]
    assert len({each["tid"] for each in found}) == 3


def test_what_is_missing_is_said(report):
    write_calls(1, [("send", at, at + 1, DONE) for at in range(3)], size=3)
    printed = report("run.rank1.trace")
    assert "no file here: 0, 2." in printed
    assert "never compared with rank 0's: 1." in printed
    assert len(slices("run.perfetto.json")) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trace", "--csv", "rows.csv"], "--csv is for logs"),
        (["trace", "trace"], "name one trace"),
        (["."], "holds no RUN.rankN.trace files"),
        (["trace", "--json", f"trace/{min(SAMPLE.iterdir()).name}"], "one of the inputs"),
    ],
)
def test_refusals(report, arguments, message):
    shutil.copytree(SAMPLE, "trace")
    assert message in report(*arguments, status=1)


def test_a_run_is_drawn_on_one_page(report):
    job = Job(20)
    job.notes.append('site 0 0 {"id": 1, "file": "<b>.py", "line": 3, "wrapper": "ddp"}')
    job.compute([30 if rank == 11 else 10 for rank in range(20)])
    job.call("all_reduce", 1 << 22, 70, line=0, is_async=True)
    for own in job.records:
        own[-1]["site"] = 1
    job.wait()
    job.write(".", repeats=10)
    assert "Wrote run.html." in report(".", "--html", "run.html")

    page = Path("run.html").read_text()
    assert not list(Path().glob("*.json"))
    assert not re.search("<script|<link|src=|href=|url\\(", page)
    assert "with 10 steps of 100 ms." in page
    assert "70.0% exposed communication" in page
    assert page.count("<span>rank 11</span>") == 2
    assert page.count("<span>rank ") == 2 * 16
    assert re.findall(r"step (\d+): 100 ms", page) == ["5", "6", "7", "8"]
    assert "MIXCOMM_COMPRESS=int8" in page
    assert "at &lt;b&gt;.py:3" in page
