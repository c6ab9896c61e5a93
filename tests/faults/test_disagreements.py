"""Every way for a call to differ, on the backends that `tests/runtime` leaves out."""

import numpy as np
import pytest

import mixcomm
from mixcomm import MismatchError
from mixcomm.communicator import context_of
from tests.conformance.cases import COLLECTIVES, POINT_TO_POINT, WITH_COUNTS, Case, check_cases
from tests.runtime.test_mismatch import DISAGREEMENTS, disagree
from tests.support.failures import assert_blame, error_of
from tests.support.mpi_ranks import mpi_ranks
from tests.support.pool import RankPool, own_hosts
from tests.tuning.tables import sample_with


@pytest.fixture(scope="module", params=["tcp", "native on two hosts", "mpi", "gloo"])
def pool(request):
    """Libraries compare nothing themselves, so they run with `check`."""
    name = request.param
    if name in ("mpi", "gloo"):
        options = {"backend": name, "check": True, "launch": mpi_ranks}
    else:
        options = {"backend": name} if name == "tcp" else {"launch": own_hosts((2, 1))}
    with RankPool(3, **options) as pool:
        yield pool


def error_in_a_copy(world, function, *args):
    with world.split(0) as comm:
        world.barrier()
        return error_of(comm, function, *args)


def test_the_odd_rank_and_both_calls_are_named(pool):
    for number, (name, (_, _, words)) in enumerate(DISAGREEMENTS.items()):
        errors = pool.run(error_in_a_copy, disagree, name, [number % 3])
        assert_blame(errors, MismatchError, [number % 3])
        assert all(word in str(error) for error in errors for word in words)


def test_a_difference_in_counts_is_put_in_words(pool):
    for error in pool.run(error_in_a_copy, disagree, "all_gather counts", [0]):
        assert "Their counts differ" in str(error)


def differ_in_root(comm):
    x = np.full(4, comm.rank)
    try:
        comm.broadcast(x, 1 if comm.rank == 2 else 0)
    finally:
        assert (x == comm.rank).all()


def test_roots_that_differ_move_no_data(pool):
    assert_blame(pool.run(error_in_a_copy, differ_in_root), MismatchError, [2])


def differ_in_counts(comm):
    counts = [2, 2, 3 if comm.rank == 1 else 2]
    comm.all_to_all(np.ones(6), np.ones(sum(counts)), send_counts=counts, recv_counts=[2] * 3)
    comm.barrier()  # Rank 0 may have got all that it asked for.


def test_all_to_all_counts_that_do_not_pair_up(pool):
    errors = pool.run(error_in_a_copy, differ_in_counts)
    assert_blame(errors, MismatchError, [1, 2])
    assert "rank 1 sends 3 elements to rank 2, which expects 2" in str(errors[0])


def send_another_dtype(comm):
    x = np.full(4, comm.rank, "int32" if comm.rank else "float32")
    if comm.rank == 0:
        comm.send(x, 2, tag=5)
    try:
        comm.recv(x, None if comm.rank == 2 else 2, tag=5)
    finally:
        assert (x == comm.rank).all()


def test_a_message_of_another_dtype(pool):
    errors = pool.run(error_in_a_copy, send_another_dtype)
    assert_blame(errors, MismatchError, [0, 2])
    assert "rank 0 sent float32[4] with tag 5" in str(errors[2])


def differ_in_backend(comm):
    odd = "tcp" if context_of(comm).settings.backend == "auto" else "native"
    comm.all_reduce(np.ones(4), backend=odd if comm.rank == 0 else None)


def test_a_rank_asks_for_another_backend(pool):
    assert_blame(pool.run(error_in_a_copy, differ_in_backend), MismatchError, [0])


def test_calls_that_agree_pass(pool):
    ops = COLLECTIVES + POINT_TO_POINT
    cases = [Case(op, count, async_op=count > 0) for op in ops for count in (0, 60)]
    pool.run(check_cases, cases + [Case(op, uneven=True) for op in WITH_COUNTS])


def check_on_rank_2_alone(world):
    with mixcomm.init(backend="gloo", check=world.rank == 2) as comm:
        world.barrier()
        return error_of(comm, disagree, "dtype", [0])


def test_one_rank_turns_checking_on_for_all(ranks):
    assert_blame(ranks(3).run(check_on_rank_2_alone), MismatchError, [0])


def broadcast_too_much(comm):
    comm.broadcast(np.ones(8 if comm.rank == 0 else 4), 0, backend="mpi")
    comm.barrier()


def test_a_librarys_error_does_not_blame_the_rank_that_got_it():
    with RankPool(3, launch=mpi_ranks) as pool:
        assert_blame(pool.run(error_of, broadcast_too_much), MismatchError, [0])


def be_routed_apart(world, table):
    with mixcomm.init(tuning=table) as comm:
        world.barrier()
        return error_of(comm, disagree, "large among small", [1])


def test_a_size_that_routes_a_rank_to_another_backend(ranks, tmp_path):
    errors = ranks(3).run(be_routed_apart, sample_with(tmp_path, ranks_per_host=[3]))
    assert_blame(errors, MismatchError, [1])
    assert "on native" in str(errors[0])
    assert "on gloo" in str(errors[0])
