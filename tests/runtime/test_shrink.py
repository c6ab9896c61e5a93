"""`Communicator.shrink`."""

import contextlib
import ctypes
import os
import signal
import socket
import struct
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import mixcomm
from mixcomm._tools.doctor.trace_analysis import examine
from mixcomm._tracing.trace import read_trace
from mixcomm.communicator import context_of
from tests.support.failures import await_failure, error_of, interrupt_next_call
from tests.support.mpi_ranks import mpi_ranks
from tests.support.pool import ranks_on


def sum_of_ranks(comm):
    x = np.full(100_000, comm.world_ranks[comm.rank] + 1.0)
    comm.all_reduce(x)
    assert (x == sum(comm.world_ranks) + comm.size).all()


def survive(comm):
    """The members after each shrink, until a call works."""
    seen = []
    while True:
        try:
            sum_of_ranks(comm)
            comm.barrier()
            comm.close()
            return seen
        except mixcomm.CommError:
            comm = comm.shrink()
            seen.append(comm.world_ranks)


def kill(pool, *ranks):
    for rank in ranks:
        pool.signal(rank, signal.SIGKILL)


@pytest.mark.parametrize("backend", ["native", "tcp"])
@pytest.mark.parametrize("alive", [(1, 2, 3), (0, 1, 3), (2,)])
def test_survivors_go_on_in_their_old_order(own_ranks, backend, alive):
    pool = own_ranks(4, backend=backend)
    kill(pool, *set(range(4)) - set(alive))
    assert pool.run(survive, on=alive) == [[alive]] * len(alive)


def die_within_shrink(comm, calls):
    def count(frame, event, _):
        nonlocal calls
        calls -= event == "c_call"
        if calls == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    error_of(comm, sum_of_ranks)
    sys.setprofile(count)
    sum_of_ranks(comm.shrink())
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("calls", [1, 8, 20, 40, 100, 300, 600, 1200])
def test_all_get_the_same_members_if_another_dies_while_they_agree(own_ranks, calls):
    pool = own_ranks(4)
    kill(pool, 0)
    pool.start(die_within_shrink, calls, on=[1])
    first, second = pool.run(survive, on=[2, 3])
    assert first == second
    assert first[-1] == (2, 3)


def use_all_of_it(comm):
    error_of(comm, sum_of_ranks)
    new = comm.shrink()
    assert "closed" in str(error_of(comm, mixcomm.Communicator.barrier))
    assert "closed" in str(error_of(comm, mixcomm.Communicator.shrink))
    shared, x = new.empty(50_000, np.float32), np.zeros(1, int)
    shared[:] = 1
    new.all_reduce(shared, async_op=True).wait()
    new.exchange([(np.array([new.rank]), 1 - new.rank)], [(x, 1 - new.rank)])
    with new, new.split(0, key=-new.rank) as part:
        return new.rank, new.local_size, shared[-1], x[0], part.world_ranks


def test_the_new_communicator_is_whole_and_the_old_one_closed(own_ranks):
    pool = own_ranks(3)
    kill(pool, 1)
    assert pool.run(use_all_of_it, on=[0, 2]) == [(0, 2, 2, 1, (2, 0)), (1, 2, 2, 0, (2, 0))]


def shrink_a_part(comm):
    part = comm.split(comm.rank // 2)
    comm.barrier()
    if comm.rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    return survive(part), survive(comm)


def test_each_communicator_shrinks_by_itself(own_ranks):
    pool = own_ranks(4)
    pool.start(shrink_a_part)
    world = [(0, 1, 3)]
    assert pool.results(on=[0, 1, 3]) == [([], world), ([], world), ([(3,)], world)]


def shrink_often(comm):
    counts = []
    for _ in range(30):
        comm = comm.shrink()
        sum_of_ranks(comm)
        counts.append(len(os.listdir("/proc/self/fd")))
    return comm.world_ranks, counts[-1] <= counts[1]


def test_shrinking_a_sound_communicator_keeps_all_ranks_and_leaks_nothing(own_ranks):
    assert own_ranks(3).run(shrink_often) == [((0, 1, 2), True)] * 3


def test_a_rank_that_closes_instead_is_not_waited_for(own_ranks):
    pool = own_ranks(2)
    pool.run(mixcomm.Communicator.close, on=[0])
    assert pool.run(survive, on=[1]) == [[(1,)]]


@pytest.mark.parametrize("size", [2, 3])
def test_a_rank_that_hangs_is_shut_out_and_told(own_ranks, size):
    """It still answers, so even one of two ranks may go on."""
    pool, others = own_ranks(size), tuple(range(1, size))
    pool.run(set_timeout, 0.5)
    assert pool.run(survive, on=others) == [[others]] * len(others)
    (error,) = pool.run(error_of, survive, on=[0])
    assert "rank 0 was shut out" in str(error)
    assert error.ranks == [0]


def set_timeout(comm, seconds):
    context_of(comm).set_timeout(seconds)


def test_a_rank_that_is_only_busy_is_waited_for(own_ranks):
    pool = own_ranks(3, heartbeat_timeout=1)
    kill(pool, 0)
    pool.start(survive, on=[1])
    time.sleep(2)
    assert pool.run(survive, on=[2]) == pool.results(on=[1]) == [[(1, 2)]]


def test_a_stopped_rank_is_told_even_if_the_others_have_exited(own_ranks):
    pool = own_ranks(4, heartbeat_timeout=1)
    pool.signal(1, signal.SIGSTOP)
    kill(pool, 0)
    assert pool.run(survive, on=[2, 3]) == [[(2, 3)]] * 2
    kill(pool, 2, 3)
    pool.signal(1, signal.SIGCONT)
    (error,) = pool.run(error_of, survive, on=[1])
    assert "rank 1 was shut out" in str(error)
    assert "ranks 2, 3 went on" in str(error)


def test_half_of_the_ranks_cannot_go_on_without_the_silent_half(own_ranks):
    pool = own_ranks(2)
    pool.run(set_timeout, 0.5)
    pool.signal(1, signal.SIGSTOP)
    (error,) = pool.run(error_of, survive, on=[0])
    assert "only a majority" in str(error)
    assert error.ranks == [1]


def test_only_the_majority_of_a_partition_goes_on(own_ranks, cluster):
    pool = own_ranks(5, launch=ranks_on(cluster, [2, 2, 1]), heartbeat_timeout=1)
    pool.run(set_timeout, 1)
    cluster.cut_off(0)
    pool.start(error_of, survive, on=[0, 1])
    assert pool.run(survive, on=[2, 3, 4]) == [[(2, 3, 4)]] * 3
    assert all("is shut out" in str(error) for error in pool.results(on=[0, 1]))


def test_a_death_that_resets_its_links_is_still_certain(own_ranks, cluster):
    pool = own_ranks(2, launch=ranks_on(cluster, [1, 1]))
    pool.signal(0, signal.SIGSTOP)
    pool.run(mixcomm.Communicator.abort, on=[1])  # It dies with this news unread.
    kill(pool, 0)
    assert pool.run(survive, on=[1]) == [[(1,)]]


def reset_connections(comm):
    """As a firewall would: both ends see a reset."""
    unspecified = struct.pack("H14x", socket.AF_UNSPEC)
    for entry in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(int(entry.name))) as link:
            if link.family == socket.AF_INET and link.getpeername():
                ctypes.CDLL(None).connect(link.fileno(), unspecified, len(unspecified))


def test_a_reset_between_living_ranks_does_not_split_the_job(own_ranks, cluster):
    pool = own_ranks(2, launch=ranks_on(cluster, [1, 1]))
    pool.run(reset_connections, on=[0])
    pool.run(await_failure)  # Until then, calls work on new streams.
    assert all("only a majority" in str(error) for error in pool.run(error_of, survive))


def interrupt_shrink(comm):
    interrupt_next_call()
    with pytest.raises(KeyboardInterrupt):
        comm.shrink()


def test_ctrl_c_ends_a_shrink_and_the_others_go_on(own_ranks):
    pool = own_ranks(2)
    pool.run(interrupt_shrink, on=[0])
    assert pool.run(survive, on=[1]) == [[(1,)]]


def refuse_under_mpi(comm):
    error = error_of(comm, mixcomm.Communicator.shrink)
    sum_of_ranks(comm)
    return str(error)


def test_mpi_cannot_shrink_and_says_so(own_ranks):
    for message in own_ranks(2, launch=mpi_ranks, backend="mpi").run(refuse_under_mpi):
        assert "MPI cannot go on once a rank is lost" in message


def test_the_doctor_tells_of_the_change_and_of_no_stuck_call(own_ranks, tmp_path):
    pool = own_ranks(3, trace=tmp_path)
    kill(pool, 0)
    pool.run(survive, on=[1, 2])
    facts = examine(read_trace(tmp_path))
    assert not facts.stalls
    assert [place.rank for place in facts.places] == [1, 2]
    (note,) = facts.notes
    assert note.startswith("the members changed: rank 0 left, which makes 2 (rank 0 died")
