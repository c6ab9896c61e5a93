"""A value for each pair of ranks, as SVG."""

import math
from collections.abc import Iterator

from mixcomm._tools.report.page.markup import Markup, element
from mixcomm._tools.units import significant

_SIDE, _MARGIN = 400, 28
_MOST_LABELS = 16
_NARROWEST_FOR_TEXT = 36
# The strongest shade is at least this many times slower than the best, so even links look even.
_LEAST_RANGE = 4


def heat_map(values: dict[tuple[int, int], float], unit: str, *, more_is_better: bool) -> Markup:
    """A pair that was measured one way only is shown both ways."""
    values = {(b, a): value for (a, b), value in values.items()} | values
    ranks = sorted({rank for pair in values for rank in pair})
    cell = (_SIDE - _MARGIN) / len(ranks)
    place = {rank: _MARGIN + at * cell for at, rank in enumerate(ranks)}
    least, most = math.log(min(values.values())), math.log(max(values.values()))

    def cells() -> Iterator[Markup]:
        for (a, b), value in values.items():
            slowness = most - math.log(value) if more_is_better else math.log(value) - least
            shade = slowness / max(most - least, math.log(_LEAST_RANGE))
            text = significant(value)
            yield element(
                "rect",
                element("title", f"rank {a} to rank {b}: {text} {unit}"),
                x=place[b],
                y=place[a],
                width=cell * 0.96,
                height=cell * 0.96,
                rx=min(cell / 10, 4),
                fill_opacity=0.12 + 0.88 * shade,
            )
            if cell >= _NARROWEST_FOR_TEXT:
                x, y = place[b] + cell * 0.48, place[a] + cell * 0.48 + 4
                yield element("text", text, x=x, y=y, class_="dark" if shade > 0.6 else "light")

    def labels() -> Iterator[Markup]:
        for rank in ranks[:: math.ceil(len(ranks) / _MOST_LABELS)]:
            middle = place[rank] + cell * 0.48
            yield element("text", str(rank), x=middle, y=_MARGIN - 9)
            yield element("text", str(rank), x=_MARGIN / 2 - 2, y=middle + 4)

    return element(
        "svg",
        *labels(),
        *cells(),
        viewBox=f"0 0 {_SIDE} {_SIDE}",
        class_="heat",
        role="img",
        aria_label=f"{unit} between each pair of ranks",
    )
