"""A rank that dies, is late, is out of line or gives up, while the others are in a library."""

import signal
import threading
import time

import numpy as np
import pytest

import mixcomm
from tests.backends.jobs import side_by_side
from tests.support.failures import assert_blame, error_of, interrupt_next_call

LARGE = 1_000_000  # Elements: too many to be sent before they are asked for.


def collective(comm):
    comm.all_reduce(np.ones(LARGE))


def async_collective(comm):
    comm.all_reduce(np.ones(LARGE), async_op=True).wait()


def receive(comm):
    comm.recv(np.ones(LARGE), 1)


def send(comm):
    comm.send(np.ones(LARGE), 1)


def poll_a_send(comm):
    work = comm.send(np.ones(LARGE), 1, async_op=True)
    while not work.is_completed():
        time.sleep(0.002)
    work.wait()


def cancellable(*calls):
    """These on both libraries, but for MPI's collectives, which end the job."""
    pairs = [("gloo", call) for call in calls]
    pairs += [("mpi", call) for call in calls if call not in (collective, async_collective)]
    return pytest.mark.parametrize(("library", "call"), pairs)


def while_rank_1(world, act, library, call, timeout=30):
    """Returns the error that `call` gives the other ranks."""
    with mixcomm.init(backend=library, timeout=timeout) as comm:
        world.barrier()
        error = act(comm) if comm.rank == 1 else error_of(comm, call)
        world.barrier()
    return error


def abort(comm):
    time.sleep(0.05)
    comm.abort()


def close(comm):
    time.sleep(0.05)
    comm.close()


def stay_away(comm):
    pass


@cancellable(collective, async_collective, receive, poll_a_send)
def test_a_peer_aborts(mixed, library, call):
    errors = mixed.run(while_rank_1, abort, library, call)[::2]
    assert_blame(errors, mixcomm.CommError, [1])
    assert "rank 1 aborted" in str(errors[0])


@pytest.mark.parametrize(
    ("library", "call"), [("gloo", collective), ("gloo", send), ("mpi", receive)]
)
def test_a_peer_closes(mixed, library, call):
    errors = mixed.run(while_rank_1, close, library, call)[::2]
    assert_blame(errors, mixcomm.PeerLostError, [1])


@pytest.mark.parametrize(("library", "call"), [("gloo", collective), ("mpi", send)])
def test_a_peer_never_comes(mixed, library, call):
    errors = mixed.run(while_rank_1, stay_away, library, call, 1)[::2]
    assert_blame(errors, mixcomm.CommTimeoutError, [1])
    assert f"on {library}" in str(errors[0])


def break_off(world, library, call, how):
    with mixcomm.init(backend=library) as comm:
        world.barrier()
        if comm.rank == 0:
            if how == "abort":
                threading.Timer(0.1, comm.abort).start()
            else:
                interrupt_next_call()
            with pytest.raises(mixcomm.CommError if how == "abort" else KeyboardInterrupt):
                call(comm)
        elif comm.rank == 1:
            return error_of(comm, lambda _: comm.recv(np.ones(1), 2, tag=1))
        return error_of(comm, call)


@pytest.mark.parametrize("how", ["abort", "ctrl-c"])
@cancellable(collective, async_collective, receive, send)
def test_the_waiting_rank_breaks_off(mixed, library, call, how):
    assert_blame(mixed.run(break_off, library, call, how), mixcomm.CommError, [0])


@pytest.mark.parametrize("call", [collective, async_collective, receive, send])
def test_a_peer_dies_in_gloo(own_ranks, call):
    pool = own_ranks(3, backend="gloo")
    pool.start(error_of, call, on=[0, 2])
    time.sleep(0.05)
    pool.signal(1, signal.SIGKILL)
    assert_blame(pool.results(on=[0, 2]), mixcomm.PeerLostError, [1])


def differ_in_backend(comm):
    comm.all_reduce(np.ones(4), backend="native" if comm.rank == 1 else "gloo")


def differ_in_op(comm):
    comm.barrier(backend="gloo")
    comm.all_reduce(np.ones(4), backend="gloo") if comm.rank != 1 else comm.split(0)


@pytest.mark.parametrize("calls", [differ_in_backend, differ_in_op])
def test_a_mismatch_that_stalls_gloo_or_its_start(own_ranks, calls):
    errors = own_ranks(3).run(error_of, calls)
    assert_blame(errors, mixcomm.MismatchError, [1])
    assert "ranks 0, 2: all_reduce(float64[4], op=sum) on gloo" in str(errors[0])


def send_the_wrong_length(world, length):
    with world.split(0) as comm:
        if comm.rank == 0:
            comm.send(np.ones(length), 1, backend="mpi")
        return error_of(comm, lambda _: comm.recv(np.ones(4), 0 if comm.rank else 1, backend="mpi"))


@pytest.mark.parametrize("length", [3, 5])
def test_a_message_of_the_wrong_length_on_mpi(mixed, length):
    assert_blame(mixed.run(send_the_wrong_length, length), mixcomm.MismatchError, [0, 1])


# What rank 1 does while rank 0 is in an MPI collective, and what the job must then say.
STUCK_IN_MPI = {
    "missing": ("pass", "CommTimeoutError: timed out: call 1, all_reduce"),
    "mismatch": (
        "with contextlib.suppress(mixcomm.CommError): comm.barrier(backend='native')",
        "MismatchError: ranks disagree on call 1",
    ),
    "abort": ("comm.abort()", "CommError: rank 1 aborted"),
    "exit": ("sys.exit()", "PeerLostError: rank 1 exited"),
    "ctrl-c": ("signal.raise_signal(signal.SIGINT)", "KeyboardInterrupt"),
    "ctrl-c in mpi": ("os.kill(int(pids[0]), signal.SIGINT)", "rank 0 was interrupted by Ctrl-C"),
    "killed": ("signal.raise_signal(signal.SIGKILL)", ""),
}


@pytest.fixture(scope="module")
def stuck_jobs():
    script = """
        import contextlib
        signal.signal(signal.SIGINT, signal.default_int_handler)
        mixcomm.init(backend="mpi").barrier()
        comm = mixcomm.init(backend="mpi", backends=["native"], timeout={})
        pids = np.zeros(2, int)
        mixcomm.init().all_gather(pids, np.array([os.getpid()]))
        if comm.rank == 1:
            time.sleep(0.3)
            {}
            time.sleep(600)
        os.nice(19)  # MPI spins while it waits.
        comm.all_reduce(np.ones(4))
        print("returned")
    """
    return side_by_side(
        {
            name: script.format(1.5 if name == "missing" else 600, act)
            for name, (act, _) in STUCK_IN_MPI.items()
        }
    )


@pytest.mark.parametrize("name", STUCK_IN_MPI)
def test_an_mpi_collective_that_cannot_end_ends_the_job(stuck_jobs, name):
    job = stuck_jobs[name].result()
    assert job.returncode != 0
    assert "returned" not in job.stdout
    assert STUCK_IN_MPI[name][1] in job.stderr
    if name not in ("ctrl-c", "killed"):  # There mpirun ends it first.
        assert "on mpi, which cannot be cancelled" in job.stderr
