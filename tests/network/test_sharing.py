"""Communicators share their streams and rings, and none can hold up or harm another."""

import contextlib
import os
import random
import resource
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import mixcomm
from mixcomm import CommError, PeerLostError
from mixcomm.communicator import context_of
from tests.network.sockets import own_sockets
from tests.support.pool import own_hosts

KIB, MIB = 1 << 10, 1 << 20
BACKENDS = pytest.mark.parametrize("backend", ["native", "tcp"])


def numbers(nbytes, first=0):
    return np.arange(first, first + nbytes // 4, dtype=np.int32)


def pass_round(comm, nbytes, seed=0, backend=None):
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    got = np.zeros(nbytes // 4, np.int32)
    comm.exchange([(numbers(nbytes, seed + comm.rank), after)], [(got, before)], backend=backend)
    assert np.array_equal(got, numbers(nbytes, seed + before))


def reduce(comm, nbytes, seed=0, backend=None):
    x = numbers(nbytes, seed)
    comm.all_reduce(x, backend=backend)
    assert np.array_equal(x, comm.size * numbers(nbytes, seed))


@contextlib.contextmanager
def splits(comm, count):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(comm.split(0)) for _ in range(count)]


def shared_kib():
    status = Path("/proc/self/status").read_text()
    return int(status.split("RssShmem:")[1].split()[0])


def count_sockets(comm):
    with splits(comm, 20) as groups:
        for group in groups:
            reduce(group, MIB, backend="tcp")
            pass_round(group, MIB, backend="tcp")
        with own_sockets() as (listeners, connections):
            return len(listeners), len(connections)


@BACKENDS  # The parent's. On `native`, it is the first child that starts `tcp`.
def test_streams_grow_with_the_peers_alone(own_ranks, backend):
    for listeners, connections in own_ranks(3, backend=backend, tcp_streams=2).run(count_sockets):
        assert listeners == 1
        assert connections <= 2 * 3 * 2  # Peers, connections to each, and their streams.


def memory_of_more_sends(comm):
    pass_round(comm, 8 * MIB)
    with splits(comm, 8) as groups:
        before = shared_kib()
        for group in groups:
            pass_round(group, 8 * MIB)
        return shared_kib() - before


def test_rings_grow_with_the_peers_alone(ranks):
    assert max(ranks(3).run(memory_of_more_sends)) < 512


def open_many_files(comm):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
    with mixcomm.init():
        return resource.getrlimit(resource.RLIMIT_NOFILE)[0], min(hard, 1 << 20)


def test_init_raises_the_limit_on_open_files(ranks):
    for soft, most in ranks(2).run(open_many_files):
        assert soft == most


def work_on_threads(comm, seconds):
    def work(index, group):
        draw, pause, goes_on = random.Random(index), random.Random(), np.ones(1)
        deadline = time.monotonic() + seconds
        while goes_on[0]:
            nbytes = draw.choice([0, 4, 20, 4 * KIB, 31 * KIB, 200 * KIB, MIB, 9 * MIB])
            time.sleep(pause.choice([0, 0, 0, 0.003]))
            draw.choice([reduce, pass_round])(group, nbytes, draw.randrange(1000))
            goes_on[0] = time.monotonic() < deadline
            group.broadcast(goes_on, draw.randrange(group.size))

    with splits(comm, 4) as groups, ThreadPoolExecutor(len(groups)) as pool:
        list(pool.map(work, range(len(groups)), groups))


@BACKENDS
def test_communicators_on_threads_get_their_own_data(own_ranks, backend):
    own_ranks(3, backend=backend).run(work_on_threads, 1)


def overtake(comm):
    """Rank 0 makes the call that is ahead on the streams only after those that are behind."""
    with splits(comm, 2) as (slow, quick):
        x, token = numbers(64 * MIB), np.zeros(1)
        work = slow.all_reduce(x, async_op=True) if comm.rank else None
        time.sleep(0.1)
        quick.broadcast(token, 0)  # The root leaves before rank 1's part of this has come.
        quick.send(token, 0) if comm.rank else quick.recv(token, 1)
        reduce(quick, MIB)
        work.wait() if work else slow.all_reduce(x)
        assert np.array_equal(x, 2 * numbers(64 * MIB))


def test_a_call_overtakes_one_that_the_peer_has_yet_to_make(own_ranks):
    own_ranks(2, backend="tcp").run(overtake)


def send_ahead_on_each(comm, count):
    with splits(comm, 6) as groups:
        messages = [(group, tag) for group in groups for tag in range(count)]
        for group, tag in messages if comm.rank else []:
            group.send(numbers(30 * KIB, tag), 0, tag=tag)
        comm.barrier()
        for group, tag in [] if comm.rank else reversed(messages):
            group.recv(got := numbers(30 * KIB), 1, tag=tag)
            assert np.array_equal(got, numbers(30 * KIB, tag))


@BACKENDS
def test_one_communicators_eager_messages_leave_room_for_anothers(own_ranks, backend):
    own_ranks(2, backend=backend).run(send_ahead_on_each, 20)


def send_behind_leftovers(comm):
    with contextlib.suppress(CommError), comm.split(0) as doomed:
        for _ in range(200 * comm.rank):  # More than any buffer holds, and never received.
            doomed.send(numbers(30 * KIB), 0, async_op=True)
        comm.barrier()
        context_of(doomed).group.abort("gave up")
    x = numbers(30 * KIB, comm.rank)
    for step in ("send", "barrier") if comm.rank else ("barrier", "recv"):
        comm.barrier() if step == "barrier" else getattr(comm, step)(x, 1 - comm.rank)
    assert np.array_equal(x, numbers(30 * KIB, 1))


@BACKENDS
def test_what_a_closed_communicator_left_unread_holds_up_no_send(own_ranks, backend):
    own_ranks(2, backend=backend).run(send_behind_leftovers)


def call_beside_a_long_one(comm):
    with splits(comm, 2) as (bulk, brief):
        work, ended = bulk.all_reduce(numbers(16 * MIB), async_op=True), np.zeros(1)
        while not ended[0]:
            ended[0] = work.is_completed()
            brief.all_reduce(ended)
        work.wait()
        return [stream["sent_bytes"] for stream in bulk.stats()["native"]["streams"]]


@pytest.mark.slow
def test_a_long_message_leaves_the_first_stream_to_another_communicator(own_ranks):
    pool = own_ranks(2, launch=own_hosts((1, 1), flow_rate="100mbit"), tcp_streams=3)
    for sent in pool.run(call_beside_a_long_one):
        assert sent[0] < sum(sent) / 8


def fail_halfway(comm):
    for call in ("all_reduce", "exchange") * 3:
        doomed = comm.split(0)
        x, got, peer = numbers(64 * MIB), numbers(64 * MIB), 1 - comm.rank
        arguments = [x] if call == "all_reduce" else [[(x, peer)], [(got, peer)]]
        with contextlib.suppress(CommError), doomed:
            work = getattr(doomed, call)(*arguments, async_op=True)
            reduce(comm, MIB)
            context_of(doomed).group.abort("gave up") if comm.rank else None
            work.wait()
        x[:] = got[:] = -1
        reduce(comm, 4 * MIB)
        pass_round(comm, 4 * MIB)
        assert (x == -1).all()
        assert (got == -1).all()


@pytest.mark.slow
@BACKENDS
def test_a_communicator_that_fails_in_a_long_message_harms_no_other(own_ranks, backend):
    own_ranks(2, backend=backend).run(fail_halfway)


def outlive_the_parent(_, backend):
    before = len(os.listdir("/proc/self/fd"))
    with mixcomm.init(backend=backend) as parent:
        child = parent.split(0, key=-parent.rank)
    with child, child.split(0) as grandchild:
        reduce(grandchild, MIB)
        pass_round(grandchild, MIB)
    return len(os.listdir("/proc/self/fd")) - before


@BACKENDS
def test_the_last_communicator_closes_what_they_share(own_ranks, backend):
    assert own_ranks(3).run(outlive_the_parent, backend) == [0] * 3


def start_late(_):
    """One rank has closed the transport that the other would go on using."""
    parent = mixcomm.init()
    with parent.split(0) as child:
        parent.barrier(backend="tcp")
        if parent.rank == 0:
            parent.close()
        reduce(child, 4, backend="tcp")
    parent.close()


def test_a_child_that_cannot_share_has_streams_of_its_own(ranks):
    ranks(2).run(start_late)


def wait_for_another_tag(comm):
    with comm.split(0) as group:
        if comm.rank:
            group.send(np.ones(1), 0, tag=1)
        else:
            with pytest.raises(PeerLostError, match="rank 1 exited or closed"):
                group.recv(np.ones(1), 1, tag=2)


@BACKENDS
def test_a_closed_communicator_ends_a_receive_although_the_streams_stay(own_ranks, backend):
    own_ranks(2, backend=backend).run(wait_for_another_tag)


def check_health(_, count):
    with mixcomm.init(backend="tcp") as comm:
        x = np.full(4, comm.rank)
        if comm.rank == 0:
            with own_sockets() as ((listener,), _):
                address = listener.getsockname()
            for _ in range(count):
                with socket.create_connection(address, 20) as stranger:
                    stranger.sendall(b"GET /healthz HTTP/1.1\r\n\r\n")
        comm.barrier(backend="native")
        if comm.rank == 1:
            comm.send(x, 0)
            return
        time.sleep(1.5)  # The sender has stopped waiting for its receipt, and has left.
        comm.recv(x, 1)
        assert (x == 1).all()


@pytest.mark.slow
def test_more_strangers_than_a_listeners_queue_holds_lose_no_send(own_ranks):
    own_ranks(2, launch=own_hosts((2,))).run(check_health, socket.SOMAXCONN + 1000)
