"""Curves over message size, as SVG."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from mixcomm._tools.bench.sizes import format_size
from mixcomm._tools.report.page.markup import Markup, element
from mixcomm._tools.report.text import duration
from mixcomm._tools.units import significant

# Small enough that the labels stay legible when a phone scales the picture down.
_WIDTH, _HEIGHT = 400, 260
_LEFT, _RIGHT, _TOP, _BOTTOM = 50, 376, 10, 234
_CROPPED = 120  # From the top of the chart of steps, which is mostly a flat line.
_MOST_TICKS = 6
_MOST_DOTS = 40

Quantity = Literal["time", "rate", "ratio"]
_LABELS: dict[Quantity, Callable[[float], str]] = {
    "time": duration,
    "rate": partial(significant, digits=4),
    "ratio": lambda ratio: f"{significant(ratio)}x",
}


@dataclass
class Curve:
    label: str
    values: dict[int, float]  # By size, ascending.
    wrong: set[int] = field(default_factory=set)
    band: dict[int, float] = field(default_factory=dict)  # The top of a shade above the curve.


@dataclass
class _Axis:
    low: float
    high: float
    start: float
    end: float
    ticks: Sequence[float]
    warp: Callable[[float], float] = math.log

    def __call__(self, value: float) -> float:
        low, high = self.warp(self.low), self.warp(self.high)
        share = (self.warp(value) - low) / (high - low) if high > low else 0.5
        return self.start + min(max(share, 0), 1) * (self.end - self.start)


def chart(curves: Sequence[Curve], quantity: Quantity) -> Markup:
    sizes = sorted({size for curve in curves for size in curve.values})
    values = [value for curve in curves for value in curve.values.values()]
    x = _size_axis(sizes)
    y = _linear_axis(max(values)) if quantity == "rate" else _log_axis(min(values), max(values))
    label = _LABELS[quantity]
    return element(
        "svg",
        *_grid(x, y, format_size, label),
        *(element("g", *_curve(curve, x, y), class_=f"s{at}") for at, curve in enumerate(curves)),
        *_tooltips(curves, sizes, x, label),
        viewBox=f"0 0 {_WIDTH} {_HEIGHT}",
        role="img",
        aria_label=f"{quantity} by message size; the table below has the figures",
    )


def step_chart(times_us: dict[int, float]) -> Markup:
    """The time of each step, by its number."""
    first, last = min(times_us), max(times_us)
    ticks = [tick for tick in _linear_axis(max(last, _MOST_TICKS)).ticks if first <= tick <= last]
    x = _Axis(first, last, _LEFT + 6, _RIGHT, ticks or [first, last], float)
    y = replace(_linear_axis(max(times_us.values())), end=_TOP + _CROPPED)
    return element(
        "svg",
        *_grid(x, y, significant, duration),
        element("g", *_curve(Curve("", times_us), x, y), class_="s0"),
        viewBox=f"0 {_CROPPED} {_WIDTH} {_HEIGHT - _CROPPED}",
        role="img",
        aria_label="the time of each step",
    )


def _size_axis(sizes: list[int]) -> _Axis:
    first, last = math.ceil(math.log2(sizes[0])), math.floor(math.log2(sizes[-1]))
    step = next(step for step in (1, 2, 4, 5, 10, 20, 40) if (last - first) // step < _MOST_TICKS)
    ticks = [1 << power for power in range(first, last + 1) if power % step == 0]
    ends = sorted({sizes[0], sizes[-1]})
    return _Axis(sizes[0], sizes[-1], _LEFT + 6, _RIGHT, ticks if len(ticks) > 1 else ends)


def _log_axis(least: float, most: float) -> _Axis:
    most = max(most, 1.5 * least)
    powers = range(math.floor(math.log10(least)), math.ceil(math.log10(most)) + 1)
    for multiples in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,)):
        marks = [multiple * 10.0**power for power in powers for multiple in multiples]
        low = max((mark for mark in marks if mark <= least), default=least)
        high = min((mark for mark in marks if mark >= most), default=most)
        ticks = [mark for mark in marks if low <= mark <= high]
        if len(ticks) <= _MOST_TICKS + 1:
            break
    return _Axis(low, high, _BOTTOM, _TOP, ticks[:: math.ceil(len(ticks) / (_MOST_TICKS + 2))])


def _linear_axis(most: float) -> _Axis:
    most = max(most, 1e-12) if most else 1
    unit = 10.0 ** math.floor(math.log10(most / _MOST_TICKS))
    step = next(m * unit for m in (1, 2, 5, 10, 20) if m * unit * _MOST_TICKS >= most)
    ticks = [step * at for at in range(math.ceil(most / step) + 1)]
    return _Axis(0, ticks[-1], _BOTTOM, _TOP, ticks, float)


def _grid(
    x: _Axis, y: _Axis, x_label: Callable[[float], str], label: Callable[[float], str]
) -> Iterator[Markup]:
    for tick in y.ticks:
        yield element("line", x1=_LEFT, x2=_RIGHT + 6, y1=y(tick), y2=y(tick))
        yield element("text", label(tick), x=_LEFT - 6, y=y(tick) + 4, text_anchor="end")
    for tick in x.ticks:
        yield element("line", x1=x(tick), x2=x(tick), y1=_BOTTOM, y2=_BOTTOM + 5)
        yield element("text", x_label(tick), x=x(tick), y=_BOTTOM + 19, text_anchor="middle")


def _curve(curve: Curve, x: _Axis, y: _Axis) -> Iterator[Markup]:
    def path(points: Sequence[tuple[int, float]]) -> str:
        return " ".join(f"{x(size):.1f},{y(value):.1f}" for size, value in points)

    if curve.band:
        floor = [(size, curve.values[size]) for size in reversed(curve.band)]
        yield element("polygon", points=path([*curve.band.items(), *floor]))
    yield element("polyline", points=path(list(curve.values.items())))
    for size, value in curve.values.items():
        if size in curve.wrong:
            yield element("path", d=f"M{path([(size, value)])}m-5-5l10 10m0-10l-10 10")
        elif len(curve.values) <= _MOST_DOTS:
            yield element("circle", cx=x(size), cy=y(value), r=2.2)


def _tooltips(
    curves: Sequence[Curve], sizes: list[int], x: _Axis, label: Callable[[float], str]
) -> Iterator[Markup]:
    width = min((_RIGHT - _LEFT) / len(sizes), 30)
    for size in sizes if width >= 2 else ():
        lines = [
            f"{curve.label}: {label(curve.values[size])}{' WRONG' * (size in curve.wrong)}"
            for curve in curves
            if size in curve.values
        ]
        title = element("title", "\n".join([format_size(size), *lines]))
        box = {"x": x(size) - width / 2, "y": _TOP, "width": width, "height": _BOTTOM - _TOP}
        yield element("rect", title, class_="hover", **box)
