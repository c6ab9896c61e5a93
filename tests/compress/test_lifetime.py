"""Calls in flight, failures and endings."""

import gc
import os
import time
from unittest import mock

import numpy as np
import pytest
import torch

import mixcomm
from mixcomm.backends.base import Operation
from mixcomm.compress import CompressedAllReduce
from mixcomm.compress._coder import KernelCoder
from mixcomm.compress._executor import Executor
from tests.compress.test_results import errors_of, noise, short_segments
from tests.support.scripts import run_script


def resources():
    return [len(os.listdir(f"/proc/self/{what}")) for what in ("fd", "task")]


def many_instances(comm):
    with comm.split(0) as group:
        CompressedAllReduce(group, "1bit")(noise(9, 0), async_op=True).wait()
        before = resources()
        for count in range(300):
            CompressedAllReduce(group, "1bit")(noise(count, 0), async_op=True).wait()
        assert all(now <= then for now, then in zip(resources(), before, strict=True))
    # Nor does a communicator that is dropped.
    before = resources()
    CompressedAllReduce(comm.split(0), "1bit")(noise(9, 0), async_op=True).wait()
    gc.collect()
    assert resources() == before


def test_instances_cost_nothing_that_lasts(own_ranks):
    own_ranks(2).run(many_instances)


def beside_ordinary_calls(comm):
    xs, plain = [np.ones(4000 + i, np.float32) for i in range(6)], np.ones(5)
    all_reduces = [CompressedAllReduce(comm, "int8") for _ in xs]
    with short_segments():
        if comm.rank == 0:  # The two orders are apart, so the ranks need not interleave them alike.
            comm.all_reduce(plain)
        works = [call(x, async_op=True) for call, x in zip(all_reduces[1:], xs[1:], strict=True)]
        if comm.rank != 0:
            with pytest.raises(TimeoutError):
                works[0].wait(timeout=0.01)
            comm.all_reduce(plain)
        works.append(comm.barrier(async_op=True))
        all_reduces[0](xs[0])
        for work in works[:: 1 if comm.rank % 2 else -1]:
            work.wait()
    assert all((x == comm.size).all() for x in (*xs, plain))


@pytest.mark.parametrize("hosts", [(3,), (2, 3)])
def test_calls_in_flight_beside_ordinary_collectives(layout, hosts):
    layout(*hosts).run(beside_ordinary_calls)


def close_at_once(comm):
    with comm.split(0) as group:
        all_reduce = CompressedAllReduce(group, "fp16")
        work = all_reduce(x := np.ones(1 << 20, np.float32), async_op=True)
    assert work.is_completed()
    assert (x == comm.size).all()
    with pytest.raises(mixcomm.CommError, match="closed"):
        all_reduce(x)


def test_closing_finishes_the_calls_in_flight(layout):
    layout(2).run(close_at_once)


class SlowLaunch(Operation):
    """Stands for kernels on a GPU stream, which run on after the call has returned."""

    def __init__(self, seconds):
        self.end, self.cancelled = time.monotonic() + seconds, False

    def wait(self, timeout):
        time.sleep(timeout)
        return time.monotonic() >= self.end

    def cancel(self):
        self.cancelled = True


def close_beside_a_launch(comm):
    with comm.split(0) as group:
        request = Executor.of(group).watch(launch := SlowLaunch(0.3))
    assert launch.wait(0)
    assert not launch.cancelled
    assert request.test()


def test_closing_waits_for_what_runs_on_a_stream(layout):
    layout(2).run(close_beside_a_launch)


def abort_while_waiting(comm):
    with comm.split(0) as group:
        all_reduce = CompressedAllReduce(group, "1bit")
        work = all_reduce(noise(9, 0), async_op=True) if comm.rank else None
        comm.barrier()
        if work is None:
            group.abort()
        else:
            with pytest.raises(mixcomm.CommError, match="rank 0 aborted"):
                work.wait()


def test_abort_reaches_the_calls_in_flight(layout):
    layout(2).run(abort_while_waiting)


def give_up_elsewhere(comm):
    """Rank 0 waits in the executor for rank 1, which goes down for what rank 2 did."""
    with comm.split(comm.rank == 2) as pair, comm.split(comm.rank == 0) as other:
        all_reduce = CompressedAllReduce(pair, "1bit")
        work = all_reduce(noise(9, 0), async_op=True) if comm.rank == 0 else None
        comm.barrier()
        if comm.rank == 2:
            other.abort()
            return
        with pytest.raises(mixcomm.CommError, match="rank 2 aborted") as caught, pair:
            work.wait() if work else other.barrier()
        assert caught.value.ranks == [2]


def test_a_rank_that_gives_up_passes_the_cause_to_the_calls_in_flight(layout):
    layout(3).run(give_up_elsewhere)


def disagree(comm, codec, count):
    with comm.split(0) as group:
        codec, count = (codec, count) if comm.rank == 1 else ("bf16", 100)
        with pytest.raises(mixcomm.MismatchError, match=r"bf16 of float32\[100\]") as caught:
            CompressedAllReduce(group, codec)(noise(count, 0))
        assert caught.value.ranks == [1]


@pytest.mark.parametrize(("codec", "count"), [("fp16", 100), ("bf16", 101), ("bf16", 0)])
def test_calls_that_differ_are_a_mismatch_though_their_payloads_fit(layout, codec, count):
    layout(3).run(disagree, codec, count)


def reject_on_one_rank(comm):
    with comm.split(0) as group:
        all_reduce = CompressedAllReduce(group, "int8")
        if comm.rank == 0:
            with pytest.raises(TypeError):
                all_reduce(np.ones(9))
        with pytest.raises(mixcomm.MismatchError):
            all_reduce(noise(9, 0))


def test_a_rejected_call_keeps_its_place(layout):
    layout(2).run(reject_on_one_rank)


def fail_midway(comm):
    with comm.split(0) as group, short_segments():
        all_reduce = CompressedAllReduce(group, "1bit")
        all_reduce(noise(9000, comm.rank))
        before = errors_of(all_reduce)
        comm.barrier()
        decode = [True, True, MemoryError] if comm.rank else lambda *_: True
        with (
            mock.patch.object(KernelCoder, "decode", side_effect=decode),
            pytest.raises(MemoryError if comm.rank else mixcomm.CommError),
        ):
            all_reduce(noise(9000, comm.rank))
        assert torch.equal(errors_of(all_reduce), before)


def test_a_failure_midway_leaves_the_errors(layout):
    layout(2).run(fail_midway)


START = """
import sys, numpy as np, mixcomm, mixcomm.compress
comm = mixcomm.init()
all_reduce = mixcomm.compress.CompressedAllReduce(comm, "1bit")
x = np.ones(3 << 20, np.float32)
"""


def test_a_script_without_torch_may_end_with_a_call_in_flight():
    script = """
all_reduce(x)
all_reduce.load_state_dict(all_reduce.state_dict())
all_reduce(x, async_op=comm.rank == 0)
assert "torch" not in sys.modules and (comm.rank == 0 or (x == 4).all())
"""
    assert [(done.returncode, done.stderr) for done in run_script(START + script, 2)] == [
        (0, "")
    ] * 2


def test_a_script_that_raises_does_not_wait_for_its_call():
    script = """
if comm.rank == 0:
    all_reduce(x, async_op=True)
    raise KeyError
comm.barrier()
"""
    assert "rank 0 raised KeyError" in run_script(START + script, 2)[1].stderr


def test_a_failure_that_nobody_waited_for_is_told_at_exit():
    done = run_script(START + "comm.rank or all_reduce(x, async_op=True)", 2)[0]
    assert done.returncode == 1
    assert "PeerLostError while closing" in done.stderr
