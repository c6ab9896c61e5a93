"""Bootstrap through MPI, and ending an MPI job when one of its ranks fails."""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Iterator
from typing import Any

from mixcomm._bootstrap.environment import Placement, detect
from mixcomm._bootstrap.mpi_checks import loaded_mpi, why_cannot_join
from mixcomm._bootstrap.stores import MAX_VALUE_BYTES, Store
from mixcomm.errors import CommError

# Duplicating MPI_COMM_WORLD would be a collective, which cannot tell who is missing. So we use it
# as it is, with a tag near the highest that every MPI allows.
STORE_TAG = 32749

_INIT_TIMER = """
import os, select, signal, sys
seconds, rank_pid, message = sys.argv[1:]
if not select.select([0], [], [], float(seconds))[0]:
    print(message, file=sys.stderr, flush=True)
    os.kill(int(rank_pid), signal.SIGKILL)
"""
# `select` refuses an endless timeout.
_LONGEST_TIMEOUT_SECONDS = 1e8


class MpiStore(Store):
    """Values travel as messages, from rank 0 to all and from the others to rank 0."""

    def __init__(self) -> None:
        from mpi4py import MPI

        self._mpi = MPI
        self._values: dict[str, bytes] = {}
        self._sends: list[MPI.Request] = []

    def __str__(self) -> str:
        return "MPI_COMM_WORLD"

    def put(self, key: str, value: bytes) -> None:
        world = self._mpi.COMM_WORLD
        self._values[key] = value
        message = key.encode() + b"\0" + value
        readers = range(1, world.size) if world.rank == 0 else [0]
        self._sends += [world.Isend(message, reader, STORE_TAG) for reader in readers]

    def get(self, key: str) -> bytes | None:
        world, status = self._mpi.COMM_WORLD, self._mpi.Status()
        # Not Improbe: over libfabric's TCP provider, Open MPI 5.0 fails to receive what that finds.
        while world.Iprobe(self._mpi.ANY_SOURCE, STORE_TAG, status):
            if status.Get_count() > MAX_VALUE_BYTES:
                raise CommError(f"the program uses tag {STORE_TAG} on {self}, which mixcomm needs")
            message = bytearray(status.Get_count())
            world.Recv(message, status.source, STORE_TAG)
            name, _, value = bytes(message).partition(b"\0")
            self._values[name.decode(errors="replace")] = value
        return self._values.get(key)

    def remove(self, key: str) -> None:
        self._values.pop(key, None)  # Another message would be left unreceived.

    def flush(self, deadline: float) -> None:
        while not self._mpi.Request.Testall(self._sends):
            if time.monotonic() > deadline:
                return
            os.sched_yield()
        self._sends.clear()


# One for the process: a message that is read by an `init` that then fails may be due to the next.
_shared_store = functools.cache(MpiStore)


def placement() -> Placement | None:
    """This process's place in MPI_COMM_WORLD, if an MPI launcher started it."""
    try:
        place = detect()
    except ValueError:
        return None
    return place if place and place.started_by_mpi else None


def open_store(placement: Placement, timeout: float) -> Store:
    try:
        initialise(placement, timeout)
    except CommError as error:
        others = "ranks can also meet in MIXCOMM_STORE, or through torch at MASTER_ADDR:MASTER_PORT"
        raise CommError(f"{error}. Without MPI, {others}", error.ranks) from None
    return _shared_store()


def initialise(placement: Placement, timeout: float) -> Any:
    """Initialise MPI unless the program has, and check that it is the launcher's MPI."""
    if reason := why_cannot_join():
        raise CommError(reason, [placement.rank])
    try:
        with (
            contextlib.nullcontext()
            if loaded_mpi()
            else _killed_on_timeout(placement.rank, timeout)
        ):
            from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise CommError(f"mpi4py cannot load MPI: {error}", [placement.rank]) from None
    if MPI.Is_finalized() or not MPI.Is_initialized():
        raise CommError("MPI is finalised, or not initialised yet", [placement.rank])
    world = MPI.COMM_WORLD
    if (world.rank, world.size) != (placement.rank, placement.size):
        raise CommError(
            f"the launcher ({placement.launcher}) started rank {placement.rank} of "
            f"{placement.size}, but MPI sees rank {world.rank} of {world.size}: mpi4py "
            f"uses {MPI.get_vendor()[0]}, so start the job with that library's mpirun",
            range(placement.size),
        )
    return MPI


def abort_at_exit(status: int) -> None:
    """Have this process end the MPI job as it exits, rather than wait in MPI_Finalize."""
    mpi = loaded_mpi()
    if mpi and mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.size > 1:
        from mpi4py.run import set_abort_status

        set_abort_status(status)


@contextlib.contextmanager
def _killed_on_timeout(rank: int, timeout: float) -> Iterator[None]:
    """MPI_Init waits for every rank and holds the GIL, so it takes a process to time it."""
    import subprocess

    message = (
        f"mixcomm: rank {rank} waited {timeout:g} s in MPI_Init for a rank that has not called "
        "init. MPI can neither say which nor stop waiting, so the job is aborted."
    )
    arguments = [str(min(timeout, _LONGEST_TIMEOUT_SECONDS)), str(os.getpid()), message]
    command = [sys.executable, "-I", "-S", "-c", _INIT_TIMER, *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as timer:
        try:
            yield
        finally:
            timer.kill()
