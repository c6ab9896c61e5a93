"""DeepSpeed's layer over torch.distributed, with its shared-memory all-reduce where that runs."""

import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import torch.distributed

from mixcomm._bootstrap.environment import Placement
from mixcomm._tools.bench.adapters.pytorch import TorchAdapter
from mixcomm._tools.bench.devices import Device
from mixcomm._tools.bench.operations import Case
from mixcomm._tools.bench.timing import BoundCall

# The `shm_vector_kernel_level` that each type's kernel needs: AVX2, or AVX-512.
_KERNEL_LEVELS = {"float32": 1, "float16": 2, "bfloat16": 2}


class DeepSpeedAdapter(TorchAdapter):
    dist = "deepspeed"
    coordinator_order = 3

    def __init__(self, backend: str, device: Device, placement: Placement) -> None:
        super().__init__(backend, device, placement)
        os.environ.setdefault("DS_ACCELERATOR", device.kind)
        self._in_shared_memory: list[str] = []
        with redirect_stdout(sys.stderr):  # It logs to stdout, where scripts read our table.
            import deepspeed

            if device.kind == "cpu":
                self._start_on_cpu(deepspeed, placement)
            else:
                deepspeed.init_distributed(backend)  # It adopts torch's group.
        self._api = deepspeed.comm
        self.version = f"{deepspeed.__version__}, torch {self.version}"

    def bind_collective(self, case: Case, input: Any, output: Any) -> BoundCall:
        plain_sum = (case.operation.name, case.reduction) == ("all_reduce", "sum")
        if plain_sum and not case.async_op and case.dtype.name in self._in_shared_memory:
            return partial(self._api.inference_all_reduce, output)
        return super().bind_collective(case, input, output)

    def awaited(self, start: BoundCall) -> BoundCall:
        def call() -> None:
            if (work := start()) is not None:  # Some of its calls block, whatever they are asked.
                work.wait()

        return call

    def _start_on_cpu(self, deepspeed: Any, placement: Placement) -> None:
        problem = _build_kernel(placement)
        if _largest(problem is not None):
            problem = problem or "could not be built on every rank"
            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
            deepspeed.init_distributed(self.backend)
        else:
            with _private_segments(self.rank, self.size):
                deepspeed.init_distributed(self.backend)
            level = getattr(import_module("deepspeed.comm.comm").cdb, "shm_vector_kernel_level", 1)
            self._in_shared_memory = [name for name, n in _KERNEL_LEVELS.items() if n <= level]
        if types := ", ".join(self._in_shared_memory):
            fast = f"blocking all_reduce sums of {types} in DeepSpeed's shared memory"
            self.remark = f"{fast}, all other calls on {self.backend}"
        else:
            why = problem or "needs AVX2"
            self.remark = f"all calls on {self.backend}: DeepSpeed's shared memory {why}"


def _build_kernel(placement: Placement) -> str | None:
    """Returns why it cannot be used, if it cannot."""
    if placement.size == 1 or placement.local_size != placement.size:
        return "needs several ranks on one host"
    try:
        built = import_module("deepspeed.comm.torch").build_shm_op()
    except Exception as error:  # From the compiler, ninja or the loader, in many types.
        first_line = str(error).partition("\n")[0]
        return f"could not be built ({first_line[:100]})"
    return "is not supported here" if built is None else None


@contextmanager
def _private_segments(rank: int, size: int) -> Iterator[None]:
    """DeepSpeed names its segments after MASTER_PORT, and never removes them.

    It makes them only if LOCAL_SIZE is set, as its own launcher does.
    """
    token = str(_largest(secrets.randbits(62)))
    variables = {"LOCAL_SIZE": str(size), "MASTER_PORT": token}
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
        torch.distributed.barrier()  # All have mapped them.
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
        for segment in Path("/dev/shm").glob(f"*_{token}_{rank}"):
            segment.unlink()


def _largest(number: int) -> int:
    value = torch.tensor([number], dtype=torch.int64)
    torch.distributed.all_reduce(value, torch.distributed.ReduceOp.MAX)
    return int(value)
