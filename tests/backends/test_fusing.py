"""all_reduce_many."""

import gc
import itertools

import numpy as np
import pytest
import torch

import mixcomm
from tests.conformance.cases import Case, Planner
from tests.support.failures import assert_blame, error_of
from tests.support.tensors import LAYOUTS, LIBRARIES, REDUCIBLE, GuardedTensor, assert_same_bits


@pytest.fixture(params=["native", "mpi", "gloo"])
def backend(request):
    return request.param


def reduce_a_medley(comm, backend, op, async_op):
    """Small, empty and bucket-sized tensors of every dtype, in layouts that differ by rank."""
    counts = itertools.cycle([1, 60, 0, 600, 7, 6000, 18_000])
    layouts = itertools.islice(itertools.cycle(LAYOUTS), comm.rank, None)
    plans = [
        Planner(comm, Case("all_reduce", next(counts), dtype, op, seed=seed)).all_reduce()
        for seed, dtype in enumerate(REDUCIBLE[op] * 3)
    ]
    guarded = [
        GuardedTensor(plan.x, next(layouts), LIBRARIES[index % 2])
        for index, plan in enumerate(plans)
    ]
    result = comm.all_reduce_many(
        (g.tensor for g in guarded), op=op, backend=backend, async_op=async_op
    )
    assert (result.wait() if async_op else result) is None
    for tensor, plan in zip(guarded, plans, strict=True):
        assert_same_bits(tensor.read(), plan.out)


@pytest.mark.parametrize(("op", "async_op"), [("sum", False), ("max", True), ("bxor", True)])
def test_mixed_dtypes_sizes_and_layouts(mixed, backend, op, async_op):
    mixed.run(reduce_a_medley, backend, op, async_op)


def average_gradients(comm, backend, count, length):
    """Returns the calls that it took."""
    whole = torch.arange(count * length, dtype=torch.float64).reshape(count, length)
    tensors = [torch.nn.Parameter(row + comm.rank) for row in whole]
    before = comm.stats()[backend]["calls"]
    comm.all_reduce_many(tensors, op="avg", backend=backend)
    torch.testing.assert_close(torch.stack(tensors), whole + (comm.size - 1) / 2)
    return comm.stats()[backend]["calls"] - before


def test_small_tensors_share_a_call(mixed, backend):
    assert mixed.run(average_gradients, backend, 200, 16) == [1] * 3


def test_a_long_list_fills_several_buckets(mixed, backend):
    assert all(1 < calls < 100 for calls in mixed.run(average_gradients, backend, 2100, 512))


def reduce_nothing(comm, backend):
    assert comm.all_reduce_many([], backend=backend) is None
    assert comm.all_reduce_many((), op="max", backend=backend, async_op=True).wait() is None
    comm.all_reduce_many([np.empty(0), torch.empty(0, 3)], backend=backend)
    assert_usable(comm)


def test_empty_lists(mixed, backend):
    mixed.run(reduce_nothing, backend)


def wait_behind_a_late_rank(comm):
    kept = [np.ones(3), np.ones(3, np.int32)]
    if comm.rank == 1:
        comm.recv(np.empty(1), 0)
    tensors = [np.ones(100_000), *kept]
    work = comm.all_reduce_many(tensors, async_op=True)
    tensors.clear()
    gc.collect()
    if comm.rank == 0:
        assert not work.is_completed()
        with pytest.raises(TimeoutError):
            work.wait(0.01)
        comm.send(np.empty(1), 1)
    work.wait()
    assert work.is_completed()
    assert np.concatenate(kept).tolist() == [comm.size] * 6


def test_its_work_covers_all_buckets_and_keeps_the_tensors(ranks):
    ranks(3).run(wait_behind_a_late_rank)


def assert_usable(comm):
    x = np.ones(2)
    comm.all_reduce_many([x])
    assert x.tolist() == [comm.size] * 2


def pass_bad_lists(comm):
    good = np.ones(8)
    frozen = np.frombuffer(bytes(8))
    for tensors, options, kind, text in [
        (good, {}, TypeError, "must be a list of tensors, not ndarray"),
        (None, {}, TypeError, "must be a list of tensors"),
        ([good, None], {}, TypeError, r"tensors\[1\]"),
        ([good, [1.0]], {}, TypeError, r"tensors\[1\]"),
        ([good, frozen], {}, ValueError, r"tensors\[1\]"),
        ([good, np.ones(2), good], {}, ValueError, "tensors 0 and 2 share memory"),
        ([good, np.ones(2, int)], {"op": "avg"}, TypeError, "'avg' is not defined for dtype int"),
        ([good], {"op": "mean"}, ValueError, "op='mean'"),
        ([good], {"backend": "glue"}, ValueError, "backend='glue'"),
    ]:
        with pytest.raises(kind, match=text):
            comm.all_reduce_many(tensors, **options)
        assert good.tolist() == [1] * 8
        assert_usable(comm)


def test_a_bad_list_changes_nothing(ranks):
    ranks(3).run(pass_bad_lists)


def reduce_lists(comm, usual, odd):
    comm.all_reduce_many([np.ones(count) for count in (odd if comm.rank == 1 else usual)])


@pytest.mark.parametrize(
    ("usual", "odd"),
    [([2, 3], [3, 2]), ([2, 3], [5]), ([2], []), ([100_000], [100_000, 100_000])],
    ids=["order", "same-total", "empty", "one-more"],
)
def test_lists_that_differ_by_rank(own_ranks, usual, odd):
    errors = own_ranks(3).run(error_of, reduce_lists, usual, odd)
    assert_blame(errors, mixcomm.MismatchError, [1])
