"""The table of `--compress`, which shows what a codec saves and costs in place of bandwidths."""

from collections.abc import Sequence

from mixcomm._tools.bench.formats.table import TablePrinter, _figure
from mixcomm._tools.bench.results import CompressionResult, Outcome, Result
from mixcomm._tools.bench.sizes import format_size
from mixcomm._tools.units import significant


class CompressionPrinter(TablePrinter):
    _fastest_exact: Result | None = None

    def show(self, outcomes: Sequence[Outcome]) -> None:
        exact = [each for each in outcomes if isinstance(each, Result) and each.codec is None]
        self._fastest_exact = min(exact, key=lambda each: each.time_us.p50, default=None)
        super().show(outcomes)

    def _legend(self) -> None:
        self._line("p50, b2b: microseconds a call on the slowest rank, with the codec's work.")
        self._line("wire: what one rank sends, or one host where several share each.")
        self._line("error: relative, of one call on normal noise, before any feedback.")
        self._line("wins below: the link speed in Gbit/s, estimated, under which the codec pays.")

    def _heading(self, title: str) -> None:
        if title != self._title:
            self._title = title
            self._line(f"\n{title}", "bold")
            figures = ["p50", "b2b", "wire", "error", "wins below"]
            self._cells("size", "", figures, "check", "here", "dim")

    def _result(self, result: Result, baseline: Outcome) -> None:  # noqa: ARG002
        assert isinstance(result, CompressionResult)
        self._measured += 1
        self._wrong += bool(result.wrong)
        error, speed = result.relative_error, result.wins_below_Gbps
        figures = [
            _figure(result.time_us.p50),
            _figure(result.time_us.back_to_back),
            self._size(result.wire_bytes),
            "-" if error is None else f"{error:.2g}",
            "-" if speed is None else significant(speed) if speed else "never",
        ]
        check = {None: "-", 0: "ok"}.get(result.wrong, f"{result.wrong} WRONG")
        size, style = self._size(result.bytes), "red" if result.wrong else ""
        self._cells(size, result.label, figures, check, self._comparison(result), style)

    def _comparison(self, result: Result) -> str:
        baseline = self._fastest_exact
        if result.codec is None or baseline is None:
            return ""
        ratio = baseline.time_us.p50 / result.time_us.p50
        if ratio > 1:
            return f"{ratio:.1f}x as fast as {baseline.label}"
        return f"loses to {baseline.label}, {1 / ratio:.1f}x its time"

    def _size(self, size: int) -> str:
        return str(size) if self._style.raw else format_size(size)

    def _cells(
        self, size: str, label: str, figures: list[str], check: str, comparison: str, style: str
    ) -> None:
        who = f"{size:>10}  {label:<{max(map(len, self._labels))}}"
        numbers = "".join(f" {figure:>10}" for figure in figures)
        self._line(f"{who}{numbers}  {check:<5}  {comparison}".rstrip(), style)
