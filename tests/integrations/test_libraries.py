"""DeepSpeed and Inductor on a group that names mixcomm. `scripts/test-integrations` runs these."""

import pytest

from tests.integrations.jobs import RANKS, TIMEOUT, run_job
from tests.support.pool import RankPool
from tests.torch_front.models import compiled_ddp, functional
from tests.torch_front.worlds import on_both

pytestmark = pytest.mark.timeout(TIMEOUT + 30)

NAMED = """
import deepspeed
import torch

import mixcomm.torch

deepspeed.init_distributed(dist_backend="mixcomm")
assert torch.distributed.get_backend() == "mixcomm"
model = torch.nn.Linear(2, 1, bias=False)
torch.nn.init.zeros_(model.weight)
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.SGD(model.parameters(), lr=1),
    config={"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0},
)
engine.backward(engine(torch.eye(2)[engine.global_rank]).sum())
engine.step()
assert model.weight.tolist() == [[-0.5, -0.5]], model.weight
deepspeed.comm.destroy_process_group()
"""


def test_deepspeed_takes_the_backend_by_name(tmp_path):
    (script := tmp_path / "named.py").write_text(NAMED)
    job = run_job(["mixcomm", "run", "-np", RANKS, script], tmp_path / "job")
    assert job.carried() >= {"broadcast", "all_reduce"}
    assert job.notices() == 0


@pytest.mark.parametrize("run", [compiled_ddp, functional])
def test_inductor(run):
    with RankPool(RANKS) as pool:
        pool.run(on_both, run, "inductor", timeout=TIMEOUT)
