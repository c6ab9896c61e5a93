"""Mistakes that could pass without an error, or end in a crash."""

import time
from unittest import mock

import numpy as np
import pytest
import torch

import mixcomm
from mixcomm import MismatchError
from mixcomm._runtime.dispatch import Dispatcher
from mixcomm.communicator import context_of
from tests.support.failures import assert_blame, error_of
from tests.support.scripts import run_script

UNBOUND = {
    "positional": lambda comm, x: comm.all_reduce(x, "sum"),
    "misspelt": lambda comm, x: comm.all_reduce(x, opp="sum"),
    "missing": lambda comm, x: comm.broadcast(x),
    "many": lambda comm, x: comm.all_reduce_many([x], "sum"),
    "split": lambda comm, x: comm.split(0, 1),
}


def misbind(comm, mistake, on):
    x = np.ones(2)
    if comm.rank in on:
        with pytest.raises(TypeError, match="argument"):
            UNBOUND[mistake](comm, x)
    comm.all_reduce(x)
    return x[0]


@pytest.mark.parametrize("mistake", UNBOUND)
def test_arguments_that_do_not_bind_keep_the_calls_place(own_ranks, mistake):
    pool = own_ranks(2)
    assert pool.run(misbind, mistake, [0, 1]) == [2, 2]
    assert_blame(pool.run(error_of, misbind, mistake, [0]), MismatchError, [0, 1])


def fail_on_the_way_to_the_queue(comm, step, error, async_op):
    x = np.full(2, 100.0)
    if comm.rank == 0:
        with mock.patch.object(Dispatcher, step, side_effect=error), pytest.raises(error):
            comm.all_reduce(x, async_op=async_op)
        x[:] = 7
    comm.all_reduce(x)


@pytest.mark.parametrize(
    ("step", "async_op"), [("choose", False), ("run", False), ("submit", True)]
)
@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_a_call_that_never_reaches_the_queue_is_not_paired_with_the_next(
    own_ranks, step, async_op, error
):
    errors = own_ranks(2).run(error_of, fail_on_the_way_to_the_queue, step, error, async_op)
    if error is MemoryError:
        assert_blame(errors, MismatchError, [0, 1])
    else:
        assert_blame(errors, mixcomm.CommError, [0])


def fail_between_buckets(comm):
    tensors, submit, calls = [np.ones(1 << 16) for _ in range(2)], Dispatcher.submit, []

    def submit_once(*arguments):
        if calls:
            raise MemoryError
        calls.append(submit(*arguments))
        return calls[0]

    if comm.rank == 0:
        with mock.patch.object(Dispatcher, "submit", submit_once), pytest.raises(MemoryError):
            comm.all_reduce_many(tensors, async_op=True)
    comm.all_reduce_many(tensors)


def test_a_list_that_is_only_half_queued_is_not_paired_with_the_next(own_ranks):
    errors = own_ranks(2).run(error_of, fail_between_buckets)
    assert_blame(errors, MismatchError, [0, 1])
    assert "rejected" in str(errors[1])


def raise_in_a_queued_task(comm):
    def task():
        raise KeyError("mine")

    request = context_of(comm).queue.submit(task)
    while not request.test():
        time.sleep(0.001)
    for _ in range(2):
        with pytest.raises(KeyError, match="mine"):
            request.wait()
    comm.barrier()


def test_a_request_keeps_the_exception_of_its_task(ranks):
    ranks(2).run(raise_in_a_queued_task)


def reduce_a_freed_view(comm):
    base = torch.ones(8)
    view = base[4:6]
    for _ in range(3):
        comm.all_reduce(view)
    base.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="no memory"):
        comm.all_reduce(view)
    with pytest.raises(TypeError, match="no memory"):
        comm.all_reduce_many([torch.ones(1), view])
    with pytest.raises(TypeError, match="scalar"):
        comm.all_reduce(np.float32(1))


def test_a_view_of_freed_storage_is_refused(ranks):
    ranks(2).run(reduce_a_freed_view)


def test_a_daemon_thread_in_a_call_does_not_crash_the_exit():
    script = """
        import contextlib, threading, time
        import mixcomm, numpy as np

        def listen():
            with contextlib.suppress(mixcomm.CommError):
                comm.recv(np.ones(1), None)

        with mixcomm.init() as comm:
            threading.Thread(target=listen, daemon=True).start()
            time.sleep(0.2)
            comm.barrier()
    """
    assert [result.returncode for result in run_script(script, 2)] == [0, 0]


def test_a_mismatch_found_at_exit_fails_the_process():
    script = """
        import mixcomm, numpy as np

        comm = mixcomm.init()
        comm.broadcast(np.ones(1), comm.rank)
    """
    for result in run_script(script, 2):
        assert result.returncode == 1
        assert "MismatchError" in result.stderr
