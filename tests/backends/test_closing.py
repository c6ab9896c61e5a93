"""Closing, and ending without it, while a library has calls in flight."""

import time

import numpy as np
import pytest

import mixcomm
from tests.backends.jobs import assert_clean, under_mpirun
from tests.support import hosts
from tests.support.failures import assert_blame, error_of
from tests.support.pool import RankPool, ranks_on

LARGE = 1_000_000


def test_a_script_that_ends_without_close():
    job = under_mpirun("""
        comm = mixcomm.init(backends=["mpi", "gloo"])
        idle, x = comm.split(0), [np.ones(300_000) for _ in range(4)]
        import warnings
        warnings.filterwarnings("ignore", ".*multi-threaded")  # Python 3.12's, at a fork.
        if os.fork() == 0:  # As a DataLoader's worker would.
            try:
                comm.barrier(backend="gloo")
            except mixcomm.CommError:
                os._exit(0)
            os._exit(1)
        assert os.wait()[1] == 0
        if comm.rank == 1:
            time.sleep(0.2)  # Rank 0 is on its way out by now.
        for backend in ("mpi", "gloo"):
            comm.recv(np.ones(1), None, tag=5, backend=backend, async_op=True)
            if comm.rank == 0:
                comm.all_reduce(x.pop(), backend=backend, async_op=True)
                comm.send(np.arange(300_000.0), 1, backend=backend, async_op=True)
            else:
                comm.all_reduce(x[0], backend=backend)
                comm.recv(x[1], 0, backend=backend)
                print(x[0][-1], x[1][-1])
    """)
    assert_clean(job)
    assert job.stdout.split() == ["2.0", "299999.0", "3.0", "299999.0"]


def leave_a_receive_unmatched(world, library):
    """Rank 1 leaves, rank 0 was to hear from it, and ranks 0 and 2 go on without it."""
    with world.split(0) as comm:
        x = np.full(1, comm.rank)
        if comm.rank == 0:
            comm.recv(np.ones(1), 1, backend=library, async_op=True)
        if comm.rank == 1:
            comm.close()
        world.barrier()
        if comm.rank == 0:
            time.sleep(0.6)
            comm.send(x, 2, backend=library)
        if comm.rank == 2:
            assert comm.recv(x, None, backend=library) == x[0] == 0


def test_a_receive_that_nobody_waits_for_harms_nobody(mixed, library):
    mixed.run(leave_a_receive_unmatched, library)


def close_with_unmatched_sends(world, library):
    comm = world.split(0)
    comm.send(np.ones(LARGE), (comm.rank + 1) % comm.size, backend=library, async_op=True)
    world.barrier()
    return error_of(comm, mixcomm.Communicator.close)


def test_ranks_that_close_with_sends_to_each_other_are_told(mixed, library):
    for error in mixed.run(close_with_unmatched_sends, library, timeout=20):
        assert isinstance(error, mixcomm.PeerLostError)
        assert "without matching the send(float64[1000000], tag=0)" in str(error)


def close_with_a_failed_call(world):
    comm = world.split(0)
    if comm.rank != 1:
        comm.barrier(backend="gloo", async_op=True)
    time.sleep(0.05)
    world.barrier()
    return comm.close() if comm.rank == 1 else error_of(comm, mixcomm.Communicator.close)


def test_close_raises_a_failure_that_nobody_waited_for(mixed):
    assert_blame(mixed.run(close_with_a_failed_call)[::2], mixcomm.PeerLostError, [1])


def close_during_a_slow_message(comm, delay):
    x = np.full(5 * LARGE, comm.rank)
    comm.barrier()
    if comm.rank == 0:
        time.sleep(delay)
        comm.send(x, 1)
    else:
        comm.recv(x, 0, async_op=True)
    comm.close()
    assert not x.any()


@pytest.mark.parametrize("delay", [0, 0.05], ids=["at-once", "during-close"])
def test_close_finishes_a_matched_receive_however_long_it_takes(delay):
    if reason := hosts.unavailable():
        pytest.skip(reason)
    with (
        hosts.Cluster(2, rate="300mbit") as cluster,  # Over a second for the message.
        RankPool(2, launch=ranks_on(cluster, [1, 1]), backend="gloo") as pool,
    ):
        pool.run(close_during_a_slow_message, delay)
