"""Whether untuned `auto` takes MPI: only for a faster network than TCP, and if it can start."""

from mixcomm._bootstrap import mpi_checks
from mixcomm._control import ControlPlane
from mixcomm._nic import rdma_card
from mixcomm.backends.registry import BACKENDS
from mixcomm.errors import CommError, list_by_rank

ONE_HOST = "all ranks are on one host"
# The share of the timeout for a trial of MPI_Init, which the other ranks may be waiting for.
_TRIAL_SHARE, _LONGEST_TRIAL_SECONDS = 0.5, 30.0


def why_not_mpi(control: ControlPlane) -> str | None:
    """The same on all ranks. None means that MPI is now initialised."""
    if len(set(control.hosts)) == 1:
        return ONE_HOST
    # MPI_Init waits for all ranks, so none may take a step until all have passed the one before.
    for step in (_why_no_use, _why_unsafe, _why_not_loaded):
        try:
            problem = step(control)
        except (CommError, RuntimeError) as error:
            problem = str(error)
        answers = zip(control.group.world_ranks, control.all_gather(problem), strict=True)
        if problems := {rank: answer for rank, answer in answers if answer}:
            return f"on {list_by_rank(problems)}"
    return None


def _why_no_use(control: ControlPlane) -> str | None:
    settings = control.settings
    if settings.without_mpi or {"auto", "mpi"}.isdisjoint({settings.backend, *settings.backends}):
        return "the job has chosen its backends"
    if not rdma_card():
        return "no RDMA card is active, and over TCP native is about as fast"
    return BACKENDS["mpi"].why_missing()


def _why_unsafe(control: ControlPlane) -> str | None:
    BACKENDS["mpi"].load().check(control)
    seconds = min(_TRIAL_SHARE * control.settings.timeout, _LONGEST_TRIAL_SECONDS)
    return mpi_checks.why_cannot_join(if_in_doubt=True) or mpi_checks.why_trial_fails(seconds)


def _why_not_loaded(control: ControlPlane) -> str | None:
    BACKENDS["mpi"].load().load(control)
    return None
