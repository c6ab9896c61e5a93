import contextlib
import functools

import pytest

from tests.support.pool import RankPool
from tests.torch_front.worlds import in_new_world, on_both


@pytest.fixture(scope="package")
def pools():
    """Apart from the other tests' pools, since these ranks keep torch's global state."""
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda size: stack.enter_context(RankPool(size)))


@pytest.fixture
def world(pools):
    """`world(3, function, *args)` runs `function(rank, *args)` in a new mixcomm world."""
    return lambda size, *call: pools(size).run(in_new_world, *call)


@pytest.fixture
def like_gloo(pools):
    """The same, and then again on Gloo, for equal results."""
    return lambda size, *call: pools(size).run(on_both, *call)
