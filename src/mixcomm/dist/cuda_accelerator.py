"""MCR-DL's `get_accelerator`: torch's GPUs, or the CPU where there are none."""

import os
from functools import cache

import torch

from mixcomm._bootstrap.environment import detect
from mixcomm.torch._collectives import NAME

__all__ = ["get_accelerator"]


class _Gpus:
    def is_available(self) -> bool:
        return True

    def communication_backend_name(self) -> str:
        return "nccl"

    def device_count(self) -> int:
        return torch.cuda.device_count()

    def device_name(self, device_index: int | None = None) -> str:
        return "cuda" if device_index is None else f"cuda:{device_index}"

    def set_device(self, device_index: int) -> None:
        torch.cuda.set_device(device_index)

    def current_device(self) -> int:
        return torch.cuda.current_device()

    def current_device_name(self) -> str:
        return self.device_name(self.current_device())

    def total_memory(self, device_index: int | None = None) -> int:
        return int(torch.cuda.get_device_properties(device_index).total_memory)

    def synchronize(self, device_index: int | None = None) -> None:
        torch.cuda.synchronize(device_index)

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()


class _Cpu:
    """A device for each local rank, even beyond the cores. All of them are torch's "cpu"."""

    def __init__(self) -> None:
        self._current = 0

    def is_available(self) -> bool:
        return True

    def communication_backend_name(self) -> str:
        """A name that both this package and `torch.distributed` take, under any launcher."""
        return NAME

    def device_count(self) -> int:
        # Not the affinity mask: mpirun narrows that, and differently for each rank.
        return max(os.cpu_count() or 1, _local_ranks())

    def device_name(self, device_index: int | None = None) -> str:
        self._check(device_index)
        return "cpu"

    def set_device(self, device_index: int) -> None:
        self._check(device_index)
        self._current = device_index

    def current_device(self) -> int:
        return self._current

    def current_device_name(self) -> str:
        return "cpu"

    def total_memory(self, device_index: int | None = None) -> int:
        """A rank's share. Scripts size their tensors by it, so it must not vary with the load."""
        self._check(device_index)
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // _local_ranks()

    def synchronize(self, device_index: int | None = None) -> None:
        """There is no stream to wait for."""
        self._check(device_index)

    def empty_cache(self) -> None:
        """torch keeps no cache of host memory."""

    def _check(self, index: int | None) -> None:
        if index is not None and index not in range(count := self.device_count()):
            raise ValueError(f"device_index={index!r} is not one of 0 to {count - 1}")


@cache
def get_accelerator() -> _Gpus | _Cpu:
    # Unlike `is_available`, counting does not stop the children of a fork from using CUDA.
    return _Gpus() if torch.cuda.device_count() else _Cpu()


def _local_ranks() -> int:
    """All ranks, if the launcher does not say how many are on this host."""
    return (place.local_size or place.size) if (place := detect()) else 1
