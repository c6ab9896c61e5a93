"""The terminal and the files of a measuring command. Only rank 0 uses them."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from mixcomm.launch.environment import Placement

# mpirun hands its ranks a terminal even when its own output goes to a file. So under it, colours
# and the progress bar need this variable, from whoever has seen the real output.
TERMINAL_MARKER = "_MIXCOMM_TERMINAL"


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # Rich would exit here, which the other ranks would report as a failure.
        self.quiet = True
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), self.file.fileno())


def open_console(placement: Placement | None) -> Console:
    """It turns `quiet` once its reader has gone, as `head` does."""
    plain = placement and placement.started_by_mpi and TERMINAL_MARKER not in os.environ
    return _Console(force_terminal=False if plain else None)


@contextmanager
def progress_bar(output: Console) -> Iterator[Progress]:
    console = output if output.is_terminal else Console(stderr=True)
    progress = Progress(
        "{task.description:<24}",
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=console,
        auto_refresh=False,  # A thread that redraws would disturb the timing.
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
    if progress.disable:  # Some versions of rich print a blank line on stopping even so.
        yield progress
    else:
        with progress:
            yield progress


def check_writable(path: Path) -> None:
    if path.is_dir():
        raise ValueError(f"cannot write {path}: it is a directory")
    if not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: there is no directory {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"cannot write {path}: permission denied")


def is_replaceable(path: Path) -> bool:
    """False for a pipe or a device, which can be written only once."""
    if Path("/dev") in path.absolute().parents[:2] and Path("/dev/shm") not in path.parents:
        return False  # /dev/stdout may lead to a regular file, which the shell holds open.
    return (path.is_file() or not path.exists()) and os.access(path.resolve().parent, os.W_OK)


def replace_file(path: Path, text: str) -> None:
    """In one step where that is possible, so that a kill leaves the old text or the new."""
    if not is_replaceable(path):
        path.write_text(text)
        return
    target = path.resolve()
    draft = target.with_name(f".mixcomm-{os.urandom(8).hex()}")
    try:
        draft.write_text(text)
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
