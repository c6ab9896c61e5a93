"""Text for people, and `plain`, through which all text from a file must pass."""

import math
from collections.abc import Sequence

from mixcomm._tools import units
from mixcomm._tools.report.model import BenchmarkRun, Network, ReportFinding
from mixcomm._tools.units import significant

_LEAST_SHOWN = 0.0001


def plain(text: str, limit: int = 200) -> str:
    """`text` on one line, without the control characters that a terminal would obey."""
    text = " ".join(text[: limit + 1].split()) if len(text) <= limit else text[: limit - 1] + "…"
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else "\ufffd" for letter in text)


def figure(value: float | None) -> str:
    if value is None:
        return "-"
    if 0 < value < _LEAST_SHOWN:
        return f"<{_LEAST_SHOWN}"
    if 0 < value < 0.1:  # Two significant digits.
        return f"{value:.{1 - math.floor(math.log10(value))}f}"
    return f"{value:.{2 if value < 100 else 1 if value < 1000 else 0}f}"


def duration(time_us: float) -> str:
    return units.duration(time_us, digits=4)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def some(items: Sequence[object], most: int = 6) -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more


def describe_run(run: BenchmarkRun) -> str:
    """Such as "nccl-tests, 16 ranks on 2 hosts, A100, 56 results"."""
    ranks = sorted({row.ranks for row in run.rows if row.ranks})
    place = f"{some(ranks)} rank{'s' * (ranks != [1])}" if ranks else "ranks not stated"
    if run.hosts:
        place += f" on {count(len(run.hosts), 'host')}"
    tool = f"{run.tool} {run.test}" if run.test else run.tool
    return ", ".join(filter(None, (tool, place, run.hardware, count(len(run.rows), "result"))))


def describe_network(network: Network) -> str:
    facts = {
        "network": some(network.networks),
        "plugin": network.plugin,
        "provider": network.provider,
        "interfaces": some(network.interfaces),
        "via": some(network.transports),
        "did not start:": some(network.failed),
    }
    known = "; ".join(f"{name} {value}" for name, value in facts.items() if value)
    return ": ".join(filter(None, (f"NCCL {network.version or ''}".strip(), known)))


def describe_evidence(finding: ReportFinding) -> str:
    facts = {"ranks": some(finding.ranks, 16) or None} | finding.evidence
    return "; ".join(
        f"{name.replace('_', ' ')} {significant(value) if isinstance(value, float) else value}"
        for name, value in facts.items()
        if value is not None
    )
