"""Telling other work on the ranks' cores from the job's own."""

import os
import time

import pytest

from mixcomm._tools.bench.cores import Place, starved_by_others
from mixcomm._tools.bench.load import LoadMeter
from tests.bench.running import bench
from tests.support.load import busy_cores


@pytest.mark.parametrize(
    ("ranks", "share", "others", "busy"),
    [
        (2, 0.5, {"other_load": 1.0}, True),
        (2, 0.5, {}, True),  # As from a trace.
        (2, None, {}, False),
        (2, 0.1, {"other_load": 1.0}, False),
        (2, 0.5, {"other_load": 0.1}, False),  # A library's own threads.
        (4, 0.5, {"other_load": 1.0}, False),
        (4, 0.75, {"other_load": 1.0}, True),
        (2, 0.5, {"cpu_quota": 1.0}, False),
        (2, 0.5, {"threads": 2}, False),
    ],
)
def test_ranks_that_only_take_turns_are_not_starved_by_others(ranks, share, others, busy):
    places = [
        Place(rank, 0, "node", "machine", [0, 1], starved_share=share, **others)
        for rank in range(ranks)
    ]
    assert starved_by_others(places) == places * busy


def test_the_meter_sees_other_processes():
    with busy_cores():
        meter = LoadMeter(0, 0, lambda value: [value])
        start = meter.read()
        while time.monotonic() < start.wall + 0.4:
            pass
        (place,) = meter.starved_since(start)
        assert place.cores == sorted(os.sched_getaffinity(0))
    assert place.starved_share > 0.3
    assert place.other_load > 0.5


@pytest.mark.slow
def test_bench_says_and_records_that_it_was_disturbed(tmp_path):
    with busy_cores():
        done = bench(tmp_path, "--all-reduce", "-b", "16M", "-e", "16M", "-n", 20)

    (note,) = done.document["meta"]["notes"]
    assert note.startswith("busy machine: other work disturbed")
    assert note in done.stdout
    assert done.document["meta"]["busy_machine"]
    assert done.results[0]["starved_share"] > 0.2
    assert done.results[0]["reference_us"] > 0
