"""The ranks' own traffic between measurements: barriers, and exchanging results."""

import json
import os
import zlib
from abc import ABC, abstractmethod
from contextlib import closing
from typing import Any

import numpy as np

from mixcomm._bootstrap.joining import find_hosts
from mixcomm._bootstrap.listeners import Listeners, local_route
from mixcomm._tools.bench.adapters.base import LibraryAdapter
from mixcomm._tools.bench.buffer_pool import BufferSlot
from mixcomm._tools.bench.devices import Device
from mixcomm._tools.bench.dtypes import DTYPES
from mixcomm._tools.bench.load import LoadMeter
from mixcomm._tools.bench.operations import OPERATIONS, Case
from mixcomm._tools.bench.timing import BoundCall
from mixcomm.communicator import Communicator, context_of
from mixcomm.errors import CommError


class Coordinator(ABC):
    """A subclass makes `all_gather_object` work before it calls this `__init__`."""

    barrier: BoundCall

    def __init__(self, rank: int, size: int, device: Device) -> None:
        self.rank, self.size = rank, size
        with closing(Listeners(None)) as listeners:
            local = list(map(local_route, self.all_gather_object(listeners.listen_on_host())))
            # As `init` would find them, though the library under test may never call it.
            self.hosts = find_hosts(local, lambda step: self.all_gather_object(step()))
        self.load = LoadMeter(rank, self.hosts[rank], self.all_gather_object)
        places = self.load.places
        self.rank_info: list[dict[str, Any]] = self.all_gather_object(
            {
                "host": places[rank].host_name,
                "host_index": self.hosts[rank],
                "pid": os.getpid(),
                "device_index": device.index,
                "device_name": device.name,
            }
        )
        # Containers on one machine differ in name, but draw on the same memory and clock.
        self.machines = [place.machine for place in places]
        machine, cores = self.machines[rank], places[rank].cores
        neighbours = [p.rank for p in places if (p.machine, p.cores) == (machine, cores)]
        may_collide = 1 < len(neighbours) <= len(cores)
        self._own_core = cores[neighbours.index(rank)] if may_collide else None

    def spread_over_cores(self) -> None:
        """A barrier, with ranks that may share cores moved to one each, but not bound to it.

        The kernel tends to wake a rank on the core of the one that woke it. If both then spin, as
        MPI does, each call takes a time slice, which would be charged to whoever is timed next.
        """
        self.barrier()
        if self._own_core is not None:
            cores = os.sched_getaffinity(0)
            os.sched_setaffinity(0, {self._own_core})
            os.sched_setaffinity(0, cores)
        self.barrier()

    @abstractmethod
    def all_gather_object(self, value: Any) -> list[Any]:
        """Every rank's `value`, which JSON must be able to hold."""

    def max_over_ranks(self, times: list[float]) -> list[float]:
        """For each of `times`, the largest over the ranks."""
        return [max(column) for column in zip(*self.all_gather_object(times), strict=True)]

    def first_error(self, error: str | None) -> str | None:
        """The same answer on all ranks, so that they give something up together."""
        return next(filter(None, self.all_gather_object(error)), None)


class ControlCoordinator(Coordinator):
    """Uses the control mesh, so that no backend need be right. Its barrier is loose."""

    def __init__(self, comm: Communicator, device: Device) -> None:
        self._comm = comm
        self.barrier = lambda: self.all_gather_object(None)
        super().__init__(comm.rank, comm.size, device)

    def all_gather_object(self, value: Any) -> list[Any]:
        return all_gather_over_control(self._comm, value)


def all_gather_over_control(comm: Communicator, value: Any) -> list[Any]:
    """Every rank's `value`, which JSON must be able to hold. It needs no backend."""
    return context_of(comm).all_gather(value)


class AdapterCoordinator(Coordinator):
    """Uses one adapter's barrier and all_gather for all adapters alike."""

    def __init__(self, adapter: LibraryAdapter) -> None:
        self._adapter = adapter
        super().__init__(adapter.rank, adapter.size, adapter.device)
        self.barrier = adapter.bind(self._case("barrier", 0), BufferSlot(None, None))

    def all_gather_object(self, value: Any) -> list[Any]:
        text = json.dumps(value).encode()
        header = np.array([len(text), zlib.crc32(text)], np.uint32)
        headers = np.frombuffer(self._all_gather_bytes(header.tobytes()), np.uint32).reshape(-1, 2)
        self._verify(bool((headers[self.rank] == header).all()))
        width = int(headers[:, 0].max())
        texts = self._all_gather_bytes(text.ljust(width))
        values = []
        for rank, (length, checksum) in enumerate(headers.tolist()):
            text = texts[rank * width : rank * width + length]
            self._verify(length > 0 and zlib.crc32(text) == checksum)
            values.append(json.loads(text))
        return values

    def _verify(self, intact: bool) -> None:
        # The adapter is under test: it must not be able to hide its faults by garbling reports.
        if not intact:
            raise CommError(
                f"all_gather of {self._adapter.label} garbled the benchmark's own data",
                range(self.size),
            )

    def _all_gather_bytes(self, data: bytes) -> bytes:
        device = self._adapter.device
        slot = BufferSlot(device.allocate(len(data)), device.allocate(len(data) * self.size))
        device.write(slot.input, np.frombuffer(bytearray(data), np.uint8))
        self._adapter.bind(self._case("all_gather", len(data) * self.size), slot)()
        return device.read(slot.output).tobytes()

    def _case(self, name: str, size: int) -> Case:
        return Case(OPERATIONS[name], DTYPES["uint8"], self.size, size, in_place=False)
