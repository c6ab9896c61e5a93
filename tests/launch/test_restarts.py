"""`mixcomm run --max-restarts` and `--elastic`, with ranks that only act the part of a job."""

import json
import os
import signal
import textwrap

import pytest

from mixcomm._bootstrap.environment import RUN_MARKER, Placement, detect
from mixcomm._tools.cli import main
from tests.launch.jobs import MIXCOMM

PRELUDE = """
import json, os, signal, sys, time
from pathlib import Path

rank, restart = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
here, private = Path(__file__).parent, Path(os.environ["_MIXCOMM_RUN"])

def wait_for(path):
    while not path.exists():
        time.sleep(0.01)

def be_the_only_member():
    from mixcomm._bootstrap.exits import note_members
    note_members([os.getsid(0)])

def say(**more):
    print(json.dumps({"rank": rank, "restart": restart, **more}))
"""

# Rank 0 needs longer to leave than a job that is not elastic would give it.
LEAVES_SLOWLY = """
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    print(os.getppid())
    signal.sigwait([signal.SIGTERM])
    time.sleep(0 if rank else 4.5)
    print("left")
    sys.exit(143)
"""

SRUN = {
    "SLURM_JOB_ID": 0,
    "SLURM_STEP_ID": 5,
    "SLURM_PROCID": 1,
    "SLURM_NODEID": 1,
    "SLURM_LOCALID": 0,
    "SLURM_STEP_NUM_TASKS": 3,
    "SLURM_STEP_TASKS_PER_NODE": "1(x3)",
    "SLURM_STEP_NODELIST": "node[7-9]",
    "PMI_RANK": 1,
    "PMI_SIZE": 3,
    "PMIX_RANK": 1,
}
PLAIN = {"RANK": 1, "WORLD_SIZE": 3, "MASTER_ADDR": "node7", "MASTER_PORT": 20005}
TORCHRUN = PLAIN | {
    "LOCAL_RANK": 0,
    "LOCAL_WORLD_SIZE": 1,
    "TORCHELASTIC_RUN_ID": "outer",
    "TORCHELASTIC_USE_AGENT_STORE": True,
}


def launcher(directory, options, source):
    script = directory / "script.py"
    script.write_text(PRELUDE + textwrap.dedent(source))
    return [*MIXCOMM, "run", *options.split(), script]


@pytest.fixture
def run(start, tmp_path):
    return lambda options, source, **more: start(launcher(tmp_path, options, source), **more)


@pytest.fixture(scope="module", autouse=True)
def preempted(start_early, tmp_path_factory):
    """A job whose launcher and supervisor have both had SIGTERM, as under Slurm."""
    directory = tmp_path_factory.mktemp("preempted")
    job = start_early(launcher(directory, "-np 2 --elastic", LEAVES_SLOWLY))
    (supervisor,) = {int(job.process.stdout.readline()) for _ in range(2)}
    os.kill(supervisor, signal.SIGTERM)
    assert job.process.stdout.readline() == "left\n"
    job.process.terminate()
    return job


def starts(job):
    lines = map(json.loads, job.out.splitlines())
    return sorted((line["rank"], line["restart"]) for line in lines)


def variables_of_ranks(run, options, **variables):
    lines = run(options, "say(environ=dict(os.environ))", **variables).said()
    return [line["environ"] for line in lines]


def test_all_ranks_restart_with_a_fresh_store(run, short_tmp):
    source = """
        say(store=os.environ["MIXCOMM_STORE"])
        sys.exit(7 if rank == 1 and restart < 2 else 0)
    """
    job = run("-np 2 --max-restarts 5", source)
    assert len({line["store"] for line in job.said()}) == 3
    assert starts(job) == [(rank, restart) for rank in range(2) for restart in range(3)]
    assert job.err.splitlines() == [
        "mixcomm: rank 1 exited with status 7",
        "mixcomm: starting all ranks again (restart 1 of 5)",
        "mixcomm: rank 1 exited with status 7",
        "mixcomm: starting all ranks again (restart 2 of 5)",
    ]
    assert not os.listdir(short_tmp)


@pytest.mark.parametrize(
    ("options", "runs", "status"),
    [("", 1, 143), ("--max-restarts 1", 2, 144), ("--elastic", 4, 143)],
)
def test_restarts_run_out(run, options, runs, status):
    job = run(f"-np 1 {options}", "say(); sys.exit(143 + restart)")
    assert job.finish() == status
    assert starts(job) == [(0, restart) for restart in range(runs)]


@pytest.mark.parametrize("options", ["--max-restarts 3", "--elastic"])
def test_nothing_restarts_after_a_signal(run, options):
    job = run(f"-np 1 {options}", "say(); time.sleep(600)")
    job.process.stdout.readline()
    job.process.send_signal(signal.SIGHUP)
    assert (job.finish(), job.out, job.err) == (128 + signal.SIGHUP, "", "")


def test_only_the_failed_rank_restarts(run):
    source = """
        say()
        if rank == 0:
            wait_for(here / "back")
        elif restart == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        elif restart == 1:
            sys.exit(143)
        (here / "back").touch()
    """
    job = run("-np 2 --elastic", source)
    assert job.finish() == 0
    assert starts(job) == [(0, 0), (1, 0), (1, 1), (1, 2)]
    assert job.err.splitlines() == [
        "mixcomm: rank 1 was killed by signal 9 (Killed); starting it again (restart 1 of 3)",
        "mixcomm: rank 1 exited with status 143; starting it again (restart 2 of 3)",
    ]


def test_a_failed_rank_takes_its_children_along(run):
    source = """
        child = here / "child"
        if restart == 0:
            child.write_text(str(os.spawnlp(os.P_NOWAIT, "sleep", "sleep", "600")))
            sys.exit(1)
        while Path("/proc", child.read_text()).exists():
            time.sleep(0.01)
    """
    assert run("-np 1 --elastic", source).finish() == 0


@pytest.mark.parametrize(("elastic", "status"), [(True, 0), (False, 7)])
def test_the_rest_go_on_without_restarts(run, elastic, status):
    source = f"""
        if rank == 1:
            sys.exit(7)
        wait_for(private / "rank 1 has failed")
        if {elastic}:
            be_the_only_member()
    """
    job = run("-np 2 --elastic --max-restarts 0", source)
    assert job.finish() == status
    assert "status 7; no restarts are left, so the rest go on without it\n" in job.err


def test_nobody_waits_in_init_for_a_rank_that_is_given_up(run):
    source = """
        if rank == 1:
            sys.exit(7)
        import mixcomm
        mixcomm.init()
    """
    job = run("-np 2 --elastic --max-restarts 0", source)
    assert job.finish() == 7
    assert "PeerLostError: rank 1 exited without joining" in job.err


def test_the_job_ends_when_its_members_have(run):
    """Rank 1 is stopped, and is shut out only after rank 0 has finished."""
    source = """
        from mixcomm._bootstrap.exits import note_members
        if rank == 1:
            note_members([os.getsid(0)])
            (here / "listed").touch()
            os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(600)
        wait_for(here / "listed")
        if rank == 2:
            wait_for(private / "rank 0 has finished")
            be_the_only_member()
            time.sleep(0.3)
            say()
    """
    job = run("-np 3 --elastic", source)
    assert job.finish() == 0
    assert starts(job) == [(2, 0)]
    assert job.err == "mixcomm: the job has finished; stopped rank 1\n"


def test_only_a_members_failure_counts_after_the_end(run):
    source = """
        say()
        if rank == 0:
            wait_for(private / "members")
        elif rank == 1:
            wait_for(private / "rank 0 has finished")
            sys.exit(5)
        else:
            be_the_only_member()
            wait_for(private / "rank 1 has failed")
            sys.exit(7)
    """
    job = run("-np 3 --elastic", source)
    assert job.finish() == 7
    assert starts(job) == [(0, 0), (1, 0), (2, 0)]
    assert job.err == "mixcomm: rank 2 exited with status 7\n"


def test_a_failure_after_the_last_step_counts_although_the_rank_was_restarted(run):
    source = """
        if restart:
            (here / "restarted").touch()
        elif rank == 1:
            (here / "session").write_text(str(os.getsid(0)))
            (here / "written").touch()
            sys.exit(7)
        else:
            from mixcomm._bootstrap.exits import note_members
            wait_for(here / "written")
            note_members([os.getsid(0), int((here / "session").read_text())])
            wait_for(here / "restarted")
    """
    assert run("-np 2 --elastic", source).finish() == 7


@pytest.mark.parametrize("number", ["SIGKILL", "SIGSTOP"])
def test_a_job_that_has_shrunk_succeeds_without_the_rank_that_it_lost(run, number):
    source = f"""
        import mixcomm
        comm = mixcomm.init(heartbeat_timeout=1)
        (here / str(rank)).touch()
        wait_for(here / "1"), wait_for(here / "2")
        if rank == 0:
            os.kill(os.getpid(), signal.{number})
        say(size=comm.shrink().size)
    """
    job = run("-np 3 --elastic --max-restarts 0", source)
    assert job.finish() == 0
    assert starts(job) == [(1, 0), (2, 0)]


def test_a_rank_that_has_left_in_good_order_may_finish_its_work(run):
    source = """
        import mixcomm
        comm = mixcomm.init()
        if rank == 0:
            comm.close()
            wait_for(private / "rank 1 has finished")
            time.sleep(0.3)
            say()
        else:
            comm.shrink()
    """
    job = run("-np 2 --elastic", source)
    assert job.finish() == 0
    assert starts(job) == [(0, 0)]


@pytest.mark.parametrize("outer", [SRUN, PLAIN, TORCHRUN], ids=["srun", "plain", "torchrun"])
def test_an_outer_launcher_numbers_the_hosts(run, outer):
    ranks = variables_of_ranks(run, "-np 2 --elastic", **outer)
    launched_by = "torchrun" if outer is TORCHRUN else "mixcomm run"
    assert [detect(environ) for environ in ranks] == [
        Placement(2 + local, 6, launched_by, local, 2, False, "node7", 20005, outer is TORCHRUN)
        for local in range(2)
    ]
    assert all(RUN_MARKER in environ and "MIXCOMM_STORE" not in environ for environ in ranks)


def test_which_store_the_ranks_get(run, tmp_path):
    (alone,) = variables_of_ranks(run, "-np 1 --elastic")
    assert alone["MIXCOMM_STORE"] == alone[RUN_MARKER]
    for outer in ({}, {"RANK": 1, "WORLD_SIZE": 2}):
        (environ,) = variables_of_ranks(run, "-np 1 --elastic", MIXCOMM_STORE=tmp_path, **outer)
        assert environ["MIXCOMM_STORE"] == str(tmp_path) != environ[RUN_MARKER]


def test_without_elastic_the_job_is_on_one_host(run, tmp_path):
    (environ,) = variables_of_ranks(run, "-np 1 --max-restarts 1", MIXCOMM_STORE=tmp_path, **PLAIN)
    assert (environ["RANK"], environ["WORLD_SIZE"]) == ("0", "1")
    assert environ["MIXCOMM_STORE"] == environ[RUN_MARKER]


def test_join_names_the_members(run):
    options = "-np 1 --elastic --join node7:4000,node8:4001"
    (environ,) = variables_of_ranks(run, options, MIXCOMM_SECRET="sesame")
    assert environ["MIXCOMM_JOIN"] == "node7:4000,node8:4001"


@pytest.mark.parametrize(
    ("options", "variables", "message"),
    [
        ("--max-restarts -1", {}, "--max-restarts must be 0 or more, not -1"),
        ("--join node7:4000", {"MIXCOMM_SECRET": "sesame"}, "--join needs --elastic"),
        ("--elastic --join node7:4000", {}, "--join needs MIXCOMM_SECRET"),
        ("--elastic --join=", {"MIXCOMM_SECRET": "sesame"}, "--join needs the HOST:PORT"),
        ("--elastic --join node7", {"MIXCOMM_SECRET": "sesame"}, "join='node7': "),
        ("--elastic", {"RANK": 1, "WORLD_SIZE": 2}, "host 1 of 2 cannot find the others"),
        ("--elastic", {"MASTER_ADDR": "203.0.113.1"}, "MASTER_ADDR=203.0.113.1 is another host"),
        ("--elastic", TORCHRUN | {"LOCAL_WORLD_SIZE": 3}, "--elastic needs one command on each"),
    ],
)
def test_bad_arguments_give_one_line(capsys, monkeypatch, options, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    assert main(["run", "-np", "1", *options.split(), "-m", "this"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"mixcomm run: {message}")


def test_elastic_ranks_get_time_to_leave(preempted):
    assert (preempted.finish(), preempted.out, preempted.err) == (143, "left\n", "")
