"""Reads this process's place in a job from the variables that its launcher set."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from mixcomm._bootstrap import slurm

Environ = Mapping[str, str]

# Set by `mixcomm run`, to the job's private directory.
RUN_MARKER = "_MIXCOMM_RUN"
# The ports that DeepSpeed uses on Azure ML, and that SageMaker's PyTorch containers use.
_AZURE_ONE_HOST_PORT, _AZURE_PORT, _SAGEMAKER_PORT = 54965, 6105, 7777


@dataclass(frozen=True)
class Placement:
    rank: int
    size: int
    launcher: str
    local_rank: int | None = None
    local_size: int | None = None
    started_by_mpi: bool = False
    master_addr: str | None = None
    master_port: int | None = None
    launcher_holds_port: bool = False
    is_first_on_master: bool | None = None
    """Whether it is the first rank on the master's host, if that need not be rank 0."""

    @property
    def is_master(self) -> bool:
        return self.rank == 0 if self.is_first_on_master is None else self.is_first_on_master


class _Names(NamedTuple):
    """What one launcher calls the four numbers."""

    rank: str
    size: str
    local_rank: str
    local_size: str


_TORCH = _Names("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_SRUN = _Names("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "")
_MPI = {
    "Open MPI": _Names(*(f"OMPI_COMM_WORLD_{name.upper()}" for name in _Names._fields)),
    "MVAPICH2": _Names(*(f"MV2_COMM_WORLD_{name.upper()}" for name in _Names._fields)),
    "MVAPICH": _Names(*(f"MVP_COMM_WORLD_{name.upper()}" for name in _Names._fields)),
    "MPICH": _Names("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
}
_MPI_JOB_PREFIXES = (
    *("SLURM_", "PMI_", "PMIX_", "PALS_", "I_MPI_PMI"),
    *("OMPI_MCA_ess", "OMPI_MCA_orte", "OMPI_MCA_pmix"),
)


def detect(environ: Environ = os.environ) -> Placement | None:
    """Return where the innermost launcher placed us, or None if no launcher started us."""
    environ = {name: value for name, value in environ.items() if value}
    for reader in (_torchrun, _deepspeed, _mpirun, _plain, _srun, _sagemaker):
        if placement := reader(environ):
            return with_master(placement, environ)
    return None


def with_master(placement: Placement, environ: Environ = os.environ) -> Placement:
    """Let MASTER_ADDR and MASTER_PORT override what the launcher implies."""
    if (address := environ.get("MASTER_ADDR")) and address != placement.master_addr:
        placement = replace(placement, master_addr=address, is_first_on_master=None)
    if environ.get("MASTER_PORT"):
        placement = replace(placement, master_port=_port(environ, "MASTER_PORT"))
    return placement


def without_launchers(environ: Environ) -> dict[str, str]:
    """Drop what would make the ranks of a new job take an outer launcher for their own."""
    dropped = {RUN_MARKER, "CROSS_RANK", "CROSS_SIZE", "LOCAL_SIZE", "MASTER_ADDR", "MASTER_PORT"}
    dropped.update(_TORCH, *_MPI.values())
    return {
        name: value
        for name, value in environ.items()
        if name not in dropped and not name.startswith("TORCHELASTIC_")
    }


def without_mpi_launchers(environ: Environ) -> dict[str, str]:
    """Also drop what would make an MPI look for an outer job, or for Slurm's allocation."""
    kept = without_launchers(environ)
    return {name: value for name, value in kept.items() if not name.startswith(_MPI_JOB_PREFIXES)}


def _torchrun(environ: Environ) -> Placement | None:
    if "TORCHELASTIC_RUN_ID" not in environ:
        return None
    holds_port = environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return replace(_read(environ, _TORCH, "torchrun"), launcher_holds_port=holds_port)


def _deepspeed(environ: Environ) -> Placement | None:
    if "CROSS_RANK" not in environ or "RANK" not in environ:
        return None
    return _read(environ, _TORCH._replace(local_size="LOCAL_SIZE"), "deepspeed")


def _mpirun(environ: Environ) -> Placement | None:
    launcher = next((name for name, names in _MPI.items() if names.rank in environ), None)
    if launcher is None:
        return None
    names = _MPI[launcher]
    if launcher == "MPICH" and names.local_rank not in environ and slurm.in_step(environ):
        return None  # srun --mpi=pmi2 sets PMI_RANK too.
    placement = replace(_read(environ, names, launcher), started_by_mpi=True)
    if "AZUREML_EXPERIMENT_ID" in environ and "DLTS_JOB_ID" not in environ:
        return _on_azure(placement, environ)
    if "SM_TRAINING_ENV" in environ:
        return _on_sagemaker(placement, environ)
    # `mixcomm run` drops MPI's variables, so where both are set mpirun is the inner one.
    if RUN_MARKER not in environ:
        for plain, own in ((_TORCH.rank, names.rank), (_TORCH.size, names.size)):
            if plain in environ and _number(environ, plain) != _number(environ, own):
                raise ValueError(
                    f"{plain}={environ[plain]} contradicts {own}={environ[own]}: "
                    "unset the one that does not describe this job"
                )
    return placement


def _plain(environ: Environ) -> Placement | None:
    if "RANK" not in environ:
        # Batch scripts often export WORLD_SIZE for all tasks, and leave the rank to Slurm.
        elsewhere = "SLURM_JOB_ID" in environ or "SM_HOSTS" in environ or slurm.in_step(environ)
        if elsewhere or environ.get("WORLD_SIZE", "1") == "1":
            return None
    elif RUN_MARKER not in environ and (task := _renamed_task(environ)):
        return task
    return _read(environ, _TORCH, "mixcomm run" if RUN_MARKER in environ else "environment")


def _renamed_task(environ: Environ) -> Placement | None:
    """A script that sets RANK=$SLURM_PROCID is no launcher of its own."""
    if environ["RANK"] != environ.get(_SRUN.rank) or not (task := _srun(environ)):
        return None
    given = _read({_TORCH.size: str(task.size), **environ}, _TORCH, "srun")
    if given.size != task.size:
        return None
    local_rank = task.local_rank if given.local_rank is None else given.local_rank
    return replace(task, local_rank=local_rank, local_size=given.local_size or task.local_size)


def _srun(environ: Environ) -> Placement | None:
    if not slurm.in_step(environ):
        return None
    names = _SRUN if _SRUN.size in environ else _SRUN._replace(size="SLURM_NTASKS")
    task, node = _read(environ, names, "srun"), slurm.node_index(environ)
    return replace(
        task,
        local_size=slurm.tasks_on_this_node(environ),
        started_by_mpi="PMIX_RANK" in environ or "PMI_RANK" in environ,
        master_addr=next(iter(slurm.step_nodes(environ)), None),
        master_port=slurm.step_port(environ),
        # No variable tells the other tasks which node rank 0 is on.
        is_first_on_master=None if node is None else node == 0 and task.local_rank == 0,
    )


def _sagemaker(environ: Environ) -> Placement | None:
    """Without a distribution, SageMaker runs the script once on each host."""
    if "SM_HOSTS" not in environ:
        return None
    hosts, here = _sagemaker_hosts(environ), environ.get("SM_CURRENT_HOST")
    if here not in hosts:
        raise ValueError(f"SM_CURRENT_HOST={here} is not among SM_HOSTS={environ['SM_HOSTS']}")
    placement = Placement(hosts.index(here), len(hosts), "", local_rank=0, local_size=1)
    return _on_sagemaker(placement, environ)


def _on_sagemaker(placement: Placement, environ: Environ) -> Placement:
    address = environ.get("SM_MASTER_ADDR")
    if address is None and "SM_HOSTS" in environ:
        address = _sagemaker_hosts(environ)[0]
    port = _port(environ, "SM_MASTER_PORT") if "SM_MASTER_PORT" in environ else _SAGEMAKER_PORT
    return replace(placement, launcher="SageMaker", master_addr=address, master_port=port)


def _sagemaker_hosts(environ: Environ) -> list[str]:
    try:
        hosts = json.loads(environ["SM_HOSTS"])
    except ValueError:
        hosts = None
    if not (isinstance(hosts, list) and hosts):
        raise ValueError(f"SM_HOSTS={environ['SM_HOSTS']!r}: expected a JSON list of host names")
    return [str(host) for host in hosts]


def _on_azure(placement: Placement, environ: Environ) -> Placement:
    if placement.local_size == placement.size:
        address, port = environ.get("AZ_BATCHAI_MPI_MASTER_NODE"), _AZURE_ONE_HOST_PORT
    else:
        address, port = environ.get("AZ_BATCH_MASTER_NODE", "").partition(":")[0], _AZURE_PORT
    return replace(placement, launcher="Azure ML", master_addr=address or None, master_port=port)


def _read(environ: Environ, names: _Names, launcher: str) -> Placement:
    for name, partner in ((names.rank, names.size), (names.size, names.rank)):
        if name not in environ:
            given = f"{partner}={environ[partner]} is set" if partner in environ else None
            raise ValueError(f"{given or f'this looks like a {launcher} job'}, but {name} is not")
    for smaller, larger, slack in (
        (names.rank, names.size, 0),
        (names.local_rank, names.local_size, 0),
        (names.local_rank, names.size, 0),
        (names.local_size, names.size, 1),
    ):
        both_set = smaller in environ and larger in environ
        if both_set and _number(environ, smaller) >= _number(environ, larger) + slack:
            raise ValueError(f"{smaller}={environ[smaller]} contradicts {larger}={environ[larger]}")
    local_rank, local_size = (
        _number(environ, name) if name in environ else None
        for name in (names.local_rank, names.local_size)
    )
    rank, size = _number(environ, names.rank), _number(environ, names.size)
    return Placement(rank, size, launcher, local_rank, local_size)


def _number(environ: Environ, name: str) -> int:
    if not environ[name].strip().isdecimal():
        raise ValueError(f"{name}={environ[name]!r}: expected a whole number, 0 or more")
    return int(environ[name])


def _port(environ: Environ, name: str) -> int:
    port = _number(environ, name)
    if not 0 < port < 2**16:
        raise ValueError(f"{name}={port}: expected a port from 1 to 65535")
    return port
