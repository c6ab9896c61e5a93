"""Seeded random programs that use all backends and two communicators at once."""

import functools
import random
import time

from tests.conformance.cases import COLLECTIVES, POINT_TO_POINT, REDUCING, WITH_COUNTS, Call, Case
from tests.conformance.test_point_to_point import send_a_stream
from tests.support.mpi_ranks import mpi_ranks_on
from tests.support.pool import RankPool, ranks_on
from tests.support.tensors import DTYPES, LAYOUTS, LIBRARIES, REDUCTIONS

GPU_BACKENDS = ("nccl", "torch-nccl")
MOST_IN_FLIGHT = 24


class Routed:
    """A communicator whose calls all name one backend."""

    def __init__(self, comm, backend):
        self.rank, self.size = comm.rank, comm.size
        for op in (*COLLECTIVES, "send", "recv", "exchange"):
            setattr(self, op, functools.partial(getattr(comm, op), backend=backend))


def draw_case(shared, own, size):
    """What must agree comes from `shared`; the rest differs from rank to rank."""
    op = shared.choice(COLLECTIVES + POINT_TO_POINT)
    reduction, dtype = shared.choice(REDUCTIONS)
    return Case(
        op,
        count=shared.randrange(shared.choices([8, 600, 20_000], [10, 10, 1])[0]),
        dtype=dtype if op in REDUCING else shared.choice(DTYPES),
        reduction=reduction,
        root=shared.randrange(op in POINT_TO_POINT, size),
        uneven=op in WITH_COUNTS and shared.random() < 0.5,
        layouts=(own.choice(list(LAYOUTS)) if own.random() < 0.3 else "contiguous",),
        libraries=(own.choice(LIBRARIES),),
        async_op=own.random() < 0.7,
        seed=shared.randrange(2**16),
    )


def run_program(world, seed, length):
    """Returns how many calls each backend carried."""
    shared, own = random.Random(seed), random.Random(f"{seed}/{world.rank}")
    names = [name for name in world.backends if name not in GPU_BACKENDS]
    with world.split(0) as first, world.split(0, key=-world.rank) as second:
        routes = [Routed(comm, name) for comm in (first, second) for name in ("auto", *names)]
        # A backend that is not running yet starts here, while others are in use.
        in_flight = [Call(route, Case("all_reduce", async_op=True)) for route in routes]
        for _ in range(length):
            if own.random() < 0.03:
                time.sleep(own.uniform(0, 0.004))
            in_flight.append(Call(shared.choice(routes), draw_case(shared, own, world.size)))
            while in_flight and (own.random() < 0.45 or len(in_flight) > MOST_IN_FLIGHT):
                in_flight.pop(own.randrange(len(in_flight))).check()
        for call in own.sample(in_flight, len(in_flight)):
            call.check()
        return {name: min(c.stats()[name]["calls"] for c in (first, second)) for name in names}


def assert_all_were_used(results, names, length):
    for calls in results:
        assert set(calls) >= set(names)
        assert min(calls.values()) > length / 25


def test_on_one_host(mixed):
    assert_all_were_used(mixed.run(run_program, 1, 2500), ["native", "mpi", "gloo"], 2500)


def wait_elsewhere_after_a_burst(comm):
    for _ in range(3):
        send_a_stream(Routed(comm, "mpi"))
        comm.barrier(backend="native")


def test_mpi_goes_on_sending_its_acknowledgements(mixed):
    """MPICH leaves some queued behind a burst, although all of this rank's calls have ended."""
    mixed.run(wait_elsewhere_after_a_burst)


def test_across_hosts_under_mpirun(cluster):
    with RankPool(2, launch=mpi_ranks_on(cluster), backends=["gloo"]) as pool:
        assert_all_were_used(pool.run(run_program, 2, 500), ["mpi", "gloo"], 500)


def test_across_uneven_hosts_without_mpi(cluster):
    with RankPool(3, launch=ranks_on(cluster, [2, 1]), backends=["gloo"]) as pool:
        assert_all_were_used(pool.run(run_program, 3, 250), ["gloo"], 250)
