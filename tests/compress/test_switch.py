"""`MIXCOMM_COMPRESS`, which compresses models that the script has not asked to compress."""

import contextlib
import copy
import io
import os
import pickle
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.algorithms.join import Join

import mixcomm
from mixcomm import _switch_notices
from mixcomm._tools.cli import main
from mixcomm.optim import OneBitAdam
from mixcomm.settings import load_settings
from mixcomm.torch import register_compression
from tests.compress.test_hook import (
    gradient,
    hooked,
    in_group,
    is_exact,
    new_ddp,
    new_model,
    true_gradient,
)
from tests.torch_front.worlds import run as run_command

MIXCOMM = (sys.executable, "-m", "mixcomm")
LEFT_ALONE = "mixcomm: MIXCOMM_COMPRESS leaves one {} model as it is: {}"


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        (" INT8 ", "int8"),
        ("int4,weights=int8", "int4,weights=int8"),
        ("Weights = bf16; fp16,", "fp16,weights=bf16"),
        ("int8 weights=none", "int8"),
        *((text, "None") for text in ("", " ", "0", "Off", "none", "false")),
    ],
)
def test_the_value_is_read_as_users_type_it(text, meaning):
    assert str(load_settings({"MIXCOMM_COMPRESS": text}).compress) == meaning


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("1bit", "use int8 or int4, or train with mixcomm.optim.OneBitAdam"),
        ("int8,weights=int4", "weights take one of int8, bf16, fp16"),
        ("int8,weights=", "weights take one of"),
        *(
            (text, "expected one of int8, int4, bf16, fp16 or off")
            for text in ("1", "int8,int4", "weights=int8", "off,weights=int8", "int8,weight=int8")
        ),
    ],
)
def test_a_bad_value_says_what_to_use(text, advice):
    with pytest.raises(ValueError, match=f"MIXCOMM_COMPRESS='{text}': .*{advice}"):
        load_settings({"MIXCOMM_COMPRESS": text})


@contextlib.contextmanager
def switched(value):
    """As in a new process. It gives what this rank writes to stderr."""
    _switch_notices._say.cache_clear()
    with (
        mock.patch.dict(os.environ, MIXCOMM_COMPRESS=value),
        mock.patch.object(_switch_notices, "_job", _switch_notices._Job()),
        contextlib.redirect_stderr(io.StringIO()) as stderr,
    ):
        yield stderr


def under_switch(comm, value, store, job):
    with switched(value) as stderr:
        in_group(comm, "mixcomm", store, job)
    return [line for line in stderr.getvalue().splitlines() if line.startswith("mixcomm: ")]


@pytest.fixture
def notices_of(layout, tmp_path):
    def run(job, value="int8", hosts=(2,)):
        first, *others = layout(*hosts).run(under_switch, value, tmp_path / "store", job)
        assert not any(others)
        return first

    return run


def train_and_copy():
    ddp, (by_hand, _) = new_ddp(), hooked("int8", seed=0)
    if dist.get_rank() == 0:
        with torch.no_grad():
            ddp(torch.ones(9))  # One rank may evaluate by itself.
    for step in range(3):
        assert torch.equal(gradient(ddp, step), gradient(by_hand, step))
    assert b"mixcomm" not in pickle.dumps(ddp)
    assert not is_exact(copy.deepcopy(ddp), 0)
    assert not is_exact(ddp, 3)
    with pytest.raises(RuntimeError, match="register yours before the first forward pass"):
        ddp.register_comm_hook(None, allreduce_hook)
    with pytest.warns(UserWarning, match="divide_by_initial_world_size"):
        Join([ddp], divide_by_initial_world_size=False)

    ddp = new_ddp()
    with Join([ddp]):
        if dist.get_rank():  # The other rank has no inputs.
            ours, truth = gradient(ddp, 0), gradient(new_model(), 0) / 2
            assert 0 < (ours - truth).norm() < 0.05 * truth.norm()


def test_every_ddp_is_compressed_and_rank_0_says_so_once(notices_of):
    assert notices_of(train_and_copy, "int8,weights=bf16") == [
        "mixcomm: compressing DDP's gradients with int8; weights=bf16 is only for FSDP2",
        LEFT_ALONE.format(
            "DDP", "the model already has a communication hook, and DDP takes only one"
        ),
    ]


def train_what_cannot_be_compressed():
    own, built_in = new_ddp(), new_ddp()
    own.register_comm_hook(None, allreduce_hook)
    built_in._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
    on_gloo = new_ddp(process_group=dist.new_group(backend="gloo"))
    assert all(is_exact(ddp, 0) for ddp in (own, built_in, on_gloo))
    new_ddp(new_model().double())(torch.ones(9).double()).sum().backward()
    alone = new_ddp(process_group=dist.new_subgroups(1)[0])
    assert torch.equal(gradient(alone, 0), gradient(new_model(), 0))
    Join([new_ddp()], divide_by_initial_world_size=False)
    ddp = new_ddp()
    _optimizer = OneBitAdam(ddp.parameters())
    gradient(ddp, 0)


def test_a_model_that_is_left_alone_gets_the_reason(notices_of):
    reasons = [
        "the model already has a communication hook",
        "its group is gloo's",
        "0.weight has dtype torch.float64",
        "its group has only one rank",
        "a hook cannot follow Join's",
        "a mixcomm optimizer averages",
    ]
    for notice, reason in zip(notices_of(train_what_cannot_be_compressed), reasons, strict=True):
        assert notice.startswith(LEFT_ALONE.format("DDP", reason))


def train_within_and_across_hosts():
    within, across = dist.new_group([0, 1]), dist.new_group([0, 2])
    if dist.get_rank() != 2:
        assert is_exact(new_ddp(process_group=within), 0)
    if dist.get_rank() != 1:
        truth = (gradient(new_model(), 0, 0) + gradient(new_model(), 0, 2)) / 2
        error = gradient(new_ddp(process_group=across), 0) - truth
        assert 0 < error.norm() < 0.1 * truth.norm()


def test_a_subgroup_within_a_host_stays_exact(notices_of):
    within, across = notices_of(train_within_and_across_hosts, hosts=(2, 1))
    assert within.startswith(LEFT_ALONE.format("DDP", "its group lies within one host"))
    assert across == "mixcomm: compressing DDP's gradients with int8"


def sharded():
    from torch.distributed.fsdp import fully_shard

    model, mesh = new_model(), dist.DeviceMesh.from_group(dist.group.WORLD, "cpu")
    fully_shard(model[2], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train_sharded():
    model, by_hand = sharded(), sharded()
    with pytest.raises(ValueError, match="warmup_steps=2 is for DDP"):
        register_compression(by_hand, "int4", warmup_steps=2)
    register_compression(by_hand, "int4", "int8")
    for step in range(2):
        batch = torch.randn(
            5, 9, generator=torch.Generator().manual_seed(2 * step + dist.get_rank())
        )
        gradients = []
        for each in model, by_hand:
            each.zero_grad()
            each(batch).square().sum().backward()
            gradients.append(torch.cat([p.grad.full_tensor().flatten() for p in each.parameters()]))
        truth = true_gradient(step)
        assert torch.equal(*gradients)
        assert 0.01 < (gradients[0] - truth).norm() / truth.norm() < 0.35


def test_fsdp2(notices_of):
    assert notices_of(train_sharded, "int4,weights=int8") == [
        "mixcomm: compressing FSDP2's gradients with int4, and its weights with int8",
        LEFT_ALONE.format("FSDP2", "the model already has compression, or collectives of its own"),
    ]


def start_with(comm, values, store):
    with switched(values[comm.rank]), pytest.raises(mixcomm.MismatchError) as caught:
        in_group(comm, "mixcomm", store, None)
    return str(caught.value)


@pytest.mark.parametrize("other", ["", "int8,weights=int8"])
def test_ranks_that_differ_are_caught_at_the_start(layout, tmp_path, other):
    for message in layout(2).run(start_with, ["int8", other], tmp_path / "store"):
        assert f"MIXCOMM_COMPRESS (rank 0: int8; rank 1: {other or 'off'})" in message


ON_GLOO = """
import torch

torch.distributed.init_process_group("gloo")
list(torch.utils.data.DataLoader(range(2), num_workers=1))
torch.distributed.destroy_process_group()
"""


def test_a_job_that_never_came_near_mixcomm_says_what_it_lacks(tmp_path):
    (script := tmp_path / "script.py").write_text(ON_GLOO)
    result = run_command(*MIXCOMM, "run", "-np", 2, "--compress", "INT8", script)
    assert [line for line in result.stderr.splitlines() if "mixcomm: " in line] == [
        "mixcomm: nothing was compressed by MIXCOMM_COMPRESS=int8: "
        "none of torch's process groups was mixcomm's, so add MIXCOMM_REPLACE=gloo"
    ]


def test_the_commands_know_the_setting(capsys, monkeypatch):
    monkeypatch.setenv("MIXCOMM_COMPRESS", "Int4, weights=int8")
    assert main(["info"]) == 0
    assert ["compress", "int4,weights=int8"] in map(str.split, capsys.readouterr().out.splitlines())
    assert main(["run", "-np", "2", "--compress", "1bit", __file__]) != 0
    assert "compress='1bit': 1bit needs error feedback" in capsys.readouterr().err
