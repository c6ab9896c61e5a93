"""Runs test functions on ranks that have GPUs, real ones or the stand-in's."""

import ctypes
import functools
import os
import sys
import textwrap
from dataclasses import dataclass

import numpy as np
import torch

import mixcomm
from mixcomm._launcher.local import free_port
from mixcomm.backends._common import cuda_mpi
from tests.conformance.cases import COLLECTIVES
from tests.support.mpi_ranks import mpi_ranks
from tests.support.pool import COMM_TIMEOUT, RankPool, fork_ranks
from tests.support.scripts import run_script

NCCLS = ("nccl", "torch-nccl")
JOBS = (*NCCLS, "native", "gloo", "mpi", "aware-mpi")
ON_STAND_IN = "CUDA_STAND_IN" in os.environ


@dataclass(frozen=True)
class Setup:
    backend: str
    by_pointer: bool = False  # Whether MPI is given GPU memory, and not pinned copies.

    @property
    def launch(self):
        return mpi_ranks if self.backend == "mpi" else fork_ranks


class Job:
    """Like a RankPool whose communicator has the setup's backend as its default."""

    def __init__(self, pool, setup):
        self.pool, self.setup, self.size = pool, setup, pool.size

    def run(self, function, *args, **options):
        return self.pool.run(on_shared_communicator, self.setup, function, *args, **options)

    def run_fresh(self, function, *args, timeout=COMM_TIMEOUT):
        """The function gets new processes and a communicator, which it may wreck."""
        with RankPool(self.size, launch=self.setup.launch) as pool:
            return pool.run(_on_fresh_communicator, self.setup, timeout, function, *args)


def prepare(world, setup):
    cuda_mpi.platforms = _aware_platforms if setup.by_pointer else list
    take_gpu(world.rank, world.size)


def is_mpi_aware(world):
    take_gpu(world.rank, world.size)
    with mixcomm.init(backend="mpi"):
        return bool(_aware_platforms())


def take_gpu(rank, size):
    global _gpu
    if size > torch.cuda.device_count():
        # NCCL refuses two ranks on one GPU, unless it takes them for two hosts. It asks only once.
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo")
    _gpu = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(_gpu)


def break_the_network():
    """Makes every NCCL communicator of this process report an error, on the stand-in."""
    ctypes.CDLL(None).standInBreakNetwork()


def run_gpu_script(source, *, size=2, timeout=90, **variables):
    """Run `source` on fresh interpreters, in which `rank` and its GPU, `device`, are set."""
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    variables["PYTHONPATH"] = os.pathsep.join(sys.path)
    return run_script(_PRELUDE + textwrap.dedent(source), size, env=variables, timeout=timeout)


_PRELUDE = """
import os, torch
from tests.gpu import jobs

rank = int(os.environ["RANK"])
jobs.take_gpu(rank, int(os.environ["WORLD_SIZE"]))
device = jobs.gpu()
"""


_gpu = None
# Any MPI can read the stand-in's GPU memory.
_aware_platforms = (lambda: ["cuda"]) if ON_STAND_IN else cuda_mpi.platforms


def gpu():
    return _gpu


def _connect(setup, timeout=COMM_TIMEOUT):
    return mixcomm.init(backend=setup.backend, device=gpu(), timeout=timeout)


_connect_once = functools.cache(_connect)


def on_shared_communicator(world, setup, function, *args):
    prepare(world, setup)
    return function(_connect_once(setup), *args)


def _on_fresh_communicator(world, setup, timeout, function, *args):
    prepare(world, setup)
    with _connect(setup, timeout) as comm:
        world.barrier(backend="native")
        return function(comm, *args)


def keep_stream_busy(seconds=0.03):
    torch.cuda._sleep(int(seconds * 1e9))


def upload(values, dtype=None, device=None):
    return torch.as_tensor(values, dtype=dtype).to(device or gpu())


class Uploading:
    """A communicator for tests that were written for host tensors.

    It moves the whole storage of each tensor to the GPU and back, so that strides, overlaps and
    stray writes come through.
    """

    def __init__(self, comm):
        self._comm = comm

    def __getattr__(self, name):
        member = getattr(self._comm, name)
        return (
            functools.partial(_Call, member)
            if name in (*COLLECTIVES, "send", "recv", "exchange")
            else member
        )

    def split(self, *args, **options):
        child = self._comm.split(*args, **options)
        return child and Uploading(child)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._comm.__exit__(*error)


class _Call:
    def __new__(cls, method, *args, **options):
        self = super().__new__(cls)
        self._storages, self._reversed = {}, []
        self._work = method(*self._upload(args), **options)
        return self if options.get("async_op") else self._download(self._work)

    def wait(self):
        return self._download(self._work.wait())

    def is_completed(self):
        return self._work.is_completed() and self._download(True)

    def _upload(self, value):
        if isinstance(value, list | tuple):
            return type(value)(map(self._upload, value))
        if isinstance(value, torch.Tensor):
            whole = torch.empty(0, dtype=torch.uint8).set_(value.untyped_storage())
            layout = value.shape, value.stride(), value.storage_offset()
            return self._mirror(whole).view(value.dtype).as_strided(*layout)
        if not isinstance(value, np.ndarray):
            return value
        dtype = getattr(torch, value.dtype.name)
        if value.size == 0:
            return torch.empty(value.shape, dtype=dtype, device=gpu())
        if min(value.strides, default=0) < 0:  # torch has no negative strides.
            self._reversed.append((value, value.copy()))
            value = self._reversed[-1][1]
        base = value.base if isinstance(value.base, np.ndarray) else value
        whole = torch.from_numpy(base.reshape(-1).view(np.uint8))
        steps = [stride // value.itemsize for stride in value.strides]
        start = (value.ctypes.data - base.ctypes.data) // value.itemsize
        return self._mirror(whole).view(dtype).as_strided(value.shape, steps, start)

    def _mirror(self, whole):
        if whole.data_ptr() not in self._storages:
            padded = torch.empty(-(-len(whole) // 16) * 16, dtype=torch.uint8, device=gpu())
            mirror = padded[: len(whole)].copy_(whole, non_blocking=True)
            self._storages[whole.data_ptr()] = whole, mirror, padded
        return self._storages[whole.data_ptr()][2]

    def _download(self, result):
        for whole, mirror, _ in self._storages.values():
            whole.copy_(mirror)
        for original, copy in self._reversed:
            original[...] = copy
        return result
