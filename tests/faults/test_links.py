"""Faults of the network are told from deaths, and a starved rank from a stopped one."""

import contextlib
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

import mixcomm
from mixcomm import CommTimeoutError, PeerLostError
from mixcomm.communicator import context_of
from tests.network.sockets import own_sockets, reset
from tests.support import cgroups
from tests.support.failures import assert_blame, await_failure, error_of
from tests.support.pool import own_hosts, ranks_on

TIMEOUT = 2
TCP_REPAIR = 19


def reset_control_link(comm, peer, quietly=False):
    """Only this end hears of it if that is done `quietly`, as when a gateway forgets the link."""
    address = context_of(comm).control.routes[peer][1]
    with own_sockets() as (_, connections):
        (link, *_) = (each for each in connections if each.getpeername()[0] == address)
        if quietly:
            link.setsockopt(socket.IPPROTO_TCP, TCP_REPAIR, 1)
        reset(link)


def survivors(comm):
    try:
        return comm.shrink().world_ranks
    except mixcomm.CommError as error:
        return "shut out" if "shut out" in str(error) and " on host1 " in str(error) else error


def assert_one_account(errors, kind, ranks, cause):
    assert_blame(errors, kind, ranks)
    assert {error._cause for error in errors} == {cause}, errors


def test_a_reset_link_is_no_death_and_one_of_its_ends_goes_on(own_ranks):
    pool = own_ranks(3, launch=own_hosts((1, 1, 1)))
    pool.run(reset_control_link, 2, on=[1])
    errors = pool.run(await_failure)
    assert_one_account(errors, PeerLostError, [1, 2], "network")
    for error in errors:
        assert "rank 1 on host1 (10.77.0.2) and rank 2 on host2 (10.77.0.3) broke" in str(error)
    if_1_stays, if_2_stays = [(0, 1), (0, 1), "shut out"], [(0, 2), "shut out", (0, 2)]
    assert pool.run(survivors) in (if_1_stays, if_2_stays)


@pytest.mark.slow
def test_both_ends_learn_of_a_reset_at_one_and_neither_goes_on_alone(own_ranks):
    pool = own_ranks(2, launch=own_hosts((1, 1), ipv4=False, ipv6=True))
    pool.run(reset_control_link, 1, True, on=[0])
    errors = pool.run(await_failure)
    assert_one_account(errors, PeerLostError, [0, 1], "network")
    assert all("host0 (fd77::1) and rank 1 on host1 (fd77::2)" in str(each) for each in errors)
    assert pool.run(survivors) == ["shut out"] * 2


def stop(pool, rank):
    (pid,) = pool.run(own_pid, on=[rank])
    pool.signal(rank, signal.SIGSTOP)
    while any(" T " not in (thread / "stat").read_text() for thread in threads_of(pid)):
        time.sleep(0.01)


def own_pid(_):
    return os.getpid()


def threads_of(pid):
    return list(Path(f"/proc/{pid}/task").iterdir())


def send_control_message(comm):
    context_of(comm).group.set_value("unread", b"")


@pytest.mark.slow
def test_a_death_that_resets_the_link_is_a_death(own_ranks):
    pool = own_ranks(2, launch=own_hosts((1, 1)))
    stop(pool, 1)
    pool.run(send_control_message, on=[0])
    pool.signal(1, signal.SIGKILL)
    assert_one_account(pool.run(await_failure, on=[0]), PeerLostError, [1], "died")
    assert pool.run(survivors, on=[0]) == [(0,)]


def reduce(comm, count):
    comm.all_reduce(np.ones(count))


def pass_around(comm, count):
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    comm.exchange([(np.ones(count), after)], [(np.ones(count), before)])
    comm.barrier()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["native", "gloo"])
@pytest.mark.parametrize("call", [reduce, pass_around])
def test_a_port_that_drops_large_packets_is_named(cluster, own_ranks, call, backend):
    pool = own_ranks(4, launch=ranks_on(cluster, (1, 1, 2)), backend=backend)
    pool.run(call, 1)
    cluster.drop_large_packets(2)
    errors = pool.run(time_out, call, 1 << 18)
    assert_one_account(errors, CommTimeoutError, [2, 3], "network")
    for error in errors:
        assert "for the network at host2 (10.77.0.3):" in str(error)
        assert "rank 0 on host0 (10.77.0.1) and ranks 2, 3 on host2" in str(error)
        assert "MTU" in str(error)
    pool.run(close)


def close(comm):
    comm.close()


def time_out(comm, call, *arguments):
    """Starting may take longer than this timeout."""
    context_of(comm).group.timeout = TIMEOUT
    return error_of(comm, call, *arguments)


@pytest.mark.slow
def test_a_link_that_drops_all_in_one_direction_is_named(cluster, own_ranks):
    pool = own_ranks(3, launch=ranks_on(cluster, (1, 1, 1)))
    pool.run(pass_around, 1)
    cluster[1].configure("ip neighbour replace 10.77.0.3 lladdr 02:00:00:00:00:01 dev eth0")
    errors = pool.run(time_out, pass_around, 1)
    assert_one_account(errors, CommTimeoutError, [1, 2], "network")
    for error in errors:
        assert "on host1 (10.77.0.2) and rank 2 on host2 (10.77.0.3), packets are" in str(error)


@pytest.mark.slow
def test_of_a_stopped_rank_no_more_is_said_than_is_known(own_ranks):
    pool = own_ranks(4, launch=own_hosts((1, 2, 1)))
    stop(pool, 2)
    stop(pool, 3)
    (error,) = pool.run(time_out, reduce, 1, on=[0])
    assert_one_account([error], CommTimeoutError, [2, 3], "timeout")
    assert "rank 2: no answer (stopped by a signal" in str(error)
    assert "rank 3: no answer (perhaps stopped or starved of CPU, since the host host2" in str(
        error
    )


@contextlib.contextmanager
def starved(pid):
    """The process shares a hundredth of a core with a busy loop, and has the lowest priority."""
    with contextlib.ExitStack() as stack:
        try:
            cgroup = stack.enter_context(cgroups.cpu_limited(0.01))
        except cgroups.Unavailable as reason:
            pytest.skip(str(reason))
        core = {min(os.sched_getaffinity(0))}
        loop = stack.enter_context(subprocess.Popen(["sh", "-c", "while :; do :; done"]))
        stack.callback(loop.kill)
        os.sched_setaffinity(loop.pid, core)
        for thread in (int(each.name) for each in threads_of(pid)):
            os.sched_setaffinity(thread, core)
            os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
            stack.callback(os.sched_setscheduler, thread, os.SCHED_OTHER, os.sched_param(0))
        for process in (loop.pid, pid):
            (cgroup / "cgroup.procs").write_text(str(process))
            stack.callback((cgroup.parent / "cgroup.procs").write_text, str(process))
        os.setpriority(os.PRIO_PROCESS, loop.pid, -20)
        time.sleep(1)  # The scheduler owes a newcomer one turn.
        yield


SPLIT = []


def split_off(comm):
    SPLIT.append(comm.split(0))


def time_out_and_miss_heartbeats(comm):
    timeout = time_out(SPLIT[0], reduce, 1)
    context_of(comm).group.watch_heartbeats(1.0, required=True)
    return timeout, await_failure(comm)


@pytest.mark.slow
def test_a_starved_rank_is_called_so(own_ranks):
    pool = own_ranks(2)
    pool.run(split_off)
    with starved(*pool.run(own_pid, on=[1])):
        (errors,) = pool.run(time_out_and_miss_heartbeats, on=[0])
    for error, kind in zip(errors, (CommTimeoutError, PeerLostError), strict=True):
        assert_one_account([error], kind, [1], "starved")
        assert "ready to run, but starved of CPU" in str(error)
