"""The terminal and the files of a measuring command. Only rank 0 uses them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from mixcomm.launch.environment import Placement

# mpirun hands its ranks a terminal even when its own output goes to a file. So under it, colours
# and the progress bar need this variable, from whoever has seen the real output.
TERMINAL_MARKER = "_MIXCOMM_TERMINAL"


def open_console(placement: Placement) -> Console:
    plain = placement.started_by_mpi and TERMINAL_MARKER not in os.environ
    return Console(force_terminal=False if plain else None)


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
