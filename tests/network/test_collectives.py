"""What the conformance suite leaves out: long tensors, scattered ranks, IPv6, equal bits."""

import hashlib

import numpy as np
import pytest

from tests.conformance.cases import COLLECTIVES, POINT_TO_POINT, WITH_COUNTS, Case, check_cases
from tests.support.pool import RankPool, own_hosts


@pytest.fixture(scope="module")
def pool():
    with RankPool(7, launch=own_hosts((1, 2, 3, 1))) as pool:
        yield pool


def on_scattered_ranks(comm, cases):
    with comm.split(0, key=comm.rank * 3 % comm.size) as scattered:
        check_cases(scattered, cases)


@pytest.mark.parametrize("count", [5, 20_011, 150_001])
def test_a_hosts_ranks_need_not_be_neighbours(pool, count):
    cases = [Case(op, count, "int32", root=root) for op in COLLECTIVES for root in (0, 4)]
    cases += [Case(op, count, "int16", uneven=True) for op in WITH_COUNTS]
    pool.run(on_scattered_ranks, cases)


def several_segments(comm):
    count = 1_300_003
    ramp = np.arange(count * comm.size, dtype=np.int32)
    out = np.empty(count, np.int32)
    comm.reduce_scatter(out, ramp)
    assert (out == comm.size * ramp.reshape(comm.size, -1)[comm.rank]).all()
    x = ramp[:count] + comm.rank
    comm.reduce(x, 4, op="max")
    assert (x == ramp[:count] + (comm.size - 1 if comm.rank == 4 else comm.rank)).all()
    comm.broadcast(x, 2)
    assert (x == ramp[:count] + 2).all()


def test_tensors_longer_than_a_segment(pool):
    pool.run(several_segments)


def digest_of_sums(comm):
    digest = hashlib.sha256()
    for count in (3, 3000, 700_001):
        for op in ("sum", "avg", "min"):
            x = np.random.default_rng(comm.rank).standard_normal(count, np.float32)
            x[0] = -0.0 if comm.rank % 2 else 0.0
            comm.all_reduce(x, op=op)
            digest.update(x)
    return digest.hexdigest()


def test_all_ranks_get_the_same_bits_every_time(pool):
    assert len({digest for _ in range(3) for digest in pool.run(digest_of_sums)}) == 1


def identity(comm):
    stats = comm.stats()["native"]
    return comm.host_index, comm.local_rank, stats["transport"], stats["interface"]


def test_ipv6(own_ranks):
    pool = own_ranks(3, launch=own_hosts((2, 1), ipv4=False, ipv6=True))
    pool.run(check_cases, [Case(op, 100_003) for op in COLLECTIVES + POINT_TO_POINT])
    places = [(0, 0), (0, 1), (1, 0)]
    assert pool.run(identity) == [(*place, "shared memory and TCP", "eth0") for place in places]
