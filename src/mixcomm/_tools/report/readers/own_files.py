"""Reads the JSON of `mixcomm bench` and `mixcomm report`, and `mixcomm doctor`'s JSON."""

import json
import math
from collections.abc import Iterator

from mixcomm._tools.bench import results
from mixcomm._tools.report.model import (
    TIMES,
    BenchmarkRun,
    Evidence,
    Network,
    Report,
    ReportFinding,
    ReportLink,
    Row,
)
from mixcomm._tools.report.readers.fields import Fields, known_times
from mixcomm._tools.report.text import plain

_DOCTOR = "mixcomm-doctor"
_VERSIONS = {results.FORMAT: results.VERSION, _DOCTOR: 1}
_SENTENCES = 2000
# The doctor's other kinds of finding are warnings.
_ERRORS = {"stuck"}
_NOTES = {"link-saturated", "no-tcp", "compression-pays", "compression-loses"}


def read_json(document: Fields, name: str) -> Report:
    kind, version = document.text("format"), document.integer("version", least=1)
    if kind not in _VERSIONS:
        raise document.refuse("format", " or ".join(_VERSIONS))
    if version is None:
        raise document.refuse("version", "a whole number")
    if version > _VERSIONS[kind]:
        raise ValueError(
            f"this is version {version} of {kind}, and this mixcomm reads up to version "
            f"{_VERSIONS[kind]}; use a newer mixcomm"
        )
    runs = [] if kind == _DOCTOR else _runs(document)
    report = Report(runs, links=[_link(e, name) for e in document.children("links")])
    # Findings about runs are made anew from the runs.
    report.findings = [
        _finding(each, name)
        for each in document.children("findings")
        if kind == _DOCTOR or each.flag("by_doctor")
    ]
    if kind == _DOCTOR and "findings" not in document:
        raise document.refuse("findings", "a list")
    if kind == _DOCTOR and not report.findings:
        report.findings = [ReportFinding("healthy", "note", name, "No findings.", by_doctor=True)]
    if not (report.runs or report.findings):
        raise ValueError('no results; expected measurements under "results"')
    return report


def _runs(document: Fields) -> list[BenchmarkRun]:
    meta = document.child("meta")
    runs = [_run(each) for each in meta.children("runs")] or [_bench_run(meta)]
    for result in document.children("results"):
        index = result.integer("run") or 0
        if index >= len(runs):
            raise result.refuse("run", f"below {len(runs)}")
        runs[index].rows.append(read_row(result))
    return [run for run in runs if run.rows]


def _bench_run(meta: Fields) -> BenchmarkRun:
    places = list(meta.children("places"))
    names = [place.text("host") for place in places]
    indices = [place.integer("host_index") for place in places]
    hosts = dict(zip(names if None in indices else indices, names, strict=True))
    return BenchmarkRun(
        "mixcomm bench",
        hosts=list(filter(None, hosts.values())),
        hardware=places[0].text("device_name") if places else None,
        complete=meta.flag("complete"),
        notes=meta.texts("notes", _SENTENCES),
    )


def _run(fields: Fields) -> BenchmarkRun:
    network = fields.child("network")
    return BenchmarkRun(
        fields.text("tool") or "mixcomm bench",
        name=fields.text("name") or "",
        file=fields.text("file") or "",
        test=fields.text("test"),
        hosts=fields.texts("hosts"),
        hardware=fields.text("hardware"),
        network=_network(network) if network.values else None,
        jobs=fields.integer("jobs") or 1,
        complete=fields.flag("complete"),
        failed_checks=fields.integer("failed_checks"),
        unread_lines=fields.integers("unread_lines"),
        notes=fields.texts("notes", _SENTENCES),
    )


def _network(fields: Fields) -> Network:
    return Network(
        version=fields.text("version"),
        networks=fields.texts("networks"),
        plugin=fields.text("plugin"),
        provider=fields.text("provider"),
        interfaces=fields.texts("interfaces"),
        transports=fields.texts("transports"),
        failed=fields.texts("failed"),
    )


def read_row(fields: Fields) -> Row:
    if "bytes" not in fields and "listed_bytes" not in fields:
        raise fields.refuse("bytes", "a number")
    times = fields.child("time_us")
    return Row(
        op=fields.text("op"),
        dist=fields.text("dist"),
        backend=fields.text("backend"),
        dtype=fields.text("dtype"),
        ranks=fields.integer("ranks", least=1),
        bytes=fields.integer("bytes"),
        in_place=fields.flag("in_place"),
        reduction=fields.text("reduction"),
        root=fields.integer("root"),
        async_op=fields.flag("async_op"),
        device=fields.text("device"),
        time_us=known_times(**{name: times.number(name) for name in TIMES}),
        algbw_GBps=fields.number("algbw_GBps"),
        busbw_GBps=fields.number("busbw_GBps"),
        wrong=fields.integer("wrong"),
        samples=fields.integer("samples"),
        back_to_back_calls=fields.integer("back_to_back_calls"),
        tcp_streams=fields.integer("tcp_streams"),
        codec=fields.text("codec"),
        shared_tensors=bool(fields.flag("shared_tensors")),
        reference_us=fields.number("reference_us"),
        starved_share=fields.number("starved_share"),
        listed_bytes=fields.integer("listed_bytes"),
    )


def _finding(fields: Fields, name: str) -> ReportFinding:
    if not (kind := fields.text("kind")):
        raise fields.refuse("kind", "text")
    return ReportFinding(
        kind,
        "error" if kind in _ERRORS else "note" if kind in {*_NOTES, "healthy"} else "warning",
        fields.text("source") or name,
        fields.text("summary", _SENTENCES) or "",
        fields.text("advice", _SENTENCES) or "",
        dict(_evidence(fields.child("evidence"))),
        fields.integers("ranks"),
        by_doctor=True,
    )


def _evidence(fields: Fields) -> Iterator[tuple[str, float | str | None]]:
    named: Evidence = fields.values
    for key, value in named.items():
        if value is None or type(value) is int or (type(value) is float and math.isfinite(value)):
            yield plain(key), value
        else:
            yield plain(key), plain(value if isinstance(value, str) else json.dumps(value))


def _link(fields: Fields, name: str) -> ReportLink:
    ranks = fields.integers("ranks")
    if len(ranks) != 2:
        raise fields.refuse("ranks", "a pair of ranks")
    return ReportLink(
        fields.text("source") or name,
        (ranks[0], ranks[1]),
        fields.number("latency_us"),
        fields.number("bandwidth_GBps"),
    )
