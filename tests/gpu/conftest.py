"""Each test here runs on simulated GPUs, and on real ones where there are any."""

import contextlib
import functools
import importlib.util
import os
import subprocess
from pathlib import Path

import pytest
import torch

from mixcomm.backends import registry
from tests.gpu.jobs import NCCLS, Job, Setup
from tests.support.mpi_ranks import mpi_ranks
from tests.support.pool import RankPool, fork_ranks

BACKENDS = (*NCCLS, "native", "gloo", "mpi")
JOBS = [f"simulated-{name}" for name in (*BACKENDS, "aware-mpi")] + [f"real-{n}" for n in BACKENDS]


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    """The path of the stand-in for libnccl, compiled against NVIDIA's header."""
    if torch.version.cuda or torch.version.hip:
        pytest.skip("this torch has loaded the real NCCL, so GPUs cannot be simulated")
    (package,) = importlib.util.find_spec("nvidia.nccl").submodule_search_locations
    source = Path(__file__).with_name("stand_in")
    library = tmp_path_factory.mktemp("nccl") / "libnccl.so.2"
    flags = ["-std=c++20", "-fwrapv", "-shared", "-fPIC", "-Wl,-soname,libnccl.so.2"]
    paths = [f"-I{source}", f"-I{package}/include", source / "libnccl.cpp", "-o", library]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, *paths], check=True, timeout=100)
    return str(library)


@pytest.fixture(scope="session")
def real_gpu():
    if not torch.cuda.device_count():
        pytest.skip("there is no GPU")


@pytest.fixture(scope="package")
def gpu_ranks():
    """Pools that are apart from the other tests', since a simulation patches torch for good."""
    with contextlib.ExitStack() as stack:
        yield functools.cache(
            lambda size, launch: stack.enter_context(RankPool(size, launch=launch))
        )


@pytest.fixture(scope="package", params=JOBS)
def job(request, gpu_ranks):
    gpus, _, name = request.param.partition("-")
    backend = name.removeprefix("aware-")
    size = 2 if backend == "mpi" else 3  # MPI spins while it waits.
    if gpus == "simulated":
        setup = Setup(backend, request.getfixturevalue("stand_in"), by_pointer=name != backend)
    else:
        request.getfixturevalue("real_gpu")
        if backend in NCCLS and (reason := registry.BACKENDS[backend].why_missing()):
            pytest.skip(reason)
        size = max(2, min(size, torch.cuda.device_count()))  # Ranks that share a GPU take turns.
        setup = Setup(backend, None)
    return Job(gpu_ranks(size, mpi_ranks if backend == "mpi" else fork_ranks), setup)


def pytest_configure(config):
    config.addinivalue_line("markers", "backends(*names): the backends that a GPU test is for")


def pytest_collection_modifyitems(items):
    """Drop the jobs that a test is not meant for, which as skips would bury the real ones."""

    def is_meant(item):
        job = item.callspec.params.get("job") if hasattr(item, "callspec") else None
        if job not in JOBS:
            return True
        gpus, _, name = job.partition("-")
        marker = item.get_closest_marker("backends")
        if marker and name not in marker.args:
            return False
        return getattr(item.module, "is_meant_for", lambda *_: True)(item, gpus, name)

    items[:] = filter(is_meant, items)
