"""The native backend's arithmetic, to the last bit."""

import numpy as np
import pytest

from mixcomm import _core
from tests.support.reference import reduce_rows
from tests.support.tensors import (
    COMPLEX,
    FLOATS,
    REDUCIBLE,
    REDUCTIONS,
    assert_same_bits,
    numpy_dtype,
    random_bits,
)

# Small enough to travel inline, to be reduced by every rank, and to be shared out among them.
COUNTS = (3, 203, 70_003)


def awkward_rows(size, count, dtype):
    """Values that round differently in every order, mixed with NaNs, infinities and subnormals."""
    rng = np.random.default_rng(count)
    rows = random_bits(rng, (size, count), dtype)
    if dtype in FLOATS + COMPLEX:
        ordinary = rng.standard_normal((size, count)) * (1 + 0.7j if dtype in COMPLEX else 1)
        rows[:, ::2] = ordinary[:, ::2].astype(rows.dtype)
        special = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0]).astype(rows.dtype)
        rows[:, 5::6] = rng.choice(special, rows[:, 5::6].shape)
    return rows


def with_one_nan(values):
    """Which NaN comes out of an operation is the processor's choice."""
    if values.dtype.name not in FLOATS + COMPLEX:
        return values
    parts = values.view(values.real.dtype).copy()
    with np.errstate(invalid="ignore"):
        parts[np.isnan(parts)] = np.nan
    return parts


def all_reduced(comm, rows, op):
    x = rows[comm.rank].copy()
    comm.all_reduce(x, op=op)
    return x


def compare_with_rank_order(comm, dtype):
    for count in COUNTS:
        rows = awkward_rows(comm.size, count * comm.size, dtype)
        for op in ("sum", "prod"):
            expected = with_one_nan(reduce_rows(rows, op))
            assert_same_bits(with_one_nan(all_reduced(comm, rows[:, :count], op)), expected[:count])

            part = np.empty(count, rows.dtype)
            comm.reduce_scatter(part, rows[comm.rank], op=op)
            assert_same_bits(with_one_nan(part), expected.reshape(comm.size, -1)[comm.rank])

            x, root = rows[comm.rank, :count].copy(), comm.size - 1
            comm.reduce(x, root, op=op)
            if comm.rank == root:
                assert_same_bits(with_one_nan(x), expected[:count])


@pytest.mark.parametrize("size", [2, 5])
@pytest.mark.parametrize("dtype", FLOATS)
def test_reductions_run_in_rank_order(ranks, size, dtype):
    ranks(size).run(compare_with_rank_order, dtype)


def reduce_awkward_values(comm, op, dtype):
    results = [all_reduced(comm, awkward_rows(comm.size, count, dtype), op) for count in COUNTS]
    return np.concatenate(results).tobytes()


@pytest.mark.parametrize("dtype", FLOATS + COMPLEX)
def test_every_rank_gets_the_same_bits_every_time(ranks, dtype):
    for op in (op for op, dtypes in REDUCIBLE.items() if dtype in dtypes):
        runs = [ranks(3).run(reduce_awkward_values, op, dtype) for _ in range(2)]
        assert len({*runs[0], *runs[1]}) == 1, op


def reduce_one_value_each(comm, values, dtype, op):
    results = set()
    for count in COUNTS:
        x = np.full(count, values[comm.rank], numpy_dtype(dtype))
        comm.all_reduce(x, op=op)
        results |= {str(value) for value in np.unique(x.astype(np.float64))}
    return results


@pytest.mark.parametrize(
    ("dtype", "op", "values", "expected"),
    [
        # A narrow accumulator would lose each 1, or overflow on the way.
        ("float16", "sum", [2048, 1, 1], 2050),
        ("bfloat16", "sum", [256, 1, 1], 258),
        ("float16", "sum", [60_000, 60_000, -60_000], 60_000),
        ("float16", "avg", [60_000, 60_000, 60_000], 60_000),
        ("float16", "prod", [1024, 1024, 2**-10], 1024),
        # Ties go to the even neighbour.
        ("bfloat16", "sum", [256, 1, 0], 256),
        ("bfloat16", "sum", [256, 2, 1], 260),
        ("int8", "sum", [127, 1, 1], -127),
        ("uint8", "prod", [16, 16, 3], 0),
        ("int32", "sum", [2**31 - 1, 1, 0], -(2**31)),
    ],
)
def test_accumulation_and_rounding(ranks, dtype, op, values, expected):
    assert ranks(3).run(reduce_one_value_each, values, dtype, op) == [{str(float(expected))}] * 3


@pytest.mark.parametrize("op", ["min", "max"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_min_and_max_propagate_nan_from_any_rank(ranks, dtype, op):
    for shift in range(3):
        values = np.roll([np.nan, -np.inf, np.inf], shift)
        assert ranks(3).run(reduce_one_value_each, values, dtype, op) == [{"nan"}] * 3


LEVELS = _core.kernel_levels()  # The best is last, and stays in use.


def compare_kernels(comm):
    for op, dtype in REDUCTIONS:
        for count in (3, 203, 20_003):
            rows = awkward_rows(comm.size, count, dtype)
            results = []
            for level in LEVELS:
                _core.use_kernel_level(level)
                assert _core.kernel_level() == level
                results.append(with_one_nan(all_reduced(comm, rows, op)))
            for result in results[1:]:
                assert_same_bits(result, results[0])


@pytest.mark.skipif(LEVELS == ["portable"], reason="this processor has no AVX2")
@pytest.mark.parametrize("size", [2, 3])
def test_all_kernels_give_the_bits_of_the_portable_ones(ranks, size):
    ranks(size).run(compare_kernels)


def average_with_all_kernels(comm, dtype):
    rows = awkward_rows(comm.size, 70_003, dtype)
    results = []
    for level in (LEVELS[comm.rank % len(LEVELS)], *LEVELS):
        _core.use_kernel_level(level)
        comm.all_reduce(x := rows[comm.rank].copy(), op="avg", backend="tcp")
        results.append(with_one_nan(x).tobytes())
    return results


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_an_average_over_tcp_has_the_same_bits_on_all_ranks_and_kernels(ranks, dtype):
    assert len({x for each in ranks(3).run(average_with_all_kernels, dtype) for x in each}) == 1


def add_to_every_value(comm, dtype, level):
    every = np.arange(2**16, dtype=np.uint16).view(numpy_dtype(dtype))
    _core.use_kernel_level(level)
    for other in (np.zeros_like(every), every, np.roll(every, 1), np.roll(every, 1500)):
        rows = np.stack([every, other])
        actual, expected = all_reduced(comm, rows, "sum"), reduce_rows(rows, "sum")
        assert_same_bits(with_one_nan(actual), with_one_nan(expected))
    _core.use_kernel_level(LEVELS[-1])


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_value_is_converted_exactly(ranks, dtype, level):
    ranks(2).run(add_to_every_value, dtype, level)
