"""Making, steering, failing and ending process groups."""

import functools
import importlib
import inspect
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import mixcomm
from mixcomm._launcher.local import free_port
from mixcomm._runtime.routing.table import Range, Table
from mixcomm.communicator import context_of
from mixcomm.torch import communicator
from tests.support.pool import mpirun_ranks
from tests.support.scripts import run_script
from tests.torch_front.worlds import join, values

BRIEF = timedelta(seconds=0.6)


def sum_of_ranks(group=None):
    dist.all_reduce(x := torch.tensor([dist.get_rank() + 1]), group=group)
    return x.item()


def calls_on(backend, group=None):
    return communicator(group).stats()[backend]["ops"]["all_reduce"]["calls"]


def subgroups(rank):
    for members in ([0, 2], [1], [0, 1, 2], [1, 2]):
        group = dist.new_group(members)
        if rank not in members:
            with pytest.raises(ValueError, match="not in the group"):
                communicator(group)
            continue
        assert communicator(group).world_ranks == tuple(members)
        assert (dist.get_backend(group), group.name()) == ("mixcomm", "mixcomm")
        assert sum_of_ranks(group) == sum(members) + len(members)
        dist.destroy_process_group(group)
    if "sort_ranks" in inspect.signature(dist.new_group).parameters:
        backwards = dist.new_group([2, 1, 0], sort_ranks=False)
        dist.all_gather_object(order := [None] * 3, rank, backwards)
        assert order == [2, 1, 0]
        dist.destroy_process_group(backwards)
    with pytest.raises(ValueError, match="backend is gloo"):
        communicator(dist.new_group(backend="gloo"))
    # Last, since from torch 2.14 these put rank 0's count of groups behind the others'.
    for _ in range(2 * (rank > 0)):  # Before that, torch gives both the same name.
        group = dist.new_group([1, 2], use_local_synchronization=True, group_desc="pair")
        assert (sum_of_ranks(group), group.group_desc) == (5, "pair")
        dist.destroy_process_group(group)
    assert sum_of_ranks() == 6


def test_new_group(world):
    world(3, subgroups)


def within_gloo(comm):
    join(comm, "gloo")
    group = dist.new_group([0, 2], backend="mixcomm")
    assert comm.rank == 1 or (sum_of_ranks(group), calls_on("native", group)) == (4, 1)
    comm.barrier()


def test_a_group_within_a_gloo_world(pools):
    pools(3).run(within_gloo)


def by_init_method(comm, method, port):
    if dist.is_initialized():
        dist.destroy_process_group()
    with pytest.raises(ValueError, match="no process group yet"):
        communicator()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MASTER_ADDR", "127.0.0.1")
        patch.setenv("MASTER_PORT", str(port))
        dist.init_process_group("mixcomm", method, rank=comm.rank, world_size=comm.size)
    assert sum_of_ranks() == 3
    closed = communicator()
    dist.destroy_process_group()
    with pytest.raises(mixcomm.CommError, match="closed"):
        closed.barrier()


@pytest.mark.parametrize("method", ["env://", "tcp://127.0.0.1:{port}", "file://{folder}/store"])
def test_init_methods(pools, tmp_path, method):
    port = free_port()
    pools(2).run(by_init_method, method.format(port=port, folder=tmp_path), port)


def steered(comm, variables):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        join(comm)
    for group in (None, dist.new_group()):
        assert (sum_of_ranks(group), calls_on("gloo", group)) == (3, 1)
    group = dist.new_group(pg_options={"backend": "native", "backends": ["gloo"]})
    assert (sum_of_ranks(group), calls_on("native", group)) == (3, 1)
    pair = [(torch.zeros(1), 1 - comm.rank)], [(torch.zeros(1), 1 - comm.rank)]
    communicator(group).exchange(*pair, backend="gloo")
    with pytest.raises(TypeError, match="any of backend, backends, device"):
        dist.new_group(pg_options={"timeout": 1})
    dist.destroy_process_group()


def test_the_backend_variable(pools):
    pools(2).run(steered, {"MIXCOMM_BACKEND": "gloo"})


def test_the_tuning_table(pools, tmp_path):
    path = tmp_path / "table.json"
    Table((2,), {"cpu": {"all_reduce": [Range(None, "gloo")]}}).write(path)
    pools(2).run(steered, {"MIXCOMM_TUNING": str(path)})


def ddp_on_mpi(comm):
    os.environ["MIXCOMM_BACKEND"] = "mpi"
    join(comm)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
    model(values(comm.rank, 3)).backward()
    torch.testing.assert_close(model.module.weight.grad[0], (values(0, 3) + values(1, 3)) / 2)
    assert (calls_on("mpi"), "native" in communicator().stats()) == (1, False)
    group = dist.new_group([1])
    assert comm.rank == 0 or (sum_of_ranks(group), calls_on("mpi", group)) == (2, 1)


def test_mpi_under_ddp(own_ranks):
    pytest.importorskip("mpi4py")
    own_ranks(2, launch=mpirun_ranks).run(ddp_on_mpi)


def absent_from_a_call(rank):
    group = dist.new_group([1, 2], timeout=BRIEF)
    if rank == 1:
        with pytest.raises(mixcomm.CommTimeoutError, match="rank 2") as caught:
            sum_of_ranks(group)
        assert caught.value.ranks == [2]
    assert sum_of_ranks() == 6


def absent_from_new_group(rank):
    if rank == 1:
        with pytest.raises(mixcomm.CommTimeoutError, match=r"new_group\(\[1, 2\]\)") as caught:
            dist.new_group([1, 2], timeout=BRIEF)
        assert caught.value.ranks == [2]
    assert sum_of_ranks() == 6


@pytest.mark.parametrize("absence", [absent_from_a_call, absent_from_new_group])
def test_a_subgroups_timeout_blames_a_global_rank(world, absence):
    world(3, absence)


def own_timeout(rank):
    group, options = dist.group.WORLD, dist.BarrierOptions()
    options.timeout = 10 * BRIEF
    group.barrier(options).wait()
    if rank == 0:
        options.timeout = BRIEF / 6
        with pytest.raises(mixcomm.CommTimeoutError, match=r"within its 0\.1 s"):
            group.barrier(options).wait()


def test_the_timeout_of_one_call(world):
    world(2, own_timeout)


def monitored(rank, name_all):
    group = dist.new_group()
    barrier = group.monitored_barrier
    if torch.__version__ >= (2, 14):  # Earlier releases refuse all backends but Gloo.
        barrier = functools.partial(dist.monitored_barrier, group)
    barrier(100 * BRIEF)
    dist.barrier()
    if rank == 1:
        with pytest.raises(mixcomm.CommTimeoutError, match="not reach monitored_barrier") as caught:
            barrier(BRIEF / 6, wait_all_ranks=name_all)
        assert caught.value.ranks == ([0, 2] if name_all else [0])
    dist.barrier()


@pytest.mark.parametrize("name_all", [False, True])
def test_a_monitored_barrier_names_the_absent(world, name_all):
    world(3, monitored, name_all)


def timeouts(comm):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MIXCOMM_TIMEOUT", "77")
        join(comm, timeout=None)
        groups = None, dist.new_group(timeout=timedelta(seconds=55))
        assert [context_of(communicator(group)).settings.timeout for group in groups] == [77, 55]


def test_the_timeout_variable_replaces_only_torchs_default(pools):
    pools(2).run(timeouts)


def test_an_old_torch_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.7.1+cpu"))
    with pytest.raises(ImportError, match=r"needs torch 2\.8 or newer, but this is 2\.7\.1"):
        importlib.reload(mixcomm.torch._torch_version)


def test_a_script_may_end_with_calls_and_futures_pending(tmp_path):
    source = f"""
        import os, sys, torch, torch.distributed as dist, mixcomm.torch
        rank = int(os.environ["RANK"])
        dist.init_process_group("mixcomm", "file://{tmp_path}/store", rank=rank, world_size=2)
        assert "torch._dynamo" not in sys.modules
        dist.irecv(torch.zeros(1), rank).get_future()
        dist.all_reduce(torch.ones(1 << 22), async_op=True).get_future().then(lambda _: None)
        outs = [torch.zeros(1), torch.zeros(1)]
        work = dist.all_gather(outs, torch.ones(1), async_op=True)
        if rank == 0:
            work.wait()
            print(sum(outs).item())
    """
    results = run_script(source, 2, timeout=60)
    assert [(r.returncode, r.stdout, r.stderr) for r in results] == [(0, "2.0\n", ""), (0, "", "")]
