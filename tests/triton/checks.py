"""What the Triton kernels must compute, under the interpreter and on a GPU alike.

Each check runs on two ranks, which share its cases out where it needs no peer.
"""

import contextlib
from unittest import mock

import numpy as np
import pytest
import torch

from mixcomm.compress import CompressedAllGather, CompressedAllReduce, CompressedReduceScatter
from mixcomm.compress._codecs import BLOCK, CODECS, blocks_in
from mixcomm.compress._coder import Feedback, KernelCoder, ScratchPool
from mixcomm.compress._on_gpu import coder_for
from mixcomm.compress._torch_coder import TorchCoder
from mixcomm.optim import _variance
from mixcomm.optim._flat import FlatBuffers, contiguous_ranges
from tests.compress import test_kernels
from tests.compress.test_kernels import DTYPES, ROUNDINGS, all_passes, as_array, awkward_blocks
from tests.compress.test_results import assert_same_on_all, errors_of, noise
from tests.optim import test_fused, test_rules
from tests.optim.training import (
    SCHEDULES,
    equal_on_all_ranks,
    new_optimizer,
    new_params,
    set_gradients,
    snapshot,
)


def run(comm, check, device, *args):
    with np.errstate(all="ignore"):  # The interpreter computes in NumPy.
        check(comm, torch.device(device), *args)


def triton_coder(codec, device):
    coder = coder_for(CODECS[codec], device)
    assert type(coder).__name__ == "TritonCoder"
    return coder


def host_coder(codec):
    return KernelCoder(CODECS[codec], ScratchPool())


@contextlib.contextmanager
def triton_passes(comm, device):
    """Also for tensors in host memory."""
    kind = _variance._gpu_passes(comm, device)
    assert kind.__name__ == "TritonPasses"
    with mock.patch.object(_variance, "KernelPasses", kind):
        yield


def bits(x):
    return x.cpu().contiguous().view(torch.uint8)


def unaligned(x, device):
    """A slice that starts one element into its storage, and the element on each side."""
    whole = torch.cat([x.new_ones(1), x, x.new_ones(1)]).to(device)
    return whole[1:-1], whole[:: len(x) + 1]


def long_blocks():
    """A whole tile and a ragged one."""
    return torch.cat([torch.from_numpy(noise(10 * BLOCK, 0)), awkward_blocks()])


def passes_give_the_cpus_bits(comm, device, codec, rounding):
    for dtype in DTYPES[1:] if comm.rank else DTYPES[:1]:
        largest = 3e4 if codec == "fp16" or dtype == torch.float16 else torch.inf
        x, parts = long_blocks().clamp(-largest, largest).to(dtype), 3 - comm.rank
        _, out, written = test_kernels.by_kernels(codec, x, parts, rounding)
        x = unaligned(x, device)[0] if dtype == torch.bfloat16 else x.to(device)
        ours = all_passes(triton_coder(codec, device), x, lambda each: each, parts, rounding)
        for finite, its_out, its in ours, test_kernels.by_torch(codec, x, parts, rounding):
            assert finite
            for index, pair in enumerate(zip([out, *written], [its_out, *its], strict=True)):
                assert torch.equal(*map(bits, pair)), index


def extreme_blocks():
    """A block for each way to leave the range of a float, and a ragged one."""
    x = torch.from_numpy(noise(12 * BLOCK, 0)).view(12, BLOCK)
    nans = torch.tensor([0x7FFFFFFF, -0x400000, 0x7F812345], dtype=torch.int32).view(torch.float32)
    x[:3, 7], x[3, 0], x[4, -1], x[5, :2] = nans, torch.inf, -torch.inf, torch.tensor([3e38, -3e38])
    x[6] *= 1e-41
    x[7] *= 7e4
    x[8, 5], x[9], x[10] = torch.finfo(torch.float32).min, torch.nan, -0.0
    return x.flatten()[:-9]


def payloads_decode_alike(comm, device, codec, rounding):
    """One rank's payload comes from the CPU's kernel, and the other's from Triton's."""
    x, coders = extreme_blocks(), [triton_coder(codec, device), TorchCoder(CODECS[codec], device)]
    blocks, host = blocks_in(len(x)), host_coder(codec)
    payload = torch.empty(blocks * CODECS[codec].block_bytes, dtype=torch.uint8)
    if comm.rank:
        errors = torch.zeros(2, blocks * BLOCK, device=device)
        rounding, payload = (
            Feedback(*errors) if rounding == "feedback" else rounding,
            payload.to(device),
        )
        coders[0].encode(x.to(device), 1, rounding, payload, 1)
    else:
        host.encode(x.numpy(), 1, None if rounding == "feedback" else rounding, payload.numpy(), 1)
    for dtype in DTYPES:
        expected = torch.empty_like(x, dtype=dtype)
        assert not host.decode(payload.cpu().numpy(), 1, as_array(expected))
        assert not expected[~x.isfinite()].isfinite().any()
        assert expected[6 * BLOCK : 7 * BLOCK].isfinite().all()
        for coder in coders:
            out, neighbours = unaligned(torch.zeros_like(expected), device)
            assert not coder.decode(payload.to(device), 1, out)
            assert torch.equal(bits(out), bits(expected)), coder
            assert neighbours.tolist() == [1, 1]


def casts_round_ties_to_even(comm, device):
    codec, dtype = [("fp16", torch.float16), ("bf16", torch.bfloat16)][comm.rank]
    values = torch.arange(0, 1 << 16, 31).to(torch.int16).view(dtype)
    midpoints = values.float() / 2 + (values.view(torch.int16) + 1).view(dtype).float() / 2
    nudged = [midpoints.nextafter(torch.tensor(side)) for side in (-torch.inf, torch.inf)]
    x = torch.cat([torch.tensor([65519.0, 65520.0, 3.4e38]), midpoints, *nudged])
    payload = torch.empty(2 * blocks_in(len(x)) * BLOCK, dtype=torch.uint8, device=device)
    triton_coder(codec, device).encode(x.to(device), 1, None, payload, 1)
    got = payload.view(dtype)[: len(x)].cpu()
    torch.testing.assert_close(got, x.to(dtype), rtol=0, atol=0, equal_nan=True)


def call_beside_a_cpu_rank(comm, device, codec, collective, tensors):
    """The first rank uses Triton. The result is that of a job on the CPU's kernels alone."""
    coder = host_coder(codec) if comm.rank else triton_coder(codec, device)
    mixed = [x.to("cpu" if comm.rank else device, copy=True) for x in tensors]
    # A job's tensors are all on GPUs or none, so the CPU's coder has its own segments and votes.
    with mock.patch.multiple(coder, segment_blocks=lambda _: 3, may_be_false=lambda _: True):
        collective[0]._run(coder, [*map(as_array, mixed)] if comm.rank else mixed, "native")
    collective[1](*tensors)
    torch.testing.assert_close(mixed[0].cpu(), tensors[0], rtol=0, atol=0, equal_nan=True)
    return mixed[0].cpu()


def calls_mix_with_the_cpus(comm, device, codec):
    pair = [CompressedAllReduce(comm, codec, "avg") for _ in range(2)]
    pair[0]._count = 2900
    for call, dtype in enumerate([torch.float32, torch.bfloat16, torch.float16]):
        x = torch.from_numpy(noise(2900, comm.rank, call)).to(dtype)
        x[-1] /= call != 1  # That call must leave the errors as they were.
        assert_same_on_all(comm, call_beside_a_cpu_rank(comm, device, codec, pair, [x]))
        assert not CODECS[codec].has_feedback or torch.equal(*map(errors_of, pair))
    if CODECS[codec].needs_feedback:
        return
    for new, lengths in (CompressedReduceScatter, (301, 602)), (CompressedAllGather, (602, 301)):
        tensors = [torch.from_numpy(noise(count, comm.rank)) for count in lengths]
        call_beside_a_cpu_rank(comm, device, codec, [new(comm, codec) for _ in range(2)], tensors)


def errors_are_clipped_only_if_asked(comm, device):
    coder, errors = triton_coder("1bit", device), torch.arange(-640.0, 640, device=device)
    before, when = errors.clone(), torch.tensor(bool(comm.rank), device=device)
    coder.clip(errors, 100, when)
    assert torch.equal(errors, before.clamp(-100, 100) if comm.rank else before)
    assert coder.is_finite(errors)
    errors[-comm.rank] = torch.inf
    assert not coder.is_finite(errors)


def payloads_must_fit(_, device):
    x, payload = torch.ones(300, device=device), torch.empty(36, dtype=torch.uint8, device=device)
    with pytest.raises(ValueError, match="do not fit 300 values"):
        triton_coder("1bit", device).decode(payload, 1, x)


def steps_give_the_cpus_bits(comm, device, dtype):
    """But for the gradient's norm, and so for what is clipped by it."""
    group = test_fused.UNUSUAL if comm.rank else test_fused.PLAIN
    layout = test_fused.scattered if dtype in (torch.bfloat16, torch.float64) else torch.clone
    with mock.patch("mixcomm.optim._kernel_passes.clip_factor", return_value=0.3):
        expected = test_fused.run_passes(dtype, group)
    with (
        triton_passes(comm, device),
        mock.patch("mixcomm.optim._triton_passes.clip_factor", return_value=0.3),
    ):
        got = test_fused.run_passes(dtype, group, layout, device, comm)
    for ours, theirs in zip(got, expected, strict=True):
        is_norm = ours[0] is not None and ours[0].dim() == 0
        torch.testing.assert_close(
            ours[0], theirs[0], rtol=is_norm * 1e-6, atol=0, check_device=False
        )
        torch.testing.assert_close(ours[1:], theirs[1:], rtol=0, atol=0, check_device=False)


def steps_follow_the_reference(comm, device, name):
    options = test_rules.UNUSUAL | (test_rules.UNUSUAL_LAMB if name == "OneBitLamb" else {})
    with triton_passes(comm, device):
        test_rules.follow_reference(comm, name, options, device, 12 if name == "ZeroOneAdam" else 8)


def steps_follow_the_cpus(comm, device, name):
    """With several dtypes, a rank with other strides, unused weights and a missing gradient."""
    early = {"freeze_step": 2} if name != "ZeroOneAdam" else {"var_freeze_step": 2}
    ends = []
    for passes, where in (contextlib.nullcontext(), "cpu"), (triton_passes(comm, device), device):
        params = new_params(0, torch.float32, [(65, 16), (0,)], where)
        params += new_params(1, torch.bfloat16, [(3, 7)], where)
        if comm.rank:
            params = [test_fused.scattered(p.detach()).requires_grad_() for p in params]
        with passes:
            optimizer = new_optimizer(name, params, comm, weight_decay=0.1, **early)
            for step in range(1, 7):
                set_gradients(params, comm, step)
                params[0].grad[40 + step :] = 0
                if step == 5 and comm.rank:
                    params[2].grad = None
                optimizer.step()
        assert equal_on_all_ranks(comm, params)
        exact = [p.float() + optimizer.state[p].get("remainder", 0) for p in params]
        ends.append(snapshot(exact).cpu())
    torch.testing.assert_close(*ends, rtol=1e-5, atol=1e-6)


def shared_weights_take_both_steps(comm, device):
    memory, state = torch.zeros(2000, device=device), {"step": 1, "variance_step": 1}
    members = [(param, test_fused.PLAIN, dict(state)) for param in (memory[:1500], memory[500:])]
    flat = FlatBuffers(members, ["momentum", "variance"])
    flat.scratch.fill_(-100)
    version = memory._version
    with triton_passes(comm, device):
        _variance.Variance(flat, comm).passes.descend(contiguous_ranges(flat.entries))
    assert memory.tolist() == [1] * 500 + [2] * 1000 + [1] * 500
    assert memory._version > version


def offsets_have_64_bits(_, device, allocate=torch.empty):
    """`allocate` need provide only the end of each tensor."""
    count, size, ragged = 2**32 + 300, CODECS["1bit"].block_bytes, torch.ones(300).cumsum(0) - 99
    x = allocate(count, dtype=torch.bfloat16, device=device)
    payload = allocate(blocks_in(count) * size, dtype=torch.uint8, device=device)
    coder, x[-300:] = triton_coder("1bit", device), ragged
    coder.encode(x, 1, None, payload, 1)
    coder.decode(payload, 1, x)
    expected = torch.from_numpy(test_kernels.round_trip("1bit", ragged.numpy()))
    assert torch.equal(x[-300:].cpu(), expected.bfloat16())


def _case(check, *args):
    return pytest.param(check, args, id="-".join([check.__name__, *map(str, args)]))


each_check = pytest.mark.parametrize(
    ("check", "args"),
    [
        *(_case(passes_give_the_cpus_bits, *each) for each in ROUNDINGS),
        *(_case(payloads_decode_alike, *each) for each in ROUNDINGS),
        _case(casts_round_ties_to_even),
        *(_case(calls_mix_with_the_cpus, codec) for codec in CODECS),
        _case(errors_are_clipped_only_if_asked),
        _case(payloads_must_fit),
        *(_case(steps_give_the_cpus_bits, dtype) for dtype in test_fused.DTYPES),
        *(_case(steps_follow_the_reference, name) for name in SCHEDULES),
        *(_case(steps_follow_the_cpus, name) for name in SCHEDULES),
        _case(shared_weights_take_both_steps),
    ],
)
