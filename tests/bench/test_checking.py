"""The checks, against collectives done by hand in the real element type."""

from functools import reduce

import ml_dtypes
import numpy as np
import pytest

from mixcomm._tools.bench.buffer_pool import BufferPool
from mixcomm._tools.bench.checking import Check
from mixcomm._tools.bench.devices import Host
from mixcomm._tools.bench.dtypes import DTYPES, REDUCTIONS
from mixcomm._tools.bench.operations import OPERATIONS, Case

UFUNCS = {"sum": np.add, "avg": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
UFUNCS |= {"band": np.bitwise_and, "bor": np.bitwise_or, "bxor": np.bitwise_xor}


class Job:
    """Every rank's prepared buffers, in one process."""

    def __init__(self, op, dtype, ranks, elements, reduction="sum", seed=0):
        operation = OPERATIONS[op]
        case = Case(operation, DTYPES[dtype], ranks, elements, operation.in_place, reduction)
        self.checks = [Check(case, rank, Host(), seed) for rank in range(ranks)]
        self.slots = [
            BufferPool(Host(), rank).allocate_slots(case, room=0)[0] for rank in range(ranks)
        ]
        for check, slot in zip(self.checks, self.slots, strict=True):
            check.prepare(slot)
        real = getattr(ml_dtypes, dtype, dtype)
        self.inputs, self.outputs = (
            [None if buffer is None else buffer.view(real) for buffer in buffers]
            for buffers in zip(*self.slots, strict=True)
        )

    def wrong(self, rank=0):
        return self.checks[rank].count_wrong(self.slots[rank])


@pytest.mark.parametrize("ranks", [2, 7, 40])
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float16", "bfloat16", "complex64"])
def test_reductions_come_out_exact_in_any_order_and_miss_no_rank(dtype, ranks):
    for reduction in filter(DTYPES[dtype].can_reduce, REDUCTIONS):
        job = Job("all_reduce", dtype, ranks, 500, reduction)
        inputs = [array.copy() for array in job.inputs]
        for order, right in ((inputs, True), (inputs[::-1], True), (inputs[1:], False)):
            total = reduce(UFUNCS[reduction], order)
            job.outputs[0][:] = total / ranks if reduction == "avg" else total
            assert (job.wrong() == 0) == right, reduction


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_element_left_unwritten_is_counted(dtype):
    assert Job("all_gather", dtype, 3, 300_000 * 3).wrong() == 900_000


@pytest.mark.parametrize("shift", [1, 64, 1 << 13, 1 << 18])
def test_data_in_the_wrong_place_is_caught(shift):
    job = Job("broadcast", "float32", 2, 1 << 19)
    job.outputs[1][:] = job.inputs[0]
    assert job.wrong(1) == 0
    job.outputs[1][:] = np.roll(job.inputs[0], shift)
    assert job.wrong(1) > 0.99 * (1 << 19)


def test_data_from_an_earlier_call_is_caught():
    earlier, job = (Job("broadcast", "float32", 2, 100, seed=seed) for seed in (0, 1))
    job.outputs[1][:] = earlier.inputs[0]
    assert job.wrong(1) == 100


def test_nan_is_wrong_even_where_rounding_is_allowed():
    job = Job("all_reduce", "float32", 3, 10, "avg")
    job.outputs[0][:] = np.nan
    assert job.wrong() == 10


@pytest.mark.parametrize("reduction", ["sum", "prod", "avg", "min"])
def test_timed_reductions_can_repeat_for_ever(reduction):
    job = Job("all_reduce", "float16", 3, 100, reduction)
    for check, slot in zip(job.checks, job.slots, strict=True):
        check.prepare_for_timing([slot])
    for _ in range(200):
        total = reduce(UFUNCS[reduction], job.inputs)
        for output in job.outputs:
            output[:] = total / 3 if reduction == "avg" else total
    assert np.isfinite(total).all()
    assert ((total == 0) | (total >= np.finfo(np.float16).smallest_normal)).all()
