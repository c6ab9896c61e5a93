"""Pools whose ranks are in a torch.distributed world, and comparisons with Gloo."""

import os
import secrets
import subprocess
import sys
import tempfile
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import mixcomm.torch  # noqa: F401
from mixcomm._bootstrap.environment import without_launchers
from mixcomm._launcher.local import free_port
from tests.support.hosts import INTERFACE

TIMEOUT = timedelta(seconds=60)
IS_A_BACKEND = torch.__version__ >= "2.14"
needs_2_14 = pytest.mark.skipif(not IS_A_BACKEND, reason="torch takes no backend in Python")
# torch aborts if one of Gloo's threads drops the last reference to its group, as it can when it
# frees a DDP hook's callback. So the groups of a world on Gloo stay until the next one has run.
_last_gloo_groups = []


def join(comm, backend="mixcomm", **arguments):
    """Make a new world of the pool's ranks, which meet in a file."""
    if dist.is_initialized():
        dist.destroy_process_group()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if comm.local_size == comm.size else INTERFACE
    # Not a TCPStore, which looks up the names of its peers and so may wait seconds for DNS.
    name = torch.tensor(secrets.randbits(63))
    comm.broadcast(name, 0)
    # A pool removes its folder, but ranks that MPI has started are not told of it.
    folder = os.environ.get("MIXCOMM_STORE") or tempfile.gettempdir()
    store = dist.FileStore(f"{folder}/torch-store-{int(name):x}", comm.size)
    arguments = {"timeout": TIMEOUT} | arguments
    dist.init_process_group(backend, store=store, rank=comm.rank, world_size=comm.size, **arguments)


def in_new_world(comm, function, *args, backend="mixcomm"):
    join(comm, backend)
    torch.manual_seed(0)
    result = function(comm.rank, *args)
    comm.barrier()
    if backend == "gloo":
        _last_gloo_groups[:] = dist.distributed_c10d._world.pg_map
    dist.destroy_process_group()
    return result


def on_both(comm, function, *args):
    """`function(rank, *args)` must return the same tensors on mixcomm as on Gloo."""
    ours = in_new_world(comm, function, *args)
    theirs = in_new_world(comm, function, *args, backend="gloo")
    assert len(ours) > 0
    # Two numbers have one sum, but more may be added in another order.
    exact = {"rtol": 0, "atol": 0} if comm.size == 2 else {}
    torch.testing.assert_close(ours, theirs, **exact)


def run(*command, **variables):
    """Run a launcher, which must succeed."""
    environ = without_launchers(os.environ) | {"GLOO_SOCKET_IFNAME": "lo"} | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), env=environ, text=True, **pipes) as launcher:
        try:
            output, errors = launcher.communicate(timeout=100)
        finally:
            launcher.terminate()  # It passes that on to the ranks.
    assert launcher.returncode == 0, errors
    return subprocess.CompletedProcess(command, 0, output, errors)


def torchrun(*arguments, **variables):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return run(*command, *arguments, **variables)


def values(rank, *shape, dtype=torch.float32):
    """Small whole numbers that differ by rank and by place."""
    count = torch.Size(shape).numel()
    return ((torch.arange(count) * (rank + 2) + rank) % 13 + 1).to(dtype).reshape(shape)
