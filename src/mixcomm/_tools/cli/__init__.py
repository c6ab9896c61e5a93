"""The `mixcomm` command: arguments in, one call, output out."""

import argparse
import contextlib
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence

from mixcomm._bootstrap.exits import prepare_to_fail
from mixcomm.errors import CommError

# Each is a module here with `add_arguments(parser)` and `run(args)`; its docstring is its help.
_COMMANDS = ("run", "info", "bench", "tune", "doctor", "report")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    argv = list(sys.argv[1:] if argv is None else argv)
    # Launchers put this flag first, ahead of the command that it is meant for.
    if len(argv) > 1 and argv[0].startswith(("--local_rank=", "--local-rank=")):
        flag = "--local_rank=" + argv.pop(0).partition("=")[2]
        argv += [flag] if argv[0] in ("bench", "tune") else []
    if sys.stdout is None:
        sys.exit("mixcomm: stdout is closed; to discard the output, send it to /dev/null")
    command = argv[0] if argv and argv[0] in _COMMANDS else None
    try:
        args = _parse(_parser(command), argv)
        args.argv = argv[1:]
        status: int = args.run_command(args)
        _finish_output()
    except KeyboardInterrupt as interrupt:
        status = 128 + signal.SIGINT
        prepare_to_fail(interrupt, status)
    except (ValueError, TypeError, CommError, OSError) as error:
        with contextlib.suppress(OSError):
            _finish_output()
        sys.stderr.write(f"mixcomm {command}: {error}\n" if command else f"mixcomm: {error}\n")
        status = 1
        prepare_to_fail(error, status)
    return status


def _parse(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    """argparse would ignore a failure to write the help or the version."""
    text = io.StringIO()
    try:
        with contextlib.redirect_stdout(text):
            return parser.parse_args(argv)
    finally:
        _finish_output(text.getvalue())


def _finish_output(text: str = "") -> None:
    """Raises if the output is lost, unless that is because its reader has gone, as `head` does."""
    try:
        if text:
            sys.stdout.write(text)
        sys.stdout.flush()
    except OSError as error:
        with open(os.devnull, "w") as nowhere:  # Else Python would try again as it exits.
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mixcomm", description="A communication runtime for distributed deep learning."
    )
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    if not chosen:
        from mixcomm._tools.cli.info import version

        parser.add_argument("--version", action="version", version=f"mixcomm {version()}")
    # Loading the chosen command alone keeps `mixcomm run` quick to start.
    for name in [chosen] if chosen else _COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.set_defaults(run_command=module.run)
    return parser
