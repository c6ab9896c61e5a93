"""Starts a rank's trace file, to which the core then appends."""

import contextlib
import errno
import json
import os
import secrets
import socket
import sys
import time
from dataclasses import replace
from pathlib import Path

from mixcomm import _core
from mixcomm._cgroups import machine_id
from mixcomm._control import ControlPlane
from mixcomm._nic import nic_GBps, rdma_card
from mixcomm._tracing.records import CALL, FORMAT, VERSION
from mixcomm.errors import name_ranks

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def start_trace(control: ControlPlane, directory: str | None) -> ControlPlane:
    """Within `init`. If any rank names a directory, all trace: to their own, or else to that."""
    proposal = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(3)}"
    entries = control.all_gather([directory, proposal, time.time()])
    if directory := directory or next(filter(None, (entry[0] for entry in entries)), None):
        _, run, started = entries[0]
        control = replace(control, trace=(directory, run, started))
        mine = control.run_on_all("starting the trace", lambda: _start_unless_full(control))
        full = [rank for rank, problem in enumerate(control.all_gather(mine)) if problem]
        if mine and control.group.rank == full[0]:
            warn_of_no_trace(full, mine)
        control.group.clock_readings()  # So that even the shortest run has one.
    return control


def create_file(control: ControlPlane) -> OSError | None:
    """Begin this rank's part of `control.trace`, or return what prevents that."""
    assert control.trace is not None
    (directory, run, started), group = control.trace, control.group
    rank, torch = group.world_ranks[group.rank], sys.modules.get("torch")
    header = {
        "format": FORMAT,
        "version": VERSION,
        "run": run,
        "started": started,
        "rank": rank,
        "size": max(group.world_ranks) + 1,
        "host": socket.gethostname(),
        "host_index": control.hosts[group.rank],
        "machine": machine_id(),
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
        with contextlib.suppress(OSError):
            if error.errno in _NO_ROOM:
                path.unlink()
        return error
    _note_link(control)
    return None


def explain(control: ControlPlane, error: OSError) -> str:
    assert control.trace is not None
    return f"cannot write to {control.trace[0]} ({error.strerror})"


def warn_of_no_trace(ranks: list[int], problem: str) -> None:
    """Not through `warnings`, which a program may have turned into errors."""
    message = f"mixcomm warning: the job goes on without a trace of {name_ranks(ranks)}: {problem}"
    with contextlib.suppress(OSError):  # The output may go to the same full disk.
        os.write(2, os.fsencode(message + "\n"))


def _start_unless_full(control: ControlPlane) -> str | None:
    """A wrong directory is the user's to correct, but a full one must not cost the job."""
    if (error := create_file(control)) is None:
        return None
    if error.errno in _NO_ROOM:
        return explain(control, error)
    raise ValueError(
        f"{explain(control, error)}: point MIXCOMM_TRACE at a directory that can be written"
    )


def _note_link(control: ControlPlane) -> None:
    """Within one host there is a link only for `tcp`."""
    settings, has_hosts = control.settings, len(set(control.hosts)) > 1
    within_host = "lo" if "tcp" in (settings.backend, *settings.backends) else None
    if interface := control.interface if has_hosts else within_host:
        link = {"interface": interface, "nic_GBps": nic_GBps(interface), "rdma_card": rdma_card()}
        text = json.dumps(link | {"streams": control.tcp_streams})
        control.group.recorder.note_of_rank("link", text)
