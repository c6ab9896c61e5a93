"""Every op on tensors from `comm.empty`, alone and beside ordinary ones."""

import numpy as np
import pytest

from tests.conformance.cases import (
    COLLECTIVES,
    POINT_TO_POINT,
    REDUCING,
    WITH_COUNTS,
    Case,
    check_cases,
)
from tests.support.tensors import LIBRARIES, assert_same_bits, numpy_dtype

# Long enough to be read in place, with a ragged end.
COUNT = 20_011


def test_every_op(pool, backend):
    ops = COLLECTIVES
    if pool.size > 1 or "self-send" not in backend.lacks:
        ops += POINT_TO_POINT
    kinds = [
        {"shared": (True,), "layouts": ("contiguous", "offset"), "libraries": LIBRARIES},
        {"shared": (True, False), "async_op": True},
        {"shared": (True,), "layouts": ("contiguous", "contiguous", "strided")},
    ]
    cases = [Case(op, COUNT, **kind) for op in ops for kind in kinds]
    cases += [Case(op, COUNT, uneven=True, shared=(True,)) for op in WITH_COUNTS]
    cases += [Case(op, COUNT, "bfloat16", "avg", root=0, shared=(True,)) for op in REDUCING]
    pool.run(check_cases, cases)


def compare_bits(comm, dtype, op):
    """On values whose sum depends on the order in which they are added."""
    rng = np.random.default_rng(comm.rank)
    values = rng.standard_normal(COUNT * comm.size).astype(numpy_dtype(dtype))
    results = []
    for empty in (np.empty, comm.empty):
        x, part = empty(values.shape, values.dtype), empty(COUNT, values.dtype)
        x[:] = values
        comm.reduce_scatter(part, x, op=op)
        comm.all_reduce(x, op=op)
        results.append(np.concatenate([part, x]))
    assert_same_bits(*results)


@pytest.mark.parametrize(("dtype", "op"), [("float32", "sum"), ("float16", "avg")])
def test_results_have_the_bits_of_ordinary_tensors(pool, dtype, op):
    pool.run(compare_bits, dtype, op)


def work_in_place(comm):
    rank, size = comm.rank, comm.size
    x = comm.empty((size, COUNT), np.int32)
    ranks, columns = np.arange(size)[:, None], np.arange(COUNT)

    x[rank] = rank + columns
    comm.all_gather(x, x[rank])
    assert (x == ranks + columns).all()
    comm.reduce_scatter(x[rank], x)
    assert (x[rank] == size * (rank + columns)).all()
    x[:] = rank * size + ranks + columns
    comm.all_to_all(x, x)
    assert (x == ranks * size + rank + columns).all()


def test_outputs_that_overlap_their_inputs(pool):
    pool.run(work_in_place)
