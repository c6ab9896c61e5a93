"""The doctor's report, for people and as JSON."""

import json
import re
import textwrap
from collections.abc import Sequence
from dataclasses import asdict, replace
from datetime import datetime, timezone
from operator import attrgetter
from pathlib import Path

from rich.console import Console
from rich.text import Text

from mixcomm._files import replace_file
from mixcomm._tools.doctor import overview
from mixcomm._tools.doctor.facts import Facts, Run
from mixcomm._tools.doctor.findings import diagnose
from mixcomm._tools.doctor.findings.base import Finding
from mixcomm.errors import name_ranks

FORMAT, VERSION = "mixcomm-doctor", 1

_WIDTH = 100
_LIST_ITEM = re.compile(r"(-|\d\.) ")


def report(facts: Facts, console: Console, path: Path | None) -> None:
    findings = diagnose(facts)
    show(facts, findings, console)
    if path:
        write_json(facts, findings, path)


def show(facts: Facts, findings: Sequence[Finding], console: Console) -> None:
    def say(text: str = "", indent: int = 0, style: str = "") -> None:
        for line in text.split("\n"):
            # Names and errors in a trace must not reach the terminal as control codes.
            line = "".join(char if char.isprintable() else " " for char in line)
            margin = " " * indent
            hanging = margin + " " * (len(item[0]) if (item := _LIST_ITEM.match(line)) else 0)
            wrapper = textwrap.TextWrapper(
                _WIDTH, margin, hanging, break_on_hyphens=False, break_long_words=False
            )
            console.print(Text(wrapper.fill(line), style), soft_wrap=True)

    say(f"mixcomm doctor: {facts.source} of {overview.describe_job(facts)}", style="bold")
    if run := facts.run:
        say(overview.describe_pace(run), 2)
        for field, name in overview.SHARE_NAMES.items():
            say(f"{getattr(run.mean, field):4.0%} {name}", 3)
    for line in overview.describe_links(facts):
        say(line, 2)
    for finding in filter(attrgetter("advice"), findings):
        say()
        ranks = f" ({name_ranks(finding.ranks)})" if finding.ranks else ""
        say(overview.heading(finding) + ranks, 0, "bold")
        say(finding.summary, 2)
        say("What to do:" + ("\n" if _LIST_ITEM.match(finding.advice) else " ") + finding.advice, 2)
        say(overview.describe_evidence(finding.evidence), 2, "dim")
    if not any(finding.advice for finding in findings):
        say()
        say(overview.all_clear(facts))
    for title, lines in (
        ("Ruled out", [f"{each.summary} ({each.kind})" for each in findings if not each.advice]),
        ("The costliest calls", overview.describe_calls(facts)),
    ):
        if lines:
            say()
            say(title, style="bold")
            say("\n".join(f"- {line}" for line in lines), 2)
    if facts.notes:
        say()
        say("\n".join(f"note: {note}" for note in facts.notes), 0, "yellow")


def write_json(facts: Facts, findings: Sequence[Finding], path: Path) -> None:
    measured = asdict(replace(facts, series=[], run=None))  # These have numbers for every call.
    del measured["series"], measured["run"]
    links, ranks = measured.pop("links"), measured.pop("size") or len(facts.places)
    made = datetime.now(timezone.utc).isoformat(timespec="seconds")
    document = {
        "format": FORMAT,
        "version": VERSION,
        "findings": list(map(asdict, findings)),
        "meta": {"made": made, "ranks": ranks, "hosts": len(facts.hosts), **measured},
        "links": links,
        "run": _run_fields(facts.run) if facts.run else None,
    }
    replace_file(path, json.dumps(document, indent=1) + "\n")


def _run_fields(run: Run) -> dict[str, object]:
    return {
        "wall_us": run.wall_us,
        "steps": run.steps,
        "step_us": run.step_us,
        "shares": asdict(run.mean),
        "shares_by_rank": {rank: asdict(shares) for rank, shares in run.shares.items()},
    }
