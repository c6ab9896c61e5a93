"""How sends and receives are matched. test_ops.py covers what they carry."""

import time

import numpy as np
import pytest

SMALL, LARGE = 3, 150_001
both_sizes = pytest.mark.parametrize("count", [SMALL, LARGE])


@pytest.fixture(autouse=True)
def _alone_a_rank_sends_to_itself(backend, pool):
    if pool.size == 1:
        backend.require("self-send")


def message(count, src, label=0):
    return np.arange(count) * 10_000 + 100 * label + src


def neighbours(comm):
    return (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size


def expect(comm, count, src, label=0, **options):
    x = np.full(count, -1)
    assert comm.recv(x, src, **options) == src
    np.testing.assert_array_equal(x, message(count, src, label))


def wait_all(works):
    return [work.wait() for work in works]


def relay(comm, count):
    dst, src = neighbours(comm)
    if comm.rank > 0:
        expect(comm, count, src)
    if dst > 0:
        assert comm.send(message(count, comm.rank), dst) is None


@both_sizes
def test_blocking_calls_along_a_chain(pool, count):
    if pool.size == 1:
        pytest.skip("a blocking send needs another rank")
    pool.run(relay, count)


def send_first_then_receive(comm, count):
    dst, src = neighbours(comm)
    sending = comm.send(message(count, comm.rank), dst, async_op=True)
    expect(comm, count, src)
    assert sending.wait() is None


def test_all_start_a_large_send_before_receiving(pool):
    pool.run(send_first_then_receive, 1_000_003)


def poll_only(comm, count):
    dst, src = neighbours(comm)
    x = np.full(count, -1)
    works = [
        comm.send(message(count, comm.rank), dst, async_op=True),
        comm.recv(x, src, async_op=True),
    ]
    while not all(work.is_completed() for work in works):
        time.sleep(0.001)
    np.testing.assert_array_equal(x, message(count, src))


@both_sizes
def test_polling_is_enough_to_finish(pool, count):
    pool.run(poll_only, count)


def send_a_stream(comm):
    dst, src = neighbours(comm)
    counts = [SMALL, LARGE, 0, 2047, 2048, 2049, SMALL] + [500] * 200
    works = [
        comm.send(message(count, comm.rank, label), dst, async_op=True)
        for label, count in enumerate(counts)
    ]
    for label, count in enumerate(counts):
        expect(comm, count, src, label)
    wait_all(works)


def test_messages_with_one_tag_arrive_in_order(pool):
    pool.run(send_a_stream)


def receive_tags_backwards(comm, count):
    dst, src = neighbours(comm)
    tags = [0, 7, 1, 32767]
    works = [comm.send(message(count, comm.rank, t), dst, tag=t, async_op=True) for t in tags]
    for tag in reversed(tags):
        expect(comm, count, src, tag, tag=tag)
    wait_all(works)


@both_sizes
def test_tags_out_of_order(backend, pool, count):
    backend.require("tags")
    pool.run(receive_tags_backwards, count)


def receive_the_last_of_many_first(comm):
    """More unclaimed data than a fixed buffer would hold lies ahead of the wanted message."""
    dst, src = neighbours(comm)
    tags = range(200)
    works = [comm.send(message(1500, comm.rank, t), dst, tag=t, async_op=True) for t in tags]
    for tag in reversed(tags):
        expect(comm, 1500, src, tag, tag=tag)
    wait_all(works)


def test_many_unclaimed_messages_do_not_block_a_later_one(backend, pool):
    backend.require("tags")
    pool.run(receive_the_last_of_many_first)


def receive_from_anyone(comm, count, async_op):
    peers = [peer for peer in range(comm.size) if peer != comm.rank] or [comm.rank]
    works = [comm.send(message(count, comm.rank), peer, async_op=True) for peer in peers]
    senders = []
    for _ in peers:
        x = np.full(count, -1)
        result = comm.recv(x, None, async_op=async_op)
        senders.append(result.wait() if async_op else result)
        np.testing.assert_array_equal(x, message(count, senders[-1]))
    wait_all(works)
    assert sorted(senders) == peers


@both_sizes
@pytest.mark.parametrize("async_op", [False, True])
def test_any_source(backend, pool, count, async_op):
    backend.require("any-source")
    pool.run(receive_from_anyone, count, async_op)


def receive_one_tag_from_anyone(comm):
    dst, src = neighbours(comm)
    works = [comm.send(message(SMALL, comm.rank, t), dst, tag=t, async_op=True) for t in (1, 2)]
    for tag in (2, 1):
        x = np.full(SMALL, -1)
        assert comm.recv(x, None, tag=tag) == src
        np.testing.assert_array_equal(x, message(SMALL, src, tag))
    wait_all(works)


def test_any_source_still_matches_the_tag(backend, pool):
    backend.require("any-source", "tags")
    pool.run(receive_one_tag_from_anyone)


def send_to_self(comm, count):
    sending = comm.send(message(count, comm.rank), comm.rank, async_op=True)
    expect(comm, count, comm.rank)
    sending.wait()


@both_sizes
def test_a_rank_may_send_to_itself(backend, pool, count):
    backend.require("self-send")
    pool.run(send_to_self, count)


def exchange_twice_with_everyone(comm, async_op):
    pairs = [(peer, count) for count in (40_001, SMALL) for peer in range(comm.size)]
    sends = [(message(count, comm.rank, peer), peer) for peer, count in pairs]
    recvs = [(np.full(count, -1), peer) for peer, count in pairs]
    result = comm.exchange(sends, recvs, async_op=async_op)
    assert (result.wait() if async_op else result) is None
    for x, peer in recvs:
        np.testing.assert_array_equal(x, message(x.size, peer, comm.rank))


@pytest.mark.parametrize("async_op", [False, True])
def test_exchange_with_everyone(backend, pool, async_op):
    backend.require("self-send")
    pool.run(exchange_twice_with_everyone, async_op)


def exchange_against_plain_calls(comm):
    dst, src = neighbours(comm)
    assert comm.exchange([], []) is None
    sending = comm.exchange([(message(LARGE, comm.rank), dst)], [], async_op=True)
    expect(comm, LARGE, src)
    sending.wait()


def test_exchange_is_not_a_collective(pool):
    pool.run(exchange_against_plain_calls)


def send_across_a_collective(comm, count):
    """Rank 0 reaches the all-reduce only if the last rank's send moves while that one is in it."""
    last = comm.size - 1
    total = np.ones(4)
    if comm.rank == last:
        sending = comm.send(message(count, last), 0, async_op=True)
    if comm.rank == 0:
        expect(comm, count, last)
    comm.all_reduce(total)
    if comm.rank == last:
        sending.wait()
    assert total.tolist() == [comm.size] * 4


@both_sizes
def test_sends_progress_during_a_collective(pool, count):
    pool.run(send_across_a_collective, count)


def receive_behind_a_queued_collective(comm):
    """The other way round: rank 0's all-reduce cannot finish until its later send has."""
    last = comm.size - 1
    total = np.ones(4)
    if comm.rank == last > 0:
        expect(comm, LARGE, 0)
    reducing = comm.all_reduce(total, async_op=True)
    if comm.rank == 0 < last:
        comm.send(message(LARGE, 0), last)
    reducing.wait()
    assert total.tolist() == [comm.size] * 4


def test_sends_do_not_queue_behind_collectives(pool):
    pool.run(receive_behind_a_queued_collective)
