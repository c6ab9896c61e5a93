"""Bootstrap through MPI, under a real mpirun."""

import importlib.util
import os
import sys

import pytest

from mixcomm._launcher.local import find_mpirun
from tests.launch.jobs import MEMBER, python

try:
    find_mpirun()
except FileNotFoundError as error:
    pytest.skip(str(error), allow_module_level=True)
pytestmark = pytest.mark.skipif(not importlib.util.find_spec("mpi4py"), reason="needs mpi4py")

LAUNCH = """
import sys
from mixcomm._launcher.local import run_mpi_ranks
sys.exit(run_mpi_ranks(sys.argv[2:], int(sys.argv[1])))
"""


RAISES = """
    import time
    if join(load_settings()).rank == 1:
        raise KeyError("on purpose")
    time.sleep(600)
"""
NEVER_INITIALISES = """
    import time
    from mixcomm._bootstrap.environment import detect
    time.sleep(600) if detect().rank else join_and_say(timeout=0.5)
"""


def mpirun(count, command):
    return [sys.executable, "-c", LAUNCH, count, *command]


@pytest.fixture(scope="module", autouse=True)
def failing_jobs(start_early):
    return {text: start_early(mpirun(2, python(text))) for text in (RAISES, NEVER_INITIALISES)}


def test_ranks_join_again_after_a_timeout_and_leave_no_message(start, short_tmp):
    script = python("""
        from mpi4py import MPI
        world = MPI.COMM_WORLD
        if world.rank != 1:
            join_and_say(timeout=0.5)
        world.Barrier()
        join_and_say()
        join_and_say()
        world.Barrier()
        assert not world.Iprobe()
    """)
    lines = start(mpirun(3, script), RANK=7, WORLD_SIZE=9).said()
    failures = [(line["error"], line["ranks"]) for line in lines if "error" in line]
    assert failures == [("CommTimeoutError", [1])] * 2
    members = [(line["rank"], line["started_by_mpi"]) for line in lines if "rank" in line]
    assert members == [(rank, True) for rank in (0, 0, 1, 1, 2, 2)]
    assert not os.listdir(short_tmp)


def test_a_rank_that_raises_ends_the_job(failing_jobs):
    job = failing_jobs[RAISES]
    assert job.finish() == 1
    assert "KeyError: 'on purpose'" in job.err


def test_a_rank_that_never_initialises_mpi(failing_jobs):
    job = failing_jobs[NEVER_INITIALISES]
    assert job.finish() != 0
    assert "rank 0 waited 0.5 s in MPI_Init" in job.err


def test_mpi_and_the_launcher_disagree(start):
    (line,) = start(MEMBER, MV2_COMM_WORLD_RANK=1, MV2_COMM_WORLD_SIZE=4).said()
    assert "started rank 1 of 4, but MPI sees rank 0 of 1" in line["message"]
