"""Runs programs with the trace on, and reads back what they recorded."""

import linecache
from typing import NamedTuple

import mixcomm
from mixcomm._tracing.records import IS_WAIT, join
from mixcomm._tracing.trace import read_trace


class Event(NamedTuple):
    op: str
    """Or "wait"."""
    is_async: bool
    source: str
    """The text of the user's line."""
    wrapper: str
    codec: str
    record: object


def traced(_world, folder, program, settings=None):
    with mixcomm.init(trace=folder, **settings or {}) as comm:
        return program(comm)


def source_at(place):
    file, _, line = place.rpartition(":")
    return linecache.getline(file, int(line or 0)).strip()


def events(folder, rank=0):
    trace = read_trace(folder)
    own, names = trace.ranks[rank], trace.names
    return [
        Event(
            "wait" if record["kind"] == IS_WAIT else names["op"][record["op"]],
            bool(record["is_async"]),
            source_at(own.site(record)),
            own.sites[record["site"]].wrapper if record["site"] else "",
            names["codec"][record["codec"]],
            record,
        )
        for record in join(list(own.chunks(waits=True)))
    ]


def is_within(inner, outer):
    inner, outer = inner.record, outer.record
    return outer["entered"] <= inner["entered"] and inner["ended"] <= outer["ended"]
