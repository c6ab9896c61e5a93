"""A comparison as cells, for the terminal and the page alike."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from mixcomm._tools.bench.sizes import format_size
from mixcomm._tools.report.model import Row
from mixcomm._tools.report.series import STATISTICS, Comparison
from mixcomm._tools.report.text import figure

_NOTABLE_RATIO = 1.1
_SHORT_NAMES = {"back_to_back": "b2b"}


class Cell(NamedTuple):
    text: str
    style: Literal["", "faster", "slower", "wrong"] = ""


@dataclass
class ComparisonTable:
    caption: str
    groups: list[tuple[str, list[str]]]  # A label, and the headings under it.
    rows: list[tuple[str, list[Cell]]]  # A size, and a cell for every heading.


def tabulate(comparison: Comparison) -> ComparisonTable:
    reference_label, reference = comparison.reference
    if [series for _, series in comparison.columns if series is not reference]:
        return _side_by_side(comparison, reference_label)
    rows = reference.points.values()
    times = list(dict.fromkeys(name for row in rows for name in row.time_us))
    if all(row.time_us.get("back_to_back") == row.time_us["mean"] for row in rows):
        times.remove("back_to_back")
    headings = [_SHORT_NAMES.get(name, name.replace("_", " ")) for name in times]
    return ComparisonTable(
        "Times in µs, bandwidths in GB/s at the mean.",
        [("", [*headings, "algbw", "busbw", "check"])],
        [(format_size(row.size), _in_full(row, times)) for row in rows],
    )


def _in_full(row: Row, times: list[str]) -> list[Cell]:
    figures = [*map(row.time_us.get, times), row.algbw_GBps, row.busbw_GBps]
    check = Cell("WRONG", "wrong") if row.wrong else Cell("-" if row.wrong is None else "ok")
    return [*(Cell(figure(each)) for each in figures), check]


def _side_by_side(comparison: Comparison, reference_label: str) -> ComparisonTable:
    def cells(row: Row | None, *, with_ratio: bool) -> list[Cell]:
        if row is None:
            return [Cell("")] * (2 + with_ratio)
        time = Cell(figure(row.time_us[comparison.statistic]))
        rate = Cell("WRONG", "wrong") if row.wrong else Cell(figure(comparison.bandwidth(row)))
        return [time, rate, _ratio(comparison.ratio(row))] if with_ratio else [time, rate]

    reference, columns = comparison.reference[1], comparison.columns
    headings = ["time", comparison.bandwidth_name]
    return ComparisonTable(
        f"{STATISTICS[comparison.statistic].capitalize()} in µs, and bandwidth in GB/s at that "
        f"time. A ratio above 1 is slower than {reference_label}.",
        [(label, headings + ["ratio"] * (series is not reference)) for label, series in columns],
        [
            (
                format_size(size),
                [
                    cell
                    for _, series in columns
                    for cell in cells(series.points.get(size), with_ratio=series is not reference)
                ],
            )
            for size in comparison.sizes
        ],
    )


def _ratio(ratio: float | None) -> Cell:
    if ratio is None:
        return Cell("")
    text = f"{figure(ratio)}x"
    if max(ratio, 1 / ratio) < _NOTABLE_RATIO:
        return Cell(text)
    return Cell(text, "slower" if ratio > 1 else "faster")
