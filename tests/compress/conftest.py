import contextlib
import functools

import pytest

from tests.support.pool import RankPool, fork_ranks, own_hosts


@pytest.fixture(scope="package")
def layout():
    """`layout(2, 1)` is a pool with two ranks on one host and one on another."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def pool(*hosts):
            launch = own_hosts(hosts) if len(hosts) > 1 else fork_ranks
            return stack.enter_context(RankPool(sum(hosts), launch=launch))

        yield pool
