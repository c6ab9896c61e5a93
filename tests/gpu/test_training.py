"""Training on GPUs, with its weights and its peak of memory beside those on torch's "nccl"."""

import functools
import zlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from mixcomm.torch import register_compression
from tests.gpu.jobs import NCCLS, gpu, keep_stream_busy, upload
from tests.optim import training
from tests.torch_front.models import whole

LAYERS, WIDTH = 4, 256
# The allocator rounds sizes up, and mixcomm keeps a few bytes of its own for barriers.
SAME_MEMORY = 1.05
# How far each codec may take the weights from the exact ones, as a share of their whole change.
MOST_ERROR = {"fp16": 0.01, "bf16": 0.01, "int8": 0.03, "int4": 0.3, "1bit": 0.9}

pytestmark = pytest.mark.backends("torch-nccl")
each_backend = pytest.mark.backends(*NCCLS, "native")


def network():
    torch.manual_seed(0)
    layers = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(LAYERS)]
    return nn.Sequential(*layers).to(gpu())


def batch(rank, step):
    return torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(100 * rank + step))


def train(model, rank, optimizer=None, steps=3, find_gradients=None):
    """How the weights have changed. The host runs ahead of the GPU, as it does in a real job."""

    def weights():
        return torch.cat([whole(param).cpu().flatten() for param in model.parameters()])

    before, optimizer = weights(), optimizer or torch.optim.SGD(model.parameters(), lr=1)
    for x in [batch(rank, step).to(gpu()) for step in range(steps)]:
        keep_stream_busy()
        optimizer.zero_grad()
        find_gradients(x) if find_gradients else model(x).square().mean().backward()
        optimizer.step()
    return weights() - before


def train_ddp(rank, codec=None):
    model = DistributedDataParallel(network(), bucket_cap_mb=0.25)
    if codec:
        register_compression(model, codec)
    return assert_same_on_both(train(model, rank))


def train_fsdp2(rank, *codecs):
    model, mesh = network(), dist.init_device_mesh("cuda", (2,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    if codecs:
        register_compression(model, *codecs)
    return train(model, rank)


def train_a_pipeline(rank):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    model = network()
    schedule = Schedule1F1B(PipelineStage(model, rank, 2, gpu()), 4, nn.functional.mse_loss)

    def run_schedule(x):
        schedule.step(target=x) if rank else schedule.step(x)

    return train(model, rank, find_gradients=run_schedule)


def train_with_one_bit(rank, name):
    model = network()
    optimizer = training.new_optimizer(name, model.parameters(), None, lr=1e-3)
    return assert_same_on_both(train(model, rank, optimizer, steps=training.FREEZE + 4))


def assert_same_on_both(change):
    checksum = zlib.crc32(change.numpy())
    dist.broadcast(first := upload([checksum]), 0)
    assert first.item() == checksum
    return change


@each_backend
@pytest.mark.parametrize(
    "program",
    [
        pytest.param(train_ddp, marks=pytest.mark.feature("DDP")),
        pytest.param(train_fsdp2, marks=pytest.mark.feature("FSDP2")),
        pytest.param(train_a_pipeline, marks=pytest.mark.feature("A 1F1B pipeline")),
    ],
)
def test_the_same_weights_as_on_nccl_in_no_more_memory(job, world, program):
    difference, memory = world.train_beside_nccl(program)
    assert difference == 0
    assert memory < SAME_MEMORY or job.setup.backend not in NCCLS


@pytest.mark.parametrize(
    "codec", [pytest.param(c, marks=pytest.mark.feature(f"DDP with `{c}`")) for c in MOST_ERROR]
)
def test_compressed_ddp_stays_near_the_exact_weights(world, codec):
    difference, _ = world.train_beside_nccl(train_ddp, codec)
    assert 0 < difference < MOST_ERROR[codec]


@pytest.mark.parametrize(
    "codecs",
    [
        pytest.param(codecs, id=name, marks=pytest.mark.feature(f"FSDP2 with {name}"))
        for name, codecs in {"`int8`": ["int8"], "`int4`, `int8` weights": ["int4", "int8"]}.items()
    ],
)
def test_compressed_fsdp2_stays_near_the_exact_weights(world, codecs):
    difference, _ = world.train_beside_nccl(train_fsdp2, *codecs)
    assert 0 < difference < MOST_ERROR[codecs[0]]


@pytest.mark.feature("DDP with `int8`")
def test_compression_gives_the_same_in_a_world_on_nccl(world):
    world.assert_like_nccl(train_ddp, "int8")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.feature(f"`{n}`")) for n in training.SCHEDULES]
)
def test_a_one_bit_optimizer_gives_the_same_in_a_world_on_nccl(world, name):
    difference, memory = world.train_beside_nccl(functools.partial(train_with_one_bit, name=name))
    assert difference == 0
    assert memory < SAME_MEMORY
