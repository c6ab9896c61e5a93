"""A regression is found, and noise is not."""

import json
import random
from pathlib import Path

import pytest

from mixcomm._tools.report.baseline import find_regressions
from tests.report.logs import BENCH_JSON, nccl_log, runs, sample

TIMES = [20 + 2.0**power for power in range(16)]


def regressions(now, before, tolerance=0.1, **given):
    found = find_regressions(runs(now, **given), runs(before, **given), tolerance)
    return [each.summary for each in found if each.kind == "regression"]


def scaled(factor, at=range(16)):
    return [time * (factor if index in at else 1) for index, time in enumerate(TIMES)]


def noisy(generator, sigma, factor=1):
    return nccl_log([factor * time * generator.lognormvariate(0, sigma) for time in TIMES])


BEFORE = nccl_log(TIMES)


@pytest.mark.parametrize(
    ("times", "slower"),
    [
        (scaled(0.5), False),
        (scaled(1.05), False),
        (scaled(1.15), True),
        (scaled(1.15, at=[14, 15]), True),
        (scaled(1.15, at=[7]), False),
        (scaled(1.3, at=[7]), True),
    ],
)
def test_thresholds(times, slower):
    assert bool(regressions(nccl_log(times), BEFORE)) == slower


def test_the_finding_has_the_figures():
    assert regressions(nccl_log(scaled(2, at=[0, 1])), BEFORE)[0] == (
        "Slower at 1 KiB, 2 KiB (all_reduce float32 sum, out of place). At 1 KiB the time back to "
        "back went from 21 µs to 42 µs: +100%, with noise of 10%."
    )


def test_a_spike_that_the_other_placement_lacks_is_noise():
    assert not regressions(nccl_log(scaled(2.2, at=[7]), in_place=TIMES), BEFORE)
    assert regressions(nccl_log(scaled(2.2), in_place=TIMES), BEFORE)


def test_the_bar_rises_with_the_scatter_but_a_doubling_clears_it():
    generator = random.Random(1)
    for _ in range(20):
        before = noisy(generator, 0.08)
        assert not regressions(noisy(generator, 0.08), before)
        assert regressions(noisy(generator, 0.08, factor=2), before)


def test_repeats_and_the_tolerance_widen_the_noise():
    now = nccl_log(scaled(1.35))
    assert regressions(now, BEFORE * 2)
    assert not regressions(now, BEFORE + nccl_log(scaled(1.3)))
    assert not regressions(now, BEFORE, tolerance=0.4)


def ours(*changes):
    document = json.loads(BENCH_JSON.read_text())
    first = document["results"][0]
    document["results"] = [first | change for change in changes]
    return json.dumps(document)


def test_few_and_scattered_samples_widen_the_noise():
    def result(p50, samples):
        return ours({"time_us": {"mean": p50, "p50": p50, "p99": 2 * p50}, "samples": samples})

    assert not regressions(result(130, 10), result(100, 10))
    assert regressions(result(130, 2000), result(100, 2000))


def sweep(factors, tail):
    times = [factor * time for factor, time in zip(factors, TIMES, strict=True)]
    spreads = [{"mean": time, "p50": time, "p99": tail * time} for time in times]
    rows = (
        {"bytes": 16 << at, "time_us": each, "samples": 2000} for at, each in enumerate(spreads)
    )
    return ours(*rows)


def test_a_drifting_machine_is_no_regression_but_a_doubling_on_it_is():
    steady, wandering = [1] * 16, [1.1, 1.2, 1.3, 1.4, 1.4, 1.3, 1.2, 1.1] * 2
    before = sweep(steady, tail=2)
    (note,) = find_regressions(runs(sweep(wandering, tail=2)), runs(before), 0.1)
    assert "The runs are noisy" in note.advice
    assert regressions(sweep([2 * factor for factor in wandering], tail=2), before)
    # Neither sign of drift is enough by itself.
    assert regressions(sweep([1.3] * 16, tail=2), before)
    assert regressions(sweep(wandering, tail=1.05), sweep(steady, tail=1.05))


OPS = ["all_reduce", "all_gather", "all_to_all", "broadcast", "reduce", "gather", "scatter"]


def full_run(seed, *, machine=1, library=lambda _op: 1, **others):
    """Six short calls and five longer ones for each operation, scattered by 10%."""
    generator, rows = random.Random(seed), []
    for op in OPS:
        for at, usual in enumerate([1, 1, 1, 1, 1.5, 2.5, 8, 30, 120, 500, 2000]):
            time = usual * machine ** (1 if usual < 5 else 0.5) * library(op)
            time *= generator.lognormvariate(0, 0.1)
            times = {"mean": time, "p50": time, "p99": 2 * time}
            row = {"op": op, "bytes": 16 * 4**at, "time_us": times, "samples": 2000}
            rows.append(row | {"reference_us": 10 * machine} | others)
    return ours(*rows)


@pytest.mark.parametrize("machine", [0.5, 1, 2])
def test_the_machines_own_speed_is_divided_out(machine):
    def found(library):
        return regressions(full_run(1, machine=machine, library=library), full_run(0))

    assert not found(lambda _op: 1)
    assert found(lambda _op: 1.3)[-1].startswith("Slower at most of the calls under 5")
    (finding,) = found(lambda op: 2 if op == "all_gather" else 1)
    assert "(all_gather " in finding


def test_disturbed_measurements_are_not_judged():
    busy = full_run(1, library=lambda _op: 30, starved_share=0.5)
    warning, note = find_regressions(runs(busy), runs(full_run(0)), 0.1)
    assert (warning.kind, warning.severity) == ("busy-machine", "error")
    assert note.summary == "Nothing could be judged: 0 measurements compared, 77 disturbed."


def test_a_gate_that_can_judge_too_little_does_not_pass(report):
    busy = full_run(1, starved_share=0.5)
    document = json.loads(busy)
    document["results"][0] |= {"starved_share": None, "time_us": {"mean": 50, "p50": 50}}
    Path("new.json").write_text(json.dumps(document))
    Path("old.json").write_text(full_run(0))

    assert "Nothing could be judged" in report("new.json", "--baseline", "old.json", status=1)


def test_a_busy_baseline_does_not_spoil_a_quiet_one():
    busy = full_run(2, library=lambda _op: 30, starved_share=0.5)
    slower = runs(full_run(1, library=lambda _op: 2))
    *found, note = find_regressions(slower, runs(full_run(0)) + runs(busy), 0.1)

    assert {each.kind for each in found} == {"regression"}
    assert "disturbed" not in note.summary


def test_a_slowdown_of_long_calls_within_the_noise_is_told():
    document = json.loads(full_run(1))
    for row in document["results"]:
        factor = 1.25 if row["bytes"] >= 64 << 10 else 1
        row["time_us"] = {name: factor * us for name, us in row["time_us"].items()}
    note = find_regressions(runs(json.dumps(document)), runs(full_run(0)), 0.1)[-1]

    assert "Calls from 64 KiB up took" in note.advice


def test_results_without_a_reference_compare_with_those_that_have_one():
    before = full_run(0, reference_us=None)
    assert not regressions(full_run(1), before)
    assert regressions(full_run(1, library=lambda _op: 2.5), before)


def test_each_library_is_held_against_itself_unless_it_replaces_another():
    slow = {"backend": "gloo", "time_us": {"mean": 900}}
    assert not regressions(ours({}, slow), ours({}, slow))
    assert not regressions(ours({}, slow), ours({}))
    assert regressions(ours(slow), ours({}))


def test_tools_compare_with_each_other_and_a_test_only_with_itself():
    slow = sample("ds_bench.log").replace("5.620 ms", "9.000 ms")
    assert len(regressions(slow, sample("nccl-2025.log"))) == 1
    with pytest.raises(ValueError, match="shares no measurement"):
        regressions("OSU MPI Latency Test\nSize Latency (us)\n1024 99.00", sample("osu.log"))


def test_what_has_no_counterpart_is_counted():
    summary = find_regressions(runs(nccl_log(TIMES[:4], first=512)), runs(BEFORE), 1)[-1].summary
    assert summary.endswith("6 measurements compared, 2 only here, 26 only in the baseline.")
    with pytest.raises(ValueError, match="shares no measurement"):
        regressions(nccl_log(TIMES, ranks=8), BEFORE)
