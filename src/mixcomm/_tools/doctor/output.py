"""The doctor's report, for people and as JSON."""

import json
import textwrap
from collections.abc import Sequence
from dataclasses import asdict, replace
from datetime import datetime, timezone
from pathlib import Path

from rich.console import Console
from rich.text import Text

from mixcomm._files import replace_file
from mixcomm._runtime.routing.router import describe_layout
from mixcomm._runtime.routing.table import layout_of
from mixcomm._tools.doctor.facts import Facts
from mixcomm._tools.doctor.findings import diagnose
from mixcomm._tools.doctor.findings.base import Finding, duration, rate
from mixcomm._tools.doctor.findings.calls import warm_up_calls
from mixcomm.errors import name_ranks

FORMAT, VERSION = "mixcomm-doctor", 1

_WIDTH = 100
_MOST_SERIES = 5


def report(facts: Facts, console: Console, path: Path | None) -> None:
    findings = diagnose(facts)
    show(facts, findings, console)
    if path:
        write_json(facts, findings, path)


def show(facts: Facts, findings: Sequence[Finding], console: Console) -> None:
    def say(text: str, indent: int = 0, style: str = "") -> None:
        # Names and errors in a trace must not reach the terminal as control codes.
        text = "".join(char if char.isprintable() else " " for char in text)
        margin = " " * indent
        lines = textwrap.fill(
            text, _WIDTH, initial_indent=margin, subsequent_indent=margin, break_on_hyphens=False
        )
        console.print(Text(lines, style), soft_wrap=True)

    layout = describe_layout(layout_of([place.host for place in facts.places]))
    where = ", ".join(filter(None, [layout, "+".join(facts.backends), facts.device]))
    say(f"mixcomm doctor: {facts.source} of {where}", style="bold")
    for line in _overview(facts):
        say(line, 2)
    for finding in findings:
        say("")
        say(finding.kind + (f" ({name_ranks(finding.ranks)})" if finding.ranks else ""), 0, "bold")
        say(finding.summary, 2)
        say(f"What to do: {finding.advice}", 2)
        evidence = (f"{key}={_brief(value)}" for key, value in finding.evidence.items())
        say(", ".join(evidence), 2, "dim")
    if not findings:
        say("")
        say("Nothing stands out.")
    for index, note in enumerate(facts.notes):
        if index == 0:
            say("")
        say(f"note: {note}", 0, "yellow")


def _overview(facts: Facts) -> list[str]:
    host_of = {place.rank: place.host for place in facts.places}
    lines = []
    for title, hosts in (("between hosts", 2), ("within a host", 1)):
        links = [k for k in facts.links if len({host_of[rank] for rank in k.ranks}) == hosts]
        if links:
            rates = _range([rate(x) for x in sorted(link.bandwidth_GBps for link in links)])
            delays = _range([duration(x) for x in sorted(link.latency_us for link in links)])
            lines.append(f"links {title}: {rates}, latency {delays}")
    if facts.source == "trace":
        costliest = sorted(facts.series, key=lambda each: -(each.wait_us + each.transfer_us).sum())
        for series in costliest[:_MOST_SERIES]:
            start = warm_up_calls(series)
            wait, transfer = series.wait_us[start:].mean(), series.transfer_us[start:].mean()
            line = f"{len(series.wait_us):,} x {series} on {series.backend}: on average "
            line += f"{duration(wait)} of waiting and {duration(transfer)} of transfer"
            if start:
                line += f", after a warm-up of up to {duration(series.transfer_us[:start].max())}"
            lines.append(line)
    return lines


def _range(ordered: Sequence[str]) -> str:
    return " to ".join(dict.fromkeys([ordered[0], ordered[-1]]))


def _brief(value: float | str) -> str:
    if isinstance(value, float):
        return f"{value:.3g}" if value < 1000 else f"{value:.0f}"
    return str(value)


def write_json(facts: Facts, findings: Sequence[Finding], path: Path) -> None:
    measured = asdict(replace(facts, series=[]))  # A series has numbers for every call.
    del measured["series"]
    links = measured.pop("links")
    made = datetime.now(timezone.utc).isoformat(timespec="seconds")
    document = {
        "format": FORMAT,
        "version": VERSION,
        "findings": list(map(asdict, findings)),
        "meta": {"made": made, "ranks": len(facts.places), "hosts": len(facts.hosts), **measured},
        "links": links,
    }
    replace_file(path, json.dumps(document, indent=1) + "\n")
