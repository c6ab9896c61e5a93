"""Measures how long the ranks wait for their cores, and how much else runs on them."""

import os
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from mixcomm._cgroups import cpu_quota, machine_id, read_or_empty
from mixcomm._tools.bench.cores import Place, starved_by_others
from mixcomm.errors import name_ranks

_TICK_S = 1 / os.sysconf("SC_CLK_TCK")  # The unit of /proc/stat.


class Counters(NamedTuple):
    """The kernel's counts of seconds. Those that it does not keep are 0."""

    wall: float
    ran: float
    """This thread, on a core."""
    waited: float
    """This thread, ready but on no core. That includes throttling by a cgroup's quota."""
    process: float
    """All threads of this process, on cores."""
    everyone: float
    """All processes, on the cores of this machine's ranks."""
    stolen: float
    """What a hypervisor took from those cores."""


class LoadMeter:
    """Making one, and each method but `read`, is collective."""

    def __init__(self, rank: int, host: int, all_gather: Callable[[Any], list[Any]]) -> None:
        self._all_gather = all_gather
        own = Place(
            rank,
            host,
            socket.gethostname(),
            machine=machine_id() or str(host),
            cores=sorted(os.sched_getaffinity(0)),
            cpu_quota=cpu_quota(),
        )
        self.places = [Place(**place) for place in all_gather(asdict(own))]
        self._neighbours = [place for place in self.places if place.machine == own.machine]
        self._cores = {f"cpu{core}" for place in self._neighbours for core in place.cores}

    def read(self) -> Counters:
        used = stolen = 0
        for line in read_or_empty(Path("/proc/stat")).splitlines():
            if line.partition(" ")[0] in self._cores:
                user, nice, system, *_, steal = map(int, line.split()[1:9])
                used, stolen = used + user + nice + system, stolen + steal
        counts = read_or_empty(Path("/proc/thread-self/schedstat")).split()
        waited = int(counts[1]) / 1e9 if counts else 0.0
        clocks = time.monotonic(), time.thread_time(), waited, time.process_time()
        return Counters(*clocks, used * _TICK_S, stolen * _TICK_S)

    def since(self, start: Counters) -> list[Place]:
        """Each rank's place, with its `starved_share` and `other_load` since it read `start`."""
        spent = Counters(*(now - then for now, then in zip(self.read(), start, strict=True)))
        processes = self._all_gather(spent.process)
        others = spent.everyone - sum(processes[place.rank] for place in self._neighbours)
        # Each core's count may be a tick ahead.
        others = max(others + spent.stolen - len(self._cores) * _TICK_S, 0)
        kept = 1 - min(spent.stolen / len(self._cores) / spent.wall, 1)
        share = 1 - kept * (1 - spent.waited / (spent.ran + spent.waited or 1))
        return [
            replace(place, starved_share=figures[0], other_load=figures[1])
            for place, figures in zip(
                self.places, self._all_gather([share, others / spent.wall]), strict=True
            )
        ]

    def starved_since(self, start: Counters) -> list[Place]:
        """The ranks whose cores went to other work."""
        return starved_by_others(self.since(start))


def worst_share(starved: Sequence[Place]) -> float:
    return max(place.starved_share or 0 for place in starved)


def describe_waiting(starved: Sequence[Place]) -> str:
    ranks = name_ranks([place.rank for place in starved])
    bound = "up to " * (len(starved) > 1)
    return f"{ranks} waited for a core {bound}{worst_share(starved):.0%} of the time"
