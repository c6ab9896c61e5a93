"""Processes that come to a running job."""

import json
import logging
import os
import signal
import time
from dataclasses import replace
from functools import partial

import pytest

import mixcomm
from mixcomm._bootstrap.environment import RUN_MARKER
from mixcomm._tools.doctor.trace_analysis import examine
from mixcomm._tracing.trace import read_trace
from mixcomm.elastic import _admission, _transfer
from tests.elastic.training import Run, check, die, mark, replay, train


def test_newcomers_get_all_of_the_state(processes):
    run = Run(2, joins=3)
    ranks = processes.found(2, train, run) + [processes.add(train, run) for _ in range(3)]
    assert check(run, ranks)[-1][1] == 5


def test_a_job_that_waits_for_a_replacement_gives_the_bits_of_an_undisturbed_one(processes):
    run = Run(joins=1, faults={(5, 1): die}, options={"min_size": 3})
    ranks = processes.found(3, train, run)
    assert ranks[1].outcome() == signal.SIGKILL
    ranks[1] = processes.add(train, run)
    assert check(run, ranks) == [(0, 3, [0, 1, 2]), (5, 3, [0, 3, 2])]
    result = ranks[0].result()
    assert result["state"] == replay(run, result["history"][:1], result["steps"])


def test_processes_without_a_launcher_found_one_job_between_them(processes):
    run = Run(1, joins=2, options={"min_size": 3})
    first, *others = (each.result() for each in [processes.start(train, run) for _ in range(3)])
    assert others == [first, first]
    assert [entry["size"] for entry in first["history"]] == [3]


def train_until(owner, name, number, run):
    def fail(*_, **__):
        mark("failed")
        os.kill(os.getpid(), number)

    setattr(owner or _transfer, name, fail)
    train(run)


@pytest.mark.parametrize(
    ("owner", "name", "number"),
    [
        (_admission.Arrival, "join", signal.SIGKILL),
        (_admission.Arrival, "_complete", signal.SIGKILL),
        (None, "_pieces", signal.SIGKILL),
        (None, "unflatten", signal.SIGKILL),
        (None, "_pieces", signal.SIGSTOP),
    ],
)
def test_a_newcomer_that_is_lost_while_it_joins_harms_nobody(processes, owner, name, number):
    """Not even a job of one rank, which has no majority over a silent second."""
    run = Run(1, joins=1, options={"heartbeat_timeout": 1.5})
    founder = processes.start(train, run, 0)
    processes.add(train_until, owner, name, number, run)
    processes.wait_for("failed")
    assert len(check(run, [founder, processes.add(train, run)])[-1][2]) == 2


def count_senders(run):
    senders, original = set(), mixcomm.Communicator.recv

    def recv(comm, x, source, **options):
        senders.add(source)
        return original(comm, x, source, **options)

    mixcomm.Communicator.recv = recv
    train(run)
    return senders


def test_the_state_comes_from_all_members(processes):
    run = Run(joins=1, steps=1, width=512)
    processes.found(3, train, run)
    assert processes.add(count_senders, run).result() == {0, 1, 2}


def train_with_damage(run):
    original = mixcomm.Communicator.recv

    def recv(comm, x, source, **options):
        work = original(comm, x, source, **options)
        work.wait()
        x[0] ^= 1
        return work

    mixcomm.Communicator.recv = recv
    train(run)


def test_those_that_cannot_join_are_told_why_and_the_job_goes_on(processes):
    run = Run(2, joins=1)
    ranks = processes.found(2, train, run)
    refused = {
        "they differ in the model": processes.add(train, replace(run, width=9)),
        "they differ in the codec": processes.add(train, replace(run, options={"codec": "int8"})),
        "another secret": processes.add(train, run, MIXCOMM_SECRET="guess"),
        "does not match its hash": processes.add(train_with_damage, run),
    }
    for reason, process in refused.items():
        assert reason in str(process.outcome())
    check(run, [*ranks, processes.add(train, run)])


def test_founders_that_differ_are_all_told(processes):
    ranks = [processes.start(train, Run(width=8 + r // 2), rank=r, size=3) for r in range(3)]
    for error in (rank.outcome() for rank in ranks):
        assert isinstance(error, mixcomm.MismatchError)
        assert "ranks disagree on the model" in str(error)


def test_a_member_and_the_secret_are_enough_to_join(processes):
    run = Run(2, joins=1, options={"secret": "s", "interface": "lo"})
    ranks = processes.found(2, train, run)
    processes.wait_for("store/mixcomm-elastic")
    record = json.loads((processes.folder / "store/mixcomm-elastic").read_text())
    place = "localhost:{1}".format(*record["members"][1]["endpoints"][0])
    wrong = processes.start(
        train, replace(run, options={"secret": "t"}), MIXCOMM_JOIN=place, MIXCOMM_STORE=""
    )
    assert "another secret" in str(wrong.outcome())
    check(run, [*ranks, processes.start(train, run, MIXCOMM_JOIN=place, MIXCOMM_STORE="")])


def train_in_session(session, run):
    os.getsid = lambda _pid: session
    return train(run)


# In a container it is 0, if the session's leader is outside.
@pytest.mark.parametrize("session", [0, 7])
def test_after_the_end_a_restart_exits_and_a_new_run_starts_afresh(processes, session):
    run = Run(2)
    first, second = ({RUN_MARKER: str(processes.folder / name)} for name in ("first", "second"))
    check(run, processes.found(2, train_in_session, session, run, **first))
    assert processes.add(train, run, **first).outcome().code == 0
    check(run, processes.found(2, train, run, TORCHELASTIC_RESTART_COUNT="1", **second))


def test_a_restart_after_the_end_on_a_host_whose_ranks_all_died(processes):
    """Each host is a container, so the rank that died had the session of the one that ended."""
    run, hosts = Run(2, faults={(5, 1): die}), [processes.folder / name for name in "ab"]
    survivor, victim = (
        processes.start(train_in_session, 7, run, rank=rank, size=2, **{RUN_MARKER: str(host)})
        for rank, host in enumerate(hosts)
    )
    assert victim.outcome() == signal.SIGKILL
    check(run, [survivor])
    (hosts[1] / "session 7 has failed").touch()
    (hosts[1] / "members").write_text("7")
    local = json.loads((processes.folder / "store/mixcomm-elastic").read_text())
    (hosts[1] / "mixcomm-elastic").write_text(json.dumps(local | {"generation": 0, "ended": False}))
    assert processes.start(train, run, **{RUN_MARKER: str(hosts[1])}).outcome().code == 0
    assert (hosts[1] / "members").read_text() == ""


def train_twice(first, second):
    train(first)
    return train(second)


def test_a_program_may_run_one_job_after_another(processes):
    first, second = Run(2, faults={(11, 1): linger_before_closing}), Run(2, width=9)
    check(second, processes.found(2, train_twice, first, second))


def linger_before_closing(job):
    leave = job._leave
    job._leave = lambda error: (time.sleep(0.5), leave(error))


def test_a_founder_that_is_replaced_while_it_waits_holds_up_nobody(processes):
    run = Run()
    start = partial(processes.start, train, run, size=3)
    first, doomed = start(rank=0), start(rank=1)
    processes.wait_for("store/mixcomm-round1-rank1")
    doomed.signal(signal.SIGKILL)
    last = start(rank=2)
    processes.wait_for("store/mixcomm-round2-rank2")
    check(run, [first, start(rank=1), last])


def test_a_job_that_cannot_be_reached_is_not_founded_again(processes):
    member = {"host": "far", "socket": "none", "endpoints": [], "session": 1}
    record = {"token": "t", "key": "k", "generation": 0, "members": [member]}
    record |= {"failure_marker": "", "ended": False}
    (processes.folder / "store").mkdir()
    (processes.folder / "store/mixcomm-elastic").write_text(json.dumps(record))
    error = processes.start(train, Run(1, options={"timeout": 1})).outcome()
    assert "its member on far cannot be reached" in str(error)


def test_the_record_of_a_job_that_died_stops_no_other(processes):
    doomed = processes.found(2, train, Run(2, faults={(3, 0): die, (3, 1): die}))
    assert [rank.outcome() for rank in doomed] == [signal.SIGKILL] * 2
    check(Run(2), processes.found(2, train, Run(2), TORCHELASTIC_RESTART_COUNT="1"))


def train_and_log(run):
    logging.basicConfig(filename=os.path.join(os.environ["TEST_FOLDER"], "log"))
    return train(run)


def test_changes_show_in_the_log_and_the_doctor(processes, tmp_path):
    options = {"min_size": 3, "trace": tmp_path / "trace"}
    run = Run(joins=1, faults={(5, 0): die}, options=options)
    ranks = processes.found(3, train_and_log, run)
    assert ranks[0].outcome() == signal.SIGKILL
    check(run, [*ranks[1:], processes.add(train_and_log, run)])
    facts = examine(read_trace(tmp_path / "trace"))
    assert not facts.stalls
    assert facts.complete
    for change in (
        "at step 5, rank 0 left, which makes 2",
        "at step 5, rank 3 joined, which makes 3",
    ):
        assert (tmp_path / "log").read_text().count(change) == 1
        assert sum(change in note for note in facts.notes) == 1


@pytest.mark.slow
def test_a_newcomer_that_cannot_write_its_trace_joins_all_the_same(processes, tmp_path):
    (tmp_path / "file").touch()
    run = Run(2, joins=1)
    ranks = processes.found(2, train, run, MIXCOMM_TRACE=str(tmp_path / "trace"))
    newcomer = processes.add(train, run, MIXCOMM_TRACE=str(tmp_path / "file"))
    assert check(run, [*ranks, newcomer])[-1][1] == 3
    assert list(read_trace(tmp_path / "trace").ranks) == [0, 1]
