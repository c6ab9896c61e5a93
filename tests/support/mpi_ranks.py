"""Pool ranks in an MPI job, without the seconds that each would take to import torch.

Open MPI's mpirun starts a placeholder for each rank. A forked rank takes over its variables and
its host, which is all that MPI knows a process by.
"""

import contextlib
import multiprocessing
import os
import subprocess
from pathlib import Path

from tests.support.pool import mpirun_ranks
from tests.support.rank import serve
from tests.support.scripts import mpirun

_PLACEHOLDER = ["sh", "-c", "echo $$; sleep 86400; exit"]


def mpi_ranks(size, address, store):
    """A `launch` for a RankPool."""
    if "--oversubscribe" not in mpirun(size):  # MPICH hands each rank an open socket instead.
        return mpirun_ranks(size, address, store)
    return _take_over([*mpirun(size), *_PLACEHOLDER], size, address, across_hosts=False)


def mpi_ranks_on(cluster):
    """The same, with a rank on each of the cluster's hosts."""
    return lambda size, address, store: _take_over(
        cluster.mpirun(_PLACEHOLDER), size, address, across_hosts=True
    )


@contextlib.contextmanager
def _take_over(command, size, address, across_hosts):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("MIXCOMM_")}
    with contextlib.ExitStack() as stack:
        launcher = stack.enter_context(
            subprocess.Popen(command, env=inherited, stdout=subprocess.PIPE)
        )
        stack.callback(launcher.terminate)
        for _ in range(size):
            pid = int(launcher.stdout.readline())
            entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
            variables = dict(entry.split("=", 1) for entry in entries if entry)
            rank = multiprocessing.get_context("forkserver").Process(
                target=serve, args=(address, variables, pid if across_hosts else None)
            )
            rank.start()
            stack.callback(rank.join)
            stack.callback(rank.kill)
        yield
