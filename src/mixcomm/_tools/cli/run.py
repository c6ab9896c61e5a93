"""Run a Python program as several ranks on this host."""

import argparse
import os
import sys

from mixcomm._launcher import nccl_plugin
from mixcomm._launcher.local import run_elastic_ranks, run_ranks
from mixcomm.settings import REPLACEABLE, SWITCH_CODECS, load_settings

_ELASTIC_RESTARTS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s -np N [--replace BACKENDS] [--compress CODECS] [--nccl-plugin] "
        "[--max-restarts N] [--elastic [--join MEMBERS]] (SCRIPT | -m MODULE) [ARG ...]"
    )
    parser.allow_abbrev = False
    parser.add_argument(
        "-np", "-n", type=int, required=True, metavar="N", help="the number of ranks on this host"
    )
    parser.add_argument(
        "--replace",
        action="append",
        metavar="BACKENDS",
        help=f"use mixcomm where the script asks torch for these: any of {', '.join(REPLACEABLE)}",
    )
    parser.add_argument(
        "--compress",
        metavar="CODECS",
        help=f"compress the gradients of DDP and FSDP2 with one of {', '.join(SWITCH_CODECS)}; "
        "int4,weights=int8 also compresses FSDP2's weights",
    )
    parser.add_argument(
        "--nccl-plugin",
        action="store_true",
        help="send NCCL's network traffic over several TCP streams, through mixcomm's plugin",
    )
    parser.add_argument(
        "--max-restarts",
        type=int,
        metavar="N",
        help="after a failure, start the ranks again, at most N times "
        f"(default: 0, or {_ELASTIC_RESTARTS} with --elastic)",
    )
    parser.add_argument(
        "--elastic",
        action="store_true",
        help="restart only the rank that failed, for a script that uses mixcomm.elastic; "
        "on several hosts, start this command once on each",
    )
    parser.add_argument(
        "--join",
        metavar="MEMBERS",
        help="add the ranks to a running elastic job, through any of HOST:PORT[,HOST:PORT...]",
    )
    parser.add_argument(
        "-m",
        dest="module",
        nargs=argparse.REMAINDER,
        help="run a module, as `python -m` does, with the arguments that follow",
    )
    parser.add_argument(
        "script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="a script and its arguments"
    )


def run(args: argparse.Namespace) -> int:
    if args.module:
        # argparse ends the option at a "--", which here belongs to the module.
        program = ["-m", *args.module, *args.script]
    else:
        program = args.script[1:] if args.script[:1] == ["--"] else args.script
        if not program:
            raise ValueError("name a script, or a module with -m")
        if not os.path.exists(program[0]):
            raise FileNotFoundError(f"no such script: {program[0]}")
    variables = {} if args.replace is None else _replacing(",".join(args.replace))
    if args.compress is not None:
        setting = load_settings({}, compress=args.compress).compress
        variables["MIXCOMM_COMPRESS"] = str(setting or "off")
    if args.nccl_plugin:
        variables |= _with_nccl_plugin()
    if args.join is not None:
        variables |= _joining(args.join, args.elastic)
    restarts = args.max_restarts
    if restarts is None:
        restarts = _ELASTIC_RESTARTS if args.elastic else 0
    if restarts < 0:
        raise ValueError(f"--max-restarts must be 0 or more, not {restarts}")
    launch = run_elastic_ranks if args.elastic else run_ranks
    return launch([sys.executable, *program], args.np, variables, restarts)


def _joining(members: str, elastic: bool) -> dict[str, str]:
    if not elastic:
        raise ValueError("--join needs --elastic")
    if not os.environ.get("MIXCOMM_SECRET"):
        raise ValueError("--join needs MIXCOMM_SECRET, with the value that the running job has")
    if not members:  # The ranks would take it for unset, and found a job of their own.
        raise ValueError("--join needs the HOST:PORT of a member")
    load_settings({}, join=members)
    return {"MIXCOMM_JOIN": members}


def _replacing(backends: str) -> dict[str, str]:
    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        raise ValueError(
            "--replace needs torch to load mixcomm: unset TORCH_DEVICE_BACKEND_AUTOLOAD"
        )
    return {"MIXCOMM_REPLACE": ",".join(load_settings({}, replace=backends).replace)}


def _with_nccl_plugin() -> dict[str, str]:
    load_settings()  # The plugin would refuse a bad one too, but NCCL would hide the reason.
    variables = nccl_plugin.variables()
    # Container images often set these, so they are no sign that the flag is a mistake.
    for name, value in variables.items():
        if (given := os.environ.get(name)) and given != value:
            sys.stderr.write(f"mixcomm run: --nccl-plugin overrides {name}={given}\n")
    return variables
