import contextlib
import functools
import signal

import pytest

from tests.support import hosts


def pytest_sessionstart():
    # A shell starts its background jobs with SIGINT ignored, and our ranks would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """A folder's tests share their ranks, so they go to one worker."""
    for item in items if config.pluginmanager.hasplugin("xdist") else []:
        item.add_marker(pytest.mark.xdist_group(item.path.parent.name))


@pytest.fixture(scope="session")
def ranks():
    """`ranks(3)` is a pool shared by all tests, which must leave its communicator working."""
    with _pools() as new_pool:
        yield functools.cache(new_pool)


@pytest.fixture
def own_ranks():
    """`own_ranks(3, **settings)` is a pool that one test is free to wreck."""
    with _pools() as new_pool:
        yield new_pool


@pytest.fixture
def own_cluster():
    """`own_cluster(2, **options)` is a cluster of test hosts that one test is free to wreck."""
    if reason := hosts.unavailable():
        pytest.skip(reason)
    with contextlib.ExitStack() as stack:
        yield lambda count, **options: stack.enter_context(hosts.Cluster(count, **options))


@pytest.fixture
def cluster(own_cluster):
    return own_cluster(3)


@contextlib.contextmanager
def _pools():
    # Imported late because it brings torch, which takes seconds and many tests do without.
    from tests.support.pool import RankPool

    with contextlib.ExitStack() as stack:
        yield lambda size, **settings: stack.enter_context(RankPool(size, **settings))
