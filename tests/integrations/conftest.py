import pytest

from tests.support.pool import RankPool
from tests.torch_front.worlds import on_both


@pytest.fixture
def like_gloo():
    """Runs `function(rank, *args)` on two new ranks, for equal results on mixcomm and Gloo."""
    with RankPool(2) as pool:
        yield lambda *call: pool.run(on_both, *call, timeout=300)
