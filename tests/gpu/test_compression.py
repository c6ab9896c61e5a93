"""Compression and the 1-bit optimizers on GPU tensors, against their runs on CPU tensors."""

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import mixcomm.torch
from mixcomm.compress import CompressedAllGather, CompressedAllReduce, CompressedReduceScatter
from mixcomm.compress._codecs import CODECS
from tests.gpu.jobs import gpu
from tests.optim import training

pytestmark = pytest.mark.backends("torch-nccl")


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


@pytest.mark.backends("torch-nccl", "native")
@pytest.mark.parametrize("codec", CODECS)
def test_compressed_ddp_gives_what_it_does_on_the_cpu(world, codec):
    first, second = world.run(train_compressed, codec)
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
    world.run(reduce_compressed, codec)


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
    world.run(scatter_and_gather, codec)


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
    world.run(optimize, name)
