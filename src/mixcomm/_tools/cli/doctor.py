"""Say why a job is slow or stuck, from a probe of its hosts, a trace or torch's dumps."""

import argparse
from pathlib import Path

from mixcomm._bootstrap.environment import Placement, detect
from mixcomm._files import check_writable
from mixcomm._tools.bench.output import open_console
from mixcomm._tools.cli.common import integer, launched_as, start_ranks

_SECONDS = 20  # With start-up and the last call's overrun, that stays under 30.
_PROBE_FLAGS = ("np", "backend", "device", "seconds")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    recorded = "read what MIXCOMM_TRACE=DIR wrote, or the dumps of torch's flight recorder"
    add("trace", nargs="?", type=Path, metavar="DIR", help=recorded)
    add("-np", type=integer(1), metavar="N", help="local ranks to start (default: 2)")
    add("--backend", help="the backend to examine (default: MIXCOMM_BACKEND, or auto)")
    add("--device", choices=["cpu", "cuda"], help="default: cpu, or cuda for NCCL")
    add("--seconds", type=integer(1), metavar="N", help=f"time allowed (default: {_SECONDS})")
    add("--json", type=Path, metavar="FILE", help="also write the findings as JSON")


def run(args: argparse.Namespace) -> int:
    if args.trace:
        return _read_trace(args)
    from mixcomm._tools.bench.adapters import choose
    from mixcomm.backends.registry import BACKENDS

    (choice,) = choose(["mixcomm"], [args.backend] if args.backend else [], "cpu")
    on_gpu = choice.backend in BACKENDS and BACKENDS[choice.backend].stream_ordered
    if on_gpu and args.device == "cpu":
        raise ValueError(f"backend {choice.backend} takes only GPU tensors, not --device cpu")
    if placement := launched_as("doctor", args):
        return _probe(args, placement, choice.backend, args.device or ("cuda" if on_gpu else "cpu"))
    if args.json:
        check_writable(args.json)
    return start_ranks("doctor", args, mpi=choice.needs_mpi)


def _probe(args: argparse.Namespace, placement: Placement, backend: str, kind: str) -> int:
    from mixcomm._tools.bench.devices import Host, open_device
    from mixcomm._tools.doctor.output import report
    from mixcomm._tools.doctor.probes import connect, probe

    device = open_device(kind, None, placement)
    with connect(Host(), "native") as control_comm:
        if args.json and control_comm.rank == 0:  # Only now, so that the others hear of a failure.
            check_writable(args.json)
        facts = probe(control_comm, backend, device, args.seconds or _SECONDS)
        if control_comm.rank == 0:
            report(facts, open_console(placement), args.json)
        control_comm.barrier()  # A launcher may end rank 0 as soon as another rank exits.
    return 0


def _read_trace(args: argparse.Namespace) -> int:
    from mixcomm._tools.doctor.output import report
    from mixcomm._tools.doctor.recordings import examine_path, is_of_dumps

    if given := [name for name in _PROBE_FLAGS if getattr(args, name)]:
        flag = "-np" if given[0] == "np" else f"--{given[0]}"
        raise ValueError(f"{flag} is for probing live ranks, and {args.trace} is read as a trace")
    if (placement := detect()) and placement.rank != 0:
        return 0  # One report a job is enough.
    if args.json:
        check_writable(args.json)
        if args.json.resolve().suffix == ".trace" or args.json.resolve() == args.trace.resolve():
            raise ValueError(f"--json {args.json} would be a trace's file: choose another name")
        if is_of_dumps(args.json):
            raise ValueError(f"--json {args.json} would overwrite a dump: choose another name")
    report(examine_path(args.trace), open_console(placement), args.json)
    return 0
