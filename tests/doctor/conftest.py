import contextlib

import pytest

from tests.support.hosts import Cluster, unavailable


@pytest.fixture
def hosts():
    """`hosts(2, rate="1gbit")` lists the hosts of a new `Cluster`."""
    if reason := unavailable():
        pytest.skip(reason)
    with contextlib.ExitStack() as stack:
        yield lambda count, **link: stack.enter_context(Cluster(count, **link)).hosts
