"""What a compressed all-reduce computes, on one host and on several."""

import contextlib
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import torch

from mixcomm.compress import CompressedAllReduce
from mixcomm.compress._bucket import BucketAllReduce, commit_or_roll_back
from mixcomm.compress._codecs import CODECS
from mixcomm.compress._coder import KernelCoder
from mixcomm.compress._costs import wire_bytes
from mixcomm.compress._executor import Executor
from mixcomm.compress._torch_coder import TorchCoder
from tests.support.mpi_ranks import mpi_ranks
from tests.support.pool import RankPool

FEEDBACK = ("1bit", "int4", "int8")


@pytest.fixture(params=[(3,), (2, 3)], ids=["one-host", "two-hosts"])
def pool(request, layout):
    return layout(*request.param)


def noise(count, *seed):
    return np.random.default_rng(seed).standard_normal(count, np.float32)


def short_segments():
    """So that a small tensor goes through the pipeline."""
    return mock.patch.object(KernelCoder, "segment_blocks", return_value=1)


def assert_same_on_all(comm, x):
    bits = torch.as_tensor(x).contiguous().flatten().view(torch.uint8)
    comm.broadcast(first := bits.clone(), 0)
    assert torch.equal(bits, first)


def errors_of(all_reduce):
    state = all_reduce.state_dict()
    return torch.cat([state["worker_error"], state["server_error"]])


def sums_less_errors(comm, codec, op):
    for count in 1, 2, 255, 257, 256 * comm.size, 9001:
        all_reduce, missing = CompressedAllReduce(comm, codec, op), np.zeros(count)
        for call in range(4):
            x = noise(count, comm.rank, call)
            comm.all_reduce(truth := x.astype(float), op=op)
            with short_segments() if call % 2 else contextlib.nullcontext():
                all_reduce(x)
            assert_same_on_all(comm, x)
            missing += truth - x
        comm.all_reduce(residual := all_reduce._residual(), op=op)
        np.testing.assert_allclose(missing, residual, atol=2e-5)
    assert 1e-3 < abs(missing).max() < {"1bit": 40, "int4": 3, "int8": 0.2}[codec]


@pytest.mark.parametrize(
    ("codec", "op"), [("1bit", "sum"), ("1bit", "avg"), ("int4", "sum"), ("int8", "avg")]
)
def test_outputs_sum_to_the_truth_less_the_stored_errors(pool, codec, op):
    pool.run(sums_less_errors, codec, op)


def fixed_inputs(comm, codec):
    rng = np.random.default_rng(comm.rank)
    heavy, sparse = rng.standard_cauchy(1024), rng.normal(size=1024) * (rng.random(1024) < 0.01)
    x = np.concatenate([heavy, sparse, np.eye(256)[0], np.zeros(300)]).astype(np.float32)
    all_reduce, norms = CompressedAllReduce(comm, codec, "avg"), []
    for call in range(1, 801):
        all_reduce(out := x.copy())
        assert not out[-300:].any()
        if call % 50 == 0:
            norms.append(
                [np.linalg.norm(part) for part in np.split(all_reduce._residual(), [1024])]
            )
    early, late = np.max(norms[4:8], axis=0), np.max(norms[12:], axis=0)
    assert (late < 1.5 * early).all(), norms


@pytest.mark.parametrize("codec", FEEDBACK)
def test_errors_stay_bounded_and_zero_blocks_stay_zero(layout, codec):
    layout(2).run(fixed_inputs, codec)


def dtypes_and_strides(comm, codec):
    tolerance = {"1bit": 0.9, "int4": 0.2, "int8": 0.02, "bf16": 0.01, "fp16": 0.005}[codec]
    for dtype in torch.float32, torch.bfloat16, torch.float16:
        whole = torch.from_numpy(noise((70, 62), comm.rank)).to(dtype)
        view, before = whole[:, ::2].T, whole.clone()
        dense = view.contiguous()
        comm.all_reduce(truth := dense.double())
        CompressedAllReduce(comm, codec)(view)
        CompressedAllReduce(comm, codec)(dense, async_op=True).wait()
        assert torch.equal(view, dense)
        assert torch.equal(whole[:, 1::2], before[:, 1::2])
        assert (dense - truth).norm() < tolerance * truth.norm()
        assert_same_on_all(comm, dense)
    for shape in (), (0,), (3, 0):
        CompressedAllReduce(comm, codec)(x := np.ones(shape, np.float16)[...])
        assert (x == comm.size).all()
    CompressedAllReduce(comm, codec, "avg")(large := np.full(3, 2.0**15, np.float16))
    assert (large == 2**15).all()


@pytest.mark.parametrize("codec", CODECS)
def test_any_dtype_shape_and_strides(pool, codec):
    pool.run(dtypes_and_strides, codec)


def means_of_float16(comm):
    every = np.arange(0x7C00, dtype=np.uint16).view(np.float16)
    for count in 1, len(every):
        with short_segments():
            CompressedAllReduce(comm, "fp16", "avg")(x := every[-count:].copy())
        np.testing.assert_array_equal(x, every[-count:])
    CompressedAllReduce(comm, "fp16", "avg")(x := np.full(999, 2 * comm.rank, np.float16))
    assert (x == comm.size - 1).all()


@pytest.mark.parametrize("hosts", [(3,), (2, 3), (3, 3)], ids=str)
def test_the_fp16_codec_keeps_the_mean_of_equal_values(layout, hosts):
    layout(*hosts).run(means_of_float16)


def overflow(comm, codec):
    all_reduce = CompressedAllReduce(comm, codec)
    with short_segments():
        all_reduce(noise(9001, comm.rank))
        before = errors_of(all_reduce)
        for index, bad in (0, np.nan), (4000, -np.inf), (9000, np.inf):
            x = noise(9001, comm.rank, index)
            if comm.rank == comm.size - 1:
                x[index] = bad
            all_reduce(x)
            assert not np.isfinite(x[index])
            assert_same_on_all(comm, x)
            assert torch.equal(errors_of(all_reduce), before)
        x = noise(9001, comm.rank).astype(np.float16)
        x[-41:] = 60_000  # Only the sum overflows.
        all_reduce(x)
        assert np.isinf(x[-1])
        assert torch.equal(errors_of(all_reduce), before)


@pytest.mark.parametrize("codec", FEEDBACK)
def test_an_overflow_shows_everywhere_and_leaves_all_errors(pool, codec):
    pool.run(overflow, codec)


def errors_that_overflow(comm, in_torch):
    all_reduce = CompressedAllReduce(comm, "1bit")

    def is_finite(value):
        x = torch.full([600], value, dtype=torch.float16)
        if in_torch:
            all_reduce._run(TorchCoder(CODECS["1bit"], x.device), [x], None)
        else:
            all_reduce(x)
        return bool(x.isfinite().all())

    all_reduce(np.ones(600, np.float16))
    state = all_reduce.state_dict()
    state["worker_error"] += 40_000
    all_reduce.load_state_dict(state)
    before = errors_of(all_reduce)
    assert not is_finite(torch.inf if comm.rank == 0 else 0)
    assert torch.equal(errors_of(all_reduce), before)
    assert [is_finite(1), is_finite(1)] == [False, True]


@pytest.mark.parametrize("in_torch", [False, True])
def test_errors_too_large_for_float16_do_not_overflow_for_ever(pool, in_torch):
    pool.run(errors_that_overflow, in_torch)


def in_torch_operations(comm, codec):
    kernels, operations = (CompressedAllReduce(comm, codec, "avg") for _ in range(2))
    coder = TorchCoder(CODECS[codec], torch.device("cpu"))
    for call, dtype in enumerate([torch.float32, torch.float32, torch.bfloat16, torch.float32]):
        x = torch.from_numpy(noise(5000, comm.rank, call)).to(dtype)
        x[-1] /= call != 1
        with mock.patch.object(coder, "segment_blocks", return_value=2):
            operations._run(coder, [theirs := x.clone()], None)
        kernels(x)
        np.testing.assert_array_equal(theirs.float(), x.float())


@pytest.mark.parametrize("codec", CODECS)
def test_the_path_of_gpu_tensors_gives_the_same_results(pool, codec):
    pool.run(in_torch_operations, codec)


def roll_back_outside_inference_mode(comm):
    """As the DDP hook does after a GPU's call, which ran in that mode."""
    bucket, coder = BucketAllReduce(comm, "int8"), TorchCoder(CODECS["int8"], torch.device("cpu"))
    x = torch.from_numpy(noise(600, comm.rank, 0))
    x[0] = torch.inf
    with torch.inference_mode():
        bucket._run(coder, [x], None)
    assert not commit_or_roll_back([bucket])
    assert not bucket._errors.any()


def test_the_errors_of_gpu_tensors_can_be_changed_between_calls(layout):
    layout(3).run(roll_back_outside_inference_mode)


def on_backends_and_subgroups(comm, backends):
    with comm.split(comm.rank // 2, key=-comm.rank) as half, short_segments():
        for group in comm, half:
            results = []
            for backend in backends:
                results.append(x := noise(3000, comm.rank))
                CompressedAllReduce(group, "int8")(x, backend=backend)
                assert group.size == 1 or backend in Executor.of(group).everyone.stats()
            group.all_reduce(truth := noise(3000, comm.rank))
            np.testing.assert_allclose(results[0], truth, atol=0.1 if group.size > 1 else 0)
            assert (results[0] == results).all()


def test_every_backend_and_subgroup_gives_the_same_bits(layout):
    layout(3).run(on_backends_and_subgroups, ["native", "tcp", "gloo"])


def test_on_mpi():
    with RankPool(2, launch=mpi_ranks, backends=["mpi"]) as pool:
        pool.run(on_backends_and_subgroups, ["native", "mpi"])


def exact_within_hosts(comm):
    all_reduce, executor = CompressedAllReduce(comm, "1bit"), Executor.of(comm)

    def sent():
        streams = executor.peers.stats()["native"]["streams"] if executor.peers else []
        return sum(stream["sent_bytes"] for stream in streams)

    # On each host the noise cancels, and what is left can be said in one bit.
    x = np.round(100 * noise(1 << 20, 0)) * {0: 1, 1: -1}.get(comm.local_rank, 0) + 1
    before = sent()
    all_reduce(x)
    assert (x == comm.size).all()
    return sent() - before


def test_only_sums_of_hosts_are_compressed_and_sent(layout):
    sent = layout(2, 3).run(exact_within_hosts)
    assert sum(sent[:2]) == pytest.approx(wire_bytes("1bit", 1 << 20, 2), rel=0.05)


def memory_of_a_call(comm):
    all_reduce, x = CompressedAllReduce(comm, "int8", "avg"), noise(3 << 20, comm.rank)
    all_reduce(x)
    tracemalloc.start()
    all_reduce(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def test_a_later_call_allocates_no_buffers(layout):
    assert max(layout(2).run(memory_of_a_call)) < 32 << 10
