"""What a rank is told when another does not come."""

import ctypes
import os
import signal
import sys
import time

import numpy as np
import pytest

import mixcomm
from mixcomm import CommTimeoutError, PeerLostError
from tests.support.failures import assert_blame, error_of
from tests.support.hosts import Cluster, unavailable
from tests.support.pool import ranks_on
from tests.support.scripts import run_script

TIMEOUT = 2


def test_a_warning_and_then_an_error_give_both_ranks_places():
    script = """import time, numpy as np, mixcomm
comm = mixcomm.init(timeout=4)
comm.all_reduce(np.ones(3))
if comm.rank == 1:
    time.sleep(6)
comm.barrier(async_op=True).wait()
"""
    warning, error = run_script(script, 2)[0].stderr.split("Traceback")
    assert warning.startswith("mixcomm warning on rank 0 (the timeout is 4 s): call 2, barrier()")
    assert "CommTimeoutError" in error
    for text in (warning, error):
        assert "rank 1: alive at <string>:5, last entered call 1, all_reduce(float64[3]" in text
        assert "rank 0 waits at <string>:6" in text


def stop_rank_1(comm, backend):
    comm.all_reduce(np.ones(5), backend=backend)
    comm.barrier(backend=backend)
    if comm.rank == 1:
        time.sleep(0.2)  # For its last messages to leave.
        os.kill(os.getpid(), signal.SIGSTOP)
    line = sys._getframe().f_lineno + 2
    with pytest.raises(CommTimeoutError) as caught:
        comm.all_reduce(np.ones(5), backend=backend)
    return caught.value, line


@pytest.mark.parametrize("backend", ["tcp", "gloo"])
def test_a_stopped_ranks_last_call_is_given(own_ranks, backend):
    pool = own_ranks(2, timeout=TIMEOUT)
    pool.start(stop_rank_1, backend)
    ((error, line),) = pool.results(on=[0])
    assert error.ranks == [1]
    assert f"or a debugger), last seen in call 2, barrier() on {backend}" in str(error)
    assert f"rank 0 waits at {__file__}:{line}" in str(error)


def wait_in_a_chain(comm):
    """Rank 0 has waited longest, for rank 1, which waits for rank 2."""
    time.sleep(0.5 * comm.rank)
    comm.recv(np.ones(1), comm.rank + 1)


@pytest.mark.parametrize("stopped", [False, True])
def test_the_end_of_a_chain_is_blamed(own_ranks, stopped):
    pool = own_ranks(3, timeout=TIMEOUT)
    if stopped:
        pool.signal(2, signal.SIGSTOP)
    assert_blame(pool.run(error_of, wait_in_a_chain, on=[0, 1]), CommTimeoutError, [2])


def receive_from_each_other(comm):
    comm.recv(np.ones(1), 1 - comm.rank)


def test_a_deadlock_times_out_too(own_ranks):
    for error in own_ranks(2, timeout=1).run(error_of, receive_from_each_other):
        assert isinstance(error, CommTimeoutError)
        assert "alive and waiting" in str(error)


def hold_the_gil(comm, seconds):
    if comm.rank == 1:
        ctypes.PyDLL(None).sleep(seconds)
    comm.barrier()


def test_a_rank_that_holds_the_gil_is_late_and_not_dead(own_ranks):
    pool = own_ranks(2, timeout=TIMEOUT)
    pool.start(error_of, hold_the_gil, 30)
    (error,) = pool.results(on=[0])
    assert_blame([error], CommTimeoutError, [1])
    assert "rank 1: alive, " in str(error)


def lose_a_rank_of_another_group(world):
    """Rank 0 shares only `pair` with rank 1, which learns in `other` that rank 2 has died."""
    pair, other = world.split(world.rank == 2), world.split(world.rank == 0)
    world.barrier()
    if world.rank == 2:
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    with pair:
        (other if world.rank == 1 else pair).barrier()


def test_a_rank_that_gives_up_passes_on_the_cause(own_ranks):
    pool = own_ranks(3)
    pool.start(error_of, lose_a_rank_of_another_group)
    errors = pool.results(on=[0, 1])
    assert_blame(errors, PeerLostError, [2])
    assert "rank 1 gave up after an error on another communicator" in str(errors[0])


def reduce_once(comm):
    comm.all_reduce(np.ones(20_000))


def reduce_for_ever(comm):
    while True:
        reduce_once(comm)


def test_a_host_that_is_cut_off_is_named_by_its_ranks(own_ranks):
    if reason := unavailable():
        pytest.skip(reason)
    with Cluster(2) as cluster:
        pool = own_ranks(4, launch=ranks_on(cluster, (2, 2)), timeout=TIMEOUT)
        pool.run(reduce_once)
        pool.start(error_of, reduce_for_ever)
        cluster.cut_off(1)
        errors = pool.results()
    assert_blame(errors[:2], CommTimeoutError, [2, 3])
    assert_blame(errors[2:], CommTimeoutError, [0, 1])
    assert "host1 (10.77.0.2) is down, or the network has cut it off" in str(errors[0])


def start_again(world, backend):
    with mixcomm.init(backend=backend) as comm:
        world.barrier()
        if comm.rank == 1:
            comm.abort()
        assert error_of(comm, reduce_for_ever).ranks == [1]
    x = np.ones(3)
    with mixcomm.init(backend=backend) as comm:
        comm.all_reduce(x)
    return x.tolist()


@pytest.mark.parametrize("backend", ["tcp", "gloo"])
def test_ranks_that_all_live_can_start_again(ranks, backend):
    assert ranks(3).run(start_again, backend) == [[3, 3, 3]] * 3
