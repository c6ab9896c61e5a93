"""What rests on torch's dispatcher: tracers, modes, tensor subclasses and the profiler."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.distributed import _functional_collectives as functional
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from mixcomm.torch import communicator
from tests.torch_front.models import batch, network
from tests.torch_front.test_calls import all_gather_single, reduce_scatter_single
from tests.torch_front.worlds import IS_A_BACKEND, values


def calls_made():
    return communicator().stats()["native"]["calls"]


def each_call(new):
    """`new(*shape)` gives the tensors. It returns those that were written."""
    peer, got = 1 - dist.get_rank(), [new(4) for _ in range(9)] + [new(2)]
    dist.all_reduce(got[0])
    dist.all_reduce(got[1], dist.ReduceOp.MAX, async_op=True).wait()
    dist.broadcast(got[2], 1)
    dist.all_gather(got[3:5], new(4))
    all_gather_single(got[5], new(2))
    dist.all_to_all_single(got[6], new(4))
    dist.scatter(got[7], [new(4), new(4)] * peer or None, 0)
    reduce_scatter_single(got[9], new(4))
    sent = dist.isend(new(4), peer)
    dist.recv(got[8], peer)
    sent.wait()
    return got


def summed(x):
    y = x.clone()
    dist.all_reduce(y)
    return y + 1


def traced(rank, options):
    refusal = pytest.raises(RuntimeError, match="allreduce cannot be traced")
    with contextlib.nullcontext() if IS_A_BACKEND else refusal:
        graph = make_fx(summed, **options)(torch.ones(2))
        assert "allreduce" in graph.code
        assert graph(values(rank, 2)).equal(values(0, 2) + values(1, 2) + 1)
    assert summed(torch.ones(1)).item() == 3


@pytest.mark.parametrize("options", [{}, {"tracing_mode": "fake"}, {"pre_dispatch": True}], ids=str)
def test_a_traced_call_is_kept_or_refused(world, options):
    world(2, traced, options)


def traced_by_jit(_rank):
    with pytest.raises(RuntimeError, match="trace"):
        torch.jit.trace(summed, torch.ones(2), check_trace=False)


def test_jit_refuses_it(world):
    world(2, traced_by_jit)


def traced_functional(rank, options):
    def program(x):
        return functional.wait_tensor(functional.all_reduce(x, "sum", dist.group.WORLD)) + 1

    return [make_fx(program, **options)(torch.ones(2))(values(rank, 2)) + 0]


@pytest.mark.parametrize("options", [{}, {"pre_dispatch": True}], ids=str)
def test_functional_collectives_are_traced_on_every_version(like_gloo, options):
    like_gloo(2, traced_functional, options)


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls += function.namespace in ("c10d", "mixcomm")
        return function(*args, **(kwargs or {}))


def in_a_mode(rank):
    with Counting() as mode:
        got = each_call(lambda *shape: values(rank, *shape))
        dist.barrier()
    return [*got, torch.tensor(mode.calls)]


def test_a_dispatch_mode_sees_each_call(like_gloo):
    like_gloo(2, in_a_mode)


class Wrapper(torch.Tensor):
    """Its values are in another tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda x: x.inner, (args, kwargs or {}))
        return function(*args, **kwargs)


class Labelled(torch.Tensor):
    """It has memory of its own."""


def pending(x):
    return functional.all_reduce(x, "sum", dist.group.WORLD)


def labelled(x):
    return x.as_subclass(Labelled)


def subclassed(rank, kind):
    got = each_call(lambda *shape: kind(values(rank, *shape)))
    return [(x + 0).as_subclass(torch.Tensor) for x in got]


@pytest.mark.parametrize("kind", [pending, Wrapper, labelled])
def test_tensor_subclasses(like_gloo, kind):
    like_gloo(2, subclassed, kind)


def without_values(_rank, kind):
    before = calls_made()
    with FakeTensorMode() if kind == "fake" else torch.device("meta"):
        got = each_call(torch.zeros)
    assert [len(x) for x in got] == [4] * 9 + [2]
    assert calls_made() == before
    assert summed(torch.ones(1)).item() == 3


@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_meta_and_fake_tensors_move_nothing(world, kind):
    world(2, without_values, kind)


def profiled(rank):
    model = DistributedDataParallel(network())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        each_call(torch.zeros)
        model(batch(rank, 0)).sum().backward()
        dist.barrier()
    names = [
        each.name for each in profile.events() if each.name.startswith(("c10d::", "mixcomm::"))
    ]
    assert len(names) == 12, names
    assert sum("allreduce" in name for name in names) == 3


def test_the_profiler_shows_each_call(world):
    world(2, profiled)
