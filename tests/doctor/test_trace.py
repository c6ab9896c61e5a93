"""Causes planted in real jobs, and found in their traces."""

import sys
import textwrap
from pathlib import Path

import pytest

from tests.doctor.running import read, run_on

EXAMPLE = Path(__file__).parents[2] / "examples" / "uneven_all_to_all.py"
PREAMBLE = "import os, time, numpy as np, mixcomm\ncomm = mixcomm.init()\nx = np.zeros(256, 'f')\n"


def job(source):
    return [sys.executable, "-c", PREAMBLE + textwrap.dedent(source)]


def trace_report(hosts, command, folder):
    run_on(hosts, command, folder, MIXCOMM_TRACE=str(folder / "traces"))
    return read(folder / "traces")


def test_a_rank_delayed_by_20_ms(hosts, tmp_path):
    source = """
        for _ in range(40):
            time.sleep(0.02 * (comm.rank == 1))
            comm.all_reduce(x)
    """
    finding = trace_report(hosts(3), job(source), tmp_path).only("straggler")

    assert finding["ranks"] == [1]
    assert finding["evidence"]["wait_us"] == pytest.approx(20_000, rel=0.5)


def test_a_rank_that_is_late_for_having_waited_is_not_blamed(tmp_path):
    source = """
        first, second = comm.split(comm.rank != 2 or None), comm.split(comm.rank != 0 or None)
        for _ in range(15):
            time.sleep(0.04 * (comm.rank == 0))
            for group in filter(None, (first, second)):
                group.all_reduce(x)
    """
    assert trace_report([None] * 3, job(source), tmp_path).only("straggler")["ranks"] == [0]


def test_a_rank_that_waited_for_a_message_is_not_blamed(tmp_path):
    source = """
        for _ in range(10):
            if comm.rank == 0:
                time.sleep(0.05)
                comm.send(x, 1)
            if comm.rank == 1:
                comm.recv(x, 0)
                time.sleep(0.005)
            comm.all_reduce(x)
    """
    report = trace_report([None] * 3, job(source), tmp_path)

    late = [each for each in report["findings"] if each["kind"] == "straggler"]
    assert all(each["evidence"]["wait_us"] < 40_000 for each in late if each["ranks"] == [1])
    assert "for rank 1 while it was in sends and receives" in report["meta"]["notes"][0]
    assert "look at rank 0" in report["meta"]["notes"][0]


def test_the_example_is_explained(tmp_path):
    report = trace_report([None] * 2, [sys.executable, EXAMPLE, "--steps", "40"], tmp_path)

    finding = report.only("straggler")
    assert (finding["ranks"], finding["evidence"]["pattern"]) == ([0, 1], "in turn")
    assert finding["evidence"]["op"] == "all_to_all"
    assert not {"stuck", "slow-link"} & set(report.kinds)


def test_small_calls_back_to_back(hosts, tmp_path):
    source = """
        for _ in range(10):
            for _ in range(100):
                comm.all_reduce(x)
            comm.barrier()
    """
    finding = trace_report(hosts(2), job(source), tmp_path).only("small-messages")

    assert finding["evidence"]["mean_bytes"] == 1024
    assert 500 < finding["evidence"]["calls"] <= 1000
