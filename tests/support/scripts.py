"""Run a script on fresh interpreters, for tests of what happens at import and at exit."""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

from mixcomm._launcher.local import find_mpirun


def rank_environment(rank, size, store):
    """The environment of one rank, free of the mixcomm settings of whoever runs the tests."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("MIXCOMM_")}
    return inherited | {"RANK": str(rank), "WORLD_SIZE": str(size), "MIXCOMM_STORE": str(store)}


def run_script(source, size, *, env=None, timeout=30):
    """Run `source` on `size` ranks and return a CompletedProcess for each."""
    command = [sys.executable, "-c", textwrap.dedent(source)]
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        store = directory / "store"
        store.mkdir()
        processes = []
        for rank in range(size):
            # Files rather than pipes, which a rank's orphan could hold open.
            process = subprocess.Popen(
                command,
                env=rank_environment(rank, size, store) | (env or {}),
                stdout=stack.enter_context((directory / f"{rank}.out").open("w")),
                stderr=stack.enter_context((directory / f"{rank}.err").open("w")),
                start_new_session=True,
            )
            stack.callback(_kill_group, process)
            processes.append(process)

        deadline = time.monotonic() + timeout
        results = []
        for rank, process in enumerate(processes):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(deadline - time.monotonic())
            output = [(directory / f"{rank}.{stream}").read_text() for stream in ("out", "err")]
            results.append(subprocess.CompletedProcess(f"rank {rank}", process.poll(), *output))
        if any(result.returncode is None for result in results):
            raise AssertionError(f"the script did not end within {timeout} s: {results}")
        return results


@functools.cache
def mpirun(size):
    """The start of a command line that runs `size` ranks here, on Open MPI or MPICH."""
    program = find_mpirun()
    version = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    return (program, *(options if "Open MPI" in version else []), "-np", str(size))


def _kill_group(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
