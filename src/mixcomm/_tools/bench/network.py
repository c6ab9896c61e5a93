"""What `mixcomm info` says of the network. In a job, the ranks connect to find out."""

import os
import socket
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from mixcomm._bootstrap import interfaces
from mixcomm._bootstrap.environment import Placement
from mixcomm._nic import rdma_card
from mixcomm._runtime.routing.mpi_choice import ONE_HOST
from mixcomm._startup import init
from mixcomm._tools.bench.coordinator import all_gather_over_control
from mixcomm._tools.bench.transports import (
    NO_NETWORK,
    describe_traffic,
    describe_transport,
    transport_of,
)
from mixcomm.communicator import context_of
from mixcomm.errors import CommError
from mixcomm.settings import DEFAULT_TCP_STREAMS, Settings

_INIT_SECONDS = 30.0  # Perhaps no other rank runs this command.
_TRIAL_MIB = 4


def probe(placement: Placement | None, settings: Settings) -> dict[str, Any]:
    """Collective within a job. `hosts` has each host's first rank, and is empty if init failed."""
    facts: dict[str, Any] = {
        "backend": "tcp" if settings.backend == "tcp" else "native",
        "tcp_streams": settings.tcp_streams or DEFAULT_TCP_STREAMS,
        "candidates": [],
        "hosts": [],
        "problem": None,
        "rdma_card": rdma_card(),
        "why_not_mpi": ONE_HOST,
    }
    try:
        usable = interfaces.select(interfaces.local_addresses(), settings.interface)
        facts["candidates"] = [f"{each.interface} ({each.subnet})" for each in usable]
    except ValueError as error:
        facts["problem"] = str(error)
    if placement and placement.size > 1:
        try:
            facts |= _probe_job(facts["backend"]) | {"problem": None}
        except (CommError, ValueError) as error:
            facts["why_not_mpi"] = "the ranks did not meet"
            facts["problem"] = f"the ranks did not meet: {error}"
    return facts


def _probe_job(backend: str) -> dict[str, Any]:
    timeout = None if os.environ.get("MIXCOMM_TIMEOUT") else _INIT_SECONDS
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The report itself covers what `init` warns of.
        comm = init(backend=backend, backends=["auto"], timeout=timeout, log=False)
    with comm:
        comm.all_reduce(np.zeros(_TRIAL_MIB << 20, np.uint8))
        host = {"host": socket.gethostname(), "ranks": comm.local_size}
        ours = host | transport_of(comm, backend) if comm.local_rank == 0 else None
        hosts = list(filter(None, all_gather_over_control(comm, ours)))
        return {"hosts": hosts, "why_not_mpi": context_of(comm).control.why_not_mpi}


def describe(facts: dict[str, Any], *, alone: bool) -> Iterator[str]:
    for host in facts["hosts"]:
        yield f"{host['host']}: {describe_transport(host)}"
        if host["streams"]:
            yield f"  on each, in a trial all_reduce of {_TRIAL_MIB} MiB: {describe_traffic(host)}"
    if alone or (facts["hosts"] and not facts["hosts"][0]["streams"]):
        yield NO_NETWORK
    if not facts["hosts"] and facts["candidates"]:
        candidates = ", ".join(facts["candidates"])
        yield f"across hosts: {facts['tcp_streams']} TCP streams, on one of {candidates}"
    if facts["rdma_card"]:
        yield f"this host has the RDMA card {facts['rdma_card']}, which mpi and NCCL can use"
    if facts["problem"]:
        yield facts["problem"]
