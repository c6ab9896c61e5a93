"""nccl-tests' layout, with its meanings: the back-to-back time, out of place and in place."""

from statistics import fmean

from mixcomm import _bandwidth as bandwidth
from mixcomm._tools.bench.dtypes import DTYPES
from mixcomm._tools.bench.formats.base import BlockPrinter, describe
from mixcomm._tools.bench.operations import OPERATIONS
from mixcomm._tools.bench.results import Result

_TEST_NAMES = {"all_to_all": "alltoall"}
_HEADING = (
    f"#\n#{'out-of-place':>74}{'in-place':>31}\n"
    "#       size         count      type   redop    root"
    f"{'     time   algbw   busbw  #wrong' * 2}\n"
    f"#        (B)    (elements){' ' * 26}{'     (us)  (GB/s)  (GB/s)        ' * 2}"
)


class NcclTestsPrinter(BlockPrinter):
    def _remark(self, text: str) -> None:
        self._line(f"# {text}")

    def _block(self, results: list[Result]) -> None:
        first = results[0]
        test = f"{_TEST_NAMES.get(first.op, first.op)}_perf"
        rows = _rows(results)
        self._remark(f"mixcomm bench of {first.label}")
        self._remark(f"Collective test starting: {test}")
        self._settings(results)
        if first.op == "pt2pt":
            self._remark("One way, from rank 0 to rank 1: not comparable with a send/receive ring.")
        if any(len(row) == 1 for row in rows):
            self._remark("Where only one placement was measured, the other repeats its figures.")
        self._line(_HEADING)
        for row in rows:
            self._row(row)
        failed = sum(bool(result.wrong) for result in results)
        self._remark(f"Out of bounds values : {failed} {'FAILED' if failed else 'OK'}")
        self._remark(f"Avg bus bandwidth    : {fmean(map(_busbw, results)):g} ")
        self._line(f"#\n# Collective test concluded: {test}\n#")

    def _settings(self, results: list[Result]) -> None:
        method, sweep = self._meta["method"], self._meta["sizes"]
        factor = sweep.get("factor", 2)  # As under --scan.
        step = f"{factor}(factor)" if factor > 1 else f"{sweep['step']}(bytes)"
        sizes = [result.bytes for result in results]
        self._remark(
            f"nThread 1 nGpus 1 minBytes {min(sizes)} maxBytes {max(sizes)} step: {step} "
            f"warmup iters: {method['warmups']} "
            f"iters: {min(result.back_to_back_calls for result in results)} agg iters: 1 "
            f"validation: {method['checks']} graph: 0 unalign: 0"
        )
        self._line("#\n# Using devices")
        for rank, place in enumerate(self._meta["places"]):
            self._remark(
                f" Rank {rank:2} Group  0 Pid {place['pid']:6} on {place['host']:>10} "
                f"device {place['device_index']:2} [{results[0].device}] {place['device_name']}"
            )

    def _row(self, placements: list[Result]) -> None:
        first = placements[0]
        dtype = DTYPES.get(first.dtype or "")
        count = first.bytes // dtype.itemsize if dtype else 0
        fields = [
            f"{first.bytes:12}",
            f"{count // first.ranks if OPERATIONS[first.op].in_parts else count:12}",
            f"{dtype.nccl_name or dtype.name if dtype else 'none':>8}",
            f"{first.reduction or 'none':>6}",
            f"{-1 if first.root is None else first.root:6}",
        ]
        for in_place, result in ((False, first), (True, placements[-1])):
            time = result.time_us.back_to_back
            checked = result.in_place == in_place and result.wrong is not None
            fields += [
                _fit(time, 7),
                _fit(bandwidth.algbw(result.bytes, time), 6),
                _fit(_busbw(result), 6),
                f"{result.wrong:6g}" if checked else f"{'N/A':>6}",
            ]
        self._line("  ".join(fields))


def _rows(results: list[Result]) -> list[list[Result]]:
    """An in-place result joins the out-of-place one before it, if that is of the same call."""
    rows: list[list[Result]] = []
    for result in results:
        before = rows[-1][-1] if rows and result.in_place and not rows[-1][-1].in_place else None
        if before and (describe(before), before.bytes) == (describe(result), result.bytes):
            rows[-1].append(result)
        else:
            rows.append([result])
    return rows


def _busbw(result: Result) -> float:
    return bandwidth.busbw(result.op, result.bytes, result.time_us.back_to_back, result.ranks)


def _fit(value: float, width: int) -> str:
    forms = (f"{value:{width}.{precision}}" for precision in ("2f", "1f", "0f"))
    return next((form for form in forms if len(form) <= width), f"{value:{width}.1e}")
