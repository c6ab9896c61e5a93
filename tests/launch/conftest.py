import functools
import os
import tempfile

import pytest

from mixcomm._bootstrap.environment import without_launchers
from tests.launch.jobs import starter


@pytest.fixture(autouse=True, scope="module")
def _no_launcher():
    """Hide the launcher and the settings of whoever runs the tests."""
    kept = without_launchers(os.environ)
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name not in kept or name.startswith(("MIXCOMM_", "SLURM_", "SM_", "AZUREML_")):
                patch.delenv(name)
        yield


@pytest.fixture(scope="module")
def start_early():
    """Like `start`, for jobs that mostly wait: they run during the module's other tests."""
    with starter() as start:
        yield start


@pytest.fixture
def start(short_tmp):
    """`start(command, NAME=value)` is a Job that does not outlive the test."""
    with starter() as start:
        yield functools.partial(start, TMPDIR=short_tmp)


@pytest.fixture
def start_rank(start, tmp_path):
    """Start one rank of a job whose store is `tmp_path`."""
    return lambda command, rank, size, **variables: start(
        command, RANK=rank, WORLD_SIZE=size, MIXCOMM_STORE=tmp_path, **variables
    )


@pytest.fixture
def short_tmp():
    """The jobs' temporary directory, with a path short enough to hold Unix sockets."""
    with tempfile.TemporaryDirectory() as directory:
        yield directory
