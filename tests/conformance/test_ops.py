"""Every op against NumPy, varying one thing at a time."""

import dataclasses
import itertools

import pytest

from tests.conformance.cases import (
    COLLECTIVES,
    POINT_TO_POINT,
    REDUCING,
    ROOTED,
    WITH_COUNTS,
    Case,
    check_cases,
)
from tests.support.tensors import DTYPES, LAYOUTS, LIBRARIES, REDUCIBLE, REDUCTIONS

KIB, MIB = 2**10, 2**20
# Sizes in bytes at which a transport is likely to change its method.
BOUNDARIES = (24, 64, KIB, 2 * KIB, 4 * KIB, 8 * KIB, 16 * KIB, 64 * KIB)
SLOT_BYTES = 256 * KIB


@pytest.fixture(params=COLLECTIVES + POINT_TO_POINT)
def op(request, backend, pool):
    if request.param in POINT_TO_POINT and pool.size == 1:
        backend.require("self-send")
    return request.param


def forms(op, **fields):
    """The case, and its uneven form where the op has one."""
    even = Case(op, **fields)
    return [even, dataclasses.replace(even, uneven=True)] if op in WITH_COUNTS else [even]


def library_turns(pool):
    """Libraries are dealt out to the ranks, so with several ranks one case tries both."""
    return [LIBRARIES] if pool.size > 1 else [(library,) for library in LIBRARIES]


def test_dtypes(pool, op):
    dtypes = REDUCIBLE["sum"] if op in REDUCING else DTYPES
    cases = [
        case
        for dtype in dtypes
        for libraries in library_turns(pool)
        for case in forms(op, count=37, dtype=dtype, libraries=libraries)
    ]
    pool.run(check_cases, cases)


@pytest.mark.parametrize("op", REDUCING)
def test_reductions(pool, op):
    cases = [
        Case(op, count, dtype, reduction, libraries=LIBRARIES)
        for reduction, dtype in REDUCTIONS
        for count in (3, 1237)
    ]
    pool.run(check_cases, cases)


def test_layouts(pool, op):
    cases = [
        case
        for layout, libraries in itertools.product(LAYOUTS, library_turns(pool))
        for case in forms(op, layouts=(layout,), libraries=libraries)
    ]
    pool.run(check_cases, cases)


def test_layouts_that_differ_by_rank(pool, op):
    cases = [
        Case(op, count, dtype, layouts=layouts, libraries=LIBRARIES, async_op=async_op)
        for layout, dtype in zip(LAYOUTS, itertools.cycle(["int8", "bfloat16", "complex128"]))
        for count, layouts, async_op in [
            (60, (layout, "contiguous"), True),
            (6000, ("transposed", layout, "sliced"), False),
        ]
    ]
    pool.run(check_cases, cases)


def test_empty_and_tiny_tensors(pool, op):
    """With a count of 1, the squeezed layout is a 0-d tensor."""
    cases = [
        case
        for count, libraries in itertools.product((0, 1, 2, 0, 7), library_turns(pool))
        for case in forms(op, count=count, layouts=("squeezed", "strided"), libraries=libraries)
    ]
    pool.run(check_cases, cases)


def test_sizes_around_boundaries(pool, op):
    edges = {*BOUNDARIES, SLOT_BYTES // pool.size, SLOT_BYTES}
    dtype, itemsize = ("float32", 4) if op in REDUCING else ("uint8", 1)
    cases = [Case(op, edge // itemsize + step, dtype) for edge in edges for step in (-1, 0, 1)]
    pool.run(check_cases, cases)


def test_several_mebibytes(pool, op):
    count = (3 * MIB // 4 // pool.size if op in WITH_COUNTS else 3 * MIB // 4) + 11
    mixed = {"layouts": ("offset", "contiguous", "transposed"), "libraries": LIBRARIES}
    pool.run(check_cases, forms(op, count=count, **mixed))


def test_async(pool, op):
    cases = [
        case for count in (0, 3, 900, 20_001) for case in forms(op, count=count, async_op=True)
    ]
    pool.run(check_cases, cases)


def test_the_same_call_again_with_other_values(pool, op):
    cases = [
        Case(op, count, libraries=LIBRARIES, seed=seed) for count in (2, 900) for seed in range(4)
    ]
    pool.run(check_cases, cases)


@pytest.mark.parametrize("op", ROOTED)
def test_every_root(pool, op):
    cases = [
        case
        for root, count in itertools.product(range(pool.size), (2, 9001))
        for case in forms(op, count=count, root=root)
    ]
    pool.run(check_cases, cases)
