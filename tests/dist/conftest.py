import pytest

from tests.support.pool import RankPool


@pytest.fixture(scope="package")
def pool():
    """Apart from the other tests' pools, since these ranks keep torch's global state."""
    with RankPool(3) as ranks:
        yield ranks
