import contextlib
import io
import os
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed

import mixcomm.dist as dist
from mixcomm._bootstrap.environment import detect
from mixcomm._launcher.local import free_port
from mixcomm.communicator import context_of
from mixcomm.torch import communicator
from tests.support.pool import RankPool, mpirun_ranks
from tests.torch_front.worlds import join


@contextlib.contextmanager
def no_world(comm, environment=None):
    if dist.is_initialized():
        dist.destroy_process_group()
    with mock.patch.dict(os.environ, environment or {}, clear=environment is not None):
        yield
        comm.barrier()
        dist.destroy_process_group()


def backends_used(group=None):
    x = torch.ones(1)
    dist.all_reduce(x, group=group)
    torch.distributed.all_reduce(x, group=group)
    assert x == dist.get_world_size(group) ** 2
    return [name for name, entry in communicator(group).stats().items() if entry.get("calls")]


def discovering(comm, backend):
    with no_world(comm), contextlib.redirect_stderr(io.StringIO()) as said:
        assert dist.get_distributed_engine() is None
        dist.init_distributed(backend, timeout=timedelta(seconds=50))
        assert "MASTER_ADDR=127.0.0.1" in said.getvalue()
        assert os.environ["RANK"] == os.environ["LOCAL_RANK"] == str(comm.rank)
        assert dist.get_rank() == dist.get_local_rank() == dist.get_global_rank(None, comm.rank)
        assert dist.get_world_group() is dist.group.WORLD
        assert dist.get_distributed_engine() is dist
        assert context_of(communicator()).settings.timeout == 50
        assert backends_used() == [backend]


def test_ranks_with_no_master_find_one(pool):
    pool.run(discovering, "tcp")


def test_under_mpirun():
    with RankPool(2, launch=mpirun_ranks) as ranks:
        ranks.run(discovering, "mpi")


def under_srun(comm, port):
    slurm = {"JOB_ID": 7, "STEP_ID": 0, "PROCID": comm.rank, "LOCALID": comm.rank}
    slurm |= {"STEP_NUM_TASKS": comm.size, "STEP_NODELIST": "127.0.0.1"}
    environment = {f"SLURM_{name}": str(value) for name, value in slurm.items()}
    with no_world(comm, environment | {"PMIX_RANK": str(comm.rank)}):
        dist.init_distributed("native", distributed_port=port, verbose=False)
        assert os.environ["MASTER_PORT"] == str(port)
        assert detect().started_by_mpi
        assert (dist.get_rank(), dist.get_world_size()) == (comm.rank, comm.size)


def test_under_srun(pool):
    pool.run(under_srun, free_port())


def alone(comm):
    with no_world(comm, {}):
        dist.init_process_group()
        assert (dist.get_rank(), dist.get_world_size(), dist.get_local_rank()) == (0, 1, 0)
        dist.monitored_barrier()


def test_without_a_launcher_a_process_is_alone(pool):
    pool.run(alone)


def by_hand(comm, file):
    with no_world(comm, {}):
        dist.init_processes("torch", "tcp", comm.size, comm.rank, init_method=f"file://{file}")
        assert dist.get_distributed_engine() is torch.distributed
        assert backends_used() == ["tcp"]
        dist.init_processes("mcr_dl", "tcp")
        assert dist.get_distributed_engine() is dist
        with pytest.warns(UserWarning, match="too late for dist_backend, world_size$"):
            dist.init_distributed("mpi", world_size=9)


def test_init_by_hand_and_then_again(pool, tmp_path):
    pool.run(by_hand, tmp_path / "store")


def choosing_a_gpu(comm):
    if dist.is_initialized():
        dist.destroy_process_group()
    place = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "5", "MASTER_ADDR": "127.0.0.1"}
    for backend, has_chosen, expected in [
        ("nccl", False, [1]),
        ("nccl", True, []),
        ("tcp", False, []),
    ]:
        chosen = []
        cuda = {"device_count": lambda: 4, "set_device": chosen.append}
        with (
            mock.patch.dict(os.environ, place | {"MASTER_PORT": "1"}, clear=True),
            mock.patch.multiple(
                torch.cuda, is_initialized=mock.Mock(return_value=has_chosen), **cuda
            ),
            mock.patch("mixcomm.dist._mcr_dl.init_process_group"),
        ):
            dist.init_distributed(backend, use_mcr_dl=True)
        assert chosen == expected


def test_nccl_takes_the_local_ranks_gpu_unless_the_script_has_chosen(pool):
    pool.run(choosing_a_gpu, on=[0])


def subgroups(comm):
    join(comm)
    assert backends_used(dist.new_group(backend="tcp")) == ["tcp"]
    mine, _ = dist.new_subgroups_by_enumeration([[0, 2], [1]], backend="tcp")
    assert dist.get_all_ranks_from_group(mine) == ([1] if comm.rank == 1 else [0, 2])
    assert backends_used(mine) == ["tcp"]
    mine, groups = dist.new_subgroups(1)
    assert (dist.get_process_group_ranks(mine), len(groups)) == ([comm.rank], 3)
    assert backends_used() == ["native"]


def test_subgroups_take_a_backend(pool):
    pool.run(subgroups)


def logging(comm):
    join(comm)
    earlier = dist.new_group()
    dist.init_distributed(config={"comms_logger": {"enabled": True, "prof_all": True}})
    later = dist.new_group()
    assert all(communicator(group).logging for group in (None, earlier, later))
    dist.all_reduce(torch.ones(256), group=later)
    dist.configure(enabled=False)
    dist.broadcast(torch.ones(256), 0, earlier)
    with contextlib.redirect_stdout(io.StringIO()) as said:
        dist.log_summary(show_straggler=True)
    return said.getvalue()


def test_the_log_takes_the_calls_made_while_it_is_on(pool):
    summary, *others = pool.run(logging)
    assert "all_reduce" in summary
    assert "broadcast" not in summary
    assert others == ["", ""]
