import contextlib
import os
import tempfile

import pytest

from mixcomm.launch.environment import without_launchers
from tests.launch.jobs import Job


@pytest.fixture(autouse=True)
def _no_launcher(monkeypatch):
    """Hide the launcher and the settings of whoever runs the tests."""
    kept = without_launchers(os.environ)
    for name in list(os.environ):
        if name not in kept or name.startswith(("MIXCOMM_", "SLURM_", "SM_", "AZUREML_")):
            monkeypatch.delenv(name)


@pytest.fixture
def start(short_tmp):
    """`start(command, NAME=value)` is a Job that does not outlive the test."""
    with contextlib.ExitStack() as stack:

        def start(command, **options):
            job = Job(command, TMPDIR=short_tmp, **options)
            stack.callback(job.stop)
            return job

        yield start


@pytest.fixture
def start_rank(start, tmp_path):
    """Start one rank of a job that meets in `tmp_path`."""
    return lambda command, rank, size, **variables: start(
        command, RANK=rank, WORLD_SIZE=size, MIXCOMM_STORE=tmp_path, **variables
    )


@pytest.fixture
def short_tmp():
    """The jobs' temporary directory, with a path short enough to hold Unix sockets."""
    with tempfile.TemporaryDirectory() as directory:
        yield directory
