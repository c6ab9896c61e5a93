"""Async calls: their handles, their order, their tensors and the GIL."""

import gc
import threading
import time
import weakref

import numpy as np
import pytest
import torch


def hold_back(comm):
    """Rank 1 waits here until rank 0 calls `release`."""
    if comm.rank == 1:
        comm.recv(np.zeros(1), 0, tag=99)


def release(comm):
    if comm.rank == 0:
        comm.send(np.zeros(1), 1, tag=99)


def eventually(condition):
    """The pool's timeout ends the wait if the condition never holds."""
    while not condition():
        time.sleep(0.005)


def time_out_then_finish(comm):
    x = np.full(5, comm.rank + 1)
    hold_back(comm)
    work = comm.all_reduce(x, async_op=True)
    if comm.rank == 0:
        for timeout in (0, 0.05):
            started = time.monotonic()
            with pytest.raises(TimeoutError):
                work.wait(timeout=timeout)
            assert time.monotonic() - started >= timeout
            assert not work.is_completed()
    release(comm)
    assert work.wait(timeout=30) is None
    assert work.is_completed()
    assert work.wait(timeout=0) is None
    return x.tolist()


def test_a_wait_that_times_out_leaves_the_call_running(ranks):
    assert ranks(2).run(time_out_then_finish) == [[3] * 5] * 2


def wait_twice(comm):
    peer = 1 - comm.rank
    storage = np.zeros(6, int)
    work = comm.recv(storage[::2], None, async_op=True)
    comm.send(np.array([1, 2, 3]), peer)
    assert work.wait() == peer
    assert storage.tolist() == [1, 0, 2, 0, 3, 0]
    storage[:] = 9
    assert work.wait() == peer
    assert storage.tolist() == [9] * 6


def test_a_second_wait_returns_the_same_and_writes_nothing(ranks):
    ranks(2).run(wait_twice)


def chain_calls(comm, step):
    """Each call reads what the one before it wrote."""
    x = np.ones(3000 * step)[::step]
    gathered = np.zeros(6000 * step)[::step]
    hold_back(comm)
    works = [comm.all_reduce(x, async_op=True) for _ in range(10)]
    works.append(comm.all_gather(gathered, x, async_op=True))
    release(comm)
    comm.all_reduce(gathered)
    assert all(work.is_completed() for work in works)
    return set(x.tolist()), set(gathered.tolist())


@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
def test_collectives_run_first_in_first_out(ranks, step):
    assert ranks(2).run(chain_calls, step) == [({2**10}, {2**11})] * 2


def poll(comm, step):
    x = np.full(100_000 * step, comm.rank + 1)[::step]
    eventually(comm.all_reduce(x, async_op=True).is_completed)
    return set(x.tolist())


@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
def test_the_result_is_in_place_once_a_poll_says_so(ranks, step):
    assert ranks(2).run(poll, step) == [{3}] * 2


def queue_many(comm):
    xs = [np.array([index + comm.rank]) for index in range(3000)]
    hold_back(comm)
    works = [comm.all_reduce(x, async_op=True) for x in xs]
    release(comm)
    for work in reversed(works):
        work.wait()
    assert np.concatenate(xs).tolist() == list(range(1, 6000, 2))


def test_thousands_of_calls_may_be_queued(ranks):
    ranks(2).run(queue_many)


def run_ahead_as_root(comm):
    """A root that only sends must not overwrite what a slow receiver has yet to read."""
    if comm.rank == 1:
        time.sleep(0.1)
    for index in range(500):
        x = np.full(1 + index % 7 * 100, index if comm.rank == 0 else -1)
        comm.broadcast(x, 0)
        assert (x == index).all()


def test_a_root_far_ahead_of_its_receivers(ranks):
    ranks(3).run(run_ahead_as_root)


def drop_every_reference(comm, wrap, op):
    array = np.full(200_000, 5.0)
    if comm.rank == 1:
        hold_back(comm)
        comm.all_reduce(array) if op == "all_reduce" else comm.recv(array, 0)
        assert set(array.tolist()) == {10 if op == "all_reduce" else 5}
        comm.barrier()
        return
    alive = weakref.ref(array)
    if op == "all_reduce":
        comm.all_reduce(wrap(array), async_op=True)
    else:
        comm.send(wrap(array), 1, async_op=True)
    del array
    gc.collect()
    assert alive() is not None
    release(comm)
    comm.barrier()
    # The handle is gone, so it is for later calls to notice that the tensor can go.
    eventually(lambda: comm.exchange([], [], async_op=True).wait() or alive() is None)


@pytest.mark.parametrize("op", ["all_reduce", "send"])
@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])
def test_a_tensor_lives_until_its_call_completes_and_no_longer(ranks, wrap, op):
    ranks(2).run(drop_every_reference, wrap, op, timeout=10)


def finish_and_drop(comm, async_op):
    for wrap in (np.asarray, torch.from_numpy, memoryview):
        array = np.ones(100)
        alive = weakref.ref(array)
        work = comm.all_reduce(wrap(array), async_op=async_op)
        if async_op:
            work.wait()
        del array, work
        assert alive() is None


@pytest.mark.parametrize("async_op", [False, True])
def test_a_finished_call_keeps_no_reference(ranks, async_op):
    ranks(2).run(finish_and_drop, async_op)


BLOCKING_CALLS = {
    "all_reduce": lambda comm: comm.all_reduce(np.ones(3)),
    "barrier": lambda comm: comm.barrier(),
    "wait": lambda comm: comm.barrier(async_op=True).wait(),
    "exchange": lambda c: c.exchange([(np.ones(3), 1 - c.rank)], [(np.ones(3), 1 - c.rank)]),
}


def be_released_by_another_thread(comm, call):
    """Rank 0's call can end only if a second Python thread runs meanwhile."""
    thread = threading.Timer(0.1, release, [comm])
    thread.start()
    hold_back(comm)
    BLOCKING_CALLS[call](comm)
    thread.join()


@pytest.mark.parametrize("call", BLOCKING_CALLS)
def test_a_waiting_call_releases_the_gil(ranks, call):
    ranks(2).run(be_released_by_another_thread, call, timeout=10)


def compute_during_a_call(comm):
    """Rank 0 makes no call into mixcomm between starting the work and seeing its result."""
    x, received = np.ones(500_000), np.zeros(500_000)
    peer = 1 - comm.rank
    works = [
        comm.all_reduce(x, async_op=True),
        comm.exchange([(np.ones(500_000), peer)], [(received, peer)], async_op=True),
    ]
    if comm.rank == 0:
        eventually(lambda: (x == 2).all() and received.all())
    for work in works:
        work.wait()


def test_async_calls_progress_by_themselves(ranks):
    ranks(2).run(compute_during_a_call, timeout=10)


def use_a_communicator_per_thread(comm):
    totals = {}

    def count_up(group, step):
        with group:
            totals[step] = 0
            for _ in range(200):
                x = np.full(1000, step)
                group.all_reduce(x)
                totals[step] += x[-1]

    threads = [threading.Thread(target=count_up, args=(comm.split(0), s)) for s in (1, 10, 100)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return totals


def test_threads_may_each_use_a_communicator(ranks):
    assert ranks(2).run(use_a_communicator_per_thread) == [{1: 400, 10: 4000, 100: 40_000}] * 2
