"""The tuner's time, and spending it only on measurements that other work did not disturb."""

import time
from collections.abc import Callable
from typing import TypeVar

from mixcomm._tools.bench.adapters.base import AgreedError
from mixcomm._tools.bench.coordinator import Coordinator
from mixcomm._tools.bench.load import describe_waiting

_T = TypeVar("_T")

# Starting three backends and screening them up to 256 KiB takes up to this long on one host.
_LEAST_LIMIT_SECONDS = 10.0
# The tuner gives up once disturbed measurements have taken this share of the limit, or this long.
_LOST_SHARE, _MOST_LOST_SECONDS = 0.5, 20.0
_TRIAL_SECONDS = 0.2  # Many time slices, and many ticks of the kernel's counts.


class OutOfTimeError(AgreedError):
    pass


class BusyMachineError(AgreedError):
    pass


class Budget:
    """Work is planned for `seconds`, and cut off at `limit`. Each method is collective."""

    def __init__(self, coordinator: Coordinator, seconds: float) -> None:
        self.seconds, self.limit = seconds, max(seconds, _LEAST_LIMIT_SECONDS)
        self._coordinator, self._started, self._lost = coordinator, time.monotonic(), 0.0
        self._first_counters = coordinator.load.read()

    def elapsed(self) -> float:
        return self._coordinator.max_over_ranks([time.monotonic() - self._started])[0]

    def check(self, share: float = 1.0) -> None:
        """Raise `OutOfTimeError` once this share of the limit has passed."""
        if self.elapsed() >= share * self.limit:
            raise OutOfTimeError

    def wait_for_cores(self) -> None:
        """For before work that cannot be cut short, such as starting the libraries."""

        def spin() -> None:
            end = time.monotonic() + _TRIAL_SECONDS
            while time.monotonic() < end:
                pass

        self.undisturbed(spin)

    def undisturbed(self, measure: Callable[[], _T]) -> _T:
        """Call `measure` until the ranks have had their cores during it."""
        load = self._coordinator.load
        while True:
            began, start = self.elapsed(), load.read()
            try:
                result = measure()
            except OutOfTimeError:
                if not (starved := load.starved_since(self._first_counters)):
                    raise
                break
            if not (starved := load.starved_since(start)):
                return result
            self._lost += self.elapsed() - began
            if self._lost >= min(_LOST_SHARE * self.limit, _MOST_LOST_SECONDS):
                break
        raise BusyMachineError(
            f"the machine is busy: {describe_waiting(starved)}, so the times would be noise and "
            "no table is written. Stop the other work, and tune again"
        )
