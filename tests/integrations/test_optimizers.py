"""The 1-bit optimizers within frameworks. Each script makes its own checks, on both ranks."""

from pathlib import Path

import pytest

from tests.integrations.jobs import TIMEOUT, run_job
from tests.integrations.test_unedited_scripts import TORCHRUN

pytestmark = pytest.mark.timeout(TIMEOUT + 30)

SCRIPTS = Path(__file__).parent / "optimizer_scripts"


def run(framework, folder, **variables):
    return run_job([*TORCHRUN.split(), SCRIPTS / f"in_{framework}.py"], folder / "job", **variables)


def test_deepspeeds_zero_is_refused(tmp_path):
    assert "all_reduce" in run("deepspeed", tmp_path).carried()


@pytest.mark.parametrize(
    ("framework", "replaced"),
    [("trainer", ""), ("trainer", "gloo"), ("accelerate", ""), ("lightning", "")],
)
def test_a_framework_that_wraps_the_model_in_ddp(tmp_path, framework, replaced):
    job = run(framework, tmp_path, MIXCOMM_REPLACE=replaced)
    assert job.notices() == bool(replaced)
    assert "same gradients" not in job.stderr
