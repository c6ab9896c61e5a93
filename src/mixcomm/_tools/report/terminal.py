"""The report as text. Nothing goes through rich's markup, so a log cannot style itself."""

import textwrap
from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from mixcomm._tools.report.model import Report, ReportFinding, ReportLink
from mixcomm._tools.report.series import compare
from mixcomm._tools.report.tables import ComparisonTable, tabulate
from mixcomm._tools.report.text import describe_evidence, describe_network, describe_run, figure

_STYLES = {
    "error": "bold red",
    "warning": "bold yellow",
    "note": "bold",
    "wrong": "bold red",
    "slower": "yellow",
    "faster": "green",
    "": "",
}
_PROSE_WIDTH = 100
_Line = list[tuple[str, str]]  # Pieces, each with its style.


def show(report: Report, console: Console) -> None:
    for line in _lines(report, min(console.width, _PROSE_WIDTH)):
        if console.is_terminal:
            console.print(Text.assemble(*line), soft_wrap=True)
        else:  # Much the quicker way, which counts for a long log.
            text = "".join(piece for piece, _ in line).rstrip() + "\n"
            console.file.write(text.encode(console.encoding, "replace").decode(console.encoding))


def _lines(report: Report, width: int) -> Iterator[_Line]:
    for run in report.runs:
        yield [(run.name, "bold"), (f": {describe_run(run)}", "")]
        if run.network:
            yield from _prose(describe_network(run.network), width)
    for comparison in compare(report.runs):
        table = tabulate(comparison)
        yield []
        yield [(comparison.op, "bold"), (f" ({comparison.shared})" * bool(comparison.shared), "")]
        yield [(table.caption, "dim")]
        yield from _table(table)
    yield from _links(report.links)
    for finding in report.findings:
        yield []
        yield from _finding(finding, width)


def _table(table: ComparisonTable) -> Iterator[_Line]:
    headings = [heading for _, group in table.groups for heading in group]
    widths = [
        2 + max(len(heading), *(len(cells[at].text) for _, cells in table.rows))
        for at, heading in enumerate(headings)
    ]
    first = max(len("size"), *(len(size) for size, _ in table.rows))
    labels, at = " " * first, 0
    for label, group in table.groups:
        widths[at] += 2 + max(len(label) + 2 - sum(widths[at : at + len(group)]), 0)
        labels += label.rjust(sum(widths[at : at + len(group)]))
        at += len(group)
    if labels.strip():
        yield [(labels, "bold")]
    yield [("size".rjust(first) + "".join(map(str.rjust, headings, widths)), "dim")]
    for size, cells in table.rows:
        padded = zip(cells, widths, strict=True)
        yield [(size.rjust(first), ""), *((c.text.rjust(w), _STYLES[c.style]) for c, w in padded)]


def _links(links: list[ReportLink]) -> Iterator[_Line]:
    source = None
    for link in links:
        if link.source != source:
            source = link.source
            yield []
            yield [("links", "bold"), (f" ({source})", "")]
            yield [(f"{'ranks':>12}{'latency µs':>14}{'GB/s':>10}", "dim")]
        pair = f"{link.ranks[0]} - {link.ranks[1]}"
        yield [(f"{pair:>12}{figure(link.latency_us):>14}{figure(link.bandwidth_GBps):>10}", "")]


def _finding(finding: ReportFinding, width: int) -> Iterator[_Line]:
    yield [(finding.kind, _STYLES[finding.severity]), (f" ({finding.source})", "")]
    for text in (finding.summary, finding.advice, describe_evidence(finding)):
        yield from _prose(text, width)


def _prose(text: str, width: int) -> Iterator[_Line]:
    for line in textwrap.wrap(text, max(width - 2, 40), break_on_hyphens=False):
        yield [(f"  {line}", "")]
