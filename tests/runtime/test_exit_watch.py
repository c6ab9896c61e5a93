"""A death on this host is noticed before the dead rank's sockets close."""

import contextlib
import mmap
import os
import select
import signal
import subprocess
import time
from pathlib import Path

import pytest

import mixcomm
from mixcomm.communicator import context_of
from tests.support.failures import error_of
from tests.support.kernel import has_close_range

pytestmark = pytest.mark.skipif(not has_close_range(), reason="it takes close_range")


def keep_sockets_open(comm):
    """Stands for a process that takes a long time to free its memory."""
    fds = [fd for fd in Path("/proc/self/fd").iterdir() if fd.is_socket()]
    comm.split(0).close()  # The pipes come before its messages.
    return subprocess.Popen(["sleep", "100"], pass_fds=[int(fd.name) for fd in fds]).pid


@contextlib.contextmanager
def slow_to_die(pool):
    with contextlib.ExitStack() as stack:
        for pid in pool.run(keep_sockets_open):
            stack.callback(os.kill, pid, signal.SIGKILL)
        yield pool


def blame(comm):
    error = error_of(comm, mixcomm.Communicator.barrier)
    return type(error), list(error.ranks)


@pytest.mark.parametrize("backend", ["native", "tcp"])
@pytest.mark.parametrize("victim", [0, 3])
def test_all_name_the_dead_rank(own_ranks, backend, victim):
    with slow_to_die(own_ranks(4, backend=backend)) as pool:
        pool.signal(victim, signal.SIGKILL)
        errors = pool.run(blame, on=sorted({0, 1, 2, 3} - {victim}))
    assert errors == [(mixcomm.PeerLostError, [victim])] * 3


def lose_one_after_another(comm, victims):
    seen = []
    for victim in victims:
        if comm.world_ranks[comm.rank] == victim:
            os.kill(os.getpid(), signal.SIGKILL)
        error_of(comm, mixcomm.Communicator.barrier)
        comm = comm.shrink()
        seen.append(comm.world_ranks)
    comm.close()
    return seen


def test_the_last_rank_goes_on_alone(own_ranks):
    """That takes certain deaths, and a new watcher for a rank whose watcher has died."""
    with slow_to_die(own_ranks(4, heartbeat_timeout=100)) as pool:
        pool.start(lose_one_after_another, [1, 2, 0])
        assert pool.results(on=[3]) == [[(0, 2, 3), (0, 3), (3,)]]


def die_with_much_memory(comm):
    pids = context_of(comm).all_gather(os.getpid())
    victim = os.pidfd_open(pids[0])
    if comm.rank == 0:
        _memory = mmap.mmap(-1, 500 << 20, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        comm.barrier()
        os.kill(os.getpid(), signal.SIGKILL)
    with contextlib.suppress(mixcomm.PeerLostError), comm:
        while True:
            comm.barrier()
    return select.select([victim], [], [], 0)[0] == [victim]


def test_a_survivor_outlives_the_dead_rank_so_that_a_launcher_blames_the_right_one(own_ranks):
    pool = own_ranks(3)
    pool.start(die_with_much_memory)
    assert pool.results(on=[1, 2]) == [True, True]


def hear_of_a_death_first(comm):
    """As when another rank's error overtakes the end of the dead rank's link."""
    victim = os.pidfd_open(context_of(comm).all_gather(os.getpid())[0])
    group = context_of(comm).group
    if comm.rank == 0:
        while not group.has_left(1):
            time.sleep(0.01)
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    group.fail(mixcomm.PeerLostError("rank 0 died", [0]), seen=True)
    comm.close()
    return select.select([victim], [], [], 0)[0] == [victim]


def test_it_also_outlives_a_rank_of_whose_death_it_was_only_told(own_ranks):
    pool = own_ranks(2)
    pool.start(hear_of_a_death_first)
    assert pool.results(on=[1]) == [True]


def seconds_to_close(comm):
    began = time.monotonic()
    comm.close()
    return time.monotonic() - began


def test_closing_waits_for_no_process_that_lives(own_ranks):
    """That wait would take 5 s, for a peer that has closed before or that has yet to."""
    pool = own_ranks(3)
    for rank in range(3):
        assert pool.run(seconds_to_close, on=[rank])[0] < 4
