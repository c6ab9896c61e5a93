"""Where real calls go, as `stats()` counts them."""

import os
import warnings
from unittest import mock

import numpy as np
import pytest

import mixcomm
from tests.tuning.tables import SAMPLE, route, sample_with


def routed_to(comm, call):
    """The backends whose counts `call` raises."""
    before = comm.stats()
    call()
    after = comm.stats()
    used = [name for name in comm.backends if after.get(name) != before.get(name)]
    return ",".join(used)


def sum_takes(comm, nbytes, **options):
    x = np.full(nbytes // 4, comm.rank + 1, np.float32)
    name = routed_to(comm, lambda: comm.all_reduce(x, **options))
    assert (x == sum(range(1, comm.size + 1))).all()
    return name


def follow_the_sample(world, other_path):
    variables = {"MIXCOMM_TUNING": str(SAMPLE if world.rank == 0 else other_path)}
    with mock.patch.dict(os.environ, variables), mixcomm.init() as comm:
        x, out, big = np.ones(4), np.ones(8), np.ones(10)
        message = comm.recv if comm.rank else comm.send
        for _ in range(2):  # The second time, no call enters Python.
            assert [sum_takes(comm, n) for n in (0, 1024, 1028)] == ["native", "native", "gloo"]
            assert sum_takes(comm, 1028, backend="native") == "native"
            assert routed_to(comm, lambda: comm.all_gather(out, x)) == "gloo"
            assert routed_to(comm, lambda: comm.all_gather(big, big[:5].copy())) == "native"
            assert routed_to(comm, lambda: comm.broadcast(x, 0)) == "native"
            assert routed_to(comm, comm.barrier) == "gloo"
            assert routed_to(comm, lambda: message(x, 1 - comm.rank)) == "gloo"
            assert routed_to(comm, lambda: comm.all_to_all(out[:4], x)) == "native"
            counts = {"send_counts": [1, 3], "recv_counts": [1 + 2 * comm.rank] * 2}
            received = out[: sum(counts["recv_counts"])]
            assert routed_to(comm, lambda: comm.all_to_all(received, x, **counts)) == "gloo"  # noqa: B023
        # Each rank's own part would lie on its own side of the boundary.
        mine = np.ones([1, 9][comm.rank])
        assert routed_to(comm, lambda: comm.all_gather(big, mine, counts=[1, 9])) == "native"
        assert comm.stats()["routes"]["cpu"]["all_reduce"] == route("native", 1024, "gloo")

        with comm.split(0) as same, comm.split(comm.rank) as alone:
            assert (sum_takes(same, 2048), sum_takes(alone, 2048)) == ("gloo", "native")


def test_all_ranks_follow_rank_0s_table(ranks, tmp_path):
    ranks(2).run(follow_the_sample, sample_with(tmp_path, version="damaged, but never read"))


def start_with(world, *paths):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            with mixcomm.init(tuning=paths[world.rank % len(paths)]) as comm:
                return sum_takes(comm, 2048), [str(each.message) for each in caught]
        except ValueError as error:
            return str(error)


def test_another_ranks_table_counts_for_nothing(ranks):
    assert ranks(2).run(start_with, None, SAMPLE) == [("native", [])] * 2


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"ranks_per_host": [1, 1]}, "made for 2 ranks on 2 hosts"),
        ({"ranks_per_host": [4]}, "made for 4 ranks on one host"),
        ({"routes": {"cpu": {"all_reduce": route("mpi")}}}, "uses mpi, which this job lacks"),
    ],
)
def test_a_table_that_does_not_fit_is_set_aside(ranks, tmp_path, changes, reason):
    path = sample_with(tmp_path, **changes)
    (backend, (warning,)), other = ranks(2).run(start_with, path)
    assert (backend, other) == ("native", ("native", []))
    assert str(path) in warning
    assert reason in warning


def test_all_ranks_hear_of_a_damaged_or_absent_table(ranks, tmp_path):
    for path in (sample_with(tmp_path, routes=7), tmp_path / "absent.json", tmp_path):
        first, second = ranks(2).run(start_with, path, None)
        assert first == second
        assert f"tuning table {path}" in first
