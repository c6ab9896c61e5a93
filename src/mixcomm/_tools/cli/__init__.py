"""The `mixcomm` command: arguments in, one call, output out."""

import argparse
import importlib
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
    args = _parser(argv[0] if argv else None).parse_args(argv)
    args.argv = argv[1:]
    try:
        status: int = args.run_command(args)
    except KeyboardInterrupt as interrupt:
        status = 128 + signal.SIGINT
        prepare_to_fail(interrupt, status)
    except (ValueError, TypeError, CommError, OSError) as error:
        sys.stderr.write(f"mixcomm {argv[0]}: {error}\n")
        status = 1
        prepare_to_fail(error, status)
    return status


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mixcomm", description="A communication runtime for distributed deep learning."
    )
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    if chosen not in _COMMANDS:
        from mixcomm._tools.cli.info import version

        parser.add_argument("--version", action="version", version=f"mixcomm {version()}")
    # Loading the chosen command alone keeps `mixcomm run` quick to start.
    for name in [chosen] if chosen in _COMMANDS else _COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.set_defaults(run_command=module.run)
    return parser
