"""The report on benchmark logs as one HTML page."""

from collections import defaultdict
from collections.abc import Iterator
from typing import TextIO

from mixcomm._tools.report.model import BenchmarkRun, Report, ReportFinding, ReportLink, Row
from mixcomm._tools.report.page.charts import Curve, chart
from mixcomm._tools.report.page.document import article, figure, write_document
from mixcomm._tools.report.page.heat_map import heat_map
from mixcomm._tools.report.page.markup import Markup, element
from mixcomm._tools.report.series import STATISTICS, Comparison, SizeSeries, compare
from mixcomm._tools.report.tables import ComparisonTable, tabulate
from mixcomm._tools.report.text import (
    count,
    describe_evidence,
    describe_network,
    describe_run,
    some,
)

_OPEN_FINDINGS = 6  # More are folded away, so that the curves stay in sight.


def write_page(report: Report, file: TextIO) -> None:
    sources = [run.file for run in report.runs] + [each.source for each in report.findings]
    write_document(f"mixcomm report: {some(sources[:1])}", _body(report), file)


def _body(report: Report) -> Iterator[Markup]:
    comparisons = list(compare(report.runs))
    anchors: dict[str, str] = {}
    for at, comparison in enumerate(comparisons):
        anchors.setdefault(comparison.op, f"op{at}")
    if report.links:
        anchors["links"] = "links"
    contents = [element("a", name, href=f"#{anchor}") for name, anchor in anchors.items()]
    yield element(
        "header",
        element("h1", element("b", "mixcomm"), " report"),
        element("nav", *(contents if len(contents) > 1 else ())),
        element("ul", *map(_run, report.runs), class_="runs"),
    )
    yield _findings(report.findings)
    for at, comparison in enumerate(comparisons):
        yield _comparison(comparison, f"op{at}")
    by_source: dict[str, list[ReportLink]] = defaultdict(list)
    for link in report.links:
        by_source[link.source].append(link)
    if by_source:
        yield element("div", *(_links(*each) for each in by_source.items()), id="links")


def _run(run: BenchmarkRun) -> Markup:
    network = [element("div", describe_network(run.network))] if run.network else []
    return element("li", element("b", run.name), f" {describe_run(run)}", *network)


def _findings(findings: list[ReportFinding]) -> Markup:
    if not findings:
        headline = "No findings: no wrong results, cliffs or separate jobs show in these runs."
        return element("p", headline, class_="all-clear")
    articles = list(map(_finding, findings))
    if more := articles[_OPEN_FINDINGS:]:
        summary = element("summary", count(len(more), "more finding"))
        articles[_OPEN_FINDINGS:] = [element("details", summary, *more)]
    return element("section", element("h2", "Findings"), *articles, class_="findings")


def _finding(finding: ReportFinding) -> Markup:
    texts = finding.summary, finding.advice, describe_evidence(finding)
    return article(finding.kind, finding.source, finding.severity, *texts)


def _comparison(comparison: Comparison, anchor: str) -> Markup:
    legend = [
        element("li", element("i", class_=f"s{at}"), label)
        for at, (label, _) in enumerate(comparison.columns)
    ]
    charts = list(_charts(comparison)) if len(comparison.sizes) > 1 else []
    return element(
        "section",
        element("h2", comparison.op, element("small", comparison.shared)),
        element("ul", *(legend if charts and len(legend) > 1 else ()), class_="legend"),
        element("div", *charts, class_="charts"),
        element(
            "details",
            element("summary", "Table"),
            _table(tabulate(comparison)),
            **({} if charts else {"open": ""}),
        ),
        id=anchor,
    )


def _charts(comparison: Comparison) -> Iterator[Markup]:
    statistic = comparison.statistic
    times, rates, spreads = [], [], []
    for label, series in comparison.columns:
        points = {size: row for size, row in series.points.items() if size}
        wrong = {size for size, row in points.items() if row.wrong}
        time = {size: row.time_us[statistic] for size, row in points.items()}
        rate = {size: comparison.bandwidth(row) for size, row in points.items()}
        spread = _spread(series)
        band = {size: max(_usual(points[size]) * spread[size], time[size]) for size in spread}
        times.append(Curve(label, time, wrong, band))
        rates.append(Curve(label, {s: r for s, r in rate.items() if r is not None}, wrong))
        spreads.append(Curve(label, spread))
    name = "Bus" if comparison.bandwidth_name == "busbw" else "Algorithm"
    shaded = "; the shade is the spread" * any(curve.band for curve in times)
    yield figure("Latency", STATISTICS[statistic] + shaded, chart(times, "time"))
    if any(curve.values for curve in rates):
        yield figure(f"{name} bandwidth", "GB/s", chart(rates, "rate"))
    if any(curve.values for curve in spreads):
        percentiles = all(
            "p99" in series.points[size].time_us
            for (_, series), curve in zip(comparison.columns, spreads, strict=True)
            for size in curve.values
        )
        meaning = "p99" if percentiles else "p99, slowest rank or slowest repeat,"
        yield figure("Spread", f"{meaning} over the usual time", chart(spreads, "ratio"))


def _spread(series: SizeSeries) -> dict[int, float]:
    """How many times slower than usual a slow call is, by the best measure that the tool has."""
    spread = {}
    for size, row in series.points.items():
        times, repeats = row.time_us, series.repeats[size]
        slowest = max(each.time_us.get("mean", 0) for each in repeats) if len(repeats) > 1 else None
        if size and (slow := times.get("p99") or times.get("slowest_rank") or slowest):
            spread[size] = max(slow / _usual(row), 1)
    return spread


def _usual(row: Row) -> float:
    return row.time_us.get("p50", row.time_us["mean"])


def _table(table: ComparisonTable) -> Markup:
    labels = [element("th", label, colspan=len(group)) for label, group in table.groups if label]
    headings = [element("th", heading) for _, group in table.groups for heading in group]
    rows = [
        element("tr", element("th", size), *(element("td", c.text, class_=c.style) for c in cells))
        for size, cells in table.rows
    ]
    head = element(
        "thead",
        *([element("tr", element("th"), *labels, class_="labels")] if labels else ()),
        element("tr", element("th", "size"), *headings),
    )
    return element(
        "div",
        element("p", table.caption),
        element("div", element("table", head, element("tbody", *rows)), class_="scroll"),
    )


def _links(source: str, links: list[ReportLink]) -> Markup:
    latencies = {link.ranks: link.latency_us for link in links if link.latency_us}
    rates = {link.ranks: link.bandwidth_GBps for link in links if link.bandwidth_GBps}
    maps = [
        figure(title, f"{unit}; redder is slower", heat_map(values, unit, more_is_better=more))
        for title, unit, values, more in (
            ("Latency", "µs", latencies, False),
            ("Bandwidth", "GB/s", rates, True),
        )
        if values
    ]
    return element(
        "section",
        element("h2", "Links between ranks", element("small", source)),
        element("div", *maps, class_="charts maps"),
    )
