"""The step's kernels, against the torch operations that GPUs use, and against each other."""

import contextlib
import warnings
from unittest import mock

import numpy as np
import pytest
import torch

from mixcomm import _core
from mixcomm.optim import _kernel_passes
from mixcomm.optim._flat import FlatBuffers, contiguous_ranges
from mixcomm.optim._passes import Passes
from mixcomm.optim._variance import Variance
from tests.compress.test_kernels import ROUNDINGS, awkward_blocks, by_torch
from tests.optim import test_gradients, test_rules, test_state
from tests.optim.training import (
    FREEZE,
    each_optimizer,
    equal_on_all_ranks,
    new_optimizer,
    new_params,
    set_gradients,
    snapshot,
    train,
)

SHAPES = [(40, 33), (0,), (), (7,), (2, 3, 4, 5), (1027,)]
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
OPTIONS = {"lr": 0.01, "betas": (0.9, 0.99), "eps": 1e-8, "bias_correction": True}
PLAIN = OPTIONS | {"weight_decay": 0, "eps_inside_sqrt": False}
UNUSUAL = OPTIONS | {"weight_decay": 0.1, "eps_inside_sqrt": True, "betas": (0.3, 0.9), "eps": 1e-4}


def torch_operations():
    return mock.patch("mixcomm.optim._variance.KernelPasses", Passes)


@contextlib.contextmanager
def kernels(level, threads=1):
    """With pieces so small that these tensors have several."""
    before = _core.kernel_level()
    _core.use_kernel_level(level)
    try:
        with (
            mock.patch.object(_kernel_passes, "_PIECE", 512),
            mock.patch("torch.get_num_threads", return_value=threads),
        ):
            yield
    finally:
        _core.use_kernel_level(before)


def scattered(tensor):
    """The same values, with other strides."""
    if tensor.dim() == 4:
        return tensor.contiguous(memory_format=torch.channels_last)
    return torch.stack([tensor, tensor], -1)[..., 0]


@torch.no_grad()
def run_passes(dtype, group, layout=torch.clone, device="cpu", comm=None):
    """What each pass leaves behind. Most of the first tensor is unused, and one has no gradient."""
    params = [layout(p.detach()) for p in new_params(0, dtype, SHAPES, device)]
    for param, gradient in zip(params, new_params(1, dtype, SHAPES, device), strict=True):
        param.grad = layout(gradient.detach())
    params[0].grad[5:], params[3].grad = 0, None
    states = [{"step": 3, "variance_step": 3} for _ in params]
    members = [(param, group, state) for param, state in zip(params, states, strict=True)]
    flat = FlatBuffers(members, ["momentum", "variance"])
    variance, ranges = Variance(flat, comm), contiguous_ranges(flat.entries)
    passes, seen = variance.passes, []
    scale, max_norm = (torch.tensor(3.0), 2.0) if group is UNUSUAL else (None, 0)

    def note(result):
        exact = [p.double() + s.get("remainder", 0) for p, _, s in members]
        seen.append([result, snapshot(exact), flat["momentum"].clone(), flat["variance"].clone()])

    def read(frozen=()):
        note(torch.tensor(passes.read_gradients(scale, max_norm, frozen, 0.8)))
        note(flat.scratch.clone())

    for descend in (True, False):
        read()
        variance.expire(ranges[0])
        passes.exact_step(ranges, descend=descend)
    note(flat.scratch.clone())
    passes.descend(ranges)
    params[0].grad[20, 3] = 1
    read()
    note(passes.find_first_gradients(flat.scratch))
    assert seen[-1][0].tolist() == [0, 0, 1, 0, 0, 0]
    passes.local_updates(ranges, 0.8)
    note(flat.scratch.clone())
    flat.scratch.add_(0.5)
    passes.mask_unused()
    note(flat.scratch.clone())
    read(ranges)
    flat.scratch.add_(0.5)
    passes.frozen_step(ranges)
    note(None)
    return seen


@pytest.mark.parametrize("group", [PLAIN, UNUSUAL], ids=["plain", "unusual"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_kernels_give_the_same_bits_everywhere_and_follow_torch(dtype, group):
    with kernels("portable"):
        expected = run_passes(dtype, group)
    for level in _core.kernel_levels():
        for threads, layout in (1, torch.clone), (3, torch.clone), (1, scattered):
            with kernels(level, threads):
                got = run_passes(dtype, group, layout)
            torch.testing.assert_close(got, expected, rtol=0, atol=0)
    with torch_operations():
        torch.testing.assert_close(run_passes(dtype, group), expected, rtol=2e-6, atol=3e-7)


def check_torch_operations(comm, name):
    with torch_operations():
        test_rules.follow_reference(comm, name, test_rules.UNUSUAL)
        test_gradients.train_embedding(comm, name, 0)
        test_state.resume_sample(comm, name, 1)


@each_optimizer
def test_torch_operations_follow_the_reference_too(ranks, name):
    ranks(2).run(check_torch_operations, name)


def train_unlike_ranks(comm):
    """Rank 0 has other kernels and strides. A row joins at every step, beside an exact group."""
    ends = []
    for odd in (False, comm.rank == 0):
        layout = scattered if odd else torch.clone
        params = [layout(p.detach()).requires_grad_() for p in new_params(shapes=SHAPES)]
        groups = [{"params": params[:-1]}, {"params": params[-1:], "non_freeze": True}]
        with kernels(_core.kernel_levels()[0 if odd else -1], 1 + odd):
            optimizer = new_optimizer("OneBitAdam", groups, comm, weight_decay=0.1, max_grad_norm=1)
            for step in range(1, FREEZE + 5):
                set_gradients(params, comm, step)
                params[0].grad[step:] = 0
                for param in params:
                    param.grad = layout(param.grad)
                optimizer.step()
        assert equal_on_all_ranks(comm, params)
        ends.append(snapshot(params))
    assert torch.equal(*ends)


def test_ranks_with_other_kernels_and_strides_keep_the_same_bits(ranks):
    ranks(2).run(train_unlike_ranks)


def step_before_backward(comm, name):
    params = new_params()
    optimizer = new_optimizer(name, params, comm)
    for step in range(1, FREEZE + 2):
        loss = params[0].square().sum()
        train(optimizer, params, comm, [step])
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert all(t.untyped_storage().resizable() for p in params for t in (p, p.grad))


@each_optimizer
def test_a_step_is_an_in_place_operation_like_any_other(ranks, name):
    ranks(2).run(step_before_backward, name)


def test_threads_do_not_race_for_parameters_that_share_memory():
    memory, state = torch.zeros(2000), {"step": 1, "variance_step": 1}
    flat = FlatBuffers(
        [(param, PLAIN, dict(state)) for param in (memory[:1500], memory[500:])],
        ["momentum", "variance"],
    )
    flat.scratch.fill_(-100)
    with (
        kernels(_core.kernel_level(), threads=4),
        mock.patch.object(_kernel_passes, "ThreadPoolExecutor", side_effect=AssertionError),
    ):
        Variance(flat, None).passes.descend(contiguous_ranges(flat.entries))
    assert memory.tolist() == [1] * 500 + [2] * 1000 + [1] * 500


def overflow_the_variance(comm):
    params = new_params()
    optimizer = new_optimizer("OneBitAdam", params, comm)
    train(optimizer, params, comm, range(1, FREEZE + 1))
    before = snapshot(params)
    for param in params:  # Only the sum of their squares is too large.
        param.grad.view(-1)[0] = 1e19 * comm.rank
    with pytest.warns(UserWarning, match="skipped a step"):
        optimizer.step()
    assert torch.equal(snapshot(params), before)


def test_a_norm_beyond_float32_skips_the_step(ranks):
    ranks(2).run(overflow_the_variance)


def step_with_equal_norms(comm):
    (weights,) = new_params(shapes=[(5,)])
    weights.grad = torch.eye(5)[comm.rank]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        new_optimizer("OneBitAdam", [weights], comm).step()
    assert equal_on_all_ranks(comm, [weights])


def test_equal_norms_are_not_taken_for_equal_gradients(ranks):
    ranks(2).run(step_with_equal_norms)


def test_a_kernel_refuses_arrays_that_do_not_fit():
    values = np.zeros(512, np.float32)
    with pytest.raises(ValueError, match="differ in length"):
        _core.adam_descend(values, (values[1:], "float32", None, 1, 1))
    with pytest.raises(ValueError, match="differ in length"):
        _core.adam_descend(values, (values[256:], "bfloat16", None, 1, 1))
    for block in (-1, 2):
        with pytest.raises(ValueError, match="out of range"):
            _core.adam_mask_unused(values, values, np.array([block]))


class DividesOnlyByTensors(torch.overrides.TorchFunctionMode):
    """CUDA divides by a number through its reciprocal, and so would differ from a CPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__.strip("_") in ("div", "divide", "truediv", "itruediv", "true_divide"):
            assert isinstance(args[1], torch.Tensor)
        return function(*args, **kwargs or {})


def divide_as_a_gpu_would(comm, name):
    params = new_params()
    adamw = torch.optim.AdamW(params)
    train(adamw, params, comm, [1])
    set_gradients(params := new_params(), comm, 1)
    with torch_operations(), DividesOnlyByTensors():
        optimizer = new_optimizer(name, params, comm)
        for _ in range(FREEZE + 2):
            optimizer.step()
        optimizer.load_state_dict(adamw.state_dict())
        for codec, rounding in ROUNDINGS:
            by_torch(codec, awkward_blocks(), rounding=rounding)


@each_optimizer
def test_torch_operations_never_divide_by_a_number(ranks, name):
    ranks(2).run(divide_as_a_gpu_would, name)
