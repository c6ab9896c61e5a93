"""torch.distributed on GPU tensors, where torch's own "nccl" is the reference."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import mixcomm.dist
from tests.gpu.jobs import NCCLS, gpu, keep_stream_busy, prepare, upload
from tests.gpu.worlds import on_mixcomm
from tests.support.pool import RankPool
from tests.torch_front import worlds

pytestmark = pytest.mark.backends("torch-nccl")
each_backend = pytest.mark.backends(*NCCLS, "native")
each_mode = pytest.mark.parametrize("async_op", [False, True])
each_front = pytest.mark.parametrize("ours", [False, True], ids=["torch", "mixcomm.dist"])


def values(rank, *shape):
    return worlds.values(rank, *shape).to(gpu())


def blanks(*shape):
    return torch.full(shape, -1.0, device=gpu())


def call_everything(rank, async_op):
    results = []

    def call(function, out, *args, **options):
        if work := function(out, *args, **options, async_op=async_op):
            work.wait()
        results.append(out)

    def rows(count=2):
        return list(values(rank, count, 6))

    for op in ("SUM", "AVG", "PRODUCT", "MIN", "MAX"):
        call(dist.all_reduce, values(rank, 5), getattr(dist.ReduceOp, op))
    call(dist.all_reduce, values(rank, 5), dist._make_nccl_premul_sum(0.5))
    call(dist.all_reduce, values(rank, 5).bfloat16())
    call(dist.broadcast, values(rank, 5), 1)
    call(dist.reduce, values(rank, 5), 1)
    call(dist.all_gather_into_tensor, blanks(2, 6), values(rank, 1, 6))
    call(dist.reduce_scatter_tensor, blanks(6), values(rank, 12))
    call(dist.all_to_all_single, blanks(4, 3), values(rank, 4, 3))
    call(dist.all_to_all_single, blanks(2 + 4 * rank), values(rank, 4), [1 + 2 * rank] * 2, [1, 3])
    call(dist.all_gather, rows(), values(rank, 6))
    call(dist.all_gather, [blanks(2), blanks(3)], values(rank, 2 + rank))
    call(dist.reduce_scatter, blanks(6), rows())
    call(dist.all_to_all, rows(), rows())
    call(dist.scatter, blanks(6), rows() if rank else None, 1)
    gathered = rows() if rank else []
    call(dist.gather, values(rank, 6), gathered or None, 1)
    return [*results, *gathered]


@each_backend
@each_mode
def test_collectives(world, async_op):
    world.assert_like_nccl(call_everything, async_op)


def gather_objects(rank):
    objects = [None, None]
    dist.all_gather_object(objects, {"rank": rank})
    assert objects == [{"rank": 0}, {"rank": 1}]


def test_objects(world):
    world.run(gather_objects)


def read_through_a_future(rank):
    for _ in range(2):  # The first round loads kernels, which waits for the GPU.
        outs, x = [blanks(3), blanks(3)], values(rank, 3)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            keep_stream_busy(0.2)
            work = dist.all_gather(outs, x, async_op=True)
        work.get_future().wait()
        seen = torch.stack(outs).cpu()
    return seen


def test_the_future_of_a_list_form_serves_any_stream(world):
    world.assert_like_nccl(read_through_a_future)


def send_both_ways(rank):
    x, y = values(rank, 1 << 20), values(rank, 5)
    (dist.recv if rank else dist.send)(x, 1 - rank)
    (dist.isend if rank else dist.irecv)(y, 1 - rank).wait()
    return [x, y]


@each_backend
def test_send_and_recv(world):
    world.assert_like_nccl(send_both_ways)


def swap_in_a_batch(rank):
    results = []
    for count in (1, 1 << 22):
        x, out = values(rank, count), blanks(count)
        batch = [dist.P2POp(dist.isend, x, 1 - rank), dist.P2POp(dist.irecv, out, 1 - rank)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        assert torch.equal(out, values(1 - rank, count))
        results.append(out)
    return results + send_both_ways(rank)


@each_backend
def test_batch_isend_irecv(world):
    world.assert_like_nccl(swap_in_a_batch)


def wait_on_another_stream(rank):
    for _ in range(2):  # The first round loads kernels, which waits for the GPU.
        outs, x = [upload([-1]), upload([-1])], upload([rank])
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            keep_stream_busy(0.2)
            work = dist.all_gather(outs, x, async_op=True)
        work.wait()
        seen = torch.cat(outs).cpu()
    return seen


def test_any_stream_can_wait_for_a_list_form(world):
    world.assert_like_nccl(wait_on_another_stream)


def meet_behind_a_busy_stream(rank, ours, async_op):
    keep_stream_busy(0.2)
    reached = torch.cuda.current_stream().record_event()
    if work := (mixcomm.dist if ours else dist).barrier(async_op=async_op):
        work.wait()
    assert reached.query()


@each_front
@each_mode
def test_a_barrier_waits_for_the_gpu(world, ours, async_op):
    world.run(meet_behind_a_busy_stream, ours, async_op)


def pass_along_a_ring(rank, ours):
    size = dist.get_world_size()
    dst, src = (rank + 1) % size, (rank - 1) % size
    for count in (1, 1 << 20):
        x, out = upload(torch.full([count], rank)), upload(torch.full([count], -1))
        batch = [dist.P2POp(dist.isend, x, dst), dist.P2POp(dist.irecv, out, src)]
        for work in (mixcomm.dist if ours else dist).batch_isend_irecv(batch):
            work.wait()
        assert set(out.tolist()) == {src}
    if rank < 2:  # What follows a batch is no part of it.
        (dist.recv if rank else dist.send)(x, 1 - rank)
        assert set(x.tolist()) == {0}


@each_front
def test_a_batch_of_sends_and_receives_starts_together(job, ours):
    job.pool.run(on_mixcomm, job.setup, pass_along_a_ring, ours)


def start_with_a_device_id(comm, setup):
    prepare(comm, setup)
    worlds.join(comm, device_id=gpu())
    x = upload([comm.rank])
    if comm.rank < 2:
        (dist.recv if comm.rank else dist.send)(x, 1 - comm.rank)
        assert x.tolist() == [0]
    groups = [None, dist.new_group(), init_device_mesh("cuda", (1, comm.size)).get_group(1)]
    for group in groups if comm.rank < 2 else ():
        x.fill_(comm.rank)
        op = dist.P2POp(dist.irecv if comm.rank else dist.isend, x, 1 - comm.rank, group)
        dist.batch_isend_irecv([op])[0].wait()
        assert x.tolist() == [0]
    for group in (*groups, dist.new_group(backend="nccl")):
        dist.all_reduce(x.fill_(1), group=group)
        assert x.tolist() == [comm.size]
    dist.destroy_process_group()


def test_a_world_with_a_device_id_may_send_first_and_have_groups_on_either_backend(job):
    job.pool.run(start_with_a_device_id, job.setup)


def use_the_other_gpu(comm, backend, is_current):
    """Each rank takes the GPU that mixcomm would not guess."""
    device = torch.device("cuda", 1 - comm.rank)
    if is_current:
        torch.cuda.set_device(device)
    worlds.join(comm, device_id=device, pg_options={"backend": backend})
    x = torch.ones(1, device=device)
    dist.all_reduce(x, async_op=True).get_future().wait()
    dist.all_reduce(x, async_op=True).get_future()  # Another thread is the last to hold this.
    dist.barrier()
    (dist.recv if comm.rank else dist.send)(x, 1 - comm.rank)
    assert x.tolist() == [4]
    dist.destroy_process_group()
    return [index for index in range(2) if torch._C._cuda_hasPrimaryContext(index)]


def test_device_id_chooses_the_gpu_of_a_named_backend(two_gpus):
    with RankPool(2) as pool:
        pool.run(use_the_other_gpu, "torch-nccl", False)


@pytest.mark.parametrize("backend", ["auto", "native"])
def test_no_thread_makes_a_context_on_another_gpu(two_gpus, backend):
    with RankPool(2) as pool:
        assert pool.run(use_the_other_gpu, backend, True) == [[1], [0]]


def meet_on_a_named_gpu(comm, barrier):
    worlds.join(comm)
    dist.all_reduce(torch.ones(1, device=comm.rank))  # A barrier would otherwise take this GPU.
    other = 1 - comm.rank
    with torch.cuda.device(other):
        keep_stream_busy(0.2)
        reached = torch.cuda.current_stream().record_event()
    barrier(device_ids=[other])
    assert reached.query()
    dist.destroy_process_group()


@pytest.mark.parametrize("front", [dist, mixcomm.dist], ids=["torch", "mixcomm"])
def test_a_barrier_waits_for_the_gpu_that_it_names(two_gpus, front):
    with RankPool(2) as pool:
        pool.run(meet_on_a_named_gpu, front.barrier)
