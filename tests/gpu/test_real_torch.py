"""torch.distributed on real GPUs, where torch's own "nccl" is the reference."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import mixcomm.torch
from mixcomm.compress import CompressedAllGather, CompressedAllReduce, CompressedReduceScatter
from mixcomm.compress._codecs import CODECS
from tests.gpu.jobs import Setup, gpu, keep_stream_busy, prepare
from tests.optim import training
from tests.support.pool import RankPool
from tests.torch_front import models, worlds

each_backend = pytest.mark.parametrize("backend", ["auto", "nccl", "native"])
each_mode = pytest.mark.parametrize("async_op", [False, True])


@pytest.fixture(scope="module")
def pool(real_gpu):
    with RankPool(2) as pool:
        yield pool


@pytest.fixture
def backend():
    return "auto"


@pytest.fixture
def world(pool, backend):
    """`world(function, *args)` runs `function(rank, *args)` in a new mixcomm world."""
    if backend == "nccl":
        pytest.importorskip("nccl.bindings")
    return lambda *call, runner=on_mixcomm: pool.run(runner, backend, *call)


@pytest.fixture
def like_nccl(world):
    """The same, and then again on torch's "nccl", for equal bits."""
    return lambda *call: world(*call, runner=on_both)


def in_new_world(comm, name, options, function, *args):
    prepare(comm, Setup(name, None))
    worlds.join(comm, name, pg_options=options)
    torch.manual_seed(0)
    result = function(comm.rank, *args)
    torch.cuda.synchronize()
    comm.barrier()
    dist.destroy_process_group()
    return result


def on_mixcomm(comm, backend, *call):
    options = {"backend": backend, "device": comm.rank % torch.cuda.device_count()}
    return in_new_world(comm, "mixcomm", options, *call)


def on_both(comm, backend, *call):
    ours, theirs = on_mixcomm(comm, backend, *call), in_new_world(comm, "nccl", None, *call)
    assert len(ours) > 0
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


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
    objects = [None, None]
    dist.all_gather_object(objects, {"rank": rank})
    assert objects == [{"rank": 0}, {"rank": 1}]
    return [*results, *gathered]


@each_backend
@each_mode
def test_collectives(like_nccl, async_op):
    like_nccl(call_everything, async_op)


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


def test_the_future_of_a_list_form_serves_any_stream(like_nccl):
    like_nccl(read_through_a_future)


def send_both_ways(rank):
    x, y = values(rank, 1 << 20), values(rank, 5)
    (dist.recv if rank else dist.send)(x, 1 - rank)
    (dist.isend if rank else dist.irecv)(y, 1 - rank).wait()
    return [x, y]


@each_backend
def test_send_and_recv(like_nccl):
    like_nccl(send_both_ways)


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
def test_batch_isend_irecv(like_nccl):
    like_nccl(swap_in_a_batch)


def batch(rank, step):
    return models.batch(rank, step).to(gpu())


def new_ddp():
    return DistributedDataParallel(models.network().to(gpu()), bucket_cap_mb=0.001)


def train_ddp(rank):
    return models.train(new_ddp(), rank, inputs=batch)


def train_fsdp2(rank):
    return models.train(models.sharded(dist.init_device_mesh("cuda", (2,))), rank, inputs=batch)


@each_backend
@pytest.mark.parametrize("train", [train_ddp, train_fsdp2])
def test_training(like_nccl, train):
    like_nccl(train)


def train_a_pipeline(rank):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    model = models.network().to(gpu())
    stage = PipelineStage(model, rank, 2, gpu())
    schedule = Schedule1F1B(stage, 4, loss_fn=torch.nn.functional.mse_loss)
    for step in range(2):
        schedule.step(target=batch(1, step)) if rank else schedule.step(batch(0, step))
    return [param.grad for param in model.parameters()]


def test_a_pipeline(like_nccl):
    like_nccl(train_a_pipeline)


def train_compressed(rank, codec):
    """The same run on CPU tensors is the reference. A linear loss gives both equal gradients."""
    results = []
    for device in (gpu(), "cpu"):
        torch.manual_seed(0)
        ddp = DistributedDataParallel(Weights().to(device), bucket_cap_mb=0.001)
        hook, gradients = mixcomm.torch.register_compression(ddp, codec), []
        for step in range(8):
            x = torch.randn(3, 700, generator=torch.Generator().manual_seed(100 * rank + step))
            if (rank, step) == (1, 3):
                x[0, 0] = torch.inf  # The step must leave no trace in the errors.
            if step == 6:
                hook.load_state_dict(hook.state_dict())
            ddp.zero_grad()
            ddp(x.to(device)).backward()
            gradients.append(torch.stack([param.grad.cpu() for param in ddp.parameters()]))
        assert not gradients.pop(3).isfinite().all()
        results.append(torch.stack(gradients))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    return results[0].tolist()


class Weights(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = torch.nn.ParameterList(torch.ones(700) for _ in range(3))

    def forward(self, x):
        return sum((row * part).sum() for row, part in zip(self.rows, x, strict=True))


@pytest.mark.parametrize("backend", ["auto", "native"])
@pytest.mark.parametrize("codec", CODECS)
def test_compressed_ddp_gives_what_it_does_on_the_cpu(world, codec):
    first, second = world(train_compressed, codec)
    assert first == second


def reduce_compressed(rank, codec):
    comm = mixcomm.torch.communicator()
    for dtype, count in (torch.float32, 3_000_001), (torch.float16, 999), (torch.bfloat16, 999):
        on_gpu, on_cpu = (CompressedAllReduce(comm, codec, op="avg") for _ in range(2))
        for step in range(3):
            random = torch.Generator().manual_seed(100 * rank + step)
            expected = torch.randn(count, generator=random).to(dtype)
            x = expected.to(gpu())
            on_gpu(x)
            on_cpu(expected)
            torch.testing.assert_close(x.cpu(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("codec", CODECS)
def test_a_codec_gives_the_cpus_bits(world, codec):
    world(reduce_compressed, codec)


def scatter_and_gather(rank, codec):
    comm, results = mixcomm.torch.communicator(), []
    for device in (gpu(), "cpu"):
        x = torch.randn(2, 70_001, generator=torch.Generator().manual_seed(rank)).to(device)
        CompressedReduceScatter(comm, codec, "avg")(x[rank], x)
        CompressedAllGather(comm, codec)(x, x[rank])
        results.append(x.cpu())
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("codec", ["int4", "int8", "bf16"])
def test_scatters_and_gathers_give_the_cpus_bits(world, codec):
    world(scatter_and_gather, codec)


def optimize(rank, name):
    comm, results = mixcomm.torch.communicator(), []
    for device in (gpu(), "cpu"):
        params = [p.detach().to(device).requires_grad_() for p in training.new_params()]
        optimizer = training.new_optimizer(name, params, None)
        training.train(optimizer, params, comm, range(1, 13))
        optimizer.load_state_dict(optimizer.state_dict())
        training.train(optimizer, params, comm, range(13, training.STEPS + 1))
        assert training.equal_on_all_ranks(comm, params)
        results.append(training.snapshot(params).cpu())
    torch.testing.assert_close(*results, rtol=0, atol=1e-4)


@training.each_optimizer
def test_a_one_bit_optimizer_follows_its_run_on_the_cpu(world, name):
    world(optimize, name)
