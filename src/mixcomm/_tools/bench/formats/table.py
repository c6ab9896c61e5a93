"""The table for people, printed a size at a time as the run goes."""

from collections.abc import Sequence
from typing import Any

from rich.console import Console

from mixcomm._tools.bench.formats.base import Printer, Style, describe, label_of, paths_of
from mixcomm._tools.bench.results import Outcome, Result
from mixcomm._tools.bench.sizes import format_size
from mixcomm._tools.bench.transports import describe_traffic


class TablePrinter(Printer):
    def __init__(self, console: Console, style: Style, meta: dict[str, Any]) -> None:
        super().__init__(console, style, meta)
        self._labels = list(map(label_of, meta["contenders"]))
        self._compares = len(self._labels) > 1
        self._title = ""
        self._measured = self._wrong = 0

    def start(self) -> None:
        meta = self._meta
        hosts = _count(
            len({place.get("host_index", place["host"]) for place in meta["places"]}), "host"
        )
        device = meta["places"][0]["device_name"]
        self._line(f"mixcomm bench: {_count(meta['ranks'], 'rank')} on {hosts}, {device}", "bold")
        for label, adapter in zip(self._labels, meta["contenders"], strict=True):
            self._line(f"  {label} ({adapter['version']}) on {adapter['arrays']}")
            for path in paths_of(adapter):
                self._line(f"    {path}")
        self._legend()
        super().start()

    def _legend(self) -> None:
        unit = "Gbit/s" if self._style.unit == "Gbps" else "GB/s"
        self._line("Times are microseconds a call on the slowest rank. mean to max: single calls,")
        self._line(
            f"ranks lined up first. b2b: calls back to back. Bandwidth: {unit}, at the mean."
        )
        if self._compares:
            self._line(f"Ratios: time over that of {self._labels[0]}, so above 1x is slower.")

    def show(self, outcomes: Sequence[Outcome]) -> None:
        for outcome in outcomes:
            if isinstance(outcome, Result):
                self._heading(describe(outcome))
                self._result(outcome, baseline=outcomes[0])
            else:
                self._explain(outcome)

    def finish(self) -> None:
        traffic = [
            f"  {label_of(adapter)}: {describe_traffic(transport)}"
            for adapter in self._meta["contenders"]
            for transport in adapter.get("transports", {}).values()
            if transport["streams"]
        ]
        if traffic:
            self._line("\n".join(["\nSent and received on each TCP stream of rank 0:", *traffic]))
        if self._meta["complete"] and self._measured and not self._wrong:
            checked = self._meta["method"]["checks"] > 0
            status = "all checked and right" if checked else "not checked"
            self._line(f"\n{_count(self._measured, 'measurement')}, {status}.")

    def _remark(self, text: str) -> None:
        self._line(text, "yellow")

    def _heading(self, title: str) -> None:
        if title != self._title:
            self._title = title
            self._line(f"\n{title}", "bold")
            figures = ["mean", "p50", "p99", "max", "b2b", "algbw", "busbw"]
            self._row("size", "", figures, ["p50 x", "b2b x"], "check", "dim")

    def _result(self, result: Result, baseline: Outcome) -> None:
        self._measured += 1
        self._wrong += bool(result.wrong)
        time = result.time_us
        figures = list(map(_figure, (time.mean, time.p50, time.p99, time.max, time.back_to_back)))
        for bandwidth in (result.algbw_GBps, result.busbw_GBps):
            figures.append("-" if bandwidth is None else _figure(self._style.bandwidth(bandwidth)))
        ratios = ["", ""]
        if isinstance(baseline, Result) and baseline is not result:
            base = baseline.time_us
            ratios = [
                f"{_figure(ratio)}x"
                for ratio in (time.p50 / base.p50, time.back_to_back / base.back_to_back)
            ]
        size = str(result.bytes) if self._style.raw else format_size(result.bytes)
        check = {None: "-", 0: "ok"}.get(result.wrong, f"{result.wrong} WRONG")
        self._row(size, result.label, figures, ratios, check, "red" if result.wrong else "")

    def _row(
        self, size: str, label: str, figures: list[str], ratios: list[str], check: str, style: str
    ) -> None:
        cells = [f"{size:>10}", *(f"{figure:>8}" for figure in figures)]
        if self._compares:
            cells.insert(1, f" {label:<{max(map(len, self._labels))}}")
            cells += [f"{ratio:>7}" for ratio in ratios]
        self._line(" ".join([*cells, f" {check}"]), style)


def _figure(value: float) -> str:
    return f"{value:.{2 if value < 100 else 1 if value < 1000 else 0}f}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
