"""Finds each series' counterpart in a baseline."""

from collections import defaultdict
from collections.abc import Sequence, Set

from mixcomm._tools.report.model import BenchmarkRun, LibraryId
from mixcomm._tools.report.series import CallKey, SizeSeries

_MOST_ALIKE = 100  # Keeps the search linear.
_CALL_FIELDS = ("op", "dtype", "reduction", "root", "async_op", "ranks", "in_place", "sized")

_Key = tuple[object, ...]


class BaselineIndex:
    """Finds a series' counterpart. What either side does not state matches anything."""

    def __init__(self, every: list[SizeSeries], libraries_now: Set[LibraryId]) -> None:
        self._libraries_now = libraries_now
        pooled: dict[tuple[CallKey, str | None], SizeSeries] = {}
        for series in every:  # Several runs of one call are repeats, and show its noise.
            pool = pooled.setdefault(
                (series.call, series.run.test), SizeSeries(series.run, series.call, {})
            )
            for size, rows in series.repeats.items():
                pool.repeats.setdefault(size, []).extend(rows)
        self.series = list(pooled.values())
        for rows in (rows for series in self.series for rows in series.repeats.values()):
            rows[:] = [row for row in rows if not row.starved_share] or rows
        self._by_stated: dict[tuple[str, ...], list[SizeSeries]] = defaultdict(list)
        for series in self.series:
            self._by_stated[_stated(series.call, _CALL_FIELDS)].append(series)
        self._exact = pooled
        self._tables: dict[_Key, dict[_Key, list[SizeSeries]]] = {}

    def counterpart(self, series: SizeSeries) -> SizeSeries | None:
        call = series.call
        if exact := self._exact.get((call, series.run.test)):
            return exact
        candidates: list[SizeSeries] = []
        for stated in self._by_stated:
            shared = _stated(call, stated)
            candidates += self._table(stated, shared).get(_values(call, shared), [])[:_MOST_ALIKE]
        candidates = [
            old
            for old in candidates
            if _same_test(old.run, series.run)
            and old.call.library.shared_tensors == call.library.shared_tensors
        ]
        # Another library stands in only if it was replaced, and not merely joined, by this one.
        alike = [old for old in candidates if old.call.library == call.library] or [
            old for old in candidates if old.call.library not in self._libraries_now
        ]
        # Two placements of one call are no reason to give up: take the first.
        calls = {old.call._replace(in_place=None) for old in alike}
        return alike[0] if len(calls) == 1 else None

    def _table(
        self, stated: tuple[str, ...], shared: tuple[str, ...]
    ) -> dict[_Key, list[SizeSeries]]:
        if (stated, shared) not in self._tables:
            table = self._tables[stated, shared] = {}
            for series in self._by_stated[stated]:
                table.setdefault(_values(series.call, shared), []).append(series)
        return self._tables[stated, shared]


def _stated(call: CallKey, names: Sequence[str]) -> tuple[str, ...]:
    return tuple(name for name in names if getattr(call, name) is not None)


def _values(call: CallKey, names: Sequence[str]) -> _Key:
    return tuple(getattr(call, name) for name in names)


def _same_test(one: BenchmarkRun, other: BenchmarkRun) -> bool:
    return one.tool != other.tool or one.test == other.test
