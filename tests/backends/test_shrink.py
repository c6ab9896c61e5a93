"""Survivors go on with a new Gloo, also if they lose another rank while it connects."""

import os
import signal
import time

import numpy as np
import pytest
import torch

import mixcomm
from mixcomm.backends._common.control_store import ControlStore
from mixcomm.elastic import DataParallel
from tests.support.pool import RankPool


def signal_within_next_connect(number):
    """Once this rank has posted its address, its peers wait for it in Gloo and not in the store."""
    post = ControlStore.set

    def post_and_signal(store, key, value):
        post(store, key, value)
        time.sleep(0.1)
        os.kill(os.getpid(), number)

    ControlStore.set = post_and_signal


def lose_rank_0(comm, second=None, number=None):
    if comm.rank == 0:
        time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGKILL)
    if comm.rank == second:
        signal_within_next_connect(number)
    with pytest.raises(mixcomm.PeerLostError):
        comm.all_reduce(np.ones(1 << 18))
    began = time.monotonic()
    with comm.shrink() as smaller:
        took = time.monotonic() - began
        x = np.array([10**comm.rank])
        smaller.all_reduce(x)
        assert "all_reduce" in smaller.stats()["gloo"]["ops"]
        return list(smaller.world_ranks), int(x[0]), took


def test_a_death():
    with RankPool(3, backend="gloo") as pool:
        pool.start(lose_rank_0)
        for ranks, total, took in pool.results(on=[1, 2]):
            assert (ranks, total) == ([1, 2], 110)
            assert took < 5


@pytest.mark.parametrize(("second", "number"), [(3, signal.SIGKILL), (2, signal.SIGSTOP)])
def test_another_rank_is_lost_while_gloo_connects(second, number):
    survivors = [rank for rank in (1, 2, 3) if rank != second]
    with RankPool(4, backend="gloo", heartbeat_timeout=1.5) as pool:
        pool.start(lose_rank_0, second, number)
        for ranks, total, _ in pool.results(on=survivors):
            assert (ranks, total) == (survivors, sum(10**rank for rank in survivors))


def train_through_two_deaths(world):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with DataParallel(model, optimizer, backend="gloo", interface="lo") as job:
        if world.rank == 1:
            signal_within_next_connect(signal.SIGKILL)
        while job.steps < 4:
            if (world.rank, job.steps) == (0, 2):
                os.kill(os.getpid(), signal.SIGKILL)
            model(torch.full([4], float(world.rank))).square().sum().backward()
            job.step()
        return job.history[-1]["world_ranks"], model.weight.tolist()


def test_training_goes_on():
    with RankPool(4) as pool:
        pool.start(train_through_two_deaths)
        first, second = pool.results(on=[2, 3])
    assert first == second
    assert first[0] == [2, 3]
