"""The timed loops. Every adapter runs through the same ones, as calls without arguments."""

from collections.abc import Callable, Iterable
from time import perf_counter_ns
from typing import Any, Protocol

BoundCall = Callable[[], Any]


class Timer(Protocol):
    """Times are this rank's, in microseconds."""

    def back_to_back(self, calls: Iterable[BoundCall], barrier: BoundCall) -> float:
        """Time all of `calls` together, after one barrier."""

    def one_by_one(self, calls: Iterable[BoundCall], barrier: BoundCall) -> list[float]:
        """Time each call alone, with a barrier before it."""


class HostTimer:
    def back_to_back(self, calls: Iterable[BoundCall], barrier: BoundCall) -> float:
        barrier()
        start = perf_counter_ns()
        for call in calls:
            call()
        return (perf_counter_ns() - start) / 1e3

    def one_by_one(self, calls: Iterable[BoundCall], barrier: BoundCall) -> list[float]:
        samples = []
        for call in calls:
            barrier()
            start = perf_counter_ns()
            call()
            end = perf_counter_ns()
            samples.append((end - start) / 1e3)
        return samples


class EventTimer:
    """Times the current stream of `accelerator`, such as `torch.cuda`, where calls only queue."""

    def __init__(self, accelerator: Any) -> None:
        self._synchronize = accelerator.synchronize
        self._start = accelerator.Event(enable_timing=True)
        self._end = accelerator.Event(enable_timing=True)

    def back_to_back(self, calls: Iterable[BoundCall], barrier: BoundCall) -> float:
        self._synchronize()
        barrier()
        self._synchronize()  # The barrier may itself be work on the device.
        self._start.record()
        for call in calls:
            call()
        self._end.record()
        self._end.synchronize()
        return float(self._start.elapsed_time(self._end)) * 1e3

    def one_by_one(self, calls: Iterable[BoundCall], barrier: BoundCall) -> list[float]:
        return [self.back_to_back([call], barrier) for call in calls]
