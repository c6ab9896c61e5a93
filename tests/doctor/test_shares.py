"""Where a run's time went and what to do about it, in traces whose every time is chosen."""

import re
import tracemalloc
from dataclasses import astuple

import numpy as np
import pytest

from mixcomm._tools.cli import main
from mixcomm._tools.doctor.findings import diagnose
from mixcomm._tools.doctor.trace_analysis import examine
from mixcomm._tracing.trace import read_trace
from tests.support.traces import MS, Job, record, write_rank

MIB = 1 << 20


def examined(job, folder, steps=20):
    return examine(read_trace(job.write(folder, steps)))


def only(facts, kind):
    (finding,) = [each for each in diagnose(facts) if each.kind == kind]
    return finding


def of_every_sort(size=2):
    """A step of 100 ms: rank 1 computes for 60, and the others for 40."""
    job = Job(size)
    job.compute(10)
    job.call("all_gather", MIB, 25, is_async=True)
    job.compute(15)
    job.wait()
    job.compute([45 if rank == 1 else 25 for rank in range(size)])
    job.call("all_reduce", 4 * MIB, 20, line=2)
    return job


def test_each_rank_s_shares(tmp_path):
    run = examined(of_every_sort(), tmp_path).run

    assert (run.steps, run.step_us) == (20, 100_000)
    assert astuple(run.shares[0]) == pytest.approx((0.5, 0.3, 0.15, 0.2))
    assert astuple(run.shares[1]) == pytest.approx((0.7, 0.3, 0.15, 0))
    assert run.timeline.slices[0].mean(axis=1) == pytest.approx([0.15, 0.3, 0.2], abs=1e-4)


def test_a_rank_that_leaves_a_call_later_keeps_nobody_waiting(tmp_path):
    job = Job()
    for _ in range(20):
        job.compute(10)
        job.call("all_reduce", MIB, [30, 40])
    run = examined(job, tmp_path, 1).run

    for shares in run.shares.values():
        assert astuple(shares) == pytest.approx((0.2, 0.8, 0, 0))


def test_a_transfer_that_a_late_rank_exposes_counts_as_waiting(tmp_path):
    job = Job()
    job.compute([10, 30])
    job.call("all_reduce", MIB, 70, is_async=True)
    job.compute(30)
    job.wait()
    run = examined(job, tmp_path).run

    assert astuple(run.shares[0]) == pytest.approx((0.4, 0.4, 0.1, 0.2))
    assert astuple(run.shares[1]) == pytest.approx((0.6, 0.4, 0.3, 0))


def test_a_receive_waits_until_its_send_begins(tmp_path):
    def messages(op, peer, begin, end):
        times = ((step * 100 + begin, step * 100 + end) for step in range(20))
        return [record(op, start * MS, stop * MS, peer=peer, bytes=MIB) for start, stop in times]

    write_rank(tmp_path, 0, 2, messages("send", 1, 70, 71), "members 0 0 0 1")
    write_rank(tmp_path, 1, 2, messages("recv", 0, 10, 80), "members 0 0 0 1")
    facts = examine(read_trace(tmp_path))

    assert facts.run.timeline.slices[1].mean(axis=1) == pytest.approx([0, 0.1, 0.6], abs=1e-4)
    assert "straggler" not in [each.kind for each in diagnose(facts)]


@pytest.mark.slow
def test_a_long_trace_gives_the_same_answers_in_no_more_memory(tmp_path, monkeypatch):
    for name, value in (("windows._WINDOW", 0), ("series._MOST_KEPT", 500)):
        monkeypatch.setattr(f"mixcomm._tools.doctor.{name}", value)
    for name, value in (("_SAMPLE", 1000), ("_MOST_KEPT", 100)):
        monkeypatch.setattr(f"mixcomm._tools.doctor.steps.{name}", value)
    peaks = []
    for steps in (12_000, 48_000):
        of_every_sort().write(tmp_path, steps)
        tracemalloc.start()
        facts = examine(read_trace(tmp_path))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        late = only(facts, "straggler")

        assert (facts.run.steps, facts.run.step_us) == (steps, 100_000)
        assert astuple(facts.run.shares[0]) == pytest.approx((0.5, 0.3, 0.15, 0.2))
        assert late.summary.startswith("Rank 1 is late at every step, by 20 ms.")
        assert late.evidence["share_of_run"] == pytest.approx(0.2, abs=0.04)
    assert peaks[1] < 1.1 * peaks[0]


@pytest.mark.parametrize(("every", "when"), [(1, "at every step"), (2, "at 14 of 30 steps")])
def test_a_rank_that_is_late_for_one_call_in_many(tmp_path, every, when):
    job = Job(3)
    for step in range(30):
        job.compute([10, 10, 10 + 5 * (step % every == 0)])
        for _ in range(12):
            job.call("all_reduce", MIB, 0.1, line=7)
    summary = only(examined(job, tmp_path, 1), "straggler").summary

    assert summary.startswith(f"Rank 2 is late {when}, by 5 ms.\n")
    assert "all_reduce of 1 MiB at train.py:7" in summary


def bound_by(op="all_reduce", nbytes=10_000_000, ms=80, hosts=2, link=None, **fields):
    job = Job(2, hosts)
    job.notes += [f"link 0 0 {link}"] if link else []
    job.compute(20)
    job.call(op, nbytes, ms, **fields)
    job.wait()
    return job


def test_the_remedies_for_a_slow_link_come_fastest_first(tmp_path):
    finding = only(examined(bound_by(), tmp_path), "communication-bound")

    assert finding.summary.startswith("The job is bound by its network: 80% of its time")
    assert "carries 1.0 Gbit/s" in finding.summary
    times = re.findall(r"about (\d+) ms instead of 100 ms", " ".join(finding.advice.split()))
    assert times == ["41", "87"]
    assert re.findall(r"\n +(.*)", finding.advice) == [*SNIPPET.split("; "), "async_op=True"]
    assert finding.evidence["predicted_step_us"] == pytest.approx(20e3 + 80e3 / 3.88, rel=0.01)


SNIPPET = (
    "from mixcomm.compress import CompressedAllReduce; "
    'reduce = CompressedAllReduce(comm, "int8", op="sum", seed=0)'
)
DDP = {"wrapper": "ddp", "is_async": True}
LINK = '{"interface": "eth0", "nic_GBps": %s, "streams": %s}'


@pytest.mark.parametrize(
    ("job", "switch", "said"),
    [
        ({}, SNIPPET, "uses 8"),
        (DDP, "MIXCOMM_COMPRESS=int8", "compare the training loss"),
        ({"op": "all_gather", "wrapper": "fsdp2"}, "MIXCOMM_COMPRESS=int8,weights=int8", "500 M"),
        (DDP | {"codec": "int8", "compression": 3.9}, "MIXCOMM_COMPRESS=int4", "as int4"),
        (DDP | {"codec": "int4", "compression": 7.5}, "with model.no_sync():", "not be safe"),
        (DDP | {"nbytes": 200_000_000}, "with model.no_sync():", "cost about what it saves"),
        ({"dtype": "int64"}, "async_op=True", "only to large sums"),
        ({"reduction": "max"}, "async_op=True", "only to large sums"),
        ({"op": "all_to_all"}, None, "twice as fast. A step should take about 60 ms"),
        ({"op": "all_gather", "wrapper": "fsdp2", "hosts": 1}, None, "doubling each rank's batch"),
        ({"hosts": 1}, "async_op=True", "no data leaves the host"),
        (DDP | {"hosts": 1, "codec": "int8"}, "MIXCOMM_COMPRESS=off", "use no network"),
        (DDP | {"link": LINK % (0.125, 1)}, "MIXCOMM_COMPRESS=int8", "NIC is rated 1.0 Gbit/s"),
        (DDP | {"link": LINK % (1.25, 1)}, "MIXCOMM_COMPRESS=int8", "MIXCOMM_TCP_STREAMS=8"),
        (DDP | {"backend": "gloo"}, "MIXCOMM_COMPRESS=int8", "MIXCOMM_BACKEND=native"),
    ],
)
def test_the_advice_fits_the_job(tmp_path, job, switch, said):
    finding = only(examined(bound_by(**job), tmp_path), "communication-bound")

    assert finding.evidence.get("switch") == switch
    assert said in finding.summary + finding.advice
    assert "1bit" not in finding.advice


def test_hidden_communication_binds_nothing(tmp_path, capfd):
    job = Job()
    job.call("all_reduce", MIB, 95, **DDP)
    job.compute(90)
    job.wait()
    assert main(["doctor", str(job.write(tmp_path, 20))]) == 0
    printed = capfd.readouterr().out

    assert printed.splitlines()[1:6] == [
        "  The run took 1.9 s, with 20 steps of 95 ms.",
        "    95% computing",
        "     5% exposed communication",
        "     0% waiting for other ranks",
        "    95% communication hidden behind the computing",
    ]
    assert (
        "The steps are bound by computing. Faster communication could save 5% at most." in printed
    )


def test_waiting_for_a_rank_with_no_file_is_not_called_communication(tmp_path):
    of_every_sort(3).write(tmp_path, 20)
    (tmp_path / "run.rank1.trace").write_bytes(b"")
    facts = examine(read_trace(tmp_path))

    assert not diagnose(facts)
    assert "no sound file of rank 1" in facts.notes[0]
    assert facts.notes[1].endswith("run.rank1.trace is empty")


@pytest.mark.parametrize("seed", range(2))
def test_a_damaged_trace_gives_no_traceback(tmp_path, capfd, seed):
    random = np.random.default_rng(seed)
    path = of_every_sort().write(tmp_path, 6) / f"run.rank{seed % 2}.trace"
    sound = np.frombuffer(path.read_bytes(), np.uint8)
    for _ in range(10):
        damaged = sound.copy()
        places = random.integers(len(sound), size=random.choice([1, 3, 20]))
        damaged[places] = random.choice([0, 1, 3, 27, 127, 255], len(places))
        path.write_bytes(damaged.tobytes())
        for command in (["doctor"], ["report", "--html", str(tmp_path / "run.html")]):
            assert main([*command, str(tmp_path)]) == 0
            assert "\x1b" not in capfd.readouterr().out


@pytest.mark.parametrize(("starved", "advice"), [(0.05, "Find what"), (0.6, "Free the cores")])
def test_a_late_rank_may_be_waiting_for_a_core(tmp_path, starved, advice):
    job = Job()
    job.notes += ["load 0 0 0 0", f"load 0 {10**9} 1 {int(starved * 10**9)}"]
    job.compute([25, 49])
    job.call("all_reduce", MIB, 1)
    *busy, late = diagnose(examined(job, tmp_path))

    assert [each.kind for each in busy] == ["busy-machine"] * (starved > 0.5)
    assert late.advice.startswith(advice)


def test_fsdp2_on_a_gpu_is_only_bounded(tmp_path):
    facts = examined(bound_by("all_gather", wrapper="fsdp2", on_gpu=True), tmp_path)

    assert "are upper bounds" in facts.notes[0]


def test_waiting_for_a_rank_that_is_still_receiving_is_communication(tmp_path):
    def messages(*calls):
        return [
            record(op, (at + begin) * MS, (at + end) * MS, peer=peer, bytes=MIB)
            for at in range(0, 2000, 100)
            for op, peer, begin, end in calls
        ]

    write_rank(tmp_path, 0, 2, messages(("send", 1, 5, 6), ("recv", 1, 6, 100)), "members 0 0 0 1")
    write_rank(tmp_path, 1, 2, messages(("recv", 0, -44, 50), ("send", 0, 55, 56))[2:])
    shares = examine(read_trace(tmp_path)).run.shares

    assert astuple(shares[0]) == pytest.approx((0.05, 0.9, 0, 0.05), abs=0.01)


def test_a_rank_that_alone_saves_three_checkpoints(tmp_path):
    job = Job()
    for _ in range(10):
        job.compute(10)
        job.call("all_reduce", MIB, 1)
    job.compute([500, 0])
    job.call("barrier", 0, 1, line=19)
    finding = only(examined(job, tmp_path, 3), "straggler")

    assert (finding.ranks, "barrier at train.py:19" in finding.summary) == ([0], True)


def test_what_the_shares_cannot_tell_is_said(tmp_path, capfd):
    job = Job()
    job.call("all_reduce", MIB, 100)
    main(["doctor", str(job.write(tmp_path))])
    assert "The run is too short to judge" in capfd.readouterr().out

    for _ in range(9):
        job.compute(99)
        job.call("all_reduce", MIB, 1)
    job.compute([3000, 0])
    job.call("barrier", 0, 0, line=2)
    main(["doctor", str(job.write(tmp_path))])
    assert "The shares leave out 3 s before and after the steps." in capfd.readouterr().out
