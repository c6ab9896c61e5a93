"""Calls bypass torch's dispatcher, except where it has a part to play."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.distributed import _functional_collectives as functional
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import mixcomm.dist as dist
from mixcomm.torch import communicator
from tests.torch_front.worlds import join


def pass_along(x):
    rank = dist.get_rank()
    if rank == 0:
        dist.send(x, 1)
    elif rank == 1:
        dist.recv(x, 0)
    else:
        dist.send(x, 0)
    if rank == 0:
        dist.irecv(x, 2).wait()


# By the operator that each shows as. `x` has a row for each rank.
CALLS = {
    "allreduce": dist.all_reduce,
    "reduce": lambda x: dist.reduce(x, 0),
    "broadcast": lambda x: dist.broadcast(x, 0, async_op=True).wait(),
    "all_gather_single": lambda x: dist.all_gather_into_tensor(x, tensor=x[0].clone()),
    "reduce_scatter_single": lambda x: dist.reduce_scatter_tensor(x[0], x.clone()),
    "all_to_all_single": lambda x: dist.all_to_all_single(x, x.clone()),
    "allgather": lambda x: dist.all_gather(list(x), x[0].clone()),
}


def after(call):
    x = torch.arange(6.0).view(3, 2) + 10 * dist.get_rank()
    call(x)
    return x


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(func.name())
        return func(*args, **kwargs or {})


def watched(comm):
    join(comm)
    calls = CALLS | {"barrier": lambda _: dist.barrier()}
    calls["recv" if comm.rank == 1 else "send"] = pass_along
    expected = [after(call) for call in calls.values()]
    with torch.profiler.profile() as profile:
        profiled = [after(call) for call in calls.values()]
    with Recorder() as recorder:
        recorded = [after(call) for call in calls.values()]
    torch.testing.assert_close([profiled, recorded], [expected, expected])
    names = {f"mixcomm::{name}" for name in calls}
    assert names <= {event.name for event in profile.events()}
    assert names <= recorder.names


def test_the_profiler_and_dispatch_modes_see_the_calls(pool):
    pool.run(watched)


def pending(comm):
    join(comm)
    for async_op in (False, True):
        x = functional.all_reduce(torch.ones(1000), "sum", dist.group.WORLD)
        assert isinstance(x, functional.AsyncCollectiveTensor)
        if work := dist.all_reduce(x, async_op=async_op):
            work.wait()
        assert x.eq(9).all()


def test_a_tensor_subclass_is_unwrapped(pool):
    pool.run(pending)


def without_data(comm):
    join(comm)
    before = communicator().stats()["native"]["calls"]
    if comm.rank == 0:  # Alone, so a real call would not end.
        for call in CALLS.values():
            call(torch.empty(3, 2, device="meta"))
            with FakeTensorMode():
                call(torch.empty(3, 2))
    assert communicator().stats()["native"]["calls"] == before
    dist.barrier()


def test_meta_and_fake_tensors_send_nothing(pool):
    pool.run(without_data)


def step_with(call):
    def step(x):
        call(x)
        return x + 1

    return step


def traced(comm):
    join(comm)
    for call in CALLS.values():
        with pytest.raises(RuntimeError, match="cannot be traced"):
            make_fx(step_with(call))(torch.ones(3, 2))
        with pytest.raises(RuntimeError, match="cannot be traced"):
            torch.jit.trace(step_with(call), torch.ones(3, 2))
    dist.barrier()


def test_a_tracer_is_refused(pool):
    pool.run(traced)
