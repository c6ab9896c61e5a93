"""What the measuring commands share: kinds of argument, and getting onto ranks."""

import argparse
import os
import sys
from collections.abc import Callable

from mixcomm._bootstrap import slurm
from mixcomm._bootstrap.environment import Placement, detect
from mixcomm._tools.bench.sizes import parse_size

DEFAULT_RANKS = 2


def launched_as(command: str, args: argparse.Namespace) -> Placement | None:
    """This process's place in a job, unless the command is to start ranks of its own."""
    placement = detect()
    if placement is None or (placement.size == 1 and (args.np or 1) > 1):
        return None
    # What is typed into the shell of a step is run by no other task.
    in_shell = placement.launcher == "srun" and slurm.is_interactive(os.environ)
    if in_shell and (args.np or placement.size == 1):
        return None
    if args.np not in (None, placement.size) and placement.rank == 0:
        print(f"mixcomm {command}: joining a job of {placement.size}, despite -np", file=sys.stderr)
    return placement


def start_ranks(command: str, args: argparse.Namespace, *, mpi: bool) -> int:
    """Run the same command on local ranks, and return their status."""
    from mixcomm._launcher.local import run_mpi_ranks, run_ranks
    from mixcomm._tools.bench.output import TERMINAL_MARKER

    if sys.stdout.isatty():
        os.environ[TERMINAL_MARKER] = "1"
    launch = run_mpi_ranks if mpi else run_ranks
    return launch([sys.executable, "-m", "mixcomm", command, *args.argv], args.np or DEFAULT_RANKS)


def add_list(add: Callable[..., object], *flags: str, help: str) -> None:
    add(*flags, action="extend", nargs="+", metavar="LIST", help=help)


def names(given: list[str] | None) -> list[str]:
    return list(dict.fromkeys(name.strip() for item in given or [] for name in item.split(",")))


def integer(least: int, most: int | None = None) -> Callable[[str], int]:
    def integer(text: str) -> int:
        number = int(text)
        if number < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, not {number}")
        if most is not None and number > most:
            raise argparse.ArgumentTypeError(f"must be at most {most}, not {number}")
        return number

    return integer


def size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
