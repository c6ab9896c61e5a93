"""The submodules and classes that scripts written for MCR-DL import."""

import importlib
import os
import subprocess
import sys
import textwrap
import warnings
from unittest import mock

import pytest
import torch

import mixcomm.dist as dist
from mixcomm.dist import cuda_accelerator, utils
from tests.support.scripts import mpirun
from tests.torch_front.worlds import join

SCRIPT = """
    import os, sys
    import torch
    import mixcomm.dist as mcr_dl
    from mixcomm.dist.comm import mpi_discovery
    from mixcomm.dist.constants import *
    from mixcomm.dist.cuda_accelerator import get_accelerator
    from mixcomm.dist.utils import *

    accelerator = get_accelerator()
    accelerator.set_device(get_local_rank_from_launcher())
    rank, size = get_world_rank_from_launcher(), get_world_size_from_launcher()
    if sys.argv[1] == "torch":
        set_mpi_dist_environemnt("127.0.0.1")
        assert (os.environ["RANK"], os.environ["WORLD_SIZE"]) == (str(rank), "2")
        dist = torch.distributed
        dist.init_process_group(MPI_BACKEND, timeout=default_pg_timeout)
    else:
        mpi_discovery()
        mcr_dl.init_processes("mcr_dl", accelerator.communication_backend_name())
        dist = mcr_dl.get_distributed_engine()
    assert (dist.get_rank(), dist.get_world_size()) == (rank, size)
    assert accelerator.current_device() == int(os.environ["LOCAL_RANK"]) == rank
    x = torch.tensor([rank + 1, accelerator.total_memory(rank)]).to(accelerator.device_name(rank))
    dist.all_reduce(x, async_op=True)
    accelerator.synchronize()
    dist.barrier()
    assert x.tolist() == [3, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    print("done")
"""


@pytest.mark.parametrize(
    ("launcher", "engine"), [("mpirun", "mcr_dl"), ("mpirun", "torch"), ("run", "mcr_dl")]
)
def test_a_script_in_mcr_dls_manner(tmp_path, launcher, engine):
    (script := tmp_path / "script.py").write_text(textwrap.dedent(SCRIPT))
    start = [*mpirun(2), sys.executable]
    if launcher == "run":
        start = [sys.executable, "-m", "mixcomm", "run", "-np", "2"]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    if engine == "torch":
        env["MIXCOMM_REPLACE"] = "mpi"
    # Unlike the SIGKILL of subprocess's timeout, SIGTERM lets a launcher end its ranks.
    command = ["timeout", "-k", "5", "90", *start, script, engine]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (result.returncode, result.stdout.count("done")) == (0, 2), result.stderr


def test_comm_is_the_package_again():
    comm = importlib.import_module("mixcomm.dist.comm")
    assert comm.__all__ == dist.__all__
    assert all(getattr(comm, name) is getattr(dist, name) for name in dist.__all__)


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ("", (0, 1, 0)),
        ("LOCAL_RANK=2", (0, 1, 2)),
        ("RANK=5 WORLD_SIZE=8", (5, 8, 0)),
        ("PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1", (5, 8, 1)),
        ("OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1", (5, 8, 1)),
    ],
)
def test_launcher_queries(environment, expected):
    with mock.patch.dict(os.environ, [pair.split("=") for pair in environment.split()], clear=True):
        assert expected == (
            utils.get_world_rank_from_launcher(),
            utils.get_world_size_from_launcher(),
            utils.get_local_rank_from_launcher(),
        )


def test_a_given_master_address_replaces_the_variable():
    place = {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "1", "MASTER_PORT": "1"}
    with mock.patch.dict(os.environ, place | {"MASTER_ADDR": "localhost"}, clear=True):
        utils.set_mpi_dist_environemnt("127.0.0.1")
        found = [os.environ[name] for name in ("MASTER_ADDR", "RANK", "WORLD_SIZE", "LOCAL_RANK")]
    assert found == ["127.0.0.1", "1", "2", "1"]


def accelerator_with(gpus):
    with mock.patch.object(torch.cuda, "device_count", return_value=gpus):
        return cuda_accelerator.get_accelerator.__wrapped__()


def test_the_cpu_has_a_device_for_each_local_rank():
    cpu = accelerator_with(gpus=0)
    with mock.patch.dict(os.environ, {"RANK": "0", "WORLD_SIZE": "5000"}, clear=True):
        assert cpu.is_available()
        assert cpu.device_count() == 5000
        cpu.set_device(4999)
        cpu.empty_cache()
        assert (cpu.current_device(), cpu.current_device_name()) == (4999, "cpu")
        for method in (cpu.set_device, cpu.device_name, cpu.total_memory, cpu.synchronize):
            with pytest.raises(ValueError, match="5000 is not one of 0 to 4999"):
                method(5000)


def test_gpus_are_torchs():
    gpus = accelerator_with(gpus=2)
    assert gpus.communication_backend_name() == "nccl"
    assert (gpus.device_name(), gpus.device_name(0)) == ("cuda", "cuda:0")
    with mock.patch.object(torch, "cuda", mock.create_autospec(torch.cuda)) as cuda:
        cuda.current_device.return_value, cuda.device_count.return_value = 1, 2
        cuda.get_device_properties.return_value.total_memory = 80
        assert (gpus.current_device_name(), gpus.device_count()) == ("cuda:1", 2)
        assert gpus.total_memory(1) == 80
        gpus.set_device(1)
        gpus.synchronize(1)
        gpus.empty_cache()
    for function in (cuda.get_device_properties, cuda.set_device, cuda.synchronize):
        function.assert_called_once_with(1)
    cuda.empty_cache.assert_called_once_with()


def torchs_functions(comm):
    join(comm)
    assert dist.TorchBackend.has_all_gather_into_tensor()
    assert dist.TorchBackend.has_reduce_scatter_tensor()
    part, whole = torch.tensor([comm.rank]), torch.zeros(3, dtype=torch.int64)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        dist.TorchBackend.get_all_gather_function()(whole, part, group=None, async_op=False)
        dist.TorchBackend.get_reduce_scatter_function()(part, whole)
    assert (whole.tolist(), part.item()) == ([0, 1, 2], 3 * comm.rank)


def test_torch_backend_gives_torchs_functions(pool):
    pool.run(torchs_functions)
