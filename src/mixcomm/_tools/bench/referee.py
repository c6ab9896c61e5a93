"""The ranks' own traffic between measurements: lining up, and comparing notes."""

import json
import os
import socket
import zlib
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np

from mixcomm import _core
from mixcomm._tools.bench.arena import Slot
from mixcomm._tools.bench.contenders.base import Contender
from mixcomm._tools.bench.devices import Device
from mixcomm._tools.bench.dtypes import DTYPES
from mixcomm._tools.bench.operations import OPERATIONS, Case
from mixcomm._tools.bench.timing import Call
from mixcomm.communicator import Communicator
from mixcomm.errors import CommError


class Referee(ABC):
    """A subclass makes `share` work before it calls this `__init__`."""

    line_up: Call

    def __init__(self, rank: int, size: int, device: Device) -> None:
        self.rank, self.size = rank, size
        self.places: list[dict[str, Any]] = self.share(
            {
                "host": socket.gethostname(),
                "pid": os.getpid(),
                "device_index": device.index,
                "device_name": device.name,
            }
        )
        # Containers on one machine differ in name, but draw on the same memory and clock.
        self.machines: list[str] = self.share(Path("/proc/sys/kernel/random/boot_id").read_text())
        cores = sorted(os.sched_getaffinity(0))
        homes = self.share([self.machines[rank], cores])
        neighbours = [other for other, home in enumerate(homes) if home == homes[rank]]
        may_collide = 1 < len(neighbours) <= len(cores)
        self._own_core = cores[neighbours.index(rank)] if may_collide else None

    def spread_out(self) -> None:
        """Line up, with ranks that may share cores moved to one each, but not bound to it.

        The kernel tends to wake a rank on the core of the one that woke it. If both then spin, as
        MPI does, each call takes a time slice, which would be charged to whoever is timed next.
        """
        self.line_up()
        if self._own_core is not None:
            cores = os.sched_getaffinity(0)
            os.sched_setaffinity(0, {self._own_core})
            os.sched_setaffinity(0, cores)
        self.line_up()

    @abstractmethod
    def share(self, value: Any) -> list[Any]:
        """Every rank's `value`, which JSON must be able to hold."""

    def slowest(self, times: list[float]) -> list[float]:
        """For each of `times`, the largest over the ranks."""
        return [max(column) for column in zip(*self.share(times), strict=True)]

    def first_complaint(self, complaint: str | None) -> str | None:
        """The same answer on all ranks, so that they give something up together."""
        return next(filter(None, self.share(complaint)), None)


class ControlReferee(Referee):
    """Uses the control channel, so that no backend need be right. Ranks line up only roughly."""

    def __init__(self, comm: Communicator, device: Device) -> None:
        self._comm = comm
        self.line_up = lambda: self.share(None)
        super().__init__(comm.rank, comm.size, device)

    def share(self, value: Any) -> list[Any]:
        return share_over_control(self._comm, value)


def share_over_control(comm: Communicator, value: Any) -> list[Any]:
    """Every rank's `value`, which JSON must be able to hold. It needs no backend."""
    return comm._engine.run_body(
        _core.Call("barrier"), "none", lambda: comm._control.all_gather(value)
    )


class PlayerReferee(Referee):
    """Borrows one contender's barrier and all_gather, and uses them for all contenders alike."""

    def __init__(self, contender: Contender) -> None:
        self._contender = contender
        super().__init__(contender.rank, contender.size, contender.device)
        self.line_up = contender.bind(self._case("barrier", 0), Slot(None, None))

    def share(self, value: Any) -> list[Any]:
        text = json.dumps(value).encode()
        header = np.array([len(text), zlib.crc32(text)], np.uint32)
        headers = np.frombuffer(self._all_gather(header.tobytes()), np.uint32).reshape(-1, 2)
        self._verify(bool((headers[self.rank] == header).all()))
        width = int(headers[:, 0].max())
        texts = self._all_gather(text.ljust(width))
        values = []
        for rank, (length, checksum) in enumerate(headers.tolist()):
            text = texts[rank * width : rank * width + length]
            self._verify(length > 0 and zlib.crc32(text) == checksum)
            values.append(json.loads(text))
        return values

    def _verify(self, intact: bool) -> None:
        # The contender is under test: it must not be able to hide its faults by garbling reports.
        if not intact:
            raise CommError(
                f"all_gather of {self._contender.label} garbled the benchmark's own data",
                range(self.size),
            )

    def _all_gather(self, data: bytes) -> bytes:
        device = self._contender.device
        slot = Slot(device.allocate(len(data)), device.allocate(len(data) * self.size))
        device.write(slot.input, np.frombuffer(bytearray(data), np.uint8))
        self._contender.bind(self._case("all_gather", len(data) * self.size), slot)()
        return device.read(slot.output).tobytes()

    def _case(self, name: str, size: int) -> Case:
        return Case(OPERATIONS[name], DTYPES["uint8"], self.size, size, in_place=False)
