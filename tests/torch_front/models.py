"""Small models and training runs, which return what is to be compared with Gloo's."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.torch_front.worlds import values

STEPS, WIDTH = 4, 16


def network():
    return nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.Tanh(), nn.Linear(2 * WIDTH, WIDTH))


def batch(rank, step):
    return torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(100 * rank + step))


def whole(x):
    return (x.full_tensor() if hasattr(x, "full_tensor") else x).detach().clone()


def train(model, rank, steps=STEPS, inputs=batch, optimizer=None):
    optimizer, losses = optimizer or torch.optim.SGD(model.parameters(), lr=0.1), []
    for step in range(steps):
        optimizer.zero_grad()
        losses.append(model(inputs(rank, step)).square().mean())
        losses[-1].backward()
        optimizer.step()
    return [whole(x) for x in (*losses, *model.parameters(), *model.buffers())]


def sharded(mesh=None, **options):
    from torch.distributed.fsdp import fully_shard

    model, mesh = network(), mesh or dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh, **options)
    return model


def compiled_ddp(rank, compiler):
    model = DistributedDataParallel(network().append(nn.BatchNorm1d(WIDTH)))
    return train(torch.compile(model, backend=compiler), rank)


def functional(rank, compiler=None):
    from torch.distributed import _functional_collectives as collectives

    group = dist.group.WORLD

    def program(x):
        x = collectives.all_reduce(x * 2, "sum", group) + rank
        x = collectives.all_gather_tensor(x, 0, group) + rank
        x = collectives.all_to_all_single(x, None, None, group) + rank
        x, y = collectives.all_reduce_coalesced([x, x * 3], "max", group)
        x = collectives.reduce_scatter_tensor(x + y, "sum", 0, group) + rank
        return [x, collectives.broadcast(x, 1, group) + rank]

    if compiler:
        torch.compiler.reset()
        program = torch.compile(program, backend=compiler, fullgraph=True)
    return program(values(rank, 4, 3))
