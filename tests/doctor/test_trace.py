"""Causes planted in real jobs, and found in their traces."""

import sys
import textwrap
import time
from pathlib import Path

import pytest

from mixcomm._tools.doctor.findings import diagnose
from mixcomm._tools.doctor.trace_analysis import examine
from mixcomm._tracing.records import DONE, UNFINISHED
from mixcomm._tracing.trace import read_trace
from tests.doctor.running import read, run_on, started_on

EXAMPLE = Path(__file__).parents[2] / "examples" / "uneven_all_to_all.py"
PREAMBLE = "import os, time, numpy as np, mixcomm\ncomm = mixcomm.init()\nx = np.zeros(256, 'f')\n"


def job(source):
    return [sys.executable, "-c", PREAMBLE + textwrap.dedent(source)]


def trace_report(hosts, command, folder):
    run_on(hosts, command, folder, MIXCOMM_TRACE=str(folder / "traces"))
    return read(folder / "traces")


def test_a_rank_delayed_by_20_ms(hosts, tmp_path):
    source = """
        for _ in range(40):
            time.sleep(0.02 * (comm.rank == 1))
            comm.all_reduce(x)
    """
    finding = trace_report(hosts(3), job(source), tmp_path).only("straggler")

    assert finding["ranks"] == [1]
    assert finding["evidence"]["wait_us"] == pytest.approx(20_000, rel=0.5)


def test_a_rank_that_is_late_for_having_waited_is_not_blamed(tmp_path):
    source = """
        first, second = comm.split(comm.rank != 2 or None), comm.split(comm.rank != 0 or None)
        for _ in range(15):
            time.sleep(0.04 * (comm.rank == 0))
            for group in filter(None, (first, second)):
                group.all_reduce(x)
    """
    assert trace_report([None] * 3, job(source), tmp_path).only("straggler")["ranks"] == [0]


def test_a_rank_that_waited_for_a_message_is_not_blamed(tmp_path):
    source = """
        for _ in range(10):
            if comm.rank == 0:
                time.sleep(0.05)
                comm.send(x, 1)
            if comm.rank == 1:
                comm.recv(x, 0)
                time.sleep(0.005)
            comm.all_reduce(x)
    """
    report = trace_report([None] * 3, job(source), tmp_path)

    late = [each for each in report["findings"] if each["kind"] == "straggler"]
    assert all(each["evidence"]["wait_us"] < 40_000 for each in late if each["ranks"] == [1])
    assert "for rank 1 while it was in sends and receives" in report["meta"]["notes"][0]
    assert "look at rank 0" in report["meta"]["notes"][0]


def test_the_example_is_explained(tmp_path):
    report = trace_report([None] * 2, [sys.executable, EXAMPLE, "--steps", "40"], tmp_path)

    finding = report.only("straggler")
    assert (finding["ranks"], finding["evidence"]["pattern"]) == ([0, 1], "in turn")
    assert finding["evidence"]["op"] == "all_to_all"
    assert not {"stuck", "slow-link"} & set(report.kinds)


def test_small_calls_back_to_back(hosts, tmp_path):
    source = """
        for _ in range(10):
            for _ in range(100):
                comm.all_reduce(x)
            comm.barrier()
    """
    finding = trace_report(hosts(2), job(source), tmp_path).only("small-messages")

    assert finding["evidence"]["mean_bytes"] == 1024
    assert 500 < finding["evidence"]["calls"] <= 1000


def await_open_calls(traces, ranks, calls):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        time.sleep(0.05)
        if len([file for file in traces.glob("*") if file.stat().st_size > 4096]) == 3:
            own = [read_trace(traces).ranks[rank].calls for rank in ranks]
            own = [each[each["backend"] != 0] for each in own]
            if all(len(each) == calls and each["outcome"][-1] == UNFINISHED for each in own):
                return
    raise AssertionError("the job did not get stuck")


@pytest.mark.parametrize(
    ("call", "named"),
    [
        ("comm.broadcast(x, 1)", "(broadcast of 1 KiB with native)"),
        ("comm.recv(x, 1, tag=7)", "the send for rank"),
    ],
)
def test_a_stuck_job_that_was_killed(hosts, tmp_path, call, named):
    source = f"""
        comm.all_reduce(x)
        time.sleep(600 * (comm.rank == 1))
        {call}
    """
    traces = tmp_path / "traces"
    with started_on(hosts(3), job(source), tmp_path, MIXCOMM_TRACE=str(traces)):
        await_open_calls(traces, [0, 2], calls=2)
    stuck = [each for each in read(traces)["findings"] if each["kind"] == "stuck"]

    assert {tuple(finding["ranks"]) for finding in stuck} == {(1,)}
    assert named in stuck[0]["evidence"]["call"]
    assert "Rank 1 finished all_reduce of 1 KiB with native last" in stuck[0]["summary"]


def test_a_killed_rank(hosts, tmp_path):
    source = """
        comm.barrier()
        if comm.rank == 2:
            time.sleep(0.5)
            os.kill(os.getpid(), 9)
        comm.all_reduce(x)
    """
    traces = tmp_path / "traces"
    with started_on(hosts(3), job(source), tmp_path, MIXCOMM_TRACE=str(traces)) as ranks:
        assert all(rank.wait(60) for rank in ranks)
    finding = read(traces).only("stuck")

    assert finding["ranks"] == [2]
    assert "PeerLostError" in finding["evidence"]["error"]

    next(traces.glob("*.rank2.trace")).unlink()
    assert "there is no file of rank 2" in read(traces)["meta"]["notes"][0]


DIE = "os.kill(os.getpid(), 9)"


@pytest.mark.parametrize(
    ("programs", "blamed", "said"),
    [
        (("comm.barrier()", "busy()", f"when_in_a_call(0); {DIE}"), [2], "never entered"),
        (("comm.barrier()", "busy()", "when_in_a_call(0)"), [2], "never entered"),
        (("busy()", f"comm.recv(x, 0, async_op=True); {DIE}"), [1], "died or froze inside"),
        (("comm.recv(x, None)", f"when_in_a_call(0); {DIE}"), [1], "a send for rank 0's recv"),
        (("comm.all_reduce(x)", "comm.all_reduce(x[1:])", "comm.all_reduce(x)"), [1], "disagree"),
        (("busy()", DIE), None, "rank 1 died"),
    ],
    ids=["killed", "exited", "in a receive", "any sender", "mismatch", "between calls"],
)
def test_a_rank_that_was_only_busy_is_not_blamed(tmp_path, monkeypatch, programs, blamed, said):
    source = f"""
        from mixcomm._tracing.trace import read_trace

        def watch(seen):
            while not seen(read_trace(os.environ["MIXCOMM_TRACE"]).ranks):
                time.sleep(0.01)

        def when_in_a_call(rank):
            watch(lambda ranks: (ranks[rank].calls["outcome"] == {UNFINISHED}).any())

        def busy():
            watch(lambda ranks: "failure" in [note.topic for note in ranks[comm.rank].notes])

        comm.barrier()
        watch(lambda ranks: all({DONE} in own.calls["outcome"] for own in ranks.values()))
        exec({programs}[comm.rank])
    """
    hosts = [None] * len(programs)
    with started_on(hosts, job(source), tmp_path, MIXCOMM_TRACE=str(tmp_path / "traces")) as ranks:
        for rank in ranks:
            rank.wait(60)
    # On a loaded machine, the error may be slow to come.
    monkeypatch.setattr("mixcomm._tools.doctor.stalls._IN_FLIGHT_NS", 60 * 10**9)
    facts = examine(read_trace(tmp_path / "traces"))
    stuck = [finding for finding in diagnose(facts) if finding.kind == "stuck"]

    assert [finding.ranks for finding in stuck] == ([blamed] if blamed else [])
    assert said in (stuck[0].summary if blamed else facts.notes[0])
