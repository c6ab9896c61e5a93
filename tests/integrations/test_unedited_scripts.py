"""Scripts that never name mixcomm run on it under their own launchers, with Gloo's results."""

from pathlib import Path

import pytest
import torch

from tests.integrations.jobs import LOOPBACK, RANKS, TIMEOUT, run_job

pytestmark = pytest.mark.timeout(3 * TIMEOUT + 30)

SCRIPTS = Path(__file__).parent / "scripts"
TORCHRUN = f"torchrun --nproc-per-node {RANKS} --master-addr {LOOPBACK} --master-port {{port}}"


def command(launcher, script, *flags):
    return [*launcher.split(), SCRIPTS / f"with_{script}.py", ".", *flags]


def results(job):
    return [torch.load(job.folder / f"rank{rank}.pt") for rank in range(RANKS)]


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def on_gloo(words, folder, **variables):
    job = run_job(words, folder / "gloo", **variables)
    assert job.notices() == 0
    assert not (job.folder / "trace").exists()
    return results(job)


def check_replaced(job, expected, ops):
    ours = results(job)
    assert_same(ours, expected)
    assert_same(ours[0]["weights"], ours[1]["weights"])
    assert len(ours[0]["losses"].unique()) > 1
    assert job.carried() >= ops
    assert job.notices() == 1


def compare(words, folder, ops, **variables):
    """Returns the ranks' results, which are the same on both."""
    expected = on_gloo(words, folder, **variables)
    job = run_job(words, folder / "replaced", MIXCOMM_REPLACE="gloo", **variables)
    check_replaced(job, expected, ops)
    return expected


def test_the_scripts_never_name_mixcomm():
    texts = [script.read_text().lower() for script in SCRIPTS.glob("*.py")]
    assert texts
    assert not any("mixcomm" in text or "__compatible_ops__" in text for text in texts)


def test_trainer(tmp_path):
    ops = {"broadcast", "all_reduce", "all_gather"}
    expected = compare(command(TORCHRUN, "trainer"), tmp_path, ops)
    words = command(f"mixcomm run -np {RANKS} --replace gloo", "trainer")
    check_replaced(run_job(words, tmp_path / "mixcomm-run"), expected, ops)


def accelerate_launch(folder):
    """On CPUs it starts several ranks only through mpirun, and only if it has a host file."""
    (folder / "hosts").write_text("localhost\n")
    launcher = (
        f"accelerate launch --cpu --num_processes {RANKS} --mpirun_hostfile ../hosts "
        "--main_process_port {port}"
    )
    as_root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    return command(launcher, "accelerate"), as_root


def test_accelerate(tmp_path):
    words, variables = accelerate_launch(tmp_path)
    ops = {"broadcast", "all_reduce", "all_gather"}
    for result in compare(words, tmp_path, ops, **variables):
        assert len(result["losses"]) == 30  # One a sample, without the last batch's padding


def test_lightning(tmp_path):
    ops = {"broadcast", "all_reduce", "all_gather", "barrier"}
    compare(command("python", "lightning"), tmp_path, ops)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_deepspeed_zero(tmp_path, stage):
    launcher = f"deepspeed --hostfile none --num_accelerators {RANKS} --master_port {{port}}"
    ops = {"broadcast", "all_gather", "reduce_scatter" if stage == 3 else "all_reduce"}
    for result in compare(command(launcher, "deepspeed", "--stage", stage), tmp_path, ops):
        torch.testing.assert_close(result["resumed"], result["weights"])


def test_tensor_parallel(tmp_path):
    compare(command(TORCHRUN, "tensor_parallel"), tmp_path, {"all_reduce", "all_gather"})
