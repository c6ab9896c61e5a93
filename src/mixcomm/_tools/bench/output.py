"""The terminal of a command. Only rank 0 uses it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from mixcomm._bootstrap.environment import Placement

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
    bar = Progress(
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
    if bar.disable:  # Some versions of rich print a blank line on stopping even so.
        yield bar
    else:
        with bar:
            yield bar
