"""The process between the local launcher and its ranks, which sees that nothing outlives the job.

It runs in a session of its own, so it survives whatever kills the launcher. The launcher holds one
end of the *signal pipe*: a byte is a signal that it received, and the end of the pipe is its death.
Orphans of the ranks become our children, so we can find them all. A byte on the *loss pipe* tells
the launcher that output was lost. The exit status cannot, since it may lead to a restart.

To start quickly it loads this folder without mixcomm. So the files that it uses import only the
standard library and, by relative names, each other.
"""

import contextlib
import json
import os
import shutil
import sys

from . import elastic
from .ranks import REPORT_SECONDS, Ranks, blame, kill_descendants, shell_status

_START = "import sys; sys.path.append(sys.argv[1]); from _launcher.supervisor import main; main()"


def command_line(job: dict[str, object], command: list[str]) -> list[str]:
    parent = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    return [sys.executable, "-I", "-S", "-c", _START, parent, json.dumps(job), *command]


def main() -> None:
    job = json.loads(sys.argv[2])
    ranks = Ranks(sys.argv[3:], job["ranks"], job["signal_pipe"], job["directory"])
    status, message = 0, ""
    try:
        os.mkdir(job["directory"], 0o700)
        for name in job["ranks"]:
            ranks.start(name)
    except OSError as error:
        status, message = 1, f"cannot start the ranks: {error}"
    try:
        ranks.output.start()
        if status:
            ranks.wait_for_all(REPORT_SECONDS)
        elif job["elastic_restarts"] is None:
            status, message = _supervise(ranks)
        else:
            status, message = elastic.supervise(ranks, job["elastic_restarts"])
        if message and ranks.running:
            message += "; stopped " + ", ".join(ranks.running.values())
        ranks.terminate()
    finally:
        kill_descendants()
        shutil.rmtree(job["directory"], ignore_errors=True)
    ranks.output.finish(message)
    if ranks.output.has_lost_output:
        with contextlib.suppress(BrokenPipeError):
            os.write(job["loss_pipe"], b"!")
    sys.exit(status)


def _supervise(ranks: Ranks) -> tuple[int, str]:
    """Return a status and a message when all ranks have exited, or have had their time."""
    while ranks.running and not ranks.failures and not ranks.endings:
        ranks.wait(None)
    ranks.wait_for_all(REPORT_SECONDS)
    if ranks.failures:
        failure = blame(ranks.failures)
        return shell_status(failure.code), str(failure)
    return 128 + ranks.endings[0] if ranks.endings else 0, ""
