"""What a rank and its launcher tell each other about how ranks end."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mixcomm._bootstrap.environment import RUN_MARKER
from mixcomm._bootstrap.mpi import abort_at_exit
from mixcomm.errors import PeerLostError


def prepare_to_fail(error: BaseException, status: int) -> None:
    """Call this when `error` is about to end the process with `status`."""
    abort_at_exit(status)
    # We may exit before the peer that we lost does. This marker file keeps the supervisor of
    # `mixcomm run` from taking us for the first rank to fail.
    if isinstance(error, PeerLostError):
        _mark(f"rank {os.environ.get('RANK')} lost a peer")


def note_left_out(ranks: Iterable[int]) -> None:
    """Tell `mixcomm run --elastic` that the job has shrunk, and can succeed without these."""
    for rank in ranks:
        _mark(f"rank {rank} was left out")


def note_closed(ranks: Iterable[object]) -> None:
    """Have it wait for these all the same: they left in good order, and may be saving results."""
    for rank in ranks:
        _mark(f"rank {rank} has closed")


def failure_marker() -> str:
    """The file that it makes if this process fails. Unlike a pid, no other host has the same."""
    return os.path.join(
        os.environ.get(RUN_MARKER, os.devnull), f"session {os.getsid(0)} has failed"
    )


def finished_ranks() -> list[int]:
    """The ranks that have exited for good, while `mixcomm run` lets the rest go on.

    They had status 0, or they failed under `--elastic` and were not started again.
    """
    try:
        names = os.listdir(os.environ[RUN_MARKER])
    except (KeyError, OSError):
        return []
    markers = (re.fullmatch(r"rank (\d+) has (?:finished|failed)", name) for name in names)
    return sorted(int(marker[1]) for marker in markers if marker)


def note_members(sessions: Iterable[int]) -> None:
    """Tell `mixcomm run --elastic` which processes on this host are members, by `os.getsid(0)`.

    Once a rank has finished, the launcher waits only for these.
    """
    if directory := os.environ.get(RUN_MARKER):
        draft = Path(directory, f"members.{os.urandom(8).hex()}")
        with contextlib.suppress(OSError):
            draft.write_text(" ".join(map(str, sessions)))
            draft.replace(Path(directory, "members"))


@functools.cache
def install_excepthook() -> None:
    report = sys.excepthook

    def prepare_and_report(kind: Any, error: BaseException, traceback: Any) -> None:
        prepare_to_fail(error, 1)
        report(kind, error, traceback)

    sys.excepthook = prepare_and_report


def _mark(name: str) -> None:
    if directory := os.environ.get(RUN_MARKER):
        with contextlib.suppress(OSError):
            Path(directory, name).touch()
