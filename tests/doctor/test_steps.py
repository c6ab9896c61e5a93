"""Steps are found in the patterns of calls that training loops make."""

import numpy as np
import pytest

from mixcomm._tools.doctor.findings import diagnose
from mixcomm._tools.doctor.trace_analysis import examine
from mixcomm._tracing.trace import read_trace
from tests.support.traces import MS, Job

MIB, STEPS = 1 << 20, 40


def one_call(job, step, work):
    work(10)
    job.call("all_reduce", MIB, 5)


def with_metrics_and_checkpoints(job, step, work):
    one_call(job, step, work)
    if step % 5 == 0:
        job.call("all_reduce", 4, 0.1, line=2)
    if step % 10 == 0:
        work(60)
        job.call("barrier", 0, 0.1, line=3)


def with_metrics_from_unknown_lines(job, step, work):
    work(10)
    job.call("all_reduce", 1024, 1, line=0)
    if step % 5 == 0:
        job.call("all_reduce", 4, 0.1, line=0)


def a_tiny_model_and_large_logs(job, step, work):
    work(10)
    job.call("all_reduce", 288, 0.1)
    if step % 10 == 5:
        job.call("all_gather", MIB, 1, line=2)


def with_a_confusion_matrix(job, step, work):
    one_call(job, step, work)
    if step % 8 == 0:
        job.call("all_reduce", 40_000, 0.1, line=2)


def gathers_and_then_metrics(job, step, work):
    work(10)
    job.call("all_gather", MIB, 5)
    for _ in range(80 * (step == STEPS - 1)):
        job.call("all_reduce", 4, 0.01, line=2)


def a_loop_over_equal_layers(job, step, work):
    work(10)
    for _ in range(6):
        for size in (MIB, 2048):
            work(0.02)
            job.call("all_reduce", size, 1)


def small_calls_and_no_work(job, step, work):
    for _ in range(20):
        job.call("all_reduce", 1024, 0.05)
    job.call("barrier", 0, 0.05, line=2)


def small_calls_after_little_work(job, step, work):
    work(2)
    for _ in range(100):
        work(0.02)
        job.call("all_reduce", 1024, 0.05)


def tensor_and_data_parallel(job, step, work):
    for _ in range(8):
        work(2)
        job.call("all_reduce", MIB, 1)
    job.call("all_reduce", MIB // 2, 1, line=2)


def ddp(job, step, work, buckets=(1, 25, 26, 25, 26, 25, 26, 9)):
    work(8)
    for size in buckets if step else [sum(buckets)]:
        work(4)
        job.call("all_reduce", size * MIB, size / 10, is_async=True)
    job.wait()


def ddp_with_equal_buckets(job, step, work):
    ddp(job, step, work, [25] * 4)


def fsdp(job, step, work):
    for _ in range(5):
        job.call("all_gather", MIB, 1, line=1)
        work(2)
    for _ in range(5):
        job.call("all_gather", MIB, 1, line=2)
        work(4)
        job.call("reduce_scatter", MIB, 1, line=2)
    if step % 13 == 12:  # An evaluation.
        for _ in range(15):
            job.call("all_gather", MIB, 1, line=3)
            work(2)


def sizes_that_vary(job, step, work):
    work(10)
    job.call("all_reduce", MIB + 4096 * (step * step % 37), 5)


def experts(job, step, work):
    for layer in range(8):
        work(1)
        job.call("all_to_all", MIB + step + layer, 1, line=1 + layer // 4, uneven=True)
    job.call("all_reduce", MIB, 1, line=3)


@pytest.mark.parametrize(
    "program",
    [
        one_call,
        with_metrics_and_checkpoints,
        with_metrics_from_unknown_lines,
        a_tiny_model_and_large_logs,
        with_a_confusion_matrix,
        gathers_and_then_metrics,
        a_loop_over_equal_layers,
        small_calls_and_no_work,
        small_calls_after_little_work,
        tensor_and_data_parallel,
        ddp,
        ddp_with_equal_buckets,
        fsdp,
        sizes_that_vary,
        experts,
    ],
)
def test_steps_are_found_after_a_long_start(tmp_path, program):
    job, noise = Job(), np.random.default_rng(0)
    job.compute([3000, 1000])
    job.call("broadcast", 100 * MIB, 500, line=9)
    started = job.now[0]
    for step in range(STEPS):
        program(job, step, lambda ms: job.compute(ms * noise.lognormal(0, 0.15)))
    run = examine(read_trace(job.write(tmp_path))).run

    assert run.steps == STEPS
    assert run.step_us == pytest.approx((job.now[0] - started) / STEPS / 1e3, rel=0.1)
    assert run.wall_us == pytest.approx(job.now[0] / 1e3)
    assert run.mean.waiting == pytest.approx(0)


def test_calls_that_do_not_repeat_have_shares_and_no_steps(tmp_path):
    job = Job()
    job.compute(30)
    job.call("all_reduce", MIB, 10)
    facts = examine(read_trace(job.write(tmp_path)))
    run = facts.run

    assert not diagnose(facts)
    assert (run.steps, run.wall_us, run.mean.exposed) == (None, 40 * MS / 1e3, 0.25)


def test_ranks_that_are_late_in_turn_have_a_step_for_each_turn(tmp_path):
    job = Job()
    for times in ([100, 5], [5, 100]):
        job.compute(times)
        job.call("all_reduce", MIB, 2)

    assert examine(read_trace(job.write(tmp_path, 15))).run.steps == 30
