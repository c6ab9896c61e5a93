"""The MPI libraries to compare with, and how each is started to be at its best on one host.

Open MPI is the one beside this Python. `scripts/install-mpis` puts the others in folders of their
own. A variable that is already set in the environment wins over its value here.
"""

import os
import platform
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from common import Launch

from mixcomm._bootstrap.environment import without_launchers
from mixcomm._launcher.local import find_mpirun

FOLDER = Path(__file__).resolve().parents[1] / ".venv" / "mpi"
START_SECONDS = 60
THREAD_LEVEL = "MPI4PY_RC_THREAD_LEVEL"
COMMON_VARIABLES = {
    # What MPI_Init gives. On two cores of an AMD EPYC, mpi4py's default of "multiple" made MPICH's
    # all-reduce of 16 B 3 to 4 times slower, and made no clear difference to the other two.
    THREAD_LEVEL: "single",
    "OMP_NUM_THREADS": "1",
}
PRINT_VERSION = """
from mpi4py import MPI
vendor, release = MPI.get_vendor()
print(vendor, ".".join(map(str, release)))
"""


@dataclass(frozen=True)
class Mpi:
    title: str  # As mpi4py names its vendor.
    prefix: Path | None = None  # None for the one beside this Python.
    machine: str | None = None  # The only architecture that it runs on.
    flags: tuple[str, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)
    when_pinned: dict[str, str] = field(default_factory=dict)  # Each rank has a core to itself.
    when_unpinned: dict[str, str] = field(default_factory=dict)
    # Rows that are faster under MPI_THREAD_MULTIPLE at some sizes, so are timed at both levels.
    also_threaded: tuple[str, ...] = ()

    def threaded(self) -> "Mpi":
        return replace(self, variables=self.variables | {THREAD_LEVEL: "multiple"})

    def launch(self, ranks: int, *, pinned: bool) -> Launch:
        return lambda command: subprocess.call(
            self._mpirun(ranks, command), env=self.environment(pinned), stdin=subprocess.DEVNULL
        )

    def version(self) -> str:
        """Found by starting one rank. Raises RuntimeError, with the reason, where that fails."""
        if self.machine not in (None, platform.machine()):
            raise RuntimeError(f"it runs only on {self.machine}")
        if self.prefix and not self.prefix.is_dir():
            raise RuntimeError(f"it is not in {self.prefix}: run scripts/install-mpis")
        try:
            done = subprocess.run(
                self._mpirun(1, [sys.executable, "-c", PRINT_VERSION]),
                env=self.environment(pinned=True),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=START_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise RuntimeError(f"it does not start: {error}") from None
        if done.returncode:
            raise RuntimeError(f"it does not start here:\n{(done.stdout + done.stderr).strip()}")
        for line in done.stdout.splitlines():
            if line.startswith(self.title):
                return line
        raise RuntimeError(f"mpi4py loads {done.stdout.strip()} in its place")

    def _mpirun(self, ranks: int, command: list[str]) -> list[str]:
        mpirun = str(self.prefix / "bin" / "mpiexec") if self.prefix else find_mpirun()
        return [mpirun, *self.flags, "-n", str(ranks), *command]

    def environment(self, pinned: bool) -> dict[str, str]:
        placing = self.when_pinned if pinned else self.when_unpinned
        environ = COMMON_VARIABLES | self.variables | placing | without_launchers(os.environ)
        if self.prefix:
            environ["MPI4PY_LIBMPI"] = str(self.prefix / "lib" / "libmpi.so.12")
            environ["PATH"] = os.pathsep.join([str(self.prefix / "bin"), *os.get_exec_path()])
        return environ


MPIS = {
    "openmpi": Mpi(
        "Open MPI",
        # The ranks bind themselves.
        flags=("--allow-run-as-root", "--oversubscribe", "--bind-to", "none"),
        when_pinned={"OMPI_MCA_mpi_yield_when_idle": "0"},
        when_unpinned={"OMPI_MCA_mpi_yield_when_idle": "1"},
    ),
    "intel": Mpi(
        "Intel MPI",
        FOLDER / "intel",
        machine="x86_64",
        # It finds its tuning files through I_MPI_ROOT.
        variables={"I_MPI_ROOT": str(FOLDER / "intel"), "I_MPI_FABRICS": "shm"},
        when_unpinned={"I_MPI_PIN": "0", "I_MPI_THREAD_YIELD": "2", "I_MPI_SPIN_COUNT": "1"},
    ),
    "mpich": Mpi(
        "MPICH",
        FOLDER / "mpich",
        variables={"MPIR_CVAR_CH4_CMA_ENABLE": "1"},  # A single copy, as Open MPI makes.
        # Without threads these stream through 32 KiB, which took up to 3 times as long from 1 MiB.
        also_threaded=("all_reduce", "broadcast", "all_reduce_shared"),
    ),
}


def find_mpis(names: Sequence[str], *, needed: bool) -> list[Mpi]:
    """Those that run here. Any other is reported, and ends the program if it is `needed`."""
    found = []
    for mpi in (MPIS[name] for name in names):
        try:
            print(f"Peer: {mpi.version()}", flush=True)
            found.append(mpi)
        except RuntimeError as reason:
            if needed:
                sys.exit(f"{mpi.title} cannot be measured, because {reason}")
            print(f"{mpi.title} is LEFT OUT of the comparison, because {reason}", flush=True)
    if names and not found:
        sys.exit("No MPI runs here")
    return found
