"""Ranks that disagree about a call get an error that names the odd one, never a wrong number."""

import numpy as np
import pytest

from mixcomm import CommError, MismatchError
from tests.support.failures import assert_blame, error_of

LARGE = 300_000


def ones(count=6, dtype="float32"):
    return np.ones(count, dtype)


def all_reduce(count=6, dtype="float32", op="sum"):
    return lambda comm: comm.all_reduce(ones(count, dtype), op=op)


def all_gather(counts):
    return lambda comm: comm.all_gather(ones(sum(counts)), ones(counts[comm.rank]), counts=counts)


def reduce_scatter(counts):
    return lambda c: c.reduce_scatter(ones(counts[c.rank]), ones(sum(counts)), counts=counts)


def all_to_all(count):
    return lambda comm: comm.all_to_all(ones(count), ones(count))


# On three ranks: the usual call, the odd one, and words that the message must have.
DISAGREEMENTS = {
    "op": (all_reduce(), all_to_all(6), ["all_reduce", "all_to_all"]),
    "barrier": (all_reduce(), lambda comm: comm.barrier(), ["all_reduce", "barrier"]),
    "dtype": (all_reduce(), all_reduce(dtype="int32"), ["float32", "int32"]),
    "same bytes": (all_reduce(), all_reduce(3, "float64"), ["float32", "float64"]),
    "reduction": (all_reduce(), all_reduce(op="max"), ["sum", "max"]),
    "sum and avg": (all_reduce(), all_reduce(op="avg"), ["sum", "avg"]),
    "count": (all_reduce(123), all_reduce(124), ["123", "124"]),
    "empty": (all_reduce(123), all_reduce(0), ["123"]),
    "small among large": (all_reduce(LARGE), all_reduce(), [str(LARGE)]),
    "large among small": (all_reduce(), all_reduce(LARGE), [str(LARGE)]),
    "large counts": (all_reduce(LARGE), all_reduce(LARGE + 1), [str(LARGE), str(LARGE + 1)]),
    "all_to_all count": (all_to_all(6), all_to_all(9), ["all_to_all"]),
    "all_gather counts": (all_gather([1, 2, 3]), all_gather([3, 2, 1]), ["all_gather"]),
    "reduce_scatter counts": (reduce_scatter([1, 2, 3]), reduce_scatter([2, 1, 3]), ["counts"]),
}


def disagree(comm, name, odd_ranks):
    usual, odd, _ = DISAGREEMENTS[name]
    (odd if comm.world_ranks[comm.rank] in odd_ranks else usual)(comm)


@pytest.mark.parametrize("name", DISAGREEMENTS)
def test_the_odd_rank_and_both_calls_are_named(own_ranks, name):
    odd_rank = list(DISAGREEMENTS).index(name) % 3
    errors = own_ranks(3).run(error_of, disagree, name, [odd_rank])
    assert_blame(errors, MismatchError, [odd_rank])
    for error in errors:
        for word in [f"rank {odd_rank}", *DISAGREEMENTS[name][2]]:
            assert word in str(error)


@pytest.mark.parametrize(
    ("size", "odd_ranks", "blamed"),
    [(2, [1], [0, 1]), (4, [0, 3], [0, 1, 2, 3]), (5, [0, 3], [0, 3])],
)
def test_blame_needs_a_strict_majority(own_ranks, size, odd_ranks, blamed):
    assert_blame(own_ranks(size).run(error_of, disagree, "dtype", odd_ranks), MismatchError, blamed)


def disagree_in_a_group(comm):
    group = comm.split(0 if comm.rank in (1, 3, 4) else None, key=-comm.rank)
    comm.barrier()  # The group's error must not reach a rank that is still in `split`.
    return None if group is None else error_of(group, disagree, "dtype", [4])


def test_a_split_communicator_blames_world_ranks(own_ranks):
    errors = own_ranks(5).run(disagree_in_a_group)
    assert_blame([errors[rank] for rank in (1, 3, 4)], MismatchError, [4])


def disagree_with_a_root(comm, op, odd_rank, count):
    """Return the error, and whether the call itself raised it."""
    dtype = "int32" if comm.rank == odd_rank else "float32"
    part, whole = ones(count, dtype), ones(3 * count, dtype)
    args = {"gather": (whole, part), "scatter": (part, whole)}.get(op, (part,))
    try:
        getattr(comm, op)(*args, 0)
    except MismatchError as error:
        return error, True
    return error_of(comm, barrier), False


def barrier(comm):
    comm.barrier()


@pytest.mark.parametrize("count", [2, LARGE])
@pytest.mark.parametrize(
    ("op", "odd_rank", "receiver"),
    [
        ("broadcast", 2, 2),
        ("broadcast", 0, 1),
        ("scatter", 1, 1),
        ("reduce", 2, 0),
        ("gather", 1, 0),
    ],
)
def test_a_receiver_raises_at_once_and_a_sender_by_its_next_call(
    own_ranks, op, odd_rank, receiver, count
):
    results = own_ranks(3).run(disagree_with_a_root, op, odd_rank, count)
    errors, at_once = zip(*results, strict=True)
    assert_blame(errors, MismatchError, [odd_rank])
    assert at_once[receiver]


def disagree_on_the_root(comm, op, roots):
    getattr(comm, op)(ones(), roots[comm.rank])
    comm.barrier()


@pytest.mark.parametrize("op", ["broadcast", "reduce"])
@pytest.mark.parametrize(
    ("roots", "blamed"), [((0, 0, 2), [2]), ((0, 1, 2), [0, 1, 2]), ((1, 2, 0), [0, 1, 2])]
)
def test_roots_that_differ(own_ranks, op, roots, blamed):
    errors = own_ranks(3).run(error_of, disagree_on_the_root, op, roots)
    assert_blame(errors, MismatchError, blamed)


def broadcast_as_own_root_and_close(comm):
    comm.broadcast(ones(), comm.rank)
    comm.close()


def test_close_reports_a_mismatch_that_no_receiver_saw(own_ranks):
    errors = own_ranks(2).run(error_of, broadcast_as_own_root_and_close)
    assert_blame(errors, MismatchError, [0, 1])


def expect_more_than_is_sent(comm):
    recv_counts = [3, 2, 2] if comm.rank == 2 else [2, 2, 2]
    comm.all_to_all(ones(sum(recv_counts)), ones(6), send_counts=[2, 2, 2], recv_counts=recv_counts)
    assert comm.rank != 2, "a short part went unnoticed"
    comm.barrier()


def test_all_to_all_counts_that_do_not_pair_up(own_ranks):
    for error in own_ranks(3).run(error_of, expect_more_than_is_sent):
        assert isinstance(error, MismatchError)
        assert 2 in error.ranks


def receive_something_else(comm, sent, expected):
    if comm.rank == 0:
        comm.send(ones(*sent), 2)
    if comm.rank == 2:
        comm.recv(ones(*expected), 0)
        pytest.fail("the receive went through")
    comm.barrier()


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        ((6, "float32"), (6, "int32")),
        ((16, "float32"), (15, "float32")),
        ((15, "float32"), (16, "float32")),
        ((LARGE, "float32"), (6, "float32")),
        ((6, "float32"), (LARGE, "float32")),
    ],
)
def test_a_receive_that_differs_from_its_send(own_ranks, sent, expected):
    errors = own_ranks(3).run(error_of, receive_something_else, sent, expected)
    assert_blame(errors, MismatchError, [0, 2])
    for word in (*sent, *expected):
        assert str(word) in str(errors[2])


def disagree_asynchronously(comm):
    bad = comm.all_reduce(ones(7 if comm.rank == 1 else 6), async_op=True)
    errors = [error_of(bad, lambda work: work.wait()) for _ in range(2)]
    assert bad.is_completed()
    return errors


def test_every_wait_on_a_failed_call_raises(own_ranks):
    for errors in own_ranks(3).run(disagree_asynchronously):
        assert_blame(errors, MismatchError, [1])


def call_after_the_error(comm):
    x = ones()
    later_calls = [
        lambda: comm.all_reduce(x),
        lambda: comm.all_reduce(x, async_op=True).wait(),
        lambda: comm.broadcast(x, comm.rank),
        lambda: comm.send(x, 1),
        lambda: comm.recv(x, None),
        lambda: comm.split(0),
        comm.barrier,
    ]
    for call in later_calls:
        with pytest.raises(CommError) as caught:
            call()
        assert caught.value.ranks == [2]
    assert x.tolist() == [1] * 6


def test_later_calls_raise_without_waiting_for_anyone(own_ranks):
    pool = own_ranks(3)
    pool.run(error_of, disagree, "dtype", [2])
    pool.run(call_after_the_error, on=[0])
