"""The supervisor under `--elastic`: a failed rank is started again, while the rest go on."""

import signal

from .ranks import ENDING_SIGNALS, REPORT_SECONDS, Exit, Ranks, blame, shell_status, signal_group

# After SIGTERM a rank leaves at its next step. Slurm, Kubernetes and torchrun also wait this long.
_LEAVE_SECONDS = 30.0
# Once a rank has finished, how often we look whether the members have changed.
_POLL_SECONDS = 0.1


def supervise(ranks: Ranks, max_restarts: int) -> tuple[int, str]:
    """Return a status and a message when no rank is left that is worth waiting for."""
    restarts = 0
    finished: set[int] = set()
    members: set[int] | None = None
    given_up: list[Exit] = []
    while ranks.running:
        exits = ranks.wait(_POLL_SECONDS if finished else None)
        if ranks.endings:
            _let_leave(ranks)
            return 128 + ranks.endings[0], ""
        members = ranks.members()
        finished |= {ended.pid for ended in exits if not ended.code}
        for failure in (ended for ended in exits if ended.code):
            # Its children, such as a data loader's, would hold on to its memory and its GPU.
            signal_group(failure.pid, signal.SIGKILL)
            is_over = finished and members is not None
            if not is_over and restarts < max_restarts:
                restarts += 1
                _restart(ranks, failure, restarts, max_restarts)
            elif not is_over and ranks.running:
                ranks.output.say(f"{failure}; no restarts are left, so the rest go on without it")
            if failure.name not in ranks.running.values():
                ranks.mark(failure.name, "failed")
                given_up.append(failure)
        if finished and members is not None and members.isdisjoint(ranks.running):
            break
    if members is None:  # The program is not elastic, so nobody did a lost rank's work.
        unmended = given_up
    else:
        # One that is still listed failed after the last step, unless no member was left here to
        # keep the list.
        failed = ranks.failures if finished & members else given_up
        unmended = [each for each in failed if each.pid in members]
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
