"""Causes planted in real jobs, and found in their traces."""

import json
import sys
import textwrap
from pathlib import Path
from unittest import mock

import pytest

from mixcomm._tools.doctor.recordings import examine_path
from mixcomm._tools.doctor.trace_analysis import examine
from mixcomm._tracing.trace import read_trace
from tests.doctor.running import read, run_on, started_on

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
        for _ in range(8):
            for _ in range(4 if first else 0):
                time.sleep(0.03 if comm.rank == 0 else 0.005)
                first.all_reduce(x)
            if second:
                time.sleep(0.08 * (comm.rank == 2))
                second.all_reduce(x)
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


def test_planted_shares_on_a_slow_link(hosts, tmp_path):
    source = f"""
        import json
        big, computing = np.zeros(125_000, "f"), []

        def compute(seconds):
            started = time.perf_counter()
            time.sleep(seconds)
            computing.append(time.perf_counter() - started)

        for step in range(9):
            compute(0.02 + 0.04 * comm.rank)
            comm.barrier()  # the line
            work = comm.all_reduce(big, async_op=True)
            compute(0.02)
            work.wait()
            comm.all_reduce(big)
            if step == 0:
                computing, started = [], time.perf_counter()
        took = time.perf_counter() - started
        json.dump([took, computing], open(f"{tmp_path}/{{comm.rank}}.json", "w"))
    """
    command = job(source)
    report = trace_report(hosts(2, rate="50mbit"), command, tmp_path)

    run, own = report["run"], [json.loads((tmp_path / f"{r}.json").read_text()) for r in (0, 1)]
    took, early, late = own[0][0], own[0][1], own[1][1]
    first, second = run["shares_by_rank"].values()
    assert (run["steps"], run["step_us"]) == (9, pytest.approx(took / 8 * 1e6, rel=0.1))
    assert first["computing"] == pytest.approx(sum(early) / took, abs=0.05)
    assert first["waiting"] == pytest.approx((sum(late) - sum(early)) / took, abs=0.05)
    assert second["computing"] == pytest.approx(sum(late) / took, abs=0.05)
    assert second["hidden"] == pytest.approx(sum(late[1::2]) / took, abs=0.05)
    # After a pause, the link's shaper lets a burst through at once.
    assert report.only("communication-bound")["evidence"]["link_GBps"] < 4 * 0.00625
    line = command[-1].partition("# the line")[0].count("\n") + 1
    assert f"at <string>:{line}." in report.only("straggler")["summary"]


@pytest.mark.slow
@pytest.mark.parametrize("wrap", ["DistributedDataParallel(model)", "sharded(model)"])
def test_a_torch_model_on_a_slow_link_gets_the_switch(hosts, tmp_path, wrap):
    source = f"""
        import os, torch, mixcomm.torch
        from torch.distributed.fsdp import fully_shard
        from torch.nn.parallel import DistributedDataParallel

        def sharded(model):
            for module in (*model, model):
                fully_shard(module)
            return model

        torch.distributed.init_process_group(
            "mixcomm", f"file://{tmp_path}/store", rank=int(os.environ["RANK"]), world_size=2
        )
        model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
        model = {wrap}
        for _ in range(8):
            model(torch.ones(4, 256)).sum().backward()
    """
    command, traces = [sys.executable, "-c", textwrap.dedent(source)], tmp_path / "traces"
    run_on(
        hosts(2, rate="50mbit"),
        command,
        tmp_path,
        torch=True,
        OMP_NUM_THREADS="1",
        MIXCOMM_TRACE=str(traces),
    )
    report = read(traces)

    assert report["run"]["steps"] == 8
    assert report["run"]["shares"]["exposed"] > 0.5
    switch = report.only("communication-bound")["evidence"]["switch"]
    assert switch == "MIXCOMM_COMPRESS=int8" + ",weights=int8" * ("sharded" in wrap)


def test_a_job_that_is_running_is_not_stuck(tmp_path):
    source = f"""
        comm.barrier()
        print(flush=True)
        while comm.rank and not os.path.exists("{tmp_path}/go"):
            time.sleep(0.01)
        comm.all_reduce(x)
        comm.barrier()
    """
    traces = tmp_path / "traces"
    with started_on([None] * 2, job(source), tmp_path, MIXCOMM_TRACE=str(traces)) as ranks:
        assert all(rank.stdout.readline() for rank in ranks)
        while not examine(read_trace(traces)).stalls:
            pass

        def go_on(_seconds):
            (tmp_path / "go").touch()
            assert [rank.wait() for rank in ranks] == [0, 0]

        with mock.patch("time.sleep", go_on):
            facts = examine_path(traces)

    assert (facts.stalls, facts.notes) == ([], ["the job is running, and this is its trace so far"])
