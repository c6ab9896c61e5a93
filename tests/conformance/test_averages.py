"""Averages of 16-bit floats, whose sums need more range than the values have."""

import ml_dtypes
import numpy as np
import pytest

from tests.conformance.cases import REDUCING
from tests.support.tensors import assert_same_bits, numpy_dtype

DTYPES = ("float16", "bfloat16")
# A tensor that is sent whole, and one that is shared out among the ranks.
SHORT, LONG = 1001, 70_001


def finite_values(dtype):
    every = np.arange(2**16, dtype=np.uint16).view(numpy_dtype(dtype))
    with np.errstate(invalid="ignore"):
        return every[np.isfinite(every) & (every != 0)]


def check_average(comm, op, x, expected):
    x = x.copy()
    if op == "all_reduce":
        comm.all_reduce(x, op="avg")
    elif op == "reduce":
        comm.reduce(x, root := comm.size - 1, op="avg")
        if comm.rank != root:
            return
    else:
        # Uneven, and with an empty part wherever there are three ranks.
        ends = [0, *(len(x) * rank // comm.size for rank in range(2, comm.size + 1)), len(x)]
        mine = slice(ends[comm.rank], ends[comm.rank + 1])
        comm.reduce_scatter(x[mine], x, op="avg", counts=np.diff(ends).tolist())
        x, expected = x[mine], expected[mine]
    assert_same_bits(x, expected)


def equal_values(comm, op, dtype):
    values = finite_values(dtype)
    # The last is longer than a segment.
    for x in values[:SHORT], values[-SHORT:], values, np.resize(values, 1_200_003):
        check_average(comm, op, x, x)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", REDUCING)
def test_the_mean_of_equal_values_is_that_value(pool, op, dtype):
    pool.run(equal_values, op, dtype)


def extremes_on_some_ranks(comm, op, dtype):
    info = ml_dtypes.finfo(numpy_dtype(dtype))
    for count in SHORT, LONG:
        rows = np.zeros((comm.size, count))
        rows[:, ::3] = float(info.smallest_subnormal) * np.arange(1, comm.size + 1)[:, None]
        rows[:, 1::3] = np.arange(comm.size)[:, None]
        # Ranks that hold nothing large must go along with those that do.
        rows[-2:, -1] = float(info.max)
        rows[:-2, -1] = 0
        mean = rows.mean(0).astype(info.dtype)
        check_average(comm, op, rows[comm.rank].astype(info.dtype), mean)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", REDUCING)
def test_the_largest_and_smallest_values_are_rounded_once(pool, op, dtype):
    pool.run(extremes_on_some_ranks, op, dtype)


def ordinary_values(comm, op, dtype):
    ramp = np.arange(LONG) % 16
    x, mean = (ramp + offset for offset in (2 * comm.rank, comm.size - 1))
    check_average(comm, op, x.astype(numpy_dtype(dtype)), mean.astype(numpy_dtype(dtype)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", REDUCING)
def test_a_long_tensor_of_ordinary_values(pool, op, dtype):
    pool.run(ordinary_values, op, dtype)
