"""ds_bench's layout, with its meanings: a rank's input size, and the back-to-back time."""

import sys
from itertools import groupby

from mixcomm import _bandwidth as bandwidth
from mixcomm._tools.bench.dtypes import DTYPES
from mixcomm._tools.bench.formats.base import BlockPrinter, describe
from mixcomm._tools.bench.operations import OPERATIONS
from mixcomm._tools.bench.results import Result
from mixcomm._tools.bench.sizes import scale_size


class DsBenchPrinter(BlockPrinter):
    def _remark(self, text: str) -> None:
        print(text, file=sys.stderr)  # The layout has no comments.

    def _block(self, results: list[Result]) -> None:
        tables = [list(rows) for _, rows in groupby(results, describe)]
        unit = self._style.unit
        for rows in tables:
            first = rows[0]
            self._line()
            if len(tables) > 1 or len(self._meta["contenders"]) > 1:
                self._line(f"{first.label}: {describe(first)}")
            devices = 2 if first.op == "pt2pt" else first.ranks
            self._line(f"---- Performance of {first.op} on {devices} devices {'-' * 57}")
            duration = "Duration (us)" if self._style.raw else "Duration"
            self._row(
                "Size (Bytes)", "Description", duration, f"Throughput ({unit})", f"BusBW ({unit})"
            )
            self._line("-" * 100)
            for result in rows:
                self._result(result)

    def _result(self, result: Result) -> None:
        size, time = result.bytes, result.time_us.back_to_back
        throughput = bandwidth.algbw(size, time) * (2 if result.op == "all_reduce" else 1)
        bus = bandwidth.busbw(result.op, size, time, result.ranks)
        if OPERATIONS[result.op].input == "part":
            size //= result.ranks
        itemsize = DTYPES[result.dtype].itemsize if result.dtype else 1
        raw = self._style.raw
        self._row(
            str(size) if raw else _size(size),
            f"{size // itemsize}x{itemsize}",
            f"{time:.3f}" if raw else _duration(time),
            f"{self._style.bandwidth(throughput):.3f}",
            f"{self._style.bandwidth(bus):.3f}",
        )

    def _row(self, *fields: str) -> None:
        self._line("{:20} {:25} {:20} {:20} {:20}".format(*fields))


def _size(size: int) -> str:
    value, prefix = scale_size(size)
    return f"{round(value, 2)} {prefix}B" if size else "0B"


def _duration(time_us: float) -> str:
    return f"{time_us:.3f} us" if time_us < 1e3 else f"{time_us / 1e3:.3f} ms"
