"""DeepSpeed, Accelerate and Inductor train as on Gloo. `scripts/test-integrations` runs these."""

import os

import pytest
import torch
import torch.distributed as dist

from mixcomm.torch import communicator
from tests.torch_front.models import STEPS, WIDTH, batch, compiled_ddp, functional, network, whole

pytestmark = pytest.mark.timeout(330)


def as_under_torchrun(rank):
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", DS_ACCELERATOR="cpu")


def assert_that_mixcomm_carried(*ops):
    """In any of the groups that the library made, all of which must be mixcomm's."""
    if dist.get_backend() == "mixcomm":
        stats = [communicator(group).stats() for group in dist.distributed_c10d._world.pg_map]
        assert {op for of_group in stats for op in of_group["native"]["ops"]} >= set(ops)


def zero(rank, stage, folder):
    as_under_torchrun(rank)
    import deepspeed
    from deepspeed.utils import groups, safe_get_full_fp32_param

    # A kernel for inference: it takes long to build, and leaves files in /dev/shm.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.comm.comm.cdb = groups._WORLD_GROUP = None  # They belong to the previous world.
    deepspeed.init_distributed(dist_backend=dist.get_backend())
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.1,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 600,
            "stage3_param_persistence_threshold": 0,
        },
    }
    model, losses = network(), []
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def train(steps):
        for step in steps:
            losses.append(engine(batch(rank, step)).square().mean())
            engine.backward(losses[-1])
            engine.step()
        return [whole(safe_get_full_fp32_param(p)) for p in model.parameters()]

    train(range(STEPS))
    engine.save_checkpoint(path := folder / dist.get_backend())
    weights = train(range(STEPS, 2 * STEPS))
    engine.load_checkpoint(path)
    torch.testing.assert_close(train(range(STEPS, 2 * STEPS)), weights)
    assert_that_mixcomm_carried("all_gather", "reduce_scatter" if stage == 3 else "all_reduce")
    return [whole(loss) for loss in losses] + weights


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_deepspeed_zero(like_gloo, stage, tmp_path):
    like_gloo(zero, stage, tmp_path)


def accelerated(rank):
    as_under_torchrun(rank)
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    assert accelerator.num_processes == 2
    model, samples = network(), torch.randn(30, WIDTH)
    model, optimizer, loader = accelerator.prepare(
        model,
        torch.optim.SGD(model.parameters(), lr=0.1),
        torch.utils.data.DataLoader(samples, batch_size=4, shuffle=True),
    )
    losses = []
    for x in loader:
        with accelerator.accumulate(model):
            each = model(x).square().mean(1)
            accelerator.backward(each.mean())
            optimizer.step()
            optimizer.zero_grad()
        losses.append(accelerator.gather_for_metrics(each.detach()))
    assert len(torch.cat(losses)) == len(samples)
    assert_that_mixcomm_carried("all_gather", "all_reduce")
    return losses + [whole(parameter) for parameter in model.parameters()]


def test_accelerate(like_gloo):
    like_gloo(accelerated)


@pytest.mark.parametrize("run", [compiled_ddp, functional])
def test_inductor(like_gloo, run):
    like_gloo(run, "inductor")
