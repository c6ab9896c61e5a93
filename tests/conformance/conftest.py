import os

import pytest

from tests.support.backends import BACKENDS

# For example CONFORMANCE_RANKS="2 5 8", in place of each backend's usual sizes.
SIZES = [int(size) for size in os.environ.get("CONFORMANCE_RANKS", "").split()]
JOBS = {name: job for backend in BACKENDS for name, job in backend.jobs(SIZES).items()}


@pytest.fixture(scope="session", params=JOBS)
def job(request):
    return JOBS[request.param]


@pytest.fixture(scope="session")
def backend(job):
    return job[0]


@pytest.fixture(scope="session")
def pool(job):
    """Ranks whose communicator has the backend under test as its default."""
    backend, size = job
    with backend.pool(size) as pool:
        yield pool
