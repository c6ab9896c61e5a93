"""Whole jobs on fresh interpreters."""

import subprocess
import sys
import tempfile
import textwrap
from concurrent.futures import ThreadPoolExecutor

from tests.launch.jobs import Job
from tests.support.scripts import mpirun

PRELUDE = "import os, signal, sys, threading, time\nimport numpy as np\nimport mixcomm\n"


def under_mpirun(source, size=2, *, store=False):
    """The finished job. With `store`, ranks meet in a directory, so `init` leaves MPI alone."""
    with tempfile.TemporaryDirectory() as directory:
        variables = {"MIXCOMM_STORE": directory} if store else {}
        script = [sys.executable, "-c", PRELUDE + textwrap.dedent(source)]
        job = Job([*mpirun(size), *script], TMPDIR=directory, **variables)
        try:
            status = job.finish()
        finally:
            job.stop()
    return subprocess.CompletedProcess("mpirun", status, job.out, job.err)


def side_by_side(sources, **options):
    """Run jobs that mostly wait, all at once. It maps each name to its job's future."""
    with ThreadPoolExecutor(len(sources)) as pool:
        return {name: pool.submit(under_mpirun, text, **options) for name, text in sources.items()}


def assert_clean(job):
    assert (job.returncode, job.stderr) == (0, "")
