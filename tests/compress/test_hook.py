"""`register_compression` under a real DistributedDataParallel."""

import contextlib
import copy
import io
import pickle
import warnings
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import mixcomm.torch
from mixcomm.optim import OneBitAdam
from mixcomm.torch import CompressionState, compression_hook, register_compression
from tests.support.failures import interrupt_next_call

SAMPLE = Path(__file__).with_name("hook-v1.pt")


@pytest.fixture
def run(layout, tmp_path):
    pool = layout(2)
    return lambda job, *args, on="mixcomm": pool.run(in_group, on, tmp_path / "store", job, *args)


def in_group(comm, backend, store, job, *args):
    torch.set_num_threads(1)
    dist.init_process_group(backend, f"file://{store}", rank=comm.rank, world_size=comm.size)
    try:
        return job(*args)
    finally:
        dist.destroy_process_group()


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(9, 24), nn.Tanh(), nn.Linear(24, 24), nn.Linear(24, 3))


def new_ddp(model=None, **options):
    return DistributedDataParallel(model or new_model(), **{"bucket_cap_mb": 0.001} | options)


def hooked(codec, model=None, seed=None, warmup_steps=0, **options):
    ddp = new_ddp(model, **options)
    return ddp, register_compression(ddp, codec, seed=seed, warmup_steps=warmup_steps)


def gradient(model, step, rank=None):
    rank = dist.get_rank() if rank is None else rank
    batch = torch.randn(5, 9, generator=torch.Generator().manual_seed(2 * step + rank))
    model.zero_grad()
    model(batch).square().sum().backward()
    return torch.cat([param.grad.flatten() for param in model.parameters()])


def true_gradient(step):
    return (gradient(new_model(), step, 0) + gradient(new_model(), step, 1)) / 2


def is_exact(model, step):
    """Whether the step's gradient is exact. If not, it must be near."""
    ours, truth = gradient(model, step), true_gradient(step)
    assert (ours - truth).norm() < 0.05 * truth.norm()
    return torch.equal(ours, truth)


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def all_residuals(hook):
    hook._end_step()
    residual, feedback = {}, hook._feedback
    for names, bucket in feedback._buckets.items():
        residual |= feedback._parts(names, torch.from_numpy(bucket._residual()))
    flat = torch.cat([residual[name] for name, _ in new_model().named_parameters()])
    dist.all_reduce(flat)
    return flat / 2


def sum_over_regrouping(codec, options):
    ddp, hook = hooked(codec, **options)
    total, groupings = 0, set()
    for step in range(4):
        total += gradient(ddp, step) - true_gradient(step)
        groupings.add(tuple(hook._feedback._buckets))
    assert len(groupings) == 2
    assert total.abs().max() > 1e-4
    np.testing.assert_allclose(total, -all_residuals(hook), atol=2e-5, rtol=0)
    return gradient(ddp, 4).tolist()


@pytest.mark.parametrize(
    ("group", "codec", "options"),
    [
        ("mixcomm", "1bit", {}),
        ("mixcomm", "int8", {"gradient_as_bucket_view": True}),
        ("mixcomm", "1bit", {"static_graph": True}),
        ("gloo", "int8", {}),
    ],
)
def test_no_error_is_lost_when_ddp_regroups(run, group, codec, options):
    first, second = run(sum_over_regrouping, codec, options, on=group)
    assert first == second


def resume(codec, options):
    ddp, hook = hooked(codec, **options)
    for step in range(3 if "static_graph" in options else 2):
        gradient(ddp, step)
    resumed, resumed_hook = hooked(codec, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        resumed_hook.load_state_dict(through_a_file(hook.state_dict()))
        gradient(ddp, 9), gradient(resumed, 9)
        # Again, while the resumed DDP still has its first grouping.
        state = resumed_hook.state_dict()
        resumed, resumed_hook = hooked(codec, **options)
        resumed_hook.load_state_dict(state)
    for step in range(3, 7):
        assert torch.equal(gradient(ddp, step), gradient(resumed, step))


@pytest.mark.parametrize(
    ("codec", "options"),
    [
        ("1bit", {}),
        ("int8", {"static_graph": True}),
        ("int8", {"find_unused_parameters": True}),
        ("bf16", {}),
    ],
)
def test_resuming_is_bit_for_bit(run, codec, options):
    run(resume, codec, options)


def resume_early(options, steps):
    ddp, hook = hooked("1bit", **options)
    total = sum(gradient(ddp, step) - true_gradient(step) for step in range(steps))
    resumed, resumed_hook = hooked("1bit", **options)
    with pytest.warns(UserWarning, match="before DDP had rebuilt its buckets"):
        resumed_hook.load_state_dict(through_a_file(hook.state_dict()))
    total += sum(gradient(resumed, step) - true_gradient(step) for step in range(steps, 6))
    np.testing.assert_allclose(total, -all_residuals(resumed_hook), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("options", "steps"), [({}, 1), ({"static_graph": True}, 2)])
def test_a_state_from_before_the_regrouping_says_so_and_loses_nothing(run, options, steps):
    run(resume_early, options, steps)


def resume_on_one_rank(bucket_cap_mb):
    ddp, hook = hooked("int8", bucket_cap_mb=bucket_cap_mb)
    for step in range(2):
        gradient(ddp, step)
    resumed, resumed_hook = hooked("int8", bucket_cap_mb=bucket_cap_mb)
    if dist.get_rank() == 0:
        resumed_hook.load_state_dict(hook.state_dict())
    for step in range(3):
        truth = true_gradient(step)
        assert (gradient(resumed, step) - truth).norm() < 0.1 * truth.norm()


@pytest.mark.parametrize("bucket_cap_mb", [0.001, 25])
def test_a_rank_with_no_state_may_join_those_that_resume(run, bucket_cap_mb):
    run(resume_on_one_rank, bucket_cap_mb)


def freeze_and_copy():
    ddp = DistributedDataParallel(new_model(), find_unused_parameters=True)
    ddp.module[0].bias.requires_grad_(False)
    register_compression(ddp, "int8")
    ddp(torch.ones(9)).sum().backward()
    assert (ddp.module[3].bias.grad - 1).abs().max() < 0.05
    with pytest.raises(TypeError, match="copy or save its module"):
        copy.deepcopy(ddp)


def test_a_parameter_may_freeze_after_wrapping_and_copying_ddp_is_refused(run):
    run(freeze_and_copy)


def load_the_sample():
    ddp, hook = hooked("1bit", warmup_steps=5)
    state = torch.load(SAMPLE, weights_only=True)
    notice = pytest.warns(UserWarning, match="errors were reset.*rank 0 of 2")
    with notice if dist.get_rank() else contextlib.nullcontext():
        hook.load_state_dict(state)
    kept = [each["state"]["worker_error"] is not None for each in hook.state_dict()["buckets"]]
    assert kept == [dist.get_rank() == 0] * len(state["buckets"])
    assert hook.state_dict()["steps"] == 5  # It was saved by a run that was compressing.
    assert all(gradient(ddp, step).isfinite().all() for step in range(3))

    with pytest.raises(ValueError, match="version 2"):
        hook.load_state_dict(state | {"version": 2})
    with pytest.raises(ValueError, match="codec='1bit', not 'int8'"):
        hooked("int8")[1].load_state_dict(state)
    with pytest.raises(ValueError, match="for error feedback"):
        hooked("int8", seed=0)[1].load_state_dict(state | {"codec": "int8"})
    with pytest.raises(ValueError, match="another model"):
        hooked("1bit", nn.Linear(2, 2))[1].load_state_dict(state)


def test_the_state_of_rank_0_loads_everywhere_and_others_are_refused(run):
    run(load_the_sample)


def overflow_in_one_bucket(step):
    (ddp, _), (unbroken, _) = hooked("1bit"), hooked("1bit")
    for earlier in range(step):
        gradient(ddp, earlier), gradient(unbroken, earlier)
    spoil = ddp.module[0].bias.register_hook(lambda grad: grad / (1 - dist.get_rank()))
    spoilt = gradient(ddp, 99)
    spoil.remove()
    assert spoilt.isfinite().any()
    assert not spoilt.isfinite().all()
    assert torch.equal(gradient(ddp, step), gradient(unbroken, step))


@pytest.mark.parametrize("step", [1, 3])
def test_an_overflow_leaves_no_trace_in_any_bucket(run, step):
    run(overflow_in_one_bucket, step)


def sparse_and_uneven():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(6, 4, sparse=True), nn.Linear(4, 2))
    exact = DistributedDataParallel(copy.deepcopy(model))
    ddp, _ = hooked("int8", model)
    for each in exact, ddp:
        each(torch.tensor([dist.get_rank(), 3])).sum().backward()
    for ours, theirs in zip(ddp.parameters(), exact.parameters(), strict=True):
        np.testing.assert_allclose(ours.grad.to_dense(), theirs.grad.to_dense(), atol=0.03, rtol=0)

    ddp, _ = hooked("fp16")
    with Join([ddp]):
        last = [gradient(ddp, step) for step in range(2 + dist.get_rank())][-1]
    expected = gradient(new_model(), 2) / 2 if dist.get_rank() else true_gradient(1)
    np.testing.assert_allclose(last, expected, atol=0.01, rtol=0)


def test_sparse_gradients_and_uneven_inputs(run):
    run(sparse_and_uneven)


def warm_up(seed):
    ddp, hook = hooked("int8", seed=seed, warmup_steps=3)
    with ddp.no_sync():
        gradient(ddp, 0)  # It is no step.
    assert is_exact(ddp, 0)
    resumed, resumed_hook = hooked("int8", seed=seed, warmup_steps=3)
    state = through_a_file(hook.state_dict())
    if dist.get_rank() == 0:  # The other rank must learn from it when the warm-up ends.
        resumed_hook.load_state_dict(state)
    assert [is_exact(ddp, step) for step in range(1, 5)] == [True, True, False, False]
    assert [is_exact(resumed, step) for step in range(1, 5)] == [True, True, False, False]
    assert torch.equal(gradient(ddp, 5), gradient(resumed, 5))


@pytest.mark.parametrize(("group", "seed"), [("mixcomm", None), ("mixcomm", 3), ("gloo", None)])
def test_a_warm_up_is_exact_and_survives_a_resume(run, group, seed):
    run(warm_up, seed, on=group)


def round_stochastically():
    (ddp, hook), (twin, _), (other, _) = (hooked("int4", seed=seed) for seed in (1, 1, 2))
    first = gradient(ddp, 0)
    assert torch.equal(first, gradient(twin, 0))
    assert not torch.equal(first, gradient(other, 0))
    mean, truth = sum(gradient(ddp, 0) for _ in range(64)) / 64, true_gradient(0)
    assert (mean - truth).norm() < (first - truth).norm() / 4
    state = hook.state_dict()
    assert (state["steps"], state["buckets"], state["owed"]) == (65, [], {})
    return mean.tolist()


def test_a_seed_rounds_without_bias_or_residuals(run):
    first, second = run(round_stochastically)
    assert first == second


def register_the_pair(pickled):
    reference, hook = hooked("1bit")
    for step in range(2):
        gradient(reference, step)
    state, pair_hook = pickle.loads(pickled)
    state.load_state_dict(state.state_dict())
    state.load_state_dict(hook.state_dict())
    with pytest.warns(UserWarning, match="CompressionState has not been registered. Lightning"):
        assert is_exact(new_ddp(), 0)
    model = new_model()
    for step in range(2, 6, 2):  # Lightning wraps its module anew for each `fit`.
        ddp = new_ddp(model)
        ddp.register_comm_hook(state, pair_hook)
        for each in step, step + 1:
            assert torch.equal(gradient(ddp, each), gradient(reference, each))
    with pytest.raises(ValueError, match="serves another model"):
        new_ddp().register_comm_hook(state, compression_hook)
    with pytest.raises(TypeError, match="holds a communicator"):
        pickle.dumps(state)


def test_the_state_and_hook_are_made_before_the_group_and_resume(run):
    run(register_the_pair, pickle.dumps((CompressionState("1bit"), compression_hook)))


@pytest.mark.parametrize(
    ("codec", "options", "kind", "message"),
    [
        ("2bit", {}, ValueError, "not one of 1bit, int4, int8, bf16, fp16"),
        ("1bit", {"seed": 0}, ValueError, "works only with error feedback"),
        ("int8", {"seed": 0.5}, TypeError, "seed=0.5: expected a whole number"),
        ("int8", {"warmup_steps": -1}, ValueError, "warmup_steps=-1: expected 0 or more"),
        ("int8", {"backend": "glue"}, ValueError, "glue"),
    ],
)
def test_a_state_refuses_bad_options_at_once(codec, options, kind, message):
    with pytest.raises(kind, match=message):
        CompressionState(codec, **options)


def refuse():
    with pytest.raises(TypeError, match="DistributedDataParallel, not Sequential"):
        register_compression(new_model(), "int8")
    with pytest.raises(TypeError, match=r"0\.weight has dtype torch\.float64"):
        hooked("int8", new_model().double())
    ddp = new_ddp()
    with pytest.raises(ValueError, match="weights='int8' is for FSDP2"):
        register_compression(ddp, "int8", "int8")
    with pytest.raises(TypeError, match="give only one"):
        register_compression(ddp, "int8", ddp=ddp)
    register_compression(ddp=ddp, codec="int8")
    with pytest.raises(RuntimeError, match="already has a communication hook"):
        register_compression(ddp, "int8")
    assert not is_exact(ddp, 0)

    ddp = new_ddp()
    ddp.register_comm_hook(None, compression_hook)
    with pytest.raises(TypeError, match="must be a CompressionState, not NoneType"):
        gradient(ddp, 0)
    model = new_model()
    _optimizer = OneBitAdam(model.parameters())
    with pytest.warns(UserWarning, match="has a communication hook.* no traffic is saved"):
        assert not is_exact(hooked("int8", model)[0], 0)
    with pytest.raises(mixcomm.MismatchError, match="rank 1: warmup_steps=1"):
        gradient(hooked("int8", warmup_steps=dist.get_rank())[0], 0)


def test_bad_arguments_raise(run):
    run(refuse)


class Checkpointed(nn.Module):
    """All its gradients come from an inner backward pass."""

    def __init__(self):
        super().__init__()
        self.layers = new_model()

    def forward(self, x):
        return checkpoint(self.layers, x.requires_grad_(), use_reentrant=True)


def mismatch(model, options):
    ddp, _ = hooked("bf16" if dist.get_rank() else "fp16", model, **options)
    with pytest.raises(mixcomm.MismatchError, match="on a compressed all-reduce") as caught:
        gradient(ddp, 0)
    assert caught.value.ranks == [0, 1]
    with pytest.raises(mixcomm.MismatchError):
        mixcomm.torch.communicator().barrier()


@pytest.mark.parametrize(
    ("model", "options"), [(None, {}), (None, {"static_graph": True}), (Checkpointed(), {})]
)
def test_a_mismatch_keeps_its_type(run, model, options):
    run(mismatch, model, options)


def past_the_regrouping(**options):
    """A backward pass whose first calls are those for its buckets."""
    ddp, _ = hooked("int8", **options)
    for step in range(2):
        gradient(ddp, step)
    loss = ddp(torch.ones(9)).sum()
    return lambda: (loss.backward(), ddp)


def wait_in_vain(options):
    hasty, patient = dist.new_group(), dist.new_group()
    late, interrupted = (past_the_regrouping(process_group=g, **options) for g in (hasty, patient))
    hasty.set_timeout(timedelta(seconds=0.3))
    if dist.get_rank() == 0:
        with pytest.raises(mixcomm.CommTimeoutError) as caught:
            late()
        assert caught.value.ranks == [1]
        interrupt_next_call()
        with pytest.raises(KeyboardInterrupt):
            interrupted()
    dist.barrier()


@pytest.mark.parametrize("options", [{}, {"warmup_steps": 9}])
def test_a_timeout_keeps_its_type_and_ctrl_c_is_heard(run, options):
    run(wait_in_vain, options)


def lose_a_peer(seed):
    backward = past_the_regrouping(process_group=(group := dist.new_group()), seed=seed)
    dist.barrier()
    if dist.get_rank() == 1:
        dist.destroy_process_group(group)
    else:
        with pytest.raises(mixcomm.PeerLostError, match="rank 1") as caught:
            backward()
        assert caught.value.ranks == [1]
    dist.barrier()


@pytest.mark.parametrize("seed", [None, 0])
def test_a_lost_peer_keeps_its_type(run, seed):
    run(lose_a_peer, seed)
