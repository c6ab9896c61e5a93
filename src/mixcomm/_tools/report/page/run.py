"""The run in a trace as one HTML page: where its time went, and the doctor's findings."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TextIO

import numpy as np

from mixcomm._tools.doctor import overview
from mixcomm._tools.doctor.facts import Facts, Run, Shares
from mixcomm._tools.doctor.findings import diagnose
from mixcomm._tools.doctor.findings.base import Finding
from mixcomm._tools.report.page.charts import step_chart
from mixcomm._tools.report.page.document import article, figure, write_document
from mixcomm._tools.report.page.markup import Markup, element
from mixcomm._tools.report.text import plain
from mixcomm._tools.units import duration
from mixcomm._tracing.records import Records
from mixcomm.errors import name_ranks

_MOST_RANKS = 16
_HEIGHT = 20  # Of a lane, which is also how finely it shows a slice's shares.


def write_run_page(name: str, facts: Facts, file: TextIO) -> None:
    write_document(f"mixcomm run {plain(name)}", _body(plain(name), facts), file)


def _body(name: str, facts: Facts) -> Iterator[Markup]:
    job = element("li", element("b", name), f" {overview.describe_job(facts)}")
    title = element("h1", element("b", "mixcomm"), " run")
    yield element("header", title, element("ul", job, class_="runs"))
    if run := facts.run:
        yield _summary(run)
    yield _findings(facts, diagnose(facts))
    if run:
        yield _timeline(run)
    for heading, lines in (
        ("The costliest calls", overview.describe_calls(facts)),
        ("Notes", facts.notes),
    ):
        if lines:
            items = element("ul", *(element("li", line) for line in lines), class_="calls")
            yield element("section", element("h2", heading), items)


def _summary(run: Run) -> Markup:
    shares = (
        element(
            "li",
            element("b", f"{getattr(run.mean, field):.0%}"),
            element("span", name),
            class_=field,
        )
        for field, name in overview.SHARE_NAMES.items()
    )
    lanes = (part for rank in _shown_ranks(run) for part in _share_lane(rank, run.shares[rank]))
    figures = [figure("Shares by rank", _choice(run), element("div", *lanes, class_="lanes"))]
    if run.step_times_us:
        figures.append(figure("Step times", "by step", step_chart(run.step_times_us)))
    return element(
        "section",
        element("p", overview.describe_pace(run), class_="pace"),
        element("ul", *shares, class_="shares"),
        element("div", *figures, class_="charts"),
    )


def _shown_ranks(run: Run) -> list[int]:
    ranks = sorted(run.shares, key=lambda rank: run.shares[rank].computing)
    half = _MOST_RANKS // 2
    return sorted({*ranks[:half], *ranks[-half:]})


def _choice(run: Run) -> str:
    many = f"the {_MOST_RANKS} of {len(run.shares):,} that compute least and most"
    return many * (len(run.shares) > _MOST_RANKS)


def _share_lane(rank: int, shares: Shares) -> Iterator[Markup]:
    widths = {"computing": shares.computing - shares.hidden, "hidden": shares.hidden}
    widths |= {"exposed": shares.exposed, "waiting": shares.waiting}
    bars, left = [], 0.0
    for field, width in widths.items():
        tip = element("title", f"{getattr(shares, field):.1%} {overview.SHARE_NAMES[field]}")
        box = {"x": 100 * left, "width": 100 * max(width, 0), "height": _HEIGHT}
        bars.append(element("rect", tip, class_=field, **box))
        left += width
    yield from _lane(rank, bars, 100, f"{shares.computing:.0%} computing")


def _lane(rank: int, shapes: Sequence[Markup], width: int, remark: str = "") -> Iterator[Markup]:
    yield element("span", f"rank {rank}")
    yield element("svg", *shapes, viewBox=f"0 0 {width} {_HEIGHT}", preserveAspectRatio="none")
    yield element("span", remark)


def _findings(facts: Facts, findings: list[Finding]) -> Markup:
    articles = [
        article(
            overview.heading(each),
            name_ranks(each.ranks) if each.ranks else "",
            "error" if each.kind == "stuck" else "warning" if each.advice else "note",
            each.summary,
            each.advice,
            overview.describe_evidence(each.evidence) if each.advice else "",
        )
        for each in sorted(findings, key=lambda each: not each.advice)
    ]
    if not any(each.advice for each in findings):
        articles.insert(0, element("p", overview.all_clear(facts)))
    return element("section", element("h2", "Findings"), *articles, class_="findings run")


def _timeline(run: Run) -> Markup:
    timeline = run.timeline
    ticks = np.array(timeline.ticks_us) / max(timeline.ticks_us[-1], 1e-3)
    parts: list[Markup] = []
    for rank in _shown_ranks(run):
        width = timeline.slices[rank].shape[1]
        lines = [element("line", x1=x, x2=x, y2=_HEIGHT) for x in ticks[1:-1] * width]
        parts += _lane(rank, [*_areas(timeline.slices[rank]), *lines], width)
    labels = (
        element(
            "span",
            f"step {number:,}: " * bool(run.steps) + duration(end - start),
            style=f"flex: {end - start:.0f} 1 0",
        )
        for number, (start, end) in enumerate(pairwise(timeline.ticks_us), timeline.first_step)
    )
    legend = (
        element("li", element("i", class_=field), name)
        for field, name in overview.SHARE_NAMES.items()
    )
    parts += [element("span"), element("div", *labels, class_="ticks")]
    return element(
        "section",
        element("h2", "Timeline", element("small", _choice(run))),
        element("ul", *legend, class_="legend"),
        element("div", *parts, class_="lanes timeline"),
    )


def _areas(slices: Records) -> Iterator[Markup]:
    """Stacked, so that calls that are shorter than a slice still show with their share of it."""
    width = slices.shape[1]
    yield element("rect", width=width, height=_HEIGHT, class_="computing")
    for row, field in enumerate(("hidden", "exposed", "waiting")):
        tops = np.rint(_HEIGHT * (1 - slices[row:].sum(axis=0))).astype(int)
        outline = np.r_[_HEIGHT, tops, _HEIGHT]
        corners = (
            f"{x},{outline[x]} {x},{outline[x + 1]}" for x in np.flatnonzero(np.diff(outline))
        )
        yield element("polygon", points=" ".join(corners), class_=field)
