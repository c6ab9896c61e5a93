"""A kernel that waits for a peer that will not come must be aborted, and the cause named."""

import re
import signal
import time

import pytest
import torch

import mixcomm
from mixcomm.communicator import context_of
from tests.gpu.jobs import (
    NCCLS,
    Job,
    break_the_network,
    on_shared_communicator,
    upload,
)
from tests.support.pool import RankPool

pytestmark = pytest.mark.backends(*NCCLS)


def failure_of(comm, call):
    """The stream must come free by itself, with the host outside mixcomm."""
    with pytest.raises(mixcomm.CommError) as caught:  # noqa: PT012
        call()
        torch.cuda.current_stream().synchronize()
        comm.barrier()
        comm.close()  # A rank whose own kernels all ended hears of a mismatch only here.
    return type(caught.value).__name__, list(caught.value.ranks), str(caught.value)


def meet(comm):
    comm.barrier()


def connect_to_the_next(comm):
    """Else a receive would wait on the host for NCCL to connect, and not on the GPU."""
    x = upload([1.0])
    comm.exchange([(x, (comm.rank - 1) % comm.size)], [(x, (comm.rank + 1) % comm.size)])
    comm.barrier()


def reduce_without_rank_0(comm):
    return failure_of(comm, lambda: comm.all_reduce(upload([1.0])))


def test_a_rank_dies(job):
    with RankPool(job.size) as pool:
        Job(pool, job.setup).run(meet)
        survivors = range(1, job.size)
        pool.start(on_shared_communicator, job.setup, reduce_without_rank_0, on=survivors)
        time.sleep(0.1)
        pool.signal(0, signal.SIGKILL)
        for kind, ranks, _ in pool.results(on=survivors):
            assert (kind, ranks) == ("PeerLostError", [0])


def reduce_on_two_communicators(comm):
    other, x = comm.split(0), upload([1.0])
    for each in (comm, other):
        each.all_reduce(x)
    comm.barrier()
    if comm.rank == 0:
        time.sleep(0.3)
        comm.abort()
        return other.abort()
    # The first to fail is aborted while the kernel of the second still waits.
    works = [each.all_reduce(upload([1.0]), async_op=True) for each in (comm, other)]
    torch.cuda.synchronize()
    for work, each in zip(works, (comm, other), strict=True):
        with pytest.raises(mixcomm.CommError, match="rank 0 aborted"):
            work.wait(5)
        each.close()
    return None


def test_one_abort_does_not_hold_up_the_next(job):
    job.run_fresh(reduce_on_two_communicators)


def close_early(comm, op):
    comm.barrier()
    if comm.rank == 0:
        time.sleep(0.1)
        return comm.close()
    if op == "recv":
        return failure_of(comm, lambda: comm.recv(upload([1.0]), 0))
    return reduce_without_rank_0(comm)


@pytest.mark.parametrize("op", ["all_reduce", "recv"])
def test_a_rank_closes_without_making_the_call(job, op):
    for kind, ranks, message in job.run_fresh(close_early, op)[1:]:
        assert (kind, ranks) == ("PeerLostError", [0])
        assert op in message


def disagree(comm):
    return failure_of(comm, lambda: comm.all_reduce(upload([1.0] * (1 << 20 if comm.rank else 1))))


@pytest.mark.backends("nccl")
def test_ranks_disagree(job):
    for kind, _, message in job.run_fresh(disagree):
        assert kind == "MismatchError"
        assert f"all_reduce(float32[1], op=sum) on {job.setup.backend}" in message


def receive_from_each_other(comm, is_connected):
    if is_connected:
        connect_to_the_next(comm)
    context_of(comm).set_timeout(1)
    return failure_of(comm, lambda: comm.recv(upload([1.0]), (comm.rank + 1) % comm.size))


@pytest.mark.backends("nccl")
@pytest.mark.parametrize("is_connected", [False, True])
def test_a_deadlock_times_out(job, is_connected):
    for kind, _, message in job.run_fresh(receive_from_each_other, is_connected):
        assert kind == "CommTimeoutError"
        assert re.search(r"recv\(float32\[1\].*\) on nccl", message)


def receive_on_a_broken_network(comm):
    connect_to_the_next(comm)

    def call():
        if comm.rank == 0:
            break_the_network()
        comm.recv(upload([1.0]), (comm.rank + 1) % comm.size)

    return failure_of(comm, call)


def test_nccl_reports_an_error(job, stand_in):
    for kind, ranks, message in job.run_fresh(receive_on_a_broken_network):
        assert (kind, ranks) == ("CommError", [0])
        assert f"{job.setup.backend} failed on rank 0" in message


def only_close_after_a_failure(comm):
    comm.barrier()
    if comm.rank == 0:
        time.sleep(0.3)
        return comm.abort()
    with pytest.raises(mixcomm.CommError, match="rank 0 aborted"):  # noqa: PT012
        comm.all_reduce(upload([1.0]))
        comm.close()
    return None


def test_close_raises_for_a_call_that_failed_after_it_returned(job):
    job.run_fresh(only_close_after_a_failure)


def close_before_the_peer_receives(comm):
    x = upload([comm.rank] * 3)
    if comm.rank == 0:
        comm.exchange([(x, 1), (x, 1)], [])
    elif comm.rank == 1:
        time.sleep(0.1)
        torch.cuda._sleep(10**8)
        assert [comm.recv(x, 0), comm.recv(x, 0)] == [0, 0]
        assert x.tolist() == [0] * 3


def test_a_sender_that_closes_first_is_not_taken_for_lost(job):
    job.run_fresh(close_before_the_peer_receives)
