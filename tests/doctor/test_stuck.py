"""Jobs that crash, hang or disagree, and what the doctor reads from their traces."""

import io
import time

import pytest
from rich.console import Console

from mixcomm._tools.doctor.facts import StalledCall
from mixcomm._tools.doctor.findings import diagnose
from mixcomm._tools.doctor.output import show
from mixcomm._tools.doctor.trace_analysis import examine
from mixcomm._tracing.records import DONE, UNFINISHED
from mixcomm._tracing.trace import read_trace
from tests.doctor.running import read, started_on
from tests.doctor.test_findings import facts
from tests.doctor.test_trace import job


def await_open_calls(traces, ranks, calls):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        time.sleep(0.05)
        if len([file for file in traces.glob("*") if file.stat().st_size > 4096]) == 3:
            own = [read_trace(traces).ranks[rank].find() for rank in ranks]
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
        (("busy()", f"comm.recv(x, 0, async_op=True); {DIE}"), [1], "was killed inside a call"),
        (("comm.recv(x, None)", f"when_in_a_call(0); {DIE}"), [1], "a send for rank 0's recv"),
        (("comm.all_reduce(x)", "comm.all_reduce(x[1:])", "comm.all_reduce(x)"), [1], "disagree"),
        (("busy()", DIE), [1], "Rank 1 crashed or was killed between two calls"),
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
            watch(lambda ranks: len(ranks[rank].incomplete))

        def busy():
            watch(lambda ranks: ranks[comm.rank].failures)

        comm.barrier()
        watch(lambda ranks: all({DONE} in own.find()["outcome"] for own in ranks.values()))
        exec({programs}[comm.rank])
    """
    hosts = [None] * len(programs)
    with started_on(hosts, job(source), tmp_path, MIXCOMM_TRACE=str(tmp_path / "traces")) as ranks:
        for rank in ranks:
            rank.wait(60)
    # On a loaded machine, the error may be slow to come.
    monkeypatch.setattr("mixcomm._tools.doctor.stalls.group.IN_FLIGHT_SECONDS", 60)
    facts = examine(read_trace(tmp_path / "traces"))
    stuck = [finding for finding in diagnose(facts) if finding.kind == "stuck"]

    assert [finding.ranks for finding in stuck] == [blamed]
    assert said in stuck[0].summary
    assert stuck[0].evidence["cause"] == ("mismatch" if said == "disagree" else "crash")


def test_text_from_a_trace_stays_text():
    stuck = facts(stalls=[StalledCall("call 3", [0], 9.0, {}, [1], "[red]\x1b[2J")])
    text = io.StringIO()
    show(stuck, diagnose(stuck), Console(file=text, force_terminal=False))

    assert "Rank 1 died or froze inside call 3." in text.getvalue()
    assert "[red] [2J" in text.getvalue()
