"""Jobs that crash, hang or disagree, and what the doctor reads from their traces."""

import io
import json
import sys
import time

import pytest
from rich.console import Console

from mixcomm._tools.doctor.facts import StalledCall
from mixcomm._tools.doctor.findings import diagnose
from mixcomm._tools.doctor.output import show
from mixcomm._tools.doctor.trace_analysis import examine
from mixcomm._tracing.records import DONE, FAILED, REJECTED, UNFINISHED
from mixcomm._tracing.trace import read_trace
from tests.doctor.running import read, started_on
from tests.doctor.test_findings import facts
from tests.doctor.test_trace import job
from tests.support.traces import MS, record, write_rank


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

    assert "Rank 1 may have died, been stopped or got no CPU inside call 3." in text.getvalue()
    assert "[red] [2J" in text.getvalue()


SECOND = 1000 * MS
GROUPS = ["members 0 0 0 1 2", "members 5 0 1 2"]
SITES = [
    f"site 0 0 {json.dumps({'id': line, 'file': 'train.py', 'line': line, 'wrapper': ''})}"
    for line in range(1, 10)
]


def call(op="all_reduce", outcome=FAILED, number=2, line=5, **fields):
    fields = {"bytes": 1024, "outcome": outcome, "number": number, "site": line} | fields
    return record(op, number * SECOND, 9 * SECOND, **fields)


def message(op, peer, outcome=UNFINISHED, **fields):
    return call(op, outcome, peer=peer, **fields)


def failure(cause, ranks, sites=None):
    """An error whose words tell nothing, since the doctor must go by the fields."""
    fields = {"cause": cause, "ranks": ranks, "sites": sites or {}, "error": "Oh dear"}
    return f"failure 0 {9 * SECOND} {json.dumps(fields)}"


CLOSED, CLOSED_EARLY = f"closed 0 {10 * SECOND} ", f"closed 0 {2 * SECOND} "
DIED, MISMATCH = failure("died", [1]), failure("mismatch", [1])
TIMED_OUT = failure("timeout", [1], {1: "loader.py:7"})
OPEN = call(outcome=UNFINISHED)

# Each rank's calls and notes after a first all_reduce, and the findings' first lines.
RUNS = {
    "a timeout knows the line": (
        [[call(), TIMED_OUT], [], [call(), TIMED_OUT]],
        "hang [1] The job hangs at loader.py:7, where rank 1 stopped while ranks 0, 2 wait at "
        "train.py:5.",
    ),
    "a link loses packets": (
        [[call(), failure("network", [2])], [call()], [OPEN]],
        "network [2] The network failed for rank 2, during the call at train.py:5.",
    ),
    "a link is reset between calls": (
        [[failure("network", [1, 2])], [], []],
        "network [1, 2] The network failed for ranks 1, 2.",
    ),
    "a rank gets no CPU": (
        [[call(), failure("starved", [1])], [OPEN], [call()]],
        "hang [1] The job hangs at train.py:5, because rank 1 could run but got no CPU.",
    ),
    "a job that hangs is killed": (
        [[call(), DIED], [], [OPEN]],
        "hang [1] The job hangs at train.py:5, where rank 0 waits for rank 1.",
    ),
    "the others outlive a crash": (
        [[call(), DIED, CLOSED], [], [call(), DIED, CLOSED]],
        "crash [1] Rank 1 crashed or was killed before the call at train.py:5.",
    ),
    "the crashed rank has no file": (
        [[call(), DIED, CLOSED], None, [call(), DIED, CLOSED]],
        "crash [1] Rank 1 crashed or was killed before the call at train.py:5.",
    ),
    "an abort between calls": (
        [[failure("aborted", [1])], [], []],
        "crash [1] Rank 1 crashed or aborted the job between two calls.",
    ),
    "the launcher kills the rest": (
        [[DIED], [], [CLOSED_EARLY]],
        "crash [2] Rank 2 crashed or exited early between two calls.",
    ),
    "a chain of groups": (
        [[OPEN], [call(outcome=UNFINISHED, communicator=5, line=3)], []],
        "hang [2] The job hangs at train.py:3, where rank 1 waits for rank 2.",
    ),
    "a deadlock": (
        [[message("recv", 1)], [message("recv", 0, line=6)], []],
        "hang [0, 1] The job hangs at train.py:5, where ranks 0, 1 wait for each other in a "
        "deadlock.",
    ),
    "a rank behind a deadlock": (
        [[message("recv", 1, line=6)], [message("recv", 2)], [message("recv", 1)]],
        "hang [1, 2] The job hangs at train.py:5, where ranks 1, 2 wait for each other in a "
        "deadlock.",
    ),
    "a spare receive is no deadlock": (
        [[OPEN], [message("recv", 0, is_async=True)], [OPEN]],
        "hang [1] The job hangs at train.py:5, where ranks 0, 2 wait for rank 1.",
    ),
    "another dtype": (
        [[call(), MISMATCH], [call(dtype="int32", line=3)], [call()]],
        "mismatch [1] The calls are mismatched: rank 1 called all_reduce of 1 KiB with native in "
        "int32 at train.py:3, but ranks 0, 2 called all_reduce of 1 KiB with native in float32 at "
        "train.py:5.",
    ),
    "another call, and no error yet": (
        [[OPEN], [call("barrier", UNFINISHED, line=3, bytes=0)], [OPEN]],
        "mismatch [1] The calls are mismatched: rank 1 called barrier with native at train.py:3, "
        "but ranks 0, 2 called all_reduce of 1 KiB with native at train.py:5.",
    ),
    "two roots fail only in the next call": (
        [
            [call("broadcast", DONE, peer=root, line=3), call(number=3), MISMATCH]
            for root in (0, 1, 0)
        ],
        "mismatch [1] The calls are mismatched: rank 1 called broadcast of 1 KiB with native and "
        "root 1 at train.py:3, but ranks 0, 2 called broadcast of 1 KiB with native and root 0 at "
        "train.py:3.",
    ),
    "a bad argument": (
        [[call(), MISMATCH], [call(outcome=REJECTED)], [call()]],
        "mismatch [1] The calls are mismatched: rank 1 called all_reduce of 1 KiB with native with "
        "a bad argument at train.py:5, but ranks 0, 2 called all_reduce of 1 KiB with native at "
        "train.py:5.",
    ),
    "a message of another size": (
        [
            [message("send", 1, DONE, line=3), call()],
            [message("recv", 0, FAILED, line=4, bytes=512), failure("mismatch", [])],
            [call()],
        ],
        "mismatch [0, 1] The calls are mismatched: rank 0 called send of 1 KiB with native in "
        "float32 at train.py:3, but rank 1 called recv of 512 B with native in float32 at "
        "train.py:4.",
    ),
    "a receive that closing gave up": ([[message("recv", 1, FAILED), CLOSED], [CLOSED], [CLOSED]],),
}


@pytest.mark.parametrize("name", RUNS)
def test_the_first_line_is_the_cause(tmp_path, name):
    programs, *expected = RUNS[name]
    first = record("all_reduce", 0, MS, number=1, site=1)
    for rank, program in enumerate(programs):
        if program is not None:
            notes = [each for each in program if isinstance(each, str)]
            calls = [each for each in program if not isinstance(each, str)]
            write_rank(tmp_path, rank, 3, [first, *calls], *GROUPS, *SITES, *notes)
    stuck = [each for each in diagnose(examine(read_trace(tmp_path))) if each.kind == "stuck"]

    assert [
        f"{each.evidence['cause']} {each.ranks} {each.summary.splitlines()[0]}" for each in stuck
    ] == expected


@pytest.mark.slow
def test_a_real_hang_begins_with_its_line(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import time, mixcomm\n"
        "mixcomm.init().close(); comm = mixcomm.init(timeout=3)  # Once both have started.\n"
        "time.sleep(600 * comm.rank)\n"
        "comm.barrier()\n"
    )
    traces = tmp_path / "traces"
    command = [sys.executable, script]
    with started_on([None] * 2, command, tmp_path, MIXCOMM_TRACE=str(traces)) as ranks:
        assert ranks[0].wait(60)
    finding = read(traces).only("stuck")

    assert finding["ranks"] == [1]
    assert finding["summary"].startswith(f"The job hangs at {script}:3, where rank 1 stopped")
