"""Ctrl-C, and the interpreter's exit, at the worst moments."""

import os
import sys
import time
from unittest import mock

import numpy as np
import pytest

import mixcomm
from tests.support.failures import assert_blame, error_of
from tests.support.mpi_ranks import mpi_ranks
from tests.support.pool import RankPool
from tests.support.scripts import run_script


@pytest.fixture(scope="module")
def pair():
    with RankPool(2, launch=mpi_ranks) as pool:
        yield pool


def interrupt_after(function, call, *args):
    """Make `call`, with a Ctrl-C that Python notices as the named function returns."""

    def watch(frame, event, builtin):
        if event == "c_return":
            name = builtin.__name__
        else:
            name = f"{type(frame.f_locals.get('self')).__name__}.{frame.f_code.co_name}"
        if event.endswith("return") and name == function:
            raise KeyboardInterrupt

    sys.setprofile(watch)
    try:
        with pytest.raises(KeyboardInterrupt):
            call(*args)
    finally:
        sys.setprofile(None)


def receive(comm):
    comm.recv(np.ones(1000), 1 - comm.rank, tag=1)


def exchange(comm):
    comm.exchange([(np.ones(1000), 1 - comm.rank)], [(np.ones(1000), 1 - comm.rank)])


def interrupt_a_transfer(world, backend, call, function):
    with mixcomm.init(backend=backend, timeout=5) as comm:
        world.barrier()
        if comm.rank == 0:
            interrupt_after(function, call, comm)
        error = error_of(comm, receive)
    assert "_wait_for_gloo" not in [
        frame.f_code.co_name for frame in sys._current_frames().values()
    ]
    return error


@pytest.mark.parametrize(
    ("backend", "call", "function"),
    [
        ("native", receive, "Dispatcher.post"),
        ("tcp", exchange, "Dispatcher.post"),
        ("mpi", receive, "Mpi.post_receive"),
        ("mpi", exchange, "Mpi.post"),
        ("mpi", receive, "Dispatcher.post"),
        ("gloo", receive, "Gloo.post"),
        ("gloo", receive, "Dispatcher.post"),
    ],
)
def test_a_transfer_that_has_been_posted_fails_the_communicator(pair, backend, call, function):
    errors = pair.run(interrupt_a_transfer, backend, call, function)
    assert_blame(errors, mixcomm.CommError, [0])
    assert "rank 0 was interrupted" in str(errors[1])


def interrupt_as_gloo_begins(world):
    x = np.ones(4_000_000)
    with mixcomm.init(backend="gloo") as comm:
        world.barrier()
        if comm.rank == 0:
            interrupt_after("allreduce", comm.all_reduce, x)
        else:
            assert error_of(comm, mixcomm.Communicator.all_reduce, x).ranks == [0]
        x[:] = 7
        time.sleep(0.2)
        world.barrier()
    return bool((x == 7).all())


def test_gloo_lets_go_of_a_tensor_that_it_has_just_been_given(pair):
    assert pair.run(interrupt_as_gloo_begins) == [True, True]


def interrupt_on_two_interfaces(world, earlier_calls):
    with (
        mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo,lo"),
        mixcomm.init(backend="gloo") as comm,
    ):
        for _ in range(earlier_calls):
            comm.barrier()
        world.barrier()
        if comm.rank == 0:
            interrupt_after("NoneType._ends_soon", comm.barrier)
        world.barrier()
        return error_of(comm, receive)


@pytest.mark.parametrize("earlier_calls", [0, 1])
def test_gloo_gives_up_a_call_on_each_of_its_interfaces(pair, earlier_calls):
    assert_blame(pair.run(interrupt_on_two_interfaces, earlier_calls), mixcomm.CommError, [0])


def test_a_rank_exits_while_its_place_is_looked_up():
    script = """
        import contextlib, threading, time, mixcomm, mixcomm._tracing.call_sites

        def slowly(thread):
            asked.set()
            while True:
                time.sleep(0.01)

        class SlowToGo:
            def __del__(self, sleep=time.sleep):
                sleep(0.2)

        asked, mixcomm._tracing.call_sites.call_site_of = threading.Event(), slowly
        time.last = SlowToGo()
        comm = mixcomm.init(timeout=2)
        if comm.rank == 0:
            with contextlib.suppress(mixcomm.CommError):
                comm.barrier()
        asked.wait()
    """
    assert [result.returncode for result in run_script(script, 2)] == [0, 0]
