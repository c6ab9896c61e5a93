"""What is special to GPU tensors: streams, devices, and what NCCL lacks."""

import os
import time
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import mixcomm
from tests.gpu.jobs import NCCLS, gpu, keep_stream_busy, upload

on_nccl = pytest.mark.backends(*NCCLS)
on_each_path = pytest.mark.backends(*NCCLS, "native", "mpi", "aware-mpi")


def ring(comm):
    return (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size


def use_a_busy_stream(comm, async_op):
    """The input is written late, and the output is used at once."""
    dst, src = ring(comm)
    x, received = upload([0.0] * 5), upload([0.0] * 5)
    with torch.cuda.stream(torch.cuda.Stream(gpu())):
        for call in (
            lambda: comm.all_reduce(x, async_op=async_op),
            lambda: comm.exchange([(x, dst)], [(received, src)], async_op=async_op),
        ):
            keep_stream_busy(0.03 if comm.rank == 0 else 0.01)
            x.add_(comm.rank + 1)
            if work := call():
                work.wait()
            x.mul_(2)
            received.mul_(10)
        total = 2 * sum(range(comm.size + 1))
        assert x.tolist() == [2 * (total + comm.rank + 1)] * 5
        assert received.tolist() == [10 * (total + src + 1)] * 5


@on_each_path
@pytest.mark.parametrize("async_op", [False, True])
def test_a_call_follows_the_callers_stream_and_the_stream_follows_it(job, async_op):
    job.run(use_a_busy_stream, async_op)


def run_ahead_of_the_gpu(comm):
    x = upload([1.0])
    comm.all_reduce(upload([1.0]))  # The first such kernel connects, which does hold up the host.
    keep_stream_busy(0.4)
    comm.all_reduce(x)
    work = comm.all_reduce(x, async_op=True)
    assert work.wait() is None
    assert not work.is_completed()
    with pytest.raises(TimeoutError):
        work.wait(0.01)
    work.wait(30)
    assert work.is_completed()
    assert x.tolist() == [comm.size**2]


@on_nccl
def test_the_host_waits_only_when_given_a_timeout(job):
    job.run(run_ahead_of_the_gpu)


def chain_backends(comm):
    x = upload([1] * 1000, torch.int64)[::2]
    backends = [None, "native", None, "torch-nccl", "native"]
    works = []
    for backend in backends:
        with torch.cuda.stream(torch.cuda.Stream(gpu())):
            if backend != "native":
                keep_stream_busy()
            works.append(comm.all_reduce(x, backend=backend, async_op=True))
    works[-1].wait()
    assert x.tolist() == [comm.size ** len(backends)] * 500


@on_nccl
def test_one_order_across_backends_and_streams(job):
    job.run(chain_backends)


def reduce_many(comm, async_op, with_host_tensors):
    shapes = [(3,), (), (0,), (4, 5), (7,)] * 4 + [(1 << 20,)]
    dtypes = [torch.float32, torch.int64, torch.bfloat16]
    values = [torch.arange(torch.Size(shape).numel()).reshape(shape) % 50 for shape in shapes]
    values = [
        v.to(dtypes[index % 2 if v.numel() > 99 else index % 3]) for index, v in enumerate(values)
    ]
    tensors = [upload(v) for v in values]
    tensors = [t.T if t.ndim == 2 else t for t in tensors]
    host = [np.ones(2), np.ones(3)] if with_host_tensors else []
    if work := comm.all_reduce_many(tensors + host, async_op=async_op):
        work.wait()
    for tensor, value in zip(tensors, values, strict=True):
        expected = (value.T if value.ndim == 2 else value) * comm.size
        assert torch.equal(torch.empty_like(expected).copy_(tensor), expected)
    assert all((array == comm.size).all() for array in host)
    comm.all_reduce_many([])


@on_each_path
@pytest.mark.parametrize("async_op", [False, True])
def test_all_reduce_many(job, async_op):
    job.run(reduce_many, async_op, job.setup.backend not in NCCLS)


def use_special_tensors(comm):
    with torch.inference_mode():
        frozen = upload([1.0, 9, 2, 9])[::2]
    trained = upload([1.0, 2]).requires_grad_()
    negated = torch._neg_view(upload([-1.0, -2]))
    for x in (frozen, trained, negated):
        comm.all_reduce(x)
        assert x.tolist() == [comm.size, 2 * comm.size]
    conjugated = upload([1 - 2j]).conj() if comm.rank == 0 else upload([1 + 2j])
    comm.all_reduce(conjugated)
    assert conjugated.tolist() == [comm.size * (1 + 2j)]
    out = upload([0] * 2 * comm.size)
    comm.all_gather(out, upload([comm.rank]).as_strided([2], [0]))
    assert out.tolist() == np.repeat(range(comm.size), 2).tolist()
    large = upload([60000.0], torch.float16)
    comm.all_reduce(large, op="avg")
    assert large.tolist() == [60000]


@on_each_path
def test_parameters_lazy_views_and_inference_tensors(job):
    job.run(use_special_tensors)


def meet_a_host_tensor(comm):
    x = upload([1.0, 2]) if comm.rank % 2 else torch.tensor([1.0, 2])
    comm.all_reduce(x)
    assert x.tolist() == [comm.size, 2 * comm.size]
    with pytest.raises(ValueError, match="different devices"):
        comm.all_gather(torch.zeros(comm.size), upload([1.0]))


@pytest.mark.backends("native", "mpi")
def test_staged_ranks_may_differ_in_where_their_tensors_are(job):
    job.run(meet_a_host_tensor)


def count_pinned_buffers(comm):
    pinned, empty = [], torch.empty

    def noting(*size, **options):
        pinned.append(options.get("pin_memory", False))
        return empty(*size, **options)

    x, (dst, src) = upload([1.0]), ring(comm)
    torch.empty = noting
    try:
        comm.all_reduce(x)
        comm.exchange([(x, dst)], [(x, src)])
    finally:
        torch.empty = empty
    assert x.tolist() == [comm.size]
    return sum(pinned)


@pytest.mark.backends("mpi", "aware-mpi")
def test_only_an_mpi_that_is_not_aware_gets_copies(job):
    assert job.run(count_pinned_buffers) == [0 if job.setup.by_pointer else 3] * job.size


def count_pinned_buffers_with_one_unaware_rank(comm):
    from mixcomm.backends._common import cuda_mpi

    cuda_mpi.platforms = lambda: ["cuda"] * (comm.rank != 1)
    with comm.split(0) as child:
        return count_pinned_buffers(child)


@pytest.mark.backends("aware-mpi")
def test_mpi_must_be_aware_on_every_rank(job):
    assert job.run(count_pinned_buffers_with_one_unaware_rank) == [3] * job.size


def leave_a_transfer_to_the_threads(comm):
    threads, set_device = set(), torch.cuda.set_device

    def noting(device):
        threads.add(Path("/proc/thread-self/comm").read_text().strip())
        set_device(device)

    with mock.patch("torch.cuda.set_device", noting):
        x, (dst, src) = upload([1.0]), ring(comm)
        work = comm.exchange([(x, dst)], [(x, src)], async_op=True)
        while "mixcomm-poll-py" not in threads:
            time.sleep(0.01)
        work.wait()


@pytest.mark.backends("aware-mpi")
def test_the_thread_that_polls_an_aware_mpi_has_a_gpu_context(job):
    job.run_fresh(leave_a_transfer_to_the_threads)


def pass_what_nccl_lacks(comm, name):
    x, (dst, src) = upload([1.0]), ring(comm)
    for call, reason in [
        (lambda: comm.send(x, dst, tag=3), "no tags"),
        (lambda: comm.recv(x, src, tag=3), "no tags"),
        (lambda: comm.recv(x, None), "any source"),
        (lambda: comm.send(x, comm.rank), "itself only in an exchange"),
        (lambda: comm.all_reduce(np.ones(1)), "only GPU tensors"),
        (lambda: comm.all_reduce_many([x, np.ones(1)]), "only GPU tensors"),
        (lambda: comm.send(np.ones(1), dst), "only GPU tensors"),
    ]:
        with pytest.raises(ValueError, match=f"{name}.*{reason}"):
            call()
    if torch.cuda.device_count() > 1:
        elsewhere = torch.device("cuda", (gpu().index + 1) % torch.cuda.device_count())
        with pytest.raises(ValueError, match=f"on {elsewhere}, but .* uses {gpu()}"):
            comm.all_reduce(upload([1.0], device=elsewhere))
    comm.all_reduce(x)
    assert x.tolist() == [comm.size]


@on_nccl
def test_refusals_name_their_cause_and_do_no_harm(job):
    job.run(pass_what_nccl_lacks, job.setup.backend)


def use_auto(_):
    with mixcomm.init() as comm:
        comm.all_reduce(np.ones(1))
        assert "torch-nccl" not in comm.stats()
        x = upload([1.0, 1.0])
        comm.all_reduce(x)
        assert x.tolist() == [comm.size] * 2
        assert comm.stats()["torch-nccl"]["ops"] == {"all_reduce": {"calls": 1, "bytes": 8}}
    with mixcomm.init(device=gpu()) as comm:
        x, (dst, src) = upload([comm.rank]), ring(comm)
        comm.exchange([(x, dst)], [(x, src)])
        assert x.tolist() == [src]
    with pytest.raises(mixcomm.CommError, match="device=99 was asked for, but torch sees"):
        mixcomm.init(device=99)
    assert "TORCH_NCCL_DUMP_ON_TIMEOUT" not in os.environ


@pytest.mark.backends("torch-nccl")
def test_auto_starts_torch_nccl_for_the_first_gpu_tensor_or_for_a_named_device(job):
    job.run(use_auto)


def alternate_host_and_gpu(_, async_op):
    """Each call on the host leaves a plan, which must not take the same call on the GPU."""
    with mixcomm.init(device=gpu()) as comm:
        dst, src = ring(comm)
        for count in (1, 1, 2, 300):
            counts = [count + rank for rank in range(comm.size)]
            for make in (torch.tensor, upload):
                x, received = make([comm.rank] * counts[comm.rank]), make([-1] * counts[src])
                whole, ones = make([-1] * sum(counts)), make([1] * count)
                for work in (
                    comm.all_gather(whole, x, counts=counts, async_op=async_op),
                    comm.all_reduce_many([ones], async_op=async_op),
                    comm.exchange([(x, dst)], [(received, src)], async_op=async_op),
                ):
                    if async_op:
                        work.wait()
                assert whole.tolist() == np.repeat(range(comm.size), counts).tolist()
                assert (ones.tolist(), received.tolist()) == (
                    [comm.size] * count,
                    [src] * counts[src],
                )
        return [
            comm.stats()[name]["ops"]["all_gather"]["calls"] for name in ("native", "torch-nccl")
        ]


@pytest.mark.backends("torch-nccl")
@pytest.mark.parametrize("async_op", [False, True])
def test_the_same_calls_on_host_and_gpu_tensors_in_turn(job, async_op):
    assert job.run(alternate_host_and_gpu, async_op) == [[4, 4]] * job.size


def drop_a_tensor_in_flight(comm):
    x = upload([1.0] * 100)
    storage = weakref.ref(x.untyped_storage())
    keep_stream_busy(0.1)
    work = comm.all_reduce(x, async_op=True)
    del x
    assert storage() is not None
    work.wait(30)
    deadline = time.monotonic() + 10
    while storage() is not None:
        assert time.monotonic() < deadline
        comm.barrier()


@pytest.mark.backends("nccl", "native")
def test_a_tensor_lives_as_long_as_its_call_and_no_longer(job):
    job.run(drop_a_tensor_in_flight)


def log_a_late_gpu(comm):
    """All hosts are on time, but rank 1's GPU is busy."""
    x, (dst, src) = upload([1.0] * 3), ring(comm)
    comm.all_reduce(x)
    comm.exchange([(x, dst)], [(upload([0.0] * 3), src)])  # NCCL connects the neighbours.
    torch.cuda.current_stream().synchronize()
    comm.logging = True
    keep_stream_busy(0.4 * (comm.rank == 1))
    work = comm.all_reduce(x, async_op=True)
    assert comm.rank != 1 or not work.is_completed()
    comm.exchange([(x, dst)], [(upload([0.0] * 3), src)])
    torch.cuda.current_stream().synchronize()
    time.sleep(0.1)
    comm.logging = False
    return comm.log_summary(show_straggler=True)


@on_nccl
def test_calls_are_logged_with_the_gpus_times(job):
    rows = job.run(log_a_late_gpu)[0]
    assert [(row["op"], row["count"]) for row in rows] == [
        ("all_reduce", 1),
        ("recv", 1),
        ("send", 1),
    ]
    assert (rows[0]["late_rank"], rows[0]["wait_us"] > 50_000) == (1, True)
