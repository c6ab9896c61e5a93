"""A signal handler that interrupts a waiting call may make calls, close the group or exit."""

import contextlib
import os
import signal
import threading
import time

import numpy as np
import pytest

import mixcomm
from mixcomm.compress import CompressedAllReduce
from tests.support.failures import error_of
from tests.support.mpi_ranks import mpi_ranks
from tests.support.pool import RankPool
from tests.support.scripts import run_script

COUNT = 300_000  # Many steps, so that the peer cannot finish the call alone.
BACKENDS = ["native", "tcp", "gloo", "mpi"]


@pytest.fixture(scope="module")
def pair():
    with RankPool(2, launch=mpi_ranks, backend="native") as pool:
        yield pool


def reducing(comm):
    return comm.all_reduce


def awaiting(comm):
    return lambda x: comm.all_reduce(x, async_op=True).wait()


def compressing(comm):
    return CompressedAllReduce(comm, "fp16")


def exchanging(comm):
    return lambda x: comm.exchange([(2 * x, 1 - comm.rank)], [(x, 1 - comm.rank)])


def fusing(comm):
    return lambda x: comm.all_reduce_many(np.split(x, 3))


def splitting(comm):
    def call(x):
        with comm.split(0) as child:
            x *= child.size

    return call


@contextlib.contextmanager
def handling(handler):
    before = signal.signal(signal.SIGUSR1, lambda *_: handler())
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, before)


def interrupt(world, call, handler):
    """Rank 1 makes the call only once rank 0's handler has begun, and runs the handler after it."""
    x, ran = np.ones(COUNT, np.float32), []

    def release_and_handle():
        world.send(np.zeros(1), 1)
        ran.append(handler())

    if world.rank == 0:
        with handling(release_and_handle):
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGUSR1)).start()
            call(x)
    else:
        world.recv(np.zeros(1), 0)
        time.sleep(0.05)
        call(x)
        ran.append(handler())
    assert (x == 2).all()
    return ran


def total(comm):
    comm.all_reduce(x := np.full(COUNT, 10.0))
    return set(x.tolist())


def in_another_thread(comm):
    totals = []
    thread = threading.Thread(target=lambda: totals.append(total(comm)))
    thread.start()
    thread.join()
    return totals[0]


def handle_with(world, backend, prepare, action):
    with mixcomm.init(backend=backend, timeout=20) as comm, comm.split(0) as other:
        handler = {
            "call": lambda: total(comm),
            "call elsewhere": lambda: total(other),
            "call in a thread": lambda: in_another_thread(comm),
            "close": lambda: comm.close() or {20},
        }[action]
        call = prepare(comm)
        call(np.ones(COUNT, np.float32))  # The second time, it comes from the plan cache.
        assert interrupt(world, call, handler) == [{20}]


@pytest.mark.parametrize("action", ["call", "call elsewhere", "call in a thread", "close"])
@pytest.mark.parametrize("prepare", [reducing, awaiting, compressing, exchanging, fusing])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_handler_may_use_the_communicator(pair, backend, prepare, action):
    if (prepare, action) == (exchanging, "close"):
        pair.run(close_during_a_receive, backend)
    else:
        pair.run(handle_with, backend, prepare, action)


@pytest.mark.parametrize("action", ["call", "close"])
def test_a_handler_may_interrupt_a_split(pair, action):
    pair.run(handle_with, "native", splitting, action)


def close_during_a_receive(world, backend):
    comm = mixcomm.init(backend=backend, timeout=20)
    if world.rank == 0:
        with handling(comm.close):
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGUSR1)).start()
            assert "closed" in str(error_of(comm, lambda _: comm.recv(np.zeros(1), 1)))
    world.barrier()
    comm.close()


def exchange_within_a_first_call(world):
    """The plan of the handler's call must not be taken for that of the interrupted one."""
    with mixcomm.init() as comm:
        got = np.zeros(1)

        def handler():
            comm.exchange([], [(got, 1)]) if comm.rank == 0 else comm.send(np.ones(1), 0)

        def call(x):
            comm.all_gather(np.zeros(3), np.zeros(1 + comm.rank), counts=[1, 2])
            x *= 2

        interrupt(world, call, handler)
        interrupt(world, comm.all_reduce, handler)
        comm.all_reduce(x := np.ones(COUNT, np.float32))
        assert (x == 2).all()
        assert comm.rank or got[0] == 1


def test_a_handlers_call_leaves_the_plan_cache_right(pair):
    pair.run(exchange_within_a_first_call)


@pytest.mark.parametrize("closes", [False, True])
def test_all_ranks_exit_on_sigterm_while_one_waits(closes):
    script = f"""
        import os, signal, sys, threading, time
        import mixcomm, numpy as np

        def leave(*_):
            if {closes}:
                comm.close()
            sys.exit(0)

        comm = mixcomm.init()
        signal.signal(signal.SIGTERM, leave)
        threading.Timer(0.2 + 0.2 * comm.rank, os.kill, (os.getpid(), signal.SIGTERM)).start()
        time.sleep(20) if comm.rank else comm.all_reduce(np.ones(1))
        sys.exit(3)
    """
    assert [(r.returncode, r.stderr) for r in run_script(script, 2, timeout=15)] == [(0, "")] * 2


def under_a_stream_of_signals(comm):
    """Handlers of all lengths land at all points of the calls."""
    pauses = np.random.default_rng(comm.rank).uniform(0, 0.012, 10_000).tolist()
    before = signal.signal(signal.SIGALRM, lambda *_: time.sleep(pauses.pop()))
    signal.setitimer(signal.ITIMER_REAL, 0.015, 0.015)
    try:
        for step in range(60):
            time.sleep(0.03 * (step % 2 == comm.rank))
            comm.all_reduce(x := np.full(COUNT, step))
            assert (x == 2 * step).all()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def test_results_are_right_however_long_handlers_take(pair):
    pair.run(under_a_stream_of_signals)
