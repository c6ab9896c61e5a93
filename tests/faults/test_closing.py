"""Closing several groups, and failing while one is being made."""

import os
import signal
import threading
import time
from unittest import mock

import numpy as np
import pytest

import mixcomm
from mixcomm._control import ControlPlane
from mixcomm.compress import CompressedAllReduce
from tests.support.failures import assert_blame, error_of

IN_FLIGHT = {
    "collective": lambda comm, _: comm.all_reduce(np.ones(1), async_op=True),
    "gloo": lambda comm, _: comm.all_reduce(np.ones(1), backend="gloo", async_op=True),
    "send": lambda comm, _: comm.send(np.ones(1 << 17), 1 - comm.rank, async_op=True),
    "compressed": lambda _, compressed: compressed(np.ones(1, np.float32), async_op=True),
}


def close_while_awaited(world, call):
    other = mixcomm.init(backends=["gloo"] * (call == "gloo"))
    compressed = CompressedAllReduce(other, "int8")
    if world.rank == 0:
        return error_of(world, mixcomm.Communicator.barrier)
    IN_FLIGHT[call](other, compressed)
    error = error_of(other, mixcomm.Communicator.close)
    world.close()
    return error


@pytest.mark.parametrize("call", IN_FLIGHT)
def test_close_does_not_wait_for_a_rank_that_waits_for_it(own_ranks, call):
    waiter, closer = own_ranks(2).run(close_while_awaited, call)
    assert_blame([waiter], mixcomm.PeerLostError, [1])
    assert_blame([closer], mixcomm.CommError, [1])
    assert str(closer).startswith("deadlock: rank 1 is closing")


def close_in_a_ring(world):
    """Each rank closes the pair with its successor first, with a call that it never makes."""
    pairs = [world.split(0 if world.rank in (r, (r + 1) % 3) else None) for r in range(3)]
    pairs[world.rank].barrier(async_op=True)
    error = error_of(pairs[world.rank], mixcomm.Communicator.close)
    pairs[world.rank - 1].close()
    return str(error)


def test_nor_does_it_in_a_longer_cycle(own_ranks):
    assert any("deadlock" in message for message in own_ranks(3).run(close_in_a_ring))


def close_behind_a_slow_rank(world):
    with world.split(world.rank < 2) as pair:
        x = np.ones(1)
        if world.rank == 2:
            time.sleep(3)  # Longer than it takes to find a deadlock.
            world.send(x, 1)
        elif world.rank == 1:
            world.recv(x, 2)
        pair.all_reduce(x, async_op=True)
    return x[0]


def test_a_peer_that_waits_for_a_third_rank_is_no_deadlock(own_ranks):
    assert own_ranks(3).run(close_behind_a_slow_rank) == [2, 2, 1]


def close_while_a_thread_is_late(world, makes_the_call):
    other = mixcomm.init(timeout=60 if makes_the_call else 6)
    if world.rank == 1:
        other.barrier(async_op=True)
        if not makes_the_call:
            assert "deadlock" in str(error_of(other, mixcomm.Communicator.close))
        other.close()
        return world.barrier()
    thread = threading.Timer(4 if makes_the_call else 60, other.barrier)
    thread.start()
    world.barrier()
    thread.cancel()
    return thread.join()


@pytest.mark.parametrize("makes_the_call", [False, True])
def test_another_thread_gets_half_the_timeout_to_make_the_call(own_ranks, makes_the_call):
    own_ranks(2).run(close_while_a_thread_is_late, makes_the_call)


def close_many_before_the_receives(_world):
    with mixcomm.init(timeout=8) as comm:
        comms, x = [comm.split(0) for _ in range(20)], np.zeros(1)
        for each in comms * (comm.rank == 0):
            each.send(x + 1, 1)
            each.close()
        comm.barrier()
        for each in comms * (comm.rank == 1):
            each.recv(x, 0)
        return x[0]


def test_waits_for_receipts_do_not_add_up(own_ranks):
    assert own_ranks(2).run(close_many_before_the_receives) == [0, 1]


def split_while_rank_2_fails(world, how, late):
    """Rank 2 fails halfway through the split's last step, so rank 1 goes on, but not rank 0."""
    all_gather, child = ControlPlane.all_gather, ControlPlane.child

    def fail_halfway(control, value):
        if value is not None:
            return all_gather(control, value)
        control.group.send_message(3, b"null")
        if how == "interrupt":
            raise KeyboardInterrupt
        return os.kill(os.getpid(), signal.SIGKILL)

    def make_late(*arguments):
        time.sleep(0.3 * late)
        return child(*arguments)

    if world.rank == 2:
        with (
            mock.patch.object(ControlPlane, "all_gather", fail_halfway),
            pytest.raises(KeyboardInterrupt),
        ):
            world.split(1)
        return None
    with mock.patch.object(ControlPlane, "child", make_late if world.rank == 1 else child):
        return error_of(world, mixcomm.Communicator.split, world.rank // 2)


@pytest.mark.parametrize("late", [False, True], ids=["in step", "rank 1 is late"])
@pytest.mark.parametrize("how", ["kill", "interrupt"])
def test_a_failure_during_split_blames_no_bystander(own_ranks, how, late):
    pool = own_ranks(4)
    pool.start(split_while_rank_2_fails, how, late)
    kind = mixcomm.PeerLostError if how == "kill" else mixcomm.CommError
    assert_blame(pool.results(on=[0, 1, 3]), kind, [2])
