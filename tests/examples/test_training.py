"""The examples learn, and learn the same on mixcomm, on Gloo and on one rank."""

import importlib
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.support.pool import RankPool
from tests.torch_front.worlds import join

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL_GPT = "--layers 2 --width 32 --heads 2 --context 16 --lr 0.01"
SMALL = {
    "gpt": f"{SMALL_GPT} --batch 8 --steps 30",
    "moe": f"{SMALL_GPT} --batch 8 --steps 30 --experts 4",
    "dlrm": "--tables 5 --rows 20 --width 4 --batch 32 --steps 45",
}


@pytest.fixture(scope="module")
def pool():
    with RankPool(2) as ranks:
        yield ranks


def load(name):
    with mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]):
        return importlib.import_module(name)


def prepare(name, flags="", group=None):
    example = load(name)
    args = example.new_parser().parse_args(f"{SMALL[name]} {flags}".split())
    return example.prepare(args, group), args.steps


def train(comm, name, backend):
    join(comm, backend)
    job, steps = prepare(name)
    history = load("trainer").train(job, steps, report_every=15)
    comm.barrier()
    return history.training, history.validation, [p.tolist() for p in job.model.parameters()]


@pytest.mark.parametrize(("name", "share_left"), [("gpt", 0.6), ("moe", 0.6), ("dlrm", 0.95)])
def test_the_loss_falls_exactly_as_on_gloo(pool, name, share_left):
    ours = pool.run(train, name, "mixcomm")
    assert ours == pool.run(train, name, "gloo")
    validation = ours[0][1]
    assert validation[max(validation)] < share_left * validation[0]


def against_one_rank(comm, name, flags):
    join(comm)
    alone, _ = dist.new_subgroups(1)
    losses = []
    for group, batch in ((None, 4), (alone, 8)):
        job, _ = prepare(name, f"{flags} --batch {batch}", group)
        # Unlike the examples' own optimizers, it shows a gradient of the wrong scale.
        job.optimizer = torch.optim.SGD(job.model.parameters(), lr=1)
        losses.append([job.mean_over_ranks(job.step()) for _ in range(3)] + [job.validate()])
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


# Of 64 experts some get no token. The balancing loss is each rank's own, and so is left out.
@pytest.mark.parametrize(
    ("name", "flags"),
    [("gpt", ""), ("gpt", "--shard"), ("moe", "--balance 0 --experts 64"), ("dlrm", "")],
)
def test_two_ranks_learn_what_one_does_from_both_batches(pool, name, flags):
    pool.run(against_one_rank, name, flags)


def sharded_losses(comm):
    join(comm)
    losses = []
    for flags in ("", "--compress int4", "--compress int4 --compress-weights int8"):
        job, _ = prepare("gpt", f"--shard {flags}")
        losses.append(load("trainer").train(job, steps=6, report_every=3).validation[6])
    return losses


def test_each_codec_changes_a_sharded_run_a_little(pool):
    losses, _ = pool.run(sharded_losses)
    assert len(set(losses)) == 3
    assert losses == pytest.approx([losses[0]] * 3, rel=0.02)


def bad_flags(comm, short_text):
    join(comm)
    for name, flags, text in [
        ("gpt", "--heads 3", "not a multiple of --heads"),
        ("gpt", f"--text {short_text}", "has 5 bytes, and needs at least 170"),
        ("gpt", "--shard --optimizer lamb", "needs whole weights"),
        ("gpt", "--compress int8 --compress-weights int8", "needs --shard and --compress"),
        ("gpt", "--shard --compress-weights int8", "needs --shard and --compress"),
        ("moe", "--experts 3", "not a multiple of the 2 ranks"),
        ("dlrm", "--tables 1", "without one"),
    ]:
        with pytest.raises(SystemExit, match=text):
            prepare(name, flags)


def test_impossible_shapes_are_explained(pool, tmp_path):
    (tmp_path / "short.txt").write_text("short")
    pool.run(bad_flags, tmp_path / "short.txt")


@pytest.mark.slow
def test_the_command_line(tmp_path):
    (tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog\n" * 50)
    flags = [*SMALL["gpt"].split(), "--text", tmp_path / "text"]
    result = subprocess.run(
        [sys.executable, "-m", "mixcomm", "run", "-np", "2", EXAMPLES / "gpt.py", *flags],
        env={name: value for name, value in os.environ.items() if not name.startswith("MIXCOMM_")},
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert (result.returncode, result.stderr) == (0, "")
    first, last = (float(line.split()[3]) for line in result.stdout.splitlines())
    assert last < first / 4
