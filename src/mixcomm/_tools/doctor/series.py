"""Sorts the calls of a trace into series of one kind and about one size."""

from collections.abc import Iterator

import numpy as np

from mixcomm._tools.doctor.facts import CallSeries, Traffic, VariantTimes
from mixcomm._tools.doctor.steps import Steps
from mixcomm._tools.doctor.windows import Channels, group_rows
from mixcomm._tracing.arrivals import Arrivals, match_calls
from mixcomm._tracing.header import NAMED_FIELDS
from mixcomm._tracing.notes import Site
from mixcomm._tracing.records import Records
from mixcomm._tracing.trace import Trace

_MOST_KEPT = 1 << 18  # Calls, at about 100 bytes each.
_LEAST_CALLS_TO_COMPARE = 5


class SeriesCollector:
    """Keeps all the calls of a short run, and a random sample of a long one's."""

    def __init__(self, trace: Trace, channels: Channels, steps: Steps | None) -> None:
        self._trace, self._channels, self._steps = trace, channels, steps
        self._random = np.random.default_rng(
            0
        )  # A fixed stride could keep missing one call a step.
        self._parts = [match_calls({})[0]]
        self._one_in = 1

    def add(self, arrivals: Arrivals) -> None:
        self._parts.append(self._sample(arrivals, self._one_in))
        if sum(len(part.wait) for part in self._parts) > _MOST_KEPT:
            self._parts = [self._sample(Arrivals.join(self._parts), 2)]
            self._one_in *= 2

    def series(self, start: int, end: int) -> list[CallSeries]:
        """Their `Traffic` is that between `start` and `end`."""
        kept = Arrivals.join(self._parts)
        rough_size = np.frexp(kept.calls["bytes"].astype(float) - 0.5)[1]
        groups = self._group(kept, rough_size, "backend", "codec")
        return [self._series(kept.select(rows), start, end) for rows in groups]

    def rivals(self) -> Iterator[VariantTimes]:
        """Where the program itself made the same call on several backends."""
        kept, names = Arrivals.join(self._parts), self._trace.names
        if len(np.unique(kept.calls["backend"])) < 2:
            return
        for rows in self._group(kept, "bytes", "dtype"):
            backends, transfer_us = kept.calls["backend"][rows], kept.transfer[rows].clip(1) / 1e3
            often = np.flatnonzero(np.bincount(backends) >= _LEAST_CALLS_TO_COMPARE)
            if len(times := {names["backend"][b]: transfer_us[backends == b] for b in often}) > 1:
                call, costliest = kept.calls[rows[0]], max(times, key=lambda b: times[b].sum())
                quartiles = {b: np.percentile(us, [25, 50, 75]).tolist() for b, us in times.items()}
                yield VariantTimes(
                    names["op"][call["op"]], int(call["bytes"]), costliest, quartiles
                )

    def _sample(self, arrivals: Arrivals, one_in: int) -> Arrivals:
        return arrivals.select(self._random.integers(one_in, size=len(arrivals.wait)) == 0)

    def _group(self, kept: Arrivals, *keys: str | Records) -> list[Records]:
        everything = np.ones(len(kept.wait), bool)
        return group_rows(kept.calls, everything, *keys, "op", "on_gpu", "communicator")

    def _series(self, arrivals: Arrivals, start: int, end: int) -> CallSeries:
        calls, trace = arrivals.calls, self._trace
        name = {field: trace.names[field][calls[field][0]] for field in NAMED_FIELDS}
        members = self._channels.members.get(int(calls["communicator"][0]), ())
        hosts = {trace.ranks[rank].header.host_index for rank in members if rank in trace.ranks}
        counted = (start <= calls["entered"]) & (calls["entered"] < end)
        # Groups that run side by side each take the time of only their own ranks.
        weight = self._one_in * len(members) / len(trace.ranks)
        # The call in the middle of all the waiting, apart from that for the first.
        waited = np.cumsum(np.r_[0, arrivals.wait[1:]])
        telling = waited.searchsorted(waited[-1] / 2)
        own = trace.ranks[int(arrivals.late_rank[telling])]
        # While a rank waits, its own data is already under way, and the link looks faster.
        prompt = arrivals.wait <= np.percentile(arrivals.wait, 25)
        traffic = Traffic(
            share=float(arrivals.transfer[counted].sum()) * weight / max(end - start, 1),
            calls=float(counted.sum()) * weight,
            ranks=len(members),
            hosts=len(hosts),
            bytes_per_us=float(
                np.median((calls["bytes"] / arrivals.transfer.clip(1))[prompt]) * 1e3
            ),
            dtype=name["dtype"],
            reduction=name["reduction"],
            codec=name["codec"],
            compression=float(np.nan_to_num(np.median(calls["compression"])).clip(1, 64)),
            is_async=bool(calls["is_async"].mean() > 0.5),
            wrapper=own.sites.get(int(calls["site"][telling]), Site()).wrapper,
        )
        return CallSeries(
            name["op"],
            name["backend"],
            int(np.median(calls["bytes"])),
            arrivals.late_rank,
            arrivals.wait / 1e3,
            arrivals.transfer.clip(1) / 1e3,
            step=self._steps.at(calls["entered"]) if self._steps else None,
            site=own.site(calls[telling]),
            one_in=self._one_in,
            traffic=traffic,
        )
