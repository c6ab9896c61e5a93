import contextlib
import os
from pathlib import Path

import pytest

from mixcomm._launcher.nccl_plugin import library_path
from tests.nccl_plugin.proxy import Proxy, build
from tests.support import hosts


@pytest.fixture(scope="session")
def binaries(tmp_path_factory):
    """The harness and the plugin. scripts/sanitize names a folder with its own builds of both."""
    if folder := os.environ.get("SANITIZED_BUILD"):
        return Path(folder, "nccl_proxy"), Path(folder, library_path().name)
    return build(tmp_path_factory.mktemp("nccl_plugin")), library_path()


@pytest.fixture
def start(binaries):
    """`start(host=..., version=..., VARIABLE=...)` is a process that has called `init`."""
    with contextlib.ExitStack() as stack:

        def new_proxy(**options):
            proxy = stack.enter_context(Proxy(*binaries, **options))
            proxy.call("init")
            return proxy

        yield new_proxy


@pytest.fixture(scope="package")
def new_cluster():
    if reason := hosts.unavailable():
        pytest.skip(reason)
    with contextlib.ExitStack() as stack:
        yield lambda count, **link: stack.enter_context(hosts.Cluster(count, **link))


@pytest.fixture(scope="package")
def cluster(new_cluster):
    """Two hosts, which the tests must leave as they are."""
    return new_cluster(2, ipv6=True)
