"""A process has a fixed set of threads, however many communicators and calls it has."""

import contextlib
import os
import resource
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import mixcomm
from mixcomm.compress import CompressedAllReduce
from tests.support.kernel import has_close_range

THREADS = {"mixcomm-control": 1, "mixcomm-poll": 1, "mixcomm-poll-py": 1, "mixcomm-worker": 4}
THREADS |= {"mixcomm-exit": 1} if has_close_range() else {}


def threads():
    tasks = Path("/proc/self/task").iterdir()
    names = (task.joinpath("comm").read_text().strip() for task in tasks)
    return Counter(name for name in names if name.startswith("mixcomm"))


def keep_many_in_flight(world, how):
    make = mixcomm.init if how == "init" else lambda: world.split(0)
    with contextlib.ExitStack() as stack:
        comms = [stack.enter_context(make()) for _ in range(30 if how == "init" else 200)]
        xs, peer = np.ones((len(comms), 2, 1)), 1 - world.rank
        if world.rank == 1:
            world.recv(np.zeros(1), 0)
        works = [comm.all_reduce(x[0], async_op=True) for comm, x in zip(comms, xs, strict=True)]
        works += [comm.recv(x[1], peer, async_op=True) for comm, x in zip(comms, xs, strict=True)]
        if world.rank == 0:
            time.sleep(0.3)
            assert threads() == THREADS
            world.send(np.zeros(1), 1)
        for comm in comms:
            comm.send(np.full(1, 2.0), peer)
        for work in works:
            work.wait()
        assert (xs == 2).all()


@pytest.mark.parametrize("how", ["split", "init"])
def test_threads_do_not_grow_with_communicators(own_ranks, how):
    own_ranks(2).run(keep_many_in_flight, how)


def keep_gloo_receives_in_flight(world):
    with contextlib.ExitStack() as stack:
        comms = [stack.enter_context(world.split(0)) for _ in range(10)]
        for comm in comms:
            comm.barrier(backend="gloo")
        if world.rank == 0:
            works = [comm.recv(np.zeros(1), 1, backend="gloo", async_op=True) for comm in comms]
            time.sleep(0.3)
            assert threads()["mixcomm-worker"] == THREADS["mixcomm-worker"]
            world.barrier()
            assert [work.wait() for work in works] == [1] * len(comms)
        else:
            world.barrier()
            for comm in comms:
                comm.send(np.zeros(1), 0, backend="gloo")


def test_gloo_receives_add_no_workers(own_ranks):
    own_ranks(2).run(keep_gloo_receives_in_flight)


def in_opposite_orders(world, finish):
    """Rank 0's workers are all taken by calls that rank 1 makes last."""
    with contextlib.ExitStack() as stack:
        pairs = [(stack.enter_context(world.split(0)), np.full(1, i)) for i in range(40)]
        if world.rank == 1 and finish != "both poll":
            for comm, x in reversed(pairs):
                comm.all_reduce(x)
        else:
            ordered = pairs[:: -1 if world.rank else 1]
            works = [comm.all_reduce(x, async_op=True) for comm, x in ordered]
            if finish == "wait":
                works[0].wait()
            while finish == "both poll" and not works[-1].is_completed():
                time.sleep(0.001)
            if finish == "elsewhere":
                world.barrier()
            for work in works:
                work.wait()
        if world.rank == 1 and finish == "elsewhere":
            world.barrier()
        assert [x[0] for _, x in pairs] == list(range(0, 80, 2))


@pytest.mark.parametrize("finish", ["wait", "both poll", "elsewhere"])
def test_a_call_gets_a_worker_when_a_peer_needs_it(own_ranks, finish):
    own_ranks(2).run(in_opposite_orders, finish)


def call_with_no_room_for_a_thread(comm):
    compressed = CompressedAllReduce(comm, "fp16")
    compressed(np.ones(4, np.float32))
    before, limits = os.listdir("/proc/self/task"), resource.getrlimit(resource.RLIMIT_AS)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 4 * 2**20, limits[1]))
    try:
        xs, peer = np.ones((3, 4), np.float32), 1 - comm.rank
        for work in (
            comm.all_reduce(xs[0], async_op=True),
            compressed(xs[1], async_op=True),
            comm.exchange([(np.full(4, 2, np.float32), peer)], [(xs[2], peer)], async_op=True),
        ):
            work.wait()
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert (xs == 2).all()
    assert os.listdir("/proc/self/task") == before


def test_calls_need_no_address_space_for_a_thread(own_ranks):
    own_ranks(2).run(call_with_no_room_for_a_thread)
