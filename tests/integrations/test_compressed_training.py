"""`MIXCOMM_COMPRESS` under the frameworks and their launchers, and the DDP hook under Lightning."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from mixcomm._tracing.trace import read_trace
from tests.integrations.jobs import RANKS, TIMEOUT, run_job
from tests.integrations.test_unedited_scripts import (
    TORCHRUN,
    accelerate_launch,
    assert_same,
    command,
    on_gloo,
    results,
)

pytestmark = pytest.mark.timeout(3 * TIMEOUT + 30)

PAIR = Path(__file__).with_name("lightning_pair.py")
SWITCH = {"MIXCOMM_REPLACE": "gloo", "MIXCOMM_COMPRESS": "int8"}
COMPRESSING = "mixcomm: compressing DDP's gradients with int8"
NOTHING = "mixcomm: nothing was compressed by MIXCOMM_COMPRESS=int8: "


def notices(job):
    """A progress bar may have begun the line."""
    lines = (
        line[line.find("mixcomm: ") :] for line in job.stderr.splitlines() if "mixcomm: " in line
    )
    return [line for line in lines if "carrying" not in line]


def sizes_of(job, op):
    """The bytes of each of rank 0's calls."""
    trace = read_trace(job.folder / "trace")
    return trace.ranks[0].find(op=trace.names["op"].index(op))["bytes"]


def check_compressed(job, expected, steps):
    ours = results(job)
    assert notices(job) == [COMPRESSING]
    assert_same(ours[0]["weights"], ours[1]["weights"])
    torch.testing.assert_close(ours[0]["losses"], expected[0]["losses"], rtol=0.02, atol=0)
    assert not torch.equal(ours[0]["losses"], expected[0]["losses"])
    model_bytes = sum(weight.nbytes for weight in ours[0]["weights"].values())
    payloads = sizes_of(job, "all_to_all")
    assert len(payloads) == steps
    # Each parameter has blocks of its own, and each rank gets equally many.
    blocks = sum(-(-weight.numel() // 256) for weight in ours[0]["weights"].values())
    assert payloads.max() <= 264 * (blocks + RANKS - 1)
    assert sizes_of(job, "all_reduce").max(initial=0) < model_bytes / 10


def test_trainer_and_its_checkpoints(tmp_path):
    expected = on_gloo(command(TORCHRUN, "trainer"), tmp_path)
    launcher = f"mixcomm run -np {RANKS} --replace gloo --compress int8"
    whole = run_job(command(launcher, "trainer"), tmp_path / "whole")
    check_compressed(whole, expected, steps=8)
    words = command(TORCHRUN, "trainer", whole.folder / "checkpoint-4")
    check_compressed(run_job(words, tmp_path / "resumed", **SWITCH), expected, steps=4)


def test_accelerate(tmp_path):
    words, variables = accelerate_launch(tmp_path)
    expected = on_gloo(words, tmp_path, **variables)
    check_compressed(run_job(words, tmp_path / "on", **SWITCH, **variables), expected, steps=2)


def test_lightning(tmp_path):
    words = command("python", "lightning")
    check_compressed(run_job(words, tmp_path / "on", **SWITCH), on_gloo(words, tmp_path), steps=8)


def test_lightning_takes_the_state_and_hook_or_the_user_is_warned(tmp_path):
    job = run_job(["python", PAIR], tmp_path / "job", MIXCOMM_REPLACE="gloo")
    for rank in range(RANKS):
        steps = json.loads((job.folder / f"rank{rank}.json").read_text())
        assert steps == {"resumed": 8, "AsOnCuda": [4, False], "DDPStrategy": [0, True]}


def test_lightning_spawns_ranks_with_the_state(tmp_path):
    job = run_job(["python", PAIR, "spawn"], tmp_path / "job", MIXCOMM_REPLACE="gloo")
    assert len(sizes_of(job, "all_to_all")) == 2  # of 8 steps, after a warm-up of 6


COMPILED = """
import torch, mixcomm.torch
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

def layers():
    return torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Tanh(), torch.nn.Linear(32, 32))

def train(forward):
    for _ in range(3):
        forward(torch.randn(4, 32)).sum().backward()

torch.distributed.init_process_group("mixcomm")
train(torch.compile(DistributedDataParallel(layers()), backend="aot_eager"))
train(DistributedDataParallel(torch.compile(layers(), backend="aot_eager")))
ddp = DistributedDataParallel(layers())
train(torch.compile(lambda x: ddp(x).square(), backend="aot_eager"))
train(torch.compile(fully_shard(layers()), backend="aot_eager"))
torch.distributed.destroy_process_group()
"""


def run_source(launcher, source, folder):
    (script := folder / "script.py").write_text(source)
    return run_job([*launcher.split(), script], folder / "job", MIXCOMM_COMPRESS="int8")


def test_compiled_models_of_a_script_that_names_the_backend(tmp_path):
    job = run_source(TORCHRUN, COMPILED, tmp_path)
    assert notices(job) == [COMPRESSING, COMPRESSING.replace("DDP", "FSDP2")]
    assert len(sizes_of(job, "all_to_all")) == 4 * 3


WITH_WORKERS = """
import torch

if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    list(torch.utils.data.DataLoader(range(2), num_workers=1, multiprocessing_context="spawn"))
    torch.distributed.destroy_process_group()
"""
OWN_RANKS = """
import torch, mixcomm.torch

def rank(index):
    torch.distributed.init_process_group("mixcomm", rank=index, world_size={size})

if __name__ == "__main__":
    torch.multiprocessing.start_processes(rank, nprocs={size}, start_method="{method}")
"""
ALONE = "import torch; torch.ones(1, requires_grad=True).exp().backward()"


@pytest.mark.parametrize(
    ("launcher", "source", "reason"),
    [
        (TORCHRUN, WITH_WORKERS, "none of torch's process groups was mixcomm's, so add MIXCOMM_"),
        ("python", OWN_RANKS.format(size=2, method="fork"), "no DDP or FSDP2 model ran"),
        ("python", OWN_RANKS.format(size=1, method="spawn"), "the job had only one rank"),
        ("python", ALONE, "the script ran as one rank"),
    ],
    ids=["agent and workers", "forked", "spawned", "alone"],
)
def test_only_rank_0_says_that_nothing_was_compressed(tmp_path, launcher, source, reason):
    (notice,) = notices(run_source(launcher, source, tmp_path))
    assert notice.startswith(NOTHING + reason)


def test_a_bad_value_does_not_break_importing_torch():
    source = (
        "import torch.distributed as dist; print('imported');"
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)"
    )
    environ = os.environ | {"MIXCOMM_COMPRESS": "1bit"}
    command = [sys.executable, "-c", source]
    result = subprocess.run(command, env=environ, capture_output=True, text=True, timeout=TIMEOUT)
    assert result.stdout == "imported\n"
    assert "1bit needs error feedback" in result.stderr.splitlines()[-1]
