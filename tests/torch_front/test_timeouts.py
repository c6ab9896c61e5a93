"""A group's timeout, a call's own, and the monitored barrier."""

import functools
import threading
import time
import warnings
from datetime import timedelta

import pytest
import torch.distributed as dist

import mixcomm
from mixcomm.communicator import context_of
from mixcomm.torch import communicator
from tests.support.pool import mpirun_ranks
from tests.torch_front.test_groups import sum_of_ranks
from tests.torch_front.worlds import IS_A_BACKEND, join, torchrun

BRIEF = timedelta(seconds=0.6)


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
    if IS_A_BACKEND:  # Earlier releases refuse all backends but Gloo.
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


def set_timeout(timeout, group):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", FutureWarning)
        dist.distributed_c10d._set_pg_timeout(timeout, group)


def lowered(rank, while_waiting):
    group = dist.new_group()
    if rank == 0:
        lower = threading.Timer(0.2 * while_waiting, set_timeout, (BRIEF / 2, group))
        lower.start()
        if not while_waiting:
            lower.join()
        with pytest.raises(mixcomm.CommTimeoutError, match="rank 1"):
            sum_of_ranks(group)
    dist.barrier()


@pytest.mark.parametrize("while_waiting", [False, True])
def test_a_timeout_can_be_lowered(world, while_waiting):
    world(2, lowered, while_waiting)


def outlasted(rank, how):
    group = dist.new_group()
    set_timeout(BRIEF / 3, group)
    with pytest.raises(ValueError, match="must be positive"):
        group.set_timeout(timedelta(0))
    if how == "raised":
        group.set_timeout(100 * BRIEF)
    time.sleep(rank * 1.5)
    if how == "monitored":
        group.monitored_barrier(100 * BRIEF)
    elif how == "own":
        (options := dist.BarrierOptions()).timeout = 100 * BRIEF
        group.barrier(options).wait()
    else:
        assert sum_of_ranks(group) == 3
    assert not context_of(communicator(group)).group.failed


@pytest.mark.parametrize("how", ["raised", "own", "monitored"])
def test_a_longer_timeout_holds_too(world, how):
    world(2, outlasted, how)


def split_after_a_change(_rank):
    dist.group.WORLD.set_timeout(timedelta(seconds=77))
    with communicator().split(0) as child:
        assert context_of(child).group.timeout == 77


def test_a_communicator_split_later_has_the_new_timeout(world):
    world(2, split_after_a_change)


def monitored_on(comm, backend):
    join(comm)
    group = dist.new_group(pg_options={"backend": backend})
    group.monitored_barrier(100 * BRIEF)
    assert communicator(group).stats()[backend]["ops"]["barrier"]["calls"] == 1
    if comm.rank == 0:
        with pytest.raises(mixcomm.CommTimeoutError, match="rank 1 did not reach"):
            group.monitored_barrier(BRIEF / 6)
    comm.barrier(backend="native")


@pytest.mark.parametrize("backend", ["tcp", "gloo"])
def test_a_monitored_barrier_on_another_backend(pools, backend):
    pools(2).run(monitored_on, backend)


def test_a_monitored_barrier_on_mpi(own_ranks):
    pytest.importorskip("mpi4py")
    own_ranks(2, launch=mpirun_ranks).run(monitored_on, "mpi")


RESTARTED = """
import os, signal, threading, time
from datetime import timedelta
import torch.distributed as dist
import mixcomm.torch

dist.init_process_group("mixcomm")
rank, barrier = dist.get_rank(), dist.group.WORLD.monitored_barrier
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    if rank == 1:  # It dies within the barrier.
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGKILL)).start()
        barrier(timedelta(seconds=60))
    time.sleep(60)
elif rank == 0:
    try:
        barrier(timedelta(seconds=0.3))
    except mixcomm.CommTimeoutError as error:
        print(error)
else:
    while not mixcomm.communicator.context_of(mixcomm.torch.communicator()).group.failed:
        time.sleep(0.01)
    os._exit(0)
"""


def test_a_monitored_barrier_keeps_its_timeout_after_a_restart(tmp_path):
    (script := tmp_path / "restarted.py").write_text(RESTARTED)
    result = torchrun("--max-restarts=1", script)
    assert result.stdout == "rank 1 did not reach monitored_barrier within 0.3 s\n"
