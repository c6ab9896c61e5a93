"""A communicator's identity, its barrier, and the communicators split from it."""

import time

import numpy as np
import pytest

from tests.conformance.cases import COLLECTIVES, Case, check_cases


def identity(comm):
    return comm.rank, comm.size, comm.world_ranks


def test_identity(pool):
    world = tuple(range(pool.size))
    assert pool.run(identity) == [(rank, pool.size, world) for rank in world]


def name_the_backend(comm, name):
    assert name in comm.backends
    x = np.ones(3)
    comm.all_reduce(x, backend=name)
    assert x.tolist() == [comm.size] * 3
    before = comm.stats()[name]["calls"]
    comm.barrier()
    assert comm.stats()[name]["calls"] == before + 1


def test_calls_run_on_the_backend_under_test(backend, pool):
    pool.run(name_the_backend, backend.name)


def time_a_barrier(comm, late, async_op):
    if comm.rank == late:
        time.sleep(0.05)
    entered = time.monotonic()
    result = comm.barrier(async_op=async_op)
    assert (result.wait() if async_op else result) is None
    return entered, time.monotonic()


@pytest.mark.parametrize("async_op", [False, True])
def test_nobody_leaves_a_barrier_before_all_have_entered(pool, async_op):
    for late in {0, pool.size - 1}:
        entered, left = zip(*pool.run(time_a_barrier, late, async_op), strict=True)
        assert min(left) >= max(entered)


def split_and_use(comm, colors, keys):
    group = comm.split(colors[comm.rank], key=keys[comm.rank])
    if group is None:
        return None
    with group:
        check_cases(group, [Case(op, seed=colors[comm.rank]) for op in COLLECTIVES])
        if group.size > 1:
            check_cases(group, [Case("send_recv")])
        return identity(group)


@pytest.mark.parametrize(
    ("color", "key"),
    [
        pytest.param(lambda rank: 0, lambda rank: None, id="copy"),
        pytest.param(lambda rank: rank % 2, lambda rank: None, id="parity"),
        pytest.param(lambda rank: rank // 3, lambda rank: -rank, id="reversed"),
        pytest.param(lambda rank: 7, lambda rank: rank % 2, id="tied-keys"),
        pytest.param(lambda rank: rank, lambda rank: None, id="alone"),
        pytest.param(lambda rank: 1 if rank else None, lambda rank: None, id="without-rank-0"),
        pytest.param(lambda rank: None, lambda rank: None, id="nobody"),
    ],
)
def test_split(pool, color, key):
    world = range(pool.size)

    def expected(rank):
        if color(rank) is None:
            return None
        members = sorted((r for r in world if color(r) == color(rank)), key=lambda r: key(r) or 0)
        return members.index(rank), len(members), tuple(members)

    results = pool.run(split_and_use, [color(r) for r in world], [key(r) for r in world])
    assert results == [expected(rank) for rank in world]


def split_twice(comm):
    with comm.split(0, key=-comm.rank) as backwards, backwards.split(backwards.rank % 2) as half:
        members = np.full(half.size, -1)
        half.all_gather(members, np.array([comm.rank]))
        assert tuple(members) == half.world_ranks
        return half.world_ranks


def test_nested_splits_know_their_world_ranks(pool):
    backwards = tuple(reversed(range(pool.size)))
    expected = [backwards[backwards.index(rank) % 2 :: 2] for rank in range(pool.size)]
    assert pool.run(split_twice) == expected


def start_in_opposite_orders(comm):
    with comm.split(0) as copy:
        calls = [(comm, np.full(50_000, 1)), (copy, np.full(50_000, 100))]
        ordered = calls[::-1] if comm.rank % 2 else calls
        for work in [group.all_reduce(x, async_op=True) for group, x in ordered]:
            work.wait()
        return [set(x.tolist()) for _, x in calls]


def test_each_communicator_has_an_order_of_its_own(pool):
    assert pool.run(start_in_opposite_orders) == [[{pool.size}, {100 * pool.size}]] * pool.size


def send_on_both(comm):
    dst, src = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    with comm.split(0) as copy:
        works = [
            comm.send(np.array([1]), dst, async_op=True),
            copy.send(np.array([2]), dst, async_op=True),
        ]
        received = np.zeros(2, int)
        copy.recv(received[1:], src)
        comm.recv(received[:1], src)
        for work in works:
            work.wait()
    return received.tolist()


def test_messages_stay_within_their_communicator(backend, pool):
    if pool.size == 1:
        backend.require("self-send")
    assert pool.run(send_on_both) == [[1, 2]] * pool.size
