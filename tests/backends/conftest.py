import pytest

from tests.support.mpi_ranks import mpi_ranks
from tests.support.pool import RankPool


@pytest.fixture(scope="session")
def mixed():
    """Three ranks that have every host backend. Tests wreck only communicators that they made."""
    with RankPool(3, launch=mpi_ranks, backends=["mpi", "gloo"]) as pool:
        yield pool


@pytest.fixture(params=["mpi", "gloo"])
def library(request):
    return request.param


@pytest.fixture
def cluster(own_cluster):
    return own_cluster(2)
