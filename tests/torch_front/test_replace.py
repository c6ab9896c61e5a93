"""`MIXCOMM_REPLACE`, on scripts that never name mixcomm."""

import json
import subprocess
import sys

import pytest

from mixcomm._tracing.trace import read_trace
from mixcomm.settings import load_settings
from tests.support.scripts import mpirun
from tests.torch_front.worlds import IS_A_BACKEND, run, torchrun

SCRIPT = """
import json, sys, time
from datetime import timedelta
import torch, torch.distributed as dist
from torch.distributed import init_process_group, new_group

init_process_group(*sys.argv[1:2], timeout=timedelta(seconds=60))
rank, names = dist.get_rank(), [dist.get_backend(), dist.get_backend_config()]
groups = [None, new_group([1]), *(new_group(backend=name) for name in sys.argv[2:])]
x = torch.full((len(groups),), rank + 1.0)
for index, group in enumerate(groups):
    if group != dist.GroupMember.NON_GROUP_MEMBER:
        dist.all_reduce(x[index:], group=group)
dist.all_gather_object(results := [None] * 2, x.tolist())
if names[0] == "gloo":
    time.sleep(0.5 * (rank == 0))  # Gloo lets rank 0 be late.
    dist.monitored_barrier(timeout=timedelta(seconds=30 if rank == 0 else 0.1))
if rank == 0:
    print(json.dumps([*names, results, dist.is_mpi_available()]))
dist.barrier()
dist.destroy_process_group()
"""
MIXCOMM = sys.executable, "-m", "mixcomm"


@pytest.fixture
def script(tmp_path):
    (path := tmp_path / "script.py").write_text(SCRIPT)
    return path


def sums_carried(folder):
    """The sizes of the groups on which rank 1 made an all-reduce."""
    trace = read_trace(folder)
    return [
        len(trace.communicators[call["communicator"]])
        for call in trace.ranks[1].find()
        if trace.names["op"][call["op"]] == "all_reduce"
    ]


def notices(result):
    return [line for line in result.stderr.splitlines() if line.startswith("mixcomm")]


def under_torchrun(names, *arguments, **variables):
    return torchrun(*arguments, MIXCOMM_REPLACE=names, **variables)


def under_mixcomm_run(names, *arguments, **variables):
    return run(*MIXCOMM, "run", "-np", 2, "--replace", names, *arguments, **variables)


def under_mpirun(names, *arguments, **variables):
    return run(*mpirun(2), sys.executable, *arguments, MIXCOMM_REPLACE=names, **variables)


@pytest.mark.parametrize(
    ("launch", "asked"),
    [
        (under_torchrun, []),
        (under_mixcomm_run, ["gloo"]),
        (under_mixcomm_run, ["cpu:gloo"]),
        (under_mpirun, ["gloo"]),
    ],
)
def test_a_script_for_gloo(script, tmp_path, launch, asked):
    result = launch("gloo", script, *asked, MIXCOMM_TRACE=str(tmp_path))
    name, config, sums, has_mpi = json.loads(result.stdout)
    assert (name, sums, has_mpi) == ([*asked, "undefined"][0], [[3, 3], [3, 3]], False)
    assert config.startswith("cpu:gloo")
    assert sums_carried(tmp_path) == [2, 1]
    assert notices(result) == ["mixcomm: carrying torch's gloo groups"]


def test_a_script_for_mpi_on_a_torch_without_it(script, tmp_path):
    result = under_mpirun("mpi", script, "mpi", MIXCOMM_TRACE=str(tmp_path), MIXCOMM_BACKEND="mpi")
    assert json.loads(result.stdout) == ["mpi", "cpu:mpi,cuda:mpi", [[3, 3], [3, 3]], True]
    assert sums_carried(tmp_path) == [2, 1]
    assert notices(result) == ["mixcomm: carrying torch's mpi groups"]


@pytest.mark.parametrize(
    ("names", "asked", "carried"),
    [
        ("nccl", ["nccl", "gloo"], [2, 1]),
        ("nccl", ["gloo", "nccl"], [2]),
        ("NCCL, gloo", ["cpu:gloo,cuda:nccl", "gloo"], [2, 1, 2]),
    ],
)
def test_only_the_backends_named_are_replaced(script, tmp_path, names, asked, carried):
    result = under_mixcomm_run(names, script, *asked, MIXCOMM_TRACE=str(tmp_path))
    name, _, sums, _ = json.loads(result.stdout)
    assert (name, sums) == (asked[0], [[3, 3, 6], [3, 3, 6]])
    assert sums_carried(tmp_path) == carried
    assert len(notices(result)) == 1


def test_one_backend_of_two(script, tmp_path):
    result = under_mixcomm_run("nccl", script, "cpu:gloo,cuda:nccl", MIXCOMM_TRACE=str(tmp_path))
    assert sums_carried(tmp_path) == ([] if IS_A_BACKEND else [2, 1])
    assert ("needs torch 2.14" in result.stderr) != IS_A_BACKEND


def test_without_the_variable_torch_is_untouched():
    source = """if True:
        import sys, torch.distributed as dist
        assert not [name for name in sys.modules if name.startswith("mixcomm")]
        assert not hasattr(dist.distributed_c10d._new_process_group_helper, "__wrapped__")
        print(dist.Backend._plugins, "mixcomm" in dist.Backend.backend_list)
    """
    assert run(sys.executable, "-c", source).stdout == "{} False\n"


@pytest.mark.parametrize("module", ["mixcomm.torch", "mixcomm.compress", "mixcomm.backends.gloo"])
def test_torch_may_be_imported_by_mixcomm_itself(module):
    source = f"""if True:
        import {module}, torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        from mixcomm.torch import communicator
        print(communicator())
    """
    result = run(sys.executable, "-c", source, MIXCOMM_REPLACE="gloo")
    assert result.stdout == "<mixcomm.Communicator: rank 0 of 1>\n"


@pytest.mark.parametrize("name", ["gloo", "nccl"])
def test_the_timeout_variable_replaces_each_backends_default(name):
    source = f"""if True:
        import torch.distributed as dist
        dist.init_process_group("{name}", store=dist.HashStore(), rank=0, world_size=1)
        from mixcomm.communicator import context_of
        from mixcomm.torch import communicator
        print(context_of(communicator()).settings.timeout)
    """
    result = run(sys.executable, "-c", source, MIXCOMM_REPLACE=name, MIXCOMM_TIMEOUT="77")
    assert float(result.stdout) == 77


def test_the_benchmark_does_not_take_mixcomm_for_its_peer():
    flags = "-np", 1, "--dist", "mixcomm,torch", "--barrier", "-n", 3, "-w", 1
    result = run(*MIXCOMM, "bench", *flags, MIXCOMM_REPLACE="gloo")
    assert "torch/gloo is skipped: MIXCOMM_REPLACE" in result.stdout + result.stderr


@pytest.mark.parametrize("text", ["gloo,nccl", "Gloo, NCCL,", " gloo nccl gloo", "gloo;nccl"])
def test_the_list_as_people_type_it(text):
    assert load_settings({"MIXCOMM_REPLACE": text}).replace == ("gloo", "nccl")


@pytest.mark.parametrize(
    ("command", "variables", "message"),
    [
        (["-c", "import torch"], {"MIXCOMM_REPLACE": "1"}, "REPLACE='1': expected one or more of"),
        (["--replace", "glue"], {}, "replace='glue': expected one or more of gloo, nccl, mpi"),
        (["--replace", "gloo"], {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}, "unset TORCH_DEVICE"),
    ],
)
def test_what_cannot_work_is_refused(script, monkeypatch, command, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    if command[0] == "--replace":
        command = ["-m", "mixcomm", "run", "-np", "1", *command, script]
    result = subprocess.run([sys.executable, *command], capture_output=True, text=True, timeout=60)
    assert result.returncode != 0
    assert message in result.stderr
