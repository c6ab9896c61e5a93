"""Finds small all-reduces that follow each other, and estimates what fusing them would save."""

import numpy as np

from mixcomm._tools.doctor.facts import Bursts
from mixcomm._tracing.arrivals import Arrivals
from mixcomm._tracing.records import Records

_SMALL_BYTES, _LONG_BYTES, _LEAST_BURST = 16 << 10, 256 << 10, 4
NO_WORK_NS = 100_000  # A longer pause between calls is work, which fusing might have to wait for.
# What `all_reduce_many` adds for each tensor; see `benchmarks/doctor.py fusion`.
_PACKING_NS = 1_500
_ASSUMED_BYTES_PER_NS = 1.0  # Where the trace has no long call to take a rate from.


class BurstCounter:
    def __init__(self, op_names: list[str]) -> None:
        self._all_reduce = op_names.index("all_reduce")
        self._totals: dict[int, Records] = {}
        """By communicator, the fields of `Bursts` with times in ns."""

    def add(self, arrivals: Arrivals) -> None:
        calls, transfer = arrivals.calls, np.maximum(arrivals.transfer, 1)
        sizes, began = calls["bytes"].astype(float), calls["entered"]
        ended, is_all_reduce = began + transfer, calls["op"] == self._all_reduce
        small, long = (
            is_all_reduce & (sizes <= _SMALL_BYTES),
            is_all_reduce & (sizes >= _LONG_BYTES),
        )
        follows = small[1:] & small[:-1] & (began[1:] - ended[:-1] < NO_WORK_NS)
        for field in ("communicator", "dtype", "reduction", "backend"):
            follows &= calls[field][1:] == calls[field][:-1]
        if not follows.any():
            return
        firsts = np.flatnonzero(np.r_[True, ~follows])
        lengths, nbytes = np.diff(firsts, append=len(calls)), np.add.reduceat(sizes, firsts)
        pace = np.median(sizes[long] / transfer[long]) if long.any() else _ASSUMED_BYTES_PER_NS
        fused = np.median(transfer[small]) + nbytes / pace + lengths * _PACKING_NS
        took = ended[firsts + lengths - 1] - began[firsts]
        bursts = np.column_stack([np.ones(len(firsts)), lengths, nbytes, took, fused])
        communicators, long_enough = calls["communicator"][firsts], lengths >= _LEAST_BURST
        for each in np.unique(communicators[long_enough]).tolist():
            found = bursts[long_enough & (communicators == each)].sum(axis=0)
            self._totals[each] = self._totals.get(each, 0) + found

    def costliest(self) -> Bursts | None:
        """On the communicator that fusing would help most, since several may run side by side."""
        found = (
            Bursts(int(count), int(calls), int(nbytes), took / 1e3, fused / 1e3)
            for count, calls, nbytes, took, fused in map(np.ndarray.tolist, self._totals.values())
        )
        return max(found, key=lambda each: each.time_us - each.fused_us, default=None)
