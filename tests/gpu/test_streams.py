"""What waits for what, and how long tensors live. torch's own "nccl" is the reference."""

import contextlib
import time
import weakref

import pytest
import torch
import torch.distributed as dist

import mixcomm.dist
from mixcomm.backends._common.polling import poll
from mixcomm.communicator import context_of
from mixcomm.compress import CompressedAllReduce
from mixcomm.torch import communicator
from tests.gpu.jobs import (
    NCCLS,
    gpu,
    keep_stream_busy,
    prepare,
    run_gpu_script,
    upload,
)
from tests.gpu.worlds import MIB
from tests.torch_front import worlds

pytestmark = [pytest.mark.backends("torch-nccl"), pytest.mark.feature("Streams and lifetimes")]
on_nccl = pytest.mark.backends(*NCCLS)

CALLS = {
    "blocking": lambda _, x: dist.broadcast(x, 0),
    "async": lambda _, x: dist.broadcast(x, 0, async_op=True).wait(),
    "send": lambda rank, x: (dist.recv if rank else dist.send)(x, 1 - rank),
    "list": lambda _, x: dist.all_gather(list(x.chunk(2)), x[: MIB // 2], async_op=True).wait(),
    "in place": lambda rank, x: dist.all_gather_into_tensor(x, x.chunk(2)[rank]),
}


def peak_of_temporaries(rank, name):
    for busy in (0, 0.3):  # The first round connects, which waits for the GPU.
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        keep_stream_busy(busy)
        for _ in range(20):
            CALLS[name](rank, torch.empty(MIB, dtype=torch.uint8, device=gpu()))
    return torch.cuda.max_memory_allocated() - before


@on_nccl
@pytest.mark.parametrize("name", CALLS)
def test_waiting_lets_go_of_tensors(world, name):
    theirs = world.run_on_nccl(peak_of_temporaries, name)
    assert max(world.run(peak_of_temporaries, name)) <= max(theirs) <= 2 * MIB


def drop_the_input_of_a_future(rank, as_list):
    for has_connected in (False, True):
        out, x = upload([-1.0] * 2), upload([rank + 1.0])
        storage = weakref.ref(x.untyped_storage())
        keep_stream_busy(0.2 * rank)  # Rank 0's call must wait, while its own stream goes on.
        if as_list:
            work = dist.all_gather(list(out.chunk(2)), x, async_op=True)
        else:
            work = dist.all_gather_into_tensor(out, x, async_op=True)
        future = work.get_future()
        del work, x
        assert storage() is not None or rank == 1 or not has_connected
        torch.full([1], 9.0, device=gpu())
        future.wait()
        assert out.tolist() == [1, 2]


@pytest.mark.parametrize("as_list", [False, True])
def test_a_future_does_not_let_go_of_them(world, as_list):
    world.run(drop_the_input_of_a_future, as_list)


def finish_a_later_call_of_another_group_first(rank, form):
    """Rank 1 makes the first group's call only once it has the result of the second's."""

    def start(group):
        out, x = upload([-1.0] * 2), upload([rank + 1.0])
        if form == "compressed":
            reducer = reducers.setdefault(group, CompressedAllReduce(communicator(group), "bf16"))
            return out, reducer(out.fill_(rank + 1), async_op=True)
        if form == "list":
            return out, dist.all_gather(list(out.chunk(2)), x, group, async_op=True)
        work = dist.all_gather_into_tensor(out, x, group, async_op=True)
        return out, work.get_future() if form == "future" else work

    def finish(out, work):
        work.wait()
        return out.cpu()

    first, second, reducers = dist.new_group(), dist.new_group(), {}
    for group in (first, second):  # Connecting, and loading kernels, waits for the GPU.
        finish(*start(group))
    early = start(first) if rank == 0 else None
    return [finish(*start(second)), finish(*(early or start(first)))]


@on_nccl
@pytest.mark.parametrize("form", ["tensor", "list", "future"])
def test_groups_do_not_wait_for_each_other(world, form):
    world.assert_like_nccl(finish_a_later_call_of_another_group_first, form)


def test_nor_do_their_compressed_calls(world):
    for results in world.run(finish_a_later_call_of_another_group_first, "compressed"):
        assert [total.tolist() for total in results] == [[3, 3]] * 2


def repeat_with_changes(comm, async_op):
    """A repeated call skips Python's checks, and must still see what has changed."""

    def call(method, *args, **options):
        if work := method(*args, **options, async_op=async_op):
            work.wait()

    def calls_so_far():
        return comm.stats()["torch-nccl"]["calls"]

    rank, size, before = comm.rank, comm.size, calls_so_far()
    counts = (3, 3, 0, 5, 5)
    for turn, count in enumerate(counts):
        step = 2 if (rank, turn) == (0, 3) else 1  # Ranks need not agree on strides.
        x = upload([rank + 1.0] * count * step)[::step]
        call(comm.all_reduce, x, op="avg")
        assert x.tolist() == [(size + 1) / 2] * count

        ramp = torch.arange(size * count, dtype=torch.float32, device=gpu())
        whole = ramp.clone()
        call(comm.reduce_scatter, whole[:count], whole)  # In place on rank 0 alone.
        assert whole[:count].equal(size * ramp.view(size, count)[rank])
        whole = ramp + 100 * rank
        call(comm.all_gather, whole, whole[:count])
        assert whole.tolist() == [100 * r + i for r in range(size) for i in range(count)]
        whole = torch.full([size, count], rank, device=gpu())
        call(comm.all_to_all, whole, whole)
        assert whole.tolist() == [[r] * count for r in range(size)]

        parts = [count + r * (turn % 2) for r in range(size)]
        expected = [r for r in range(size) for _ in range(parts[r])]
        out, mine = upload([-1] * len(expected), torch.int64), upload([rank] * 9)[: parts[rank]]
        call(comm.all_gather, out, mine, counts=parts)
        assert out.tolist() == expected
        sent = [parts[rank]] * size
        call(comm.all_to_all, out.zero_(), mine.repeat(size), send_counts=sent, recv_counts=parts)
        assert out.tolist() == expected
    assert calls_so_far() - before == 6 * len(counts)
    with pytest.raises(ValueError, match="elements"):
        call(comm.all_gather, upload([0.0]), upload([0.0]))


@pytest.mark.parametrize("async_op", [False, True])
def test_repeated_calls(job, async_op):
    job.run(repeat_with_changes, async_op)


def average_like_the_cpu(comm):
    for dtype in (torch.float32, torch.float64):
        x = torch.arange(1000, dtype=dtype) * (comm.rank == 0)
        on_gpu = upload(x)
        comm.all_reduce(x, op="avg", backend="native")
        comm.all_reduce(on_gpu, op="avg")
        assert on_gpu.cpu().equal(x)


@on_nccl
def test_an_average_is_rounded_as_on_the_cpu(job):
    job.run(average_like_the_cpu)


def in_a_world_without_a_device(comm, setup, function):
    prepare(comm, setup)
    worlds.join(comm)
    function(comm.rank, comm.size)
    dist.destroy_process_group()


def meet_before_any_call(rank, size):
    keep_stream_busy(0.2)
    reached = torch.cuda.current_stream().record_event()
    dist.barrier()
    assert reached.query()
    dist.all_reduce(x := upload([1.0]))
    keep_stream_busy(0.2 * rank)
    work = dist.all_reduce(x, async_op=True)
    dist.barrier()
    assert work.is_completed()


def send_first(rank, size):
    """Only two ranks take part, and either front matches the other."""
    x = upload([rank + 1])
    for turn in range(2):  # Before the group has started NCCL, and after.
        if rank == 0:
            mixcomm.dist.send(x.fill_(7 + turn), size - 1)
        elif rank == size - 1:
            (work := dist.irecv(x, 0)).wait()
            assert (x.tolist(), work.source_rank()) == ([7 + turn], 0)
        dist.all_reduce(x.fill_(1))
        assert x.tolist() == [size]


def swap_first(rank, size):
    x, out, src = upload([rank]), upload([-1]), (rank - 1) % size
    batch = [dist.P2POp(dist.isend, x, (rank + 1) % size), dist.P2POp(dist.irecv, out, src)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert out.tolist() == [src]


@pytest.mark.parametrize("function", [meet_before_any_call, send_first, swap_first])
def test_any_call_may_be_the_first(job, function):
    job.pool.run(in_a_world_without_a_device, job.setup, function)


def test_a_replaced_world_has_torchs_order_of_sends_and_starts_no_nccl_for_gloo(any_gpu):
    source = """
    import torch.distributed as dist, mixcomm.torch

    dist.init_process_group("nccl")
    x, total = torch.full([1], rank + 1, device=device), torch.ones(1, device=device)
    (dist.recv if rank else dist.send)(total, 1 - rank, tag=rank + 5)  # NCCL has no tags.
    dist.all_reduce(total)
    for sender in (0, 1):  # Each direction connects, which holds up the host.
        (dist.send if rank == sender else dist.recv)(x, 1 - rank)
    early = dist.irecv(x, 1) if rank == 0 else None
    dist.all_reduce(total)
    assert total.item() == 4
    early.wait() if early else dist.send(x + 5, 0)
    assert x.item() == (1 if rank else 6)

    for name in ("nccl", "gloo"):
        group = dist.new_group(backend=name, device_id=device)
        assert ("torch-nccl" in mixcomm.torch.communicator(group).stats()) == (name == "nccl")
    dist.destroy_process_group()
    """
    for result in run_gpu_script(source, MIXCOMM_REPLACE="nccl,gloo"):
        assert result.returncode == 0, result.stderr


def test_in_a_replaced_world_only_some_ranks_need_to_make_a_batch_after_a_barrier(any_gpu):
    source = """
    import torch.distributed as dist

    dist.init_process_group("nccl")
    dist.barrier()
    x, out = torch.full([2, 1], rank, device=device), torch.full([2, 1], -1, device=device)
    peers = [peer for peer in (rank + 1, rank - 1) if max(peer, rank) < 3 and peer >= 0]
    batch = [dist.P2POp(dist.isend, x[0], peer, tag=peer) for peer in peers]
    batch += [dist.P2POp(dist.irecv, row, peer) for row, peer in zip(out, peers)]
    for work in dist.batch_isend_irecv(batch) if batch else ():
        work.wait()
    assert out.flatten().tolist()[: len(peers)] == peers
    dist.all_reduce(x)
    assert x.tolist() == [[6], [6]]
    dist.destroy_process_group()
    """
    for result in run_gpu_script(source, size=4, MIXCOMM_REPLACE="nccl"):
        assert result.returncode == 0, result.stderr


def close_before_a_late_rank(world, setup, op):
    """Returns when rank 0 had closed, or when the others' GPUs could first have had its data."""
    prepare(world, setup)
    with mixcomm.init(backend=setup.backend, device=gpu()) as comm:
        x = upload([comm.rank + 1])
        for late in (0, 0.3 * comm.rank):  # The first round connects, which waits for the peer.
            time.sleep(late)
            began = time.monotonic()
            if op == "broadcast":
                comm.broadcast(x, 0)
            elif comm.rank < 2:
                (comm.recv if comm.rank else comm.send)(x, 1 - comm.rank)
        if comm.rank == 0:
            comm.close()
            began = time.monotonic()
        assert x.tolist() == [1] or (op, comm.rank > 1) == ("send", True)
        world.barrier(backend="native")  # Closing does not wait for the others to close.
    return began


@on_nccl
@pytest.mark.parametrize("op", ["broadcast", "send"])
def test_a_closing_rank_stays_until_its_data_has_arrived(job, op):
    closed, *received = job.pool.run(close_before_a_late_rank, job.setup, op)
    assert closed > (max(received) if op == "broadcast" else received[0])


def close_with_a_send_that_is_never_received(comm):
    x = upload([1.0])
    comm.exchange([(x, (comm.rank + 1) % comm.size)], [(x, (comm.rank - 1) % comm.size)])
    if comm.rank == 0:
        comm.send(x, 1)
        context_of(comm).set_timeout(0.5)
        with pytest.raises(mixcomm.CommTimeoutError, match="for rank 1"):
            comm.close()
    else:  # Not in a call that waits for rank 0, which would be reported as a deadlock.
        assert poll(lambda: context_of(comm).group.failed, 10)
    with contextlib.suppress(mixcomm.CommError):
        comm.close()


def test_it_raises_if_the_data_is_never_taken(job):
    job.run_fresh(close_with_a_send_that_is_never_received)
