"""The supervisor under `--elastic`: a failed rank is started again, while the rest go on."""

import signal

from .ranks import ENDING_SIGNALS, REPORT_SECONDS, Exit, Ranks, blame, shell_status, signal_group

# After SIGTERM a rank leaves at its next step. Slurm, Kubernetes and torchrun also wait this long.
_LEAVE_SECONDS = 30.0
# Once a rank has finished, how often we look whether the members have changed.
_POLL_SECONDS = 0.1


def supervise(ranks: Ranks, max_restarts: int) -> tuple[int, str]:
    """Return a status and a message when no rank is left that is worth waiting for."""
    ranks.only_for_ranks = {signal.SIGTERM}  # They need their data loaders for one more step.
    restarts, finished = 0, False
    members: set[int] | None = None
    given_up: list[Exit] = []
    while ranks.running:
        exits = ranks.wait(_POLL_SECONDS if finished else None)
        if ranks.endings:
            _let_leave(ranks)
            return 128 + ranks.endings[0], ""
        members = ranks.members()
        finished = finished or any(not ended.code for ended in exits)
        for failure in (ended for ended in exits if ended.code):
            # Its children, such as a data loader's, would hold on to its memory and its GPU.
            signal_group(failure.pid, signal.SIGKILL)
            ranks.mark(f"session {failure.pid}", "failed")
            is_over = finished and members is not None
            if not is_over and restarts < max_restarts:
                restarts += 1
                _restart(ranks, failure, restarts, max_restarts)
            elif not is_over and ranks.running:
                ranks.output.say(f"{failure}; no restarts are left, so the rest go on without it")
            if failure.name not in ranks.running.values():
                ranks.mark(failure.name, "failed")
                given_up.append(failure)
        if finished and not ranks.is_awaited():
            break
    # The job never went on without these. In an elastic one, they failed after the last step.
    failed = given_up if members is None else ranks.failures
    unmended = [each for each in failed if ranks.is_needed(each.pid, each.name)]
    if failures := unmended if finished else ranks.failures:
        failure = blame(failures)
        return shell_status(failure.code), str(failure)
    return 0, "the job has finished" if ranks.running else ""


def _restart(ranks: Ranks, failure: Exit, restart: int, max_restarts: int) -> None:
    ranks.output.say(f"{failure}; starting it again (restart {restart} of {max_restarts})")
    try:
        ranks.start(failure.name, TORCHELASTIC_RESTART_COUNT=str(restart))
    except OSError as error:
        ranks.output.say(f"cannot start {failure.name}: {error}")


def _let_leave(ranks: Ranks) -> None:
    if ranks.endings[0] == signal.SIGTERM:
        # Slurm signals both the launcher and us, so a second SIGTERM is no sign of impatience.
        ranks.wait_for_all(_LEAVE_SECONDS, unless=set(ENDING_SIGNALS) - {signal.SIGTERM})
    else:
        ranks.wait_for_all(REPORT_SECONDS)
