"""Ranks that die, stall, leave or are interrupted, with real signals."""

import os
import signal
import threading
import time

import numpy as np
import pytest

import mixcomm
from mixcomm import CommError, CommTimeoutError, PeerLostError
from tests.support.failures import assert_blame, error_of, interrupt_next_call

LARGE = 1_000_000
# Seconds for ranks to get well into a wait, and the timeout of tests that run into it.
SETTLE = 0.2
TIMEOUT = 1.5

# Calls that cannot finish without `peer`.
WAITS = {
    "barrier": lambda comm, peer: comm.barrier(),
    "all_reduce": lambda comm, peer: comm.all_reduce(np.ones(LARGE)),
    "broadcast": lambda comm, peer: comm.broadcast(np.ones(3), peer),
    "wait": lambda comm, peer: comm.all_reduce(np.ones(3), async_op=True).wait(),
    "recv": lambda comm, peer: comm.recv(np.ones(3), peer),
    "send": lambda comm, peer: comm.send(np.ones(LARGE), peer),
    "split": lambda comm, peer: comm.split(0),
}


def wait_for(comm, peer, call="barrier"):
    WAITS[call](comm, peer)


def others(rank, size=3):
    return [other for other in range(size) if other != rank]


def close(comm):
    comm.close()


@pytest.mark.parametrize("call", WAITS)
def test_a_rank_killed_while_others_wait_for_it(own_ranks, call):
    pool, victim = own_ranks(3), list(WAITS).index(call) % 3
    pool.start(error_of, wait_for, victim, call, on=others(victim))
    time.sleep(SETTLE)
    pool.signal(victim, signal.SIGKILL)
    errors = pool.results(on=others(victim))
    assert_blame(errors, PeerLostError, [victim])
    assert all(f"rank {victim}" in str(error) for error in errors)


def test_a_rank_killed_between_calls(own_ranks):
    pool = own_ranks(3)
    pool.run(wait_for, 0)
    pool.signal(0, signal.SIGKILL)
    assert_blame(pool.run(error_of, wait_for, 0, on=[1, 2]), PeerLostError, [0])


def reduce_for_ever(comm, count):
    while True:
        x = np.full(count, comm.rank + 1)
        comm.all_reduce(x)
        assert (x == sum(range(comm.size + 1))).all()


@pytest.mark.parametrize("count", [2, LARGE])
@pytest.mark.parametrize("victim", [0, 3])
def test_a_rank_killed_in_mid_transfer(own_ranks, victim, count):
    pool = own_ranks(4)
    pool.start(error_of, reduce_for_ever, count)
    time.sleep(SETTLE)
    pool.signal(victim, signal.SIGKILL)
    assert_blame(pool.results(on=others(victim, 4)), PeerLostError, [victim])


def receive_from_anyone(comm):
    comm.recv(np.ones(3), None)


def test_a_death_ends_a_receive_from_any_source(own_ranks):
    pool = own_ranks(3)
    pool.signal(2, signal.SIGKILL)
    assert_blame(pool.run(error_of, receive_from_anyone, on=[0]), PeerLostError, [2])


def lose_a_member(comm, fate):
    """World rank 3 is rank 0 of the group, and meets its fate before the group's first call."""
    group = comm.split(0 if comm.rank else None, key=-comm.rank)
    if comm.rank == 3:
        time.sleep(SETTLE)
        os.kill(os.getpid(), fate)
    return error_of(group, wait_for, 0) if comm.rank else None


@pytest.mark.parametrize(
    ("fate", "kind"), [(signal.SIGKILL, PeerLostError), (signal.SIGSTOP, CommTimeoutError)]
)
def test_a_split_communicator_blames_world_ranks(own_ranks, fate, kind):
    pool = own_ranks(4, timeout=TIMEOUT)
    pool.start(lose_a_member, fate)
    assert_blame(pool.results(on=[1, 2]), kind, [3])


def test_a_stopped_rank_times_out(own_ranks):
    pool = own_ranks(3, timeout=TIMEOUT)
    pool.signal(0, signal.SIGSTOP)
    started = time.monotonic()
    errors = pool.run(error_of, wait_for, 0, "all_reduce", on=[1, 2])
    assert time.monotonic() - started >= TIMEOUT
    assert_blame(errors, CommTimeoutError, [0])
    assert all("rank 0" in str(error) and "all_reduce" in str(error) for error in errors)


@pytest.mark.parametrize(("call", "blamed"), [("wait", [1, 3]), ("recv", [3])])
def test_ranks_that_skip_a_call_time_out(own_ranks, call, blamed):
    pool = own_ranks(4, timeout=TIMEOUT)
    assert_blame(pool.run(error_of, wait_for, 3, call, on=[0, 2]), CommTimeoutError, blamed)
    # The latecomers find the communicator failed.
    assert_blame(pool.run(error_of, wait_for, 0, on=[1, 3]), CommTimeoutError, blamed)


def test_a_rank_stopped_for_a_while_is_not_lost(own_ranks):
    pool = own_ranks(3)
    pool.signal(1, signal.SIGSTOP)
    pool.start(add_ranks)
    time.sleep(1)
    pool.signal(1, signal.SIGCONT)
    assert pool.results() == [3] * 3


def add_ranks(comm):
    x = np.array([comm.rank])
    comm.all_reduce(x)
    return x[0]


def test_time_between_calls_does_not_count_towards_the_timeout(own_ranks):
    pool = own_ranks(2, timeout=TIMEOUT)
    pool.run(add_ranks)
    time.sleep(TIMEOUT + SETTLE)
    assert pool.run(add_ranks) == [1, 1]


def press_ctrl_c_during(comm, call):
    interrupt_next_call()
    with pytest.raises(KeyboardInterrupt):
        wait_for(comm, 0, call)
    return error_of(comm, wait_for, 0)


def abort_during(comm, call):
    threading.Timer(SETTLE, comm.abort).start()
    return error_of(comm, wait_for, 0, call)


@pytest.mark.parametrize("call", ["all_reduce", "recv", "send", "wait"])
@pytest.mark.parametrize("interrupt", [press_ctrl_c_during, abort_during])
def test_an_interrupted_rank_is_named_by_all(own_ranks, interrupt, call):
    """Rank 0 is idle meanwhile, and rank 2 waits for the one that is interrupted."""
    pool = own_ranks(3)
    pool.start(error_of, wait_for, 1, "recv", on=[2])
    errors = pool.run(interrupt, call, on=[1]) + pool.results(on=[2])
    errors += pool.run(error_of, wait_for, 1, on=[0])
    assert [error.ranks for error in errors] == [[1]] * 3


def handle_a_signal_during_a_call(comm):
    handled = []
    signal.signal(signal.SIGUSR1, lambda *_: handled.append(True))
    if comm.rank == 0:
        threading.Timer(SETTLE, os.kill, (os.getpid(), signal.SIGUSR1)).start()
    else:
        time.sleep(3 * SETTLE)
    return add_ranks(comm), handled


def test_a_signal_handler_that_returns_leaves_the_call_running(own_ranks):
    assert own_ranks(2).run(handle_a_signal_during_a_call) == [(1, [True]), (1, [])]


def abort_with_a_receive_posted(comm):
    x = np.zeros(LARGE)
    if comm.rank == 0:
        receiving = comm.recv(x, 1, async_op=True)
        comm.abort()
        with pytest.raises(CommError):
            receiving.wait()
        x[:] = 0
        time.sleep(2 * SETTLE)
        assert not x.any()
    else:
        time.sleep(SETTLE)
        with pytest.raises(CommError):
            comm.send(x + 1, 0)


def test_a_failed_call_writes_no_more(own_ranks):
    own_ranks(2).run(abort_with_a_receive_posted)


@pytest.mark.parametrize("call", ["barrier", "all_reduce", "recv", "send"])
def test_a_call_that_needs_a_rank_that_closed(own_ranks, call):
    pool = own_ranks(3)
    pool.run(close, on=[1])
    assert_blame(pool.run(error_of, wait_for, 1, call, on=[0, 2]), PeerLostError, [1])


def send_and_close(comm):
    for tag in range(3):
        comm.send(np.full(5, tag), 1, tag=tag)
    comm.close()


def receive_what_was_left(comm):
    x = np.zeros((3, 5), int)
    for tag in reversed(range(3)):
        comm.recv(x[tag], 0, tag=tag)
    return x[:, -1].tolist()


def test_messages_outlive_their_sender(own_ranks):
    pool = own_ranks(2)
    pool.run(send_and_close, on=[0])
    assert pool.run(receive_what_was_left, on=[1]) == [[0, 1, 2]]
    assert_blame(pool.run(error_of, wait_for, 0, "recv", on=[1]), PeerLostError, [0])


def swap_ranks(comm):
    x, peer = np.array([-1]), 3 - comm.rank
    comm.exchange([(np.array([comm.rank]), peer)], [(x, peer)])
    return x[0]


def test_others_may_go_on_sending_after_a_rank_has_closed(own_ranks):
    pool = own_ranks(3)
    pool.run(close, on=[0])
    assert pool.run(swap_ranks, on=[1, 2]) == [2, 1]


def abort_and_start_again(comm):
    if comm.rank == 1:
        comm.abort()
    error_of(comm, wait_for, 1)
    comm.close()
    with mixcomm.init() as fresh:
        return add_ranks(fresh)


def test_a_new_communicator_after_a_failure(own_ranks):
    assert own_ranks(3).run(abort_and_start_again) == [3] * 3


def regroup(comm, store):
    error_of(comm, wait_for, 0)
    with mixcomm.init(rank=comm.rank - 1, size=2, store=store) as survivors:
        return add_ranks(survivors)


def test_survivors_can_start_a_job_of_their_own(own_ranks, tmp_path):
    pool = own_ranks(3)
    pool.signal(0, signal.SIGKILL)
    assert pool.run(regroup, tmp_path, on=[1, 2]) == [1, 1]
