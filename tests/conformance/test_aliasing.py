"""Inputs that share memory with the output are read as they were before the call."""

import numpy as np
import pytest

from tests.conformance.cases import WITH_COUNTS, Case, Planner
from tests.support.tensors import assert_same_bits


def run_overlapped(comm, case, placement):
    plan = getattr(Planner(comm, case), case.op)()
    if plan.x is None or plan.out is None:
        out = None if plan.out is None else np.zeros_like(plan.out)
        plan.call(out, plan.x)
    else:
        storage = np.zeros(2 * max(plan.x.size, plan.out.size) + 1, plan.x.dtype)
        x, out = placement(comm, case, storage, plan.x.size, plan.out.size)
        x[:] = plan.x
        plan.call(out, x)
    if out is not None:
        assert_same_bits(out.copy(), plan.out)


def own_slice(comm, case, storage, x_size, out_size):
    start = sum(Planner(comm, case).counts(comm.size)[: comm.rank])
    if case.op in ("all_gather", "gather"):
        return storage[start : start + x_size], storage[:out_size]
    return storage[:x_size], storage[start : start + out_size]


def same_start(comm, case, storage, x_size, out_size):
    return storage[:x_size], storage[:out_size]


def output_one_later(comm, case, storage, x_size, out_size):
    return storage[:x_size], storage[1 : 1 + out_size]


def input_one_later(comm, case, storage, x_size, out_size):
    return storage[1 : 1 + x_size], storage[:out_size]


def strided_input(comm, case, storage, x_size, out_size):
    return storage[: 2 * x_size : 2], storage[:out_size]


def check_overlaps(comm, op, placement):
    for count in (2, 500, 150_001 // comm.size):
        for uneven in (False, True):
            run_overlapped(comm, Case(op, count, "int32", uneven=uneven), placement)


@pytest.mark.parametrize("op", ["all_gather", "gather", "scatter", "reduce_scatter"])
def test_a_part_is_its_own_slice_of_the_whole(pool, op):
    pool.run(check_overlaps, op, own_slice)


@pytest.mark.parametrize("op", WITH_COUNTS)
@pytest.mark.parametrize(
    "placement", [same_start, output_one_later, input_one_later, strided_input]
)
def test_any_other_overlap(pool, op, placement):
    pool.run(check_overlaps, op, placement)
