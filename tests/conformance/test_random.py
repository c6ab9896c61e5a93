"""Seeded random programs, which combine what test_ops.py varies one at a time."""

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.conformance.cases import COLLECTIVES, REDUCING, WITH_COUNTS, Call, Case
from tests.support.tensors import DTYPES, LAYOUTS, LIBRARIES, REDUCTIONS


def some(choices):
    return st.lists(st.sampled_from(list(choices)), min_size=1, max_size=3).map(tuple)


@st.composite
def cases(draw):
    op = draw(st.sampled_from(COLLECTIVES))
    if op in REDUCING:
        reduction, dtype = draw(st.sampled_from(REDUCTIONS))
    else:
        reduction, dtype = "sum", draw(st.sampled_from(DTYPES))
    return Case(
        op,
        count=draw(st.integers(0, 40) | st.integers(0, 2000) | st.integers(0, 12_000)),
        dtype=dtype,
        reduction=reduction,
        root=draw(st.integers(0, 7)),
        uneven=op in WITH_COUNTS and draw(st.booleans()),
        layouts=draw(some(LAYOUTS)),
        libraries=draw(some(LIBRARIES)),
        async_op=draw(st.booleans()),
        seed=draw(st.integers(0, 2**16)),
    )


def issue_all_then_check(comm, program):
    calls = [Call(comm, case) for case in program]
    for call in reversed(calls) if comm.rank % 2 else calls:
        call.check()


@settings(
    max_examples=40,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
@given(program=st.lists(cases(), min_size=1, max_size=6))
def test_random_programs(pool, program):
    pool.run(issue_all_then_check, program)
