"""Timing against a deadline. Ranks decide only from shared numbers, so they stop together."""

import math
import time
from collections.abc import Callable, Mapping
from functools import partial
from statistics import median
from typing import Any

import numpy as np

from mixcomm._tools.bench.adapters.base import as_tensor
from mixcomm._tools.bench.coordinator import all_gather_over_control
from mixcomm._tools.bench.devices import Device
from mixcomm._tools.bench.dtypes import DTYPES
from mixcomm._tools.bench.load import LoadMeter
from mixcomm._tools.bench.timing import BoundCall
from mixcomm.communicator import Communicator

LARGEST_BYTES = 16 << 20

_FIRST_BYTES = 16 << 10
_LONG_US = 50_000  # A call this long outlasts a link's burst allowance, and a time slice.
# Short calls are repeated to fill a round. In a brief one, the cold first call weighs too much for
# a prediction, but not for telling which variant is faster.
_ROUND_US, _BRIEF_ROUND_US = 30_000, 6_000
_ROUNDS = 5
# A round cannot be cut short, and each call takes a time slice if spinning ranks lose their cores.
_MOST_REPEATS = 200
_SETTLED = 1.05  # A variant whose times agree this well needs no more rounds.
_NEEDS_NO_WARM_UP_US = 400_000
# With ranks waiting for cores 70% of the time, the rounds of calls that a link held back stayed
# within 1.13x of each other, and those of calls that the cores held back spread by 1.3x to 3x.
_STEADY, _SURE_GAIN = 1.2, 2.0


class ProbeTimer:
    """Its methods are collective. `comm` carries their own traffic, in host memory."""

    def __init__(self, comm: Communicator, device: Device, seconds: float) -> None:
        self.comm, self.device, self._seconds = comm, device, seconds
        self._started = self._deadline = time.monotonic()
        self.load = LoadMeter(comm.rank, comm.host_index, partial(all_gather_over_control, comm))

    def allow_until(self, share: float) -> bool:
        """Give the next probe the time up to this share of the whole; False if that has passed."""
        self._deadline = self._started + share * self._seconds
        return self.seconds_left() > 0

    def seconds_left(self) -> float:
        return -self.max_over_ranks(time.monotonic() - self._deadline)

    def max_over_ranks(self, value: float) -> float:
        values = np.array([value], float)
        self.comm.all_reduce(values, op="max")
        return float(values[0])

    def time_us(self, call: BoundCall, repeats: int = 1) -> float:
        elapsed = self.device.timer.back_to_back([call] * repeats, self.comm.barrier)
        return self.max_over_ranks(elapsed) / repeats

    def time_variants(
        self, variants: Mapping[str, BoundCall], *, brief: bool, rounds: int = _ROUNDS
    ) -> dict[str, list[float]]:
        """Each variant's time in each round. Those that time does not allow for are left out."""
        times: dict[str, list[float]] = {name: [] for name in variants}
        repeats = dict.fromkeys(variants, 1)
        round_us = _BRIEF_ROUND_US if brief else _ROUND_US
        for round_index in range(rounds + 1):
            for name, call in variants.items():
                if len(own := times[name]) > 2 and max(own) < _SETTLED * min(own):
                    continue
                if self.seconds_left() <= 0:
                    return {name: each for name, each in times.items() if each}
                took = self.time_us(call, repeats[name])
                if round_index == 0 and took < round_us:  # The first call may have had to connect.
                    took = self.time_us(call)
                repeats[name] = min(math.ceil(round_us / took), _MOST_REPEATS)
                if round_index > 0 or took > _NEEDS_NO_WARM_UP_US:
                    times[name].append(took)
        return times

    def tensor(self, nbytes: int, *, noise: bool = False) -> Any:
        """float32 on the device. Zeros, unless it is to be `noise`, can be summed for ever."""
        values = np.zeros(nbytes // 4, np.float32)
        if noise:
            np.random.default_rng(self.comm.rank).standard_normal(dtype=np.float32, out=values)
        if self.device.kind == "cpu":
            return values
        buffer = self.device.allocate(values.nbytes)
        self.device.write(buffer, values)
        return as_tensor(buffer, DTYPES["float32"])


def long_size(time_us: Callable[[int], float]) -> int:
    """The bytes at which a call is long. Doubling keeps the last try short on a slow link."""
    nbytes = _FIRST_BYTES
    while nbytes < LARGEST_BYTES and (first := time_us(nbytes)) < _NEEDS_NO_WARM_UP_US:
        # A second try tells a long call from a disturbed one.
        if first >= _LONG_US and time_us(nbytes) >= _LONG_US:
            break
        nbytes *= 2
    return nbytes


def is_set_by_the_link(times_us: Mapping[str, list[float]], base: str) -> bool:
    """Whether a comparison with `base` holds even on a busy machine.

    Calls that wait for a link are long and steady whatever the cores do. Load can only have slowed
    the other variants, so they must be far faster in spite of it, or else all take the same time.
    """
    own = times_us[base]
    if len(own) < 2 or min(own) < _LONG_US / 2 or max(own) > _STEADY * min(own):
        return False
    medians = [median(times) for times in times_us.values()]
    return min(own) >= _SURE_GAIN * min(medians) or max(medians) <= _STEADY * min(medians)
