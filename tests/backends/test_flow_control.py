"""Messages that are not matched: how many may pile up, and who is told of one that never is."""

import time

import numpy as np
import pytest

import mixcomm
from tests.support.failures import assert_blame, error_of
from tests.support.mpi_ranks import mpi_ranks
from tests.support.pool import RankPool

CREDIT, OVERHEAD = 8 << 20, 256
each_backend = pytest.mark.parametrize("backend", ["native", "tcp", "mpi", "gloo"])


@pytest.fixture(scope="module")
def flow():
    with RankPool(2, launch=mpi_ranks, backends=["tcp", "mpi", "gloo"]) as pool:
        yield pool


def run_ahead(world, backend, nbytes):
    """Rank 1 keeps reading, for another tag. Returns how many of rank 0's sends ended unmatched."""
    count, ended = 2 * CREDIT // (nbytes + OVERHEAD), None
    with world.split(0) as comm:
        if comm.rank == 0:
            xs = np.arange(count, dtype=np.uint8).repeat(nbytes).reshape(count, -1)
            works = [comm.send(x, 1, backend=backend, async_op=True) for x in xs]
            comm.send(np.zeros(1), 1, tag=1, backend=backend)  # It overtakes them all.
            time.sleep(0.1)
            # Asking after a send on Gloo takes a thread, and none can have ended there.
            ended = sum(work.is_completed() for work in works[:: 500 if backend == "gloo" else 1])
        else:
            comm.recv(np.zeros(1), 0, tag=1, backend=backend)
        world.barrier(backend="native")
        for index in range(count if comm.rank == 1 else 0):
            comm.recv(x := np.zeros(nbytes, np.uint8), 0, backend=backend)
            assert (x == index % 256).all()
        world.barrier(backend="native")
        if backend != "gloo":  # The credit is back, so these need no receiver.
            comm.send(np.ones(1), 1 - comm.rank, backend=backend)
            comm.recv(np.ones(1), 1 - comm.rank, backend=backend)
    return ended


@each_backend
def test_a_sender_that_runs_ahead_is_held_back(flow, backend):
    ended = flow.run(run_ahead, backend, 2000)[0]
    assert ended == (0 if backend == "gloo" else CREDIT // (2000 + OVERHEAD))


def send_before_receiving(comm, backend):
    """Far more than the credit passes, but little at a time, so every send must be eager."""
    x = np.ones(250)
    for _ in range(3 * CREDIT // x.nbytes):
        comm.send(x, 1 - comm.rank, backend=backend)
        comm.recv(x, 1 - comm.rank, backend=backend)


@pytest.mark.parametrize("backend", ["native", "tcp", "mpi"])
def test_a_sender_that_is_not_ahead_is_never_held_back(flow, backend):
    flow.run(send_before_receiving, backend)


def match_backwards(comm, backend, first):
    """A search through a list for each would take minutes."""
    count = 100_000
    xs = np.arange(count).reshape(-1, 1) * (comm.rank == 0)
    works = []
    if comm.rank == (0 if first == "sends" else 1):
        post = comm.send if comm.rank == 0 else comm.recv
        works = [
            post(x, 1 - comm.rank, tag=t, backend=backend, async_op=True) for t, x in enumerate(xs)
        ]
    comm.barrier()
    if comm.rank == (1 if first == "sends" else 0):
        post = comm.send if comm.rank == 0 else comm.recv
        for tag in reversed(range(count)):
            post(xs[tag], 1 - comm.rank, tag=tag, backend=backend)
    for work in works:
        work.wait()
    assert xs.ravel().tolist() == list(range(count))


@pytest.mark.parametrize("first", ["sends", "receives"])
def test_many_tags_in_reverse(ranks, first):
    ranks(2).run(match_backwards, "native", first)


def send_in_vain(world, backend, count, closes_first):
    comm = world.split(0)

    def send_and_close(comm):
        if closes_first != "receiver, before the send":
            comm.send(np.ones(count), 1, backend=backend, async_op=True)
        world.barrier(backend="native")
        time.sleep(0 if closes_first == "sender" else 0.3)
        if closes_first == "receiver, before the send":
            comm.send(np.ones(count), 1, backend=backend)
        comm.close()

    if comm.rank == 0:
        error = error_of(comm, send_and_close)
        comm.close()
        return error
    world.barrier(backend="native")
    time.sleep(0.2 if closes_first == "sender" else 0)
    return comm.close()


@pytest.mark.parametrize("closes_first", ["sender", "receiver", "receiver, before the send"])
@pytest.mark.parametrize("count", [4, 1 << 17], ids=["eager", "rendezvous"])
@each_backend
def test_a_send_that_nobody_receives_is_an_error(flow, backend, count, closes_first):
    error, *_ = flow.run(send_in_vain, backend, count, closes_first)
    assert_blame([error], mixcomm.PeerLostError, [1])
    assert "rank 1 exited or closed the communicator without matching" in str(error)
