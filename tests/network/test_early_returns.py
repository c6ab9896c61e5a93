"""Calls that return before the peer has answered: a short broadcast on its root, and sends."""

import signal
import time

import numpy as np
import pytest

from mixcomm import CommTimeoutError, MismatchError, PeerLostError
from tests.support.failures import assert_blame, error_of
from tests.support.hosts import Cluster, unavailable
from tests.support.pool import own_hosts, ranks_on

LONG = 300_000  # Elements that take the rendezvous protocol and several streams.
NEXT_CALLS = {
    "broadcast": lambda comm: comm.broadcast(np.ones(2), comm.rank),
    "all_reduce": lambda comm: comm.all_reduce(np.ones(LONG)),
    "close": lambda comm: comm.close(),
}


@pytest.fixture
def connected(own_ranks):
    """A pool whose collectives have their streams, so that a root need not wait for a caller."""

    def new_pool(size=2, **settings):
        pool = own_ranks(size, backend="tcp", **settings)
        for root in range(size):
            pool.run(broadcast, root)
        pool.run(barrier)
        return pool

    return new_pool


def broadcast(comm, root, dtype="float32"):
    x = np.full(3, 7 * (comm.rank == root), dtype)
    comm.broadcast(x, root)
    assert x.tolist() == [7] * 3


def barrier(comm):
    comm.barrier()


def close(comm):
    comm.close()


def next_call(comm, name):
    NEXT_CALLS[name](comm)


@pytest.mark.parametrize("root", [0, 1])
def test_a_root_returns_at_once_and_closes_when_its_peer_has_come(connected, root):
    pool = connected()
    pool.run(broadcast, root, on=[root])
    pool.start(close, on=[root])
    time.sleep(0.2)
    pool.run(broadcast, root, on=[1 - root])
    pool.results(on=[root])


def test_a_root_closes_after_its_peer_has_left(connected):
    pool = connected()
    pool.run(broadcast, 0)
    pool.run(close, on=[1])
    pool.run(close, on=[0])


@pytest.mark.parametrize("name", NEXT_CALLS)
def test_two_roots_find_out_by_their_next_call(connected, name):
    pool = connected()
    for rank in range(2):
        pool.run(broadcast, rank, on=[rank])
    errors = pool.run(error_of, next_call, name)
    assert_blame(errors, MismatchError, [0, 1])
    assert "broadcast(float32[3]" in str(errors[0])


@pytest.mark.parametrize("name", NEXT_CALLS)
def test_a_receiver_that_differs_raises_at_once_and_the_root_by_its_next_call(connected, name):
    pool = connected()
    pool.run(broadcast, 0, on=[0])
    pool.start(error_of, next_call, name, on=[0])
    errors = pool.run(error_of, broadcast, 0, "int32", on=[1]) + pool.results(on=[0])
    assert_blame(errors, MismatchError, [0, 1])


def differ_and_close(comm, odd_rank):
    broadcast(comm, 0, "int32" if comm.rank == odd_rank else "float32")
    assert comm.rank == 0, "a receiver returned"
    comm.close()


@pytest.mark.parametrize("hosts", [(1, 1, 1), (1, 1, 1, 1), (1, 2, 1), (2, 1)], ids=str)
def test_no_receiver_returns_if_any_rank_differs(own_ranks, hosts):
    size = sum(hosts)
    errors = own_ranks(size, launch=own_hosts(hosts)).run(error_of, differ_and_close, size - 2)
    assert_blame(errors, MismatchError, [size - 2])


@pytest.mark.parametrize("name", NEXT_CALLS)
@pytest.mark.parametrize("how", ["dies", "closes"])
def test_a_root_learns_that_its_peer_never_came(connected, how, name):
    pool = connected()
    pool.run(broadcast, 0, on=[0])
    pool.start(error_of, next_call, name, on=[0])
    time.sleep(0.1)
    pool.signal(1, signal.SIGKILL) if how == "dies" else pool.run(close, on=[1])
    assert_blame(pool.results(on=[0], timeout=10), PeerLostError, [1])
    pool.run(close, on=[0], timeout=10)


def test_a_roots_close_times_out(connected):
    pool = connected(timeout=2)
    pool.run(broadcast, 0, on=[0])
    errors = pool.run(error_of, close, on=[0], timeout=10)
    assert_blame(errors, CommTimeoutError, [1])


def broadcast_from_changing_roots(comm):
    random = np.random.default_rng(0)
    for step in range(200):
        root, count = random.integers(comm.size), random.choice([0, 1, 5000, 1 << 18, LONG])
        expected = np.arange(count, dtype=np.int32) + step
        x = expected * (comm.rank == root)
        comm.broadcast(x, int(root), backend="tcp" if step % 7 else "native")
        assert (x == expected).all()
    comm.close()


@pytest.mark.parametrize("size", [2, 3, 5])
def test_broadcasts_from_changing_roots(own_ranks, size):
    own_ranks(size, backend="tcp").run(broadcast_from_changing_roots)


def cpu_seconds_of_a_barrier(comm):
    start = time.thread_time()
    comm.barrier()
    return time.thread_time() - start


def test_waiting_for_a_peer_to_connect_leaves_the_core_free(own_ranks):
    pool = own_ranks(2, backend="tcp")
    pool.start(cpu_seconds_of_a_barrier, on=[0])
    time.sleep(1)
    pool.run(barrier, on=[1])
    assert pool.results(on=[0])[0] < 0.1


def send(comm, count, tag=0):
    comm.send(np.arange(count) + comm.rank, 1 - comm.rank, tag=tag)


def receive(comm, count, tag=0):
    x = np.zeros(count, int)
    comm.recv(x, 1 - comm.rank, tag=tag)
    assert (x == np.arange(count) + 1 - comm.rank).all()


def swap(comm):
    for count in (3, LONG, 0, 10 * LONG, 3):
        x = np.zeros(count, int)
        comm.exchange([(np.arange(count) + comm.rank, 1 - comm.rank)], [(x, 1 - comm.rank)])
        assert (x == np.arange(count) + 1 - comm.rank).all()


def links(comm):
    return comm.stats()["tcp"]["streams"][0]["sockets"]


@pytest.mark.parametrize("first", [0, 1])
def test_an_answer_takes_the_link_that_the_first_send_made(own_ranks, first):
    pool = own_ranks(2, backend="tcp")
    for rank in (first, 1 - first):
        pool.run(send, 3, on=[rank])
    pool.run(receive, 3)
    pool.run(swap)
    assert pool.run(links) == [1, 1]


def race_to_connect(comm):
    for _ in range(20):
        with comm.split(0) as fresh:
            comm.barrier()
            swap(fresh)


def test_either_end_may_win_the_race_to_connect(own_ranks):
    own_ranks(2, backend="tcp").run(race_to_connect)


def begin_to_send(comm):
    comm.send(np.arange(3) + comm.rank, 1 - comm.rank, async_op=True)


def test_both_ends_may_connect_at_once(own_ranks):
    if reason := unavailable():
        pytest.skip(reason)
    with Cluster(2) as cluster:
        pool = own_ranks(2, launch=ranks_on(cluster, (1, 1)), backend="tcp")
        pool.run(barrier)
        cluster.cut_off(1)
        pool.run(begin_to_send)
        cluster.reconnect(1)
        pool.run(receive, 3)
        pool.run(swap)
        assert pool.run(links) == [3, 3]  # One is for collectives.
        pool.run(send, 3, on=[1])
        pool.run(close, on=[1])
        errors = pool.run(error_of, receive, 3, 99, on=[0], timeout=10)
        assert_blame(errors, PeerLostError, [1])


def answer_and_leave(comm):
    receive(comm, 3)
    for tag in range(20):
        send(comm, 1000, tag)
    comm.close()


def test_a_peer_may_answer_and_leave(own_ranks):
    pool = own_ranks(2, backend="tcp")
    pool.run(send, 3, on=[0])
    pool.run(answer_and_leave, on=[1])
    for tag in reversed(range(1, 20)):
        pool.run(receive, 1000, tag, on=[0])
    assert_blame(pool.run(error_of, receive, 1000, 99, on=[0], timeout=10), PeerLostError, [1])


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("call", [send, receive])
@pytest.mark.parametrize("how", ["dies", "closes"])
def test_a_lost_peer_ends_a_transfer_on_either_end_of_the_link(own_ranks, how, call, first):
    pool = own_ranks(2, backend="tcp")
    pool.run(send, 3, on=[first])
    pool.run(receive, 3, on=[1 - first])
    pool.start(error_of, call, LONG, on=[0])
    time.sleep(0.1)
    pool.signal(1, signal.SIGKILL) if how == "dies" else pool.run(close, on=[1])
    assert_blame(pool.results(on=[0], timeout=10), PeerLostError, [1])


def test_an_answer_that_differs_from_its_receive(own_ranks):
    pool = own_ranks(2, backend="tcp")
    pool.run(send, 3, on=[0])
    pool.run(receive, 3, on=[1])
    pool.run(send, 4, on=[1])
    assert_blame(pool.run(error_of, receive, 3, on=[0]), MismatchError, [0, 1])
