"""Making, steering, failing and ending process groups."""

import gc
import importlib
import inspect
import os

import pytest
import torch
import torch.distributed as dist

import mixcomm
from mixcomm._launcher.local import free_port
from mixcomm._runtime.routing.table import Range, Table
from mixcomm.torch import communicator
from tests.support.pool import mpirun_ranks
from tests.support.scripts import run_script
from tests.torch_front.worlds import TIMEOUT, join, values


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


def second_world(comm):
    """A trainer and an engine of two ranks have a world each, and one more group of all three."""
    helper = dist.distributed_c10d._new_process_group_helper
    join(comm)
    store = dist.group.WORLD.get_group_store()
    dist.destroy_process_group()
    job, rank, size = ("trainer", 0, 1) if comm.rank == 0 else ("engine", comm.rank - 1, 2)
    dist.init_process_group(
        "mixcomm", store=dist.PrefixStore(job, store), rank=rank, world_size=size, timeout=TIMEOUT
    )
    all_three, _ = helper(3, comm.rank, [], "mixcomm", store, group_name="all", timeout=TIMEOUT)
    dist.distributed_c10d._world.pg_group_ranks[all_three] = {r: r for r in range(3)}
    dist.broadcast(weights := values(comm.rank, 4), 0, all_three)
    assert weights.equal(values(0, 4))
    assert (sum_of_ranks(), sum_of_ranks(dist.new_group())) == ((1, 1), (3, 3))[size - 1]
    assert sum_of_ranks(all_three) == 4
    comm.barrier()
    dist.destroy_process_group()


def test_a_second_world(pools):
    pools(3).run(second_world)


def debugged(comm):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    try:
        join(comm)
        gc.collect()
        work = dist.all_reduce(x := torch.ones(1), async_op=True)
        assert (work.wait(), work.is_completed(), x.item()) == (True, True, 2)
        assert (sum_of_ranks(), calls_on("native")) == (3, 2)
        dist.destroy_process_group()
    finally:
        dist.set_debug_level(dist.DebugLevel.OFF)


def test_under_torchs_own_checks(pools):
    pools(2).run(debugged)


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
