"""A fault on rank 1 raises mixcomm's own error, naming it, wherever the others are waiting."""

import os
import runpy
import signal
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import mixcomm
from tests.support.failures import interrupt_next_call
from tests.torch_front.models import batch, network, sharded
from tests.torch_front.worlds import in_new_world, join, torchrun

SIZE, CULPRIT = 3, 1
RESUME = Path(__file__).parents[2] / "examples" / "resume.py"


def backward_of(model, x):
    loss = model(x).sum()
    return lambda: (loss.backward(), model)  # DDP takes its hooks away when it is collected.


# Each of these prepares a step on all ranks, and returns the part of it that communicates.


def blocking_call(group, dtype):
    return lambda: dist.all_reduce(torch.ones(4, dtype=dtype), group=group)


def async_call_on_lists(group, dtype):
    outs, x = list(torch.ones(SIZE, 4, dtype=dtype)), torch.ones(4, dtype=dtype)
    return lambda: dist.all_gather(outs, x, group, async_op=True).wait()


def ddp_backward(group, dtype):
    model = DistributedDataParallel(network().to(dtype), process_group=group, init_sync=False)
    return backward_of(model, batch(0, 0).to(dtype))


def fsdp_backward(group, dtype):
    from torch.distributed.fsdp import MixedPrecisionPolicy

    mesh = dist.DeviceMesh.from_group(group, "cpu")
    model = sharded(mesh, mp_policy=MixedPrecisionPolicy(reduce_dtype=dtype))
    return backward_of(model, batch(0, 0))


PLACES = [blocking_call, async_call_on_lists, ddp_backward, fsdp_backward]


def assert_blamed(step, kind, text="rank 1"):
    with pytest.raises(kind, match=text) as caught:
        step()
    assert caught.value.ranks == [CULPRIT]


def wrong_dtype(rank, place):
    step = place(dist.group.WORLD, torch.float64 if rank == CULPRIT else torch.float32)
    assert_blamed(step, mixcomm.MismatchError, r"rank 1: \w+\(float64")


@pytest.mark.parametrize("place", PLACES)
def test_a_wrong_dtype(world, place):
    world(SIZE, wrong_dtype, place)


def skipped(rank, place):
    place(dist.group.WORLD, torch.float32)()  # Slow imports must not meet the short timeout.
    dist.barrier()
    step = place(dist.new_group(timeout=timedelta(seconds=2)), torch.float32)
    if rank != CULPRIT:
        assert_blamed(step, mixcomm.CommTimeoutError)
    dist.barrier()


@pytest.mark.parametrize("place", [blocking_call, ddp_backward, fsdp_backward])
def test_a_skipped_call(world, place):
    world(SIZE, skipped, place)


def killed(comm):
    join(comm)
    steps = [place(dist.new_group(), torch.float32) for place in PLACES]
    comm.barrier()
    if comm.rank == CULPRIT:
        comm.recv(torch.zeros(1), 0)
        os.kill(os.getpid(), signal.SIGKILL)
    comm.send(torch.zeros(1), CULPRIT)
    for step in steps:
        assert_blamed(step, mixcomm.PeerLostError, "rank 1 died")
    assert_blamed(dist.new_group, mixcomm.PeerLostError)


def test_a_killed_rank(own_ranks):
    pool = own_ranks(2)
    pool.start(killed)
    pool.results(on=[0])


def hook_fails(rank):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    dtype = torch.float64 if rank == CULPRIT else torch.float32
    model = DistributedDataParallel(network().to(dtype), init_sync=False)
    model.register_comm_hook(None, allreduce_hook)
    with pytest.raises(RuntimeError, match=r"MismatchError: .* rank 1 out of line"):
        backward_of(model, batch(0, 0).to(dtype))()


def test_a_failure_within_a_comm_hook_fails_the_step(world):
    world(SIZE, hook_fails)


def interrupted(rank):
    backward, hold = ddp_backward(dist.new_group(), torch.float32), torch.zeros(1)
    if rank == 0:
        interrupt_next_call()
        with pytest.raises(KeyboardInterrupt):
            backward()
    dist.broadcast(hold, 0)


def test_ctrl_c_ends_a_backward_that_waits(world):
    world(2, interrupted)


def mismatched(rank):
    work = dist.all_reduce(torch.zeros(3 + rank), async_op=True)
    with pytest.raises(RuntimeError, match="MismatchError"):
        work.get_future().wait()
    with pytest.raises(mixcomm.MismatchError):
        work.wait()
    assert (work.is_success(), type(work.exception())) == (False, mixcomm.MismatchError)


def test_a_failure_reaches_work_and_future(world):
    world(2, mismatched)


def aborted(rank):
    group = dist.new_group()
    if rank == CULPRIT:
        dist.recv(torch.zeros(1), 0)
        group.abort()
    else:
        dist.send(torch.zeros(1), CULPRIT)
        assert_blamed(blocking_call(group, torch.float32), mixcomm.CommError, "rank 1 aborted")


def test_abort(world):
    world(2, aborted)


def undisturbed(rank, path):
    runpy.run_path(str(RESUME))["train"](path, steps=30, save_every=10)


@pytest.mark.slow
def test_a_job_under_torchrun_survives_a_kill(pools, tmp_path):
    resumed, reference = tmp_path / "resumed.pt", tmp_path / "reference.pt"
    flags = "--steps=30", "--save-every=10", "--kill-at=25"
    output = torchrun("--max-restarts=1", RESUME, resumed, *flags).stdout
    events = [line.split("  ")[0] for line in output.splitlines()]
    assert events == ["step 10", "step 20", "resuming after step 20", "step 30"]

    pools(2).run(in_new_world, undisturbed, reference)
    weights = [torch.load(path)["model"] for path in (resumed, reference)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
