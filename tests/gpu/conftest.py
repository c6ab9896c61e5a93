"""These tests run unchanged on real GPUs and on the stand-in. With neither, most are left out."""

import contextlib
import functools

import pytest
import torch

from mixcomm.backends import registry
from tests.gpu import worlds
from tests.gpu.jobs import JOBS, NCCLS, ON_STAND_IN, Job, Setup, is_mpi_aware
from tests.support.pool import RankPool, fork_ranks


@pytest.fixture(scope="session")
def any_gpu():
    """Marks a test that needs a GPU, for which the stand-in will do."""


@pytest.fixture(scope="session")
def real_gpu(any_gpu):
    if ON_STAND_IN:
        pytest.skip("it needs a real GPU")


@pytest.fixture(scope="session")
def stand_in(any_gpu):
    if not ON_STAND_IN:
        pytest.skip("it needs the stand-in, which can be made to fail")


@pytest.fixture(scope="session")
def two_gpus(any_gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")


@pytest.fixture(scope="package")
def gpu_ranks(any_gpu):
    """`gpu_ranks(size, launch)` is a pool that is apart from the other folders'."""
    with contextlib.ExitStack() as stack:
        yield functools.cache(
            lambda size, launch: stack.enter_context(RankPool(size, launch=launch))
        )


@pytest.fixture(scope="package", params=JOBS)
def job(request, gpu_ranks):
    backend = request.param.removeprefix("aware-")
    setup = Setup(backend, by_pointer=backend != request.param)
    if backend in NCCLS and (reason := registry.BACKENDS[backend].why_missing()):
        pytest.skip(reason)
    # Ranks that share a real GPU take turns on it, and MPI spins while it waits.
    size = 3 if ON_STAND_IN else max(2, min(4, torch.cuda.device_count()))
    if backend == "mpi":
        size = 2
        pytest.importorskip("mpi4py")
    pool = gpu_ranks(size, setup.launch)
    if setup.by_pointer and not all(pool.run(is_mpi_aware)):
        pytest.skip("this MPI is not GPU-aware")
    return Job(pool, setup)


@pytest.fixture
def world(job, gpu_ranks, record_property):
    """Two ranks that run each function in a new torch.distributed world, on the job's backend."""
    return worlds.World(gpu_ranks(2, fork_ranks), job.setup, record_property)


def pytest_configure(config):
    config.addinivalue_line("markers", "backends(*names): the jobs that a GPU test is for")
    config.addinivalue_line("markers", "feature(name): its row in the table of scripts/test-gpu")


def pytest_collection_modifyitems(items):
    """Drop what is not meant to run, which as skips would bury those that matter."""

    def is_meant(item):
        if "any_gpu" not in getattr(item, "fixturenames", ()):
            return True
        if not torch.cuda.device_count():
            return False
        name = item.callspec.params.get("job") if hasattr(item, "callspec") else None
        marker = item.get_closest_marker("backends")
        if name and marker and name not in marker.args:
            return False
        return getattr(item.module, "is_meant_for", lambda *_: True)(item, name)

    items[:] = filter(is_meant, items)
