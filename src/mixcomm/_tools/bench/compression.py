"""What `--compress` adds to a measurement: bytes, error, and where a codec pays."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from mixcomm._tools.bench.adapters.base import LibraryAdapter
from mixcomm._tools.bench.adapters.compressed import CompressedAdapter
from mixcomm._tools.bench.buffer_pool import BufferSlot
from mixcomm._tools.bench.dtypes import DTYPES
from mixcomm._tools.bench.harness import Harness
from mixcomm._tools.bench.operations import Case
from mixcomm._tools.bench.results import CompressionResult, Outcome, Result
from mixcomm.compress._costs import codec_seconds, wire_bytes

# A few roundings to bfloat16, the coarsest that no stored error makes up for; and float16's floor.
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 2.0**-6, 2.0**-20


class CompressionHarness(Harness):
    """At least one adapter is `CompressedAdapter`, and each of those has an exact baseline."""

    def measure(self, case: Case, among: Sequence[LibraryAdapter] | None = None) -> list[Outcome]:
        self._errors: dict[LibraryAdapter, float | None] = {}
        outcomes = super().measure(case, among)
        peers = next(
            c for c in self.adapters if isinstance(c, CompressedAdapter)
        ).executor.layout.peers
        exact_bytes = 2 * (peers - 1) * case.message_bytes // peers
        exact = {_baseline_key(o): o for o in outcomes if isinstance(o, Result) and o.codec is None}

        def extend(adapter: LibraryAdapter, result: Result) -> CompressionResult:
            sent, error, speed = exact_bytes, None, None
            if result.codec is not None:
                sent = wire_bytes(result.codec, case.elements, peers)
                error = self._errors.get(adapter)
                if baseline := exact.get(_baseline_key(result)):
                    speed = self._break_even(case, peers, result, sent, baseline, exact_bytes)
            measured = {field.name: getattr(result, field.name) for field in fields(result)}
            return CompressionResult(
                **measured, wire_bytes=sent, relative_error=error, wins_below_Gbps=speed
            )

        pairs = zip(self.adapters if among is None else among, outcomes, strict=True)
        return [extend(c, o) if isinstance(o, Result) else o for c, o in pairs]

    def _break_even(
        self, case: Case, peers: int, result: Result, sent: int, baseline: Result, exact_bytes: int
    ) -> float:
        """The Gbit/s at which the bytes saved take as long as saving them does."""
        if sent >= exact_bytes or result.codec is None:
            return 0.0
        # What is left of its time once its own bytes have gone at the exact call's pace.
        overhead_us = result.time_us.p50 - baseline.time_us.p50 * sent / exact_bytes
        # A slow link hides the arithmetic, which a faster one would expose.
        if self.device.kind == "cpu":
            self.coordinator.spread_over_cores()
            seconds = codec_seconds(result.codec, case.elements, peers, case.dtype.name)
            overhead_us = max(overhead_us, *self.coordinator.max_over_ranks([seconds * 1e6]))
        return 8e-3 * (exact_bytes - sent) / max(overhead_us, 1)

    def _check(self, adapter: LibraryAdapter, case: Case, slot: BufferSlot) -> int:
        """One call on normal noise, whose result and stored errors must add up to the truth."""
        if not isinstance(adapter, CompressedAdapter):
            return super()._check(adapter, case, slot)
        dtype, buffer = case.dtype, slot.output
        noise = np.random.default_rng([next(self._seeds), adapter.rank])
        stored = dtype.encode(noise.standard_normal(case.elements, np.float32))
        self.device.write(buffer, stored)
        all_reduce = adapter.new_all_reduce(case)
        self._show("before", adapter, case, BufferSlot(buffer, buffer))
        all_reduce(adapter.wrap(buffer, dtype))
        self._show("after", adapter, case, slot)
        result = dtype.decode(self.device.read(buffer).view(dtype.storage)).astype(np.float32)

        def reduced(values: Any, op: str = case.reduction) -> Any:
            on_device = self.device.allocate(4 * case.elements)
            self.device.write(on_device, values.astype(np.float32))
            adapter.executor.everyone.all_reduce(adapter.wrap(on_device, DTYPES["float32"]), op=op)
            return self.device.read(on_device).view(np.float32)

        x, residual = dtype.decode(stored), all_reduce._residual()
        truth = reduced(x)
        error = np.linalg.norm(result - truth) / (np.linalg.norm(truth) or 1)
        self._errors[adapter] = float(error) if np.isfinite(error) else None
        missing = truth - result - (0 if residual is None else reduced(residual))
        allowed = _RELATIVE_TOLERANCE * (reduced(abs(x)) + abs(result)) + _ABSOLUTE_TOLERANCE
        right = (abs(missing) <= allowed) & (result == reduced(result, "max"))
        return int(np.count_nonzero(~right))


def _baseline_key(result: Result) -> tuple[object, ...]:
    return result.dist, result.backend, result.tcp_streams
