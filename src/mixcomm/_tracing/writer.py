"""Starts a rank's trace file, to which the core then appends."""

import json
import os
import secrets
import socket
import sys
import time
from dataclasses import replace
from pathlib import Path

from mixcomm import _core
from mixcomm._control import ControlPlane
from mixcomm._tracing.records import CALL, FORMAT


def start_trace(control: ControlPlane, directory: str | None) -> ControlPlane:
    """Within `init`. If any rank names a directory, all trace: to their own, or else to that."""
    proposal = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(3)}"
    entries = control.all_gather([directory, proposal, time.time()])
    if directory := directory or next(filter(None, (entry[0] for entry in entries)), None):
        _, run, started = entries[0]
        control = replace(control, trace=(directory, run, started))
        control.run_on_all("starting the trace", lambda: create_file(control))
        control.group.clock_readings()  # So that even the shortest run has one.
    return control


def create_file(control: ControlPlane) -> None:
    """Begin this rank's part of `control.trace`."""
    assert control.trace is not None
    (directory, run, started), group = control.trace, control.group
    rank, torch = group.world_ranks[group.rank], sys.modules.get("torch")
    header = {
        "format": FORMAT,
        "version": 1,
        "run": run,
        "started": started,
        "rank": rank,
        "size": max(group.world_ranks) + 1,
        "host": socket.gethostname(),
        "host_index": control.hosts[group.rank],
        "pid": os.getpid(),
        "cores": sorted(os.sched_getaffinity(0)),
        "torch_threads": torch.get_num_threads() if torch else None,
        "tcp_streams": control.tcp_streams,
        "names": _core.names_in_records(),
    }
    text = json.dumps(header)
    path = Path(directory, f"{run}.rank{rank}.trace")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x+") as file:
            print(text + " " * (-(len(text) + 1) % CALL.itemsize), file=file, flush=True)
            group.trace_to(file.fileno(), str(path))
    except OSError as error:
        raise ValueError(
            f"cannot write to {directory} ({error.strerror}): point MIXCOMM_TRACE at a directory "
            "that can be written"
        ) from None
