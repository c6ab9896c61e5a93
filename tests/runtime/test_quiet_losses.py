"""Mistakes that could pass without an error, or end in a crash."""

import time
from datetime import timedelta

import numpy as np
import pytest
import torch

import mixcomm
from mixcomm import MismatchError, PeerLostError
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


def send_to_a_leaver(_, backend, leaves_first):
    with mixcomm.init(backend=backend, timeout=timedelta(seconds=30)) as comm:
        if (comm.rank == 0) == leaves_first:
            time.sleep(0.3)
        if comm.rank == 0:
            comm.send(np.ones(4), 1)
        elif not leaves_first:
            time.sleep(0.1)


@pytest.mark.parametrize(
    ("backend", "leaves_first"), [("native", True), ("tcp", True), ("native", False)]
)
def test_a_short_send_that_nobody_takes_is_an_error(own_ranks, backend, leaves_first):
    pool = own_ranks(2)
    pool.start(send_to_a_leaver, backend, leaves_first, on=[1])
    errors = pool.run(error_of, send_to_a_leaver, backend, leaves_first, on=[0])
    assert_blame(errors, PeerLostError, [1])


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
