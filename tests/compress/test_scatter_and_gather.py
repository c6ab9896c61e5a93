"""What the compressed reduce-scatter and all-gather compute, and stochastic rounding."""

from unittest import mock

import numpy as np
import pytest
import torch

from mixcomm import MismatchError
from mixcomm.compress import CompressedAllGather, CompressedAllReduce, CompressedReduceScatter
from mixcomm.compress._codecs import CODECS
from mixcomm.compress._torch_coder import TorchCoder
from tests.compress.test_results import assert_same_on_all, noise, short_segments
from tests.support.pool import RankPool

TOLERANCES = {"int4": 0.25, "int8": 0.02, "bf16": 0.01, "fp16": 0.005}


@pytest.fixture(params=[(3,), (2, 3)], ids=["one-host", "two-hosts"])
def pool(request, layout):
    return layout(*request.param)


def random(count, *seed, dtype=torch.float32):
    return torch.from_numpy(noise(count, *seed)).to(dtype)


def any_shape(comm, codec):
    scatter, gather = CompressedReduceScatter(comm, codec, "avg"), CompressedAllGather(comm, codec)
    dtypes = [torch.float32, torch.bfloat16, torch.float16] * 2
    for count, dtype in zip((1, 0, 255, 257, 1024, 3001), dtypes, strict=True):
        x = random((count, comm.size), comm.rank, dtype=dtype).T
        before, out = x.clone(), torch.zeros(count, 2, dtype=dtype)
        comm.reduce_scatter(truth := torch.empty(count), x.float(), op="avg")
        with short_segments():
            scatter(out[:, 0], x)
            gather(whole := torch.empty_like(x), x[0], async_op=True).wait()
        assert torch.equal(x, before)
        assert not out[:, 1].any()
        assert (out[:, 0] - truth).norm() <= TOLERANCES[codec] * max(truth.norm(), 1)
        comm.all_gather(truth := torch.empty(x.shape), x[0].float())
        assert (whole - truth).norm() <= TOLERANCES[codec] * truth.norm()
        assert_same_on_all(comm, whole)


@pytest.mark.parametrize("codec", TOLERANCES)
def test_any_dtype_shape_and_strides(pool, codec):
    pool.run(any_shape, codec)


def alone(comm):
    with comm.split(comm.rank) as single:
        for kind in CompressedReduceScatter, CompressedAllGather:
            kind(single, "int4")(out := np.empty(9, np.float32), x := noise(9, 0))
            assert (out == x).all()


def test_a_single_rank_copies(layout):
    layout(2).run(alone)


def overlapping(comm):
    x = random(comm.size * 2000, comm.rank)
    CompressedReduceScatter(comm, "int8")(part := torch.empty(2000), x)
    CompressedAllGather(comm, "int8")(whole := torch.empty_like(x), x[700:2700])
    with short_segments():
        CompressedReduceScatter(comm, "int8")((y := x.clone())[700:2700], y)
        CompressedAllGather(comm, "int8")(x, x[700:2700])
    assert torch.equal(y[700:2700], part)
    assert torch.equal(x, whole)


def test_the_input_may_overlap_the_output(pool):
    pool.run(overlapping)


def without_bias(comm, codec):
    rng, calls = np.random.default_rng(comm.rank), 150
    blocks = [
        rng.normal(size=256),
        rng.normal(size=256) + 50,
        rng.random(256),
        np.eye(256)[0] + rng.random(256) / 9,
    ]
    part = np.concatenate(blocks).astype(np.float32)
    part[3:200:7] = 0
    x, out = np.tile(part, comm.size), np.empty_like(part)
    comm.all_reduce(truth := part.astype(float))
    scatter = CompressedReduceScatter(comm, codec, seed=1)
    all_reduce = CompressedAllReduce(comm, codec, seed=1)
    errors = []
    for _ in range(calls):
        scatter(out, x)
        all_reduce(reduced := part.copy())
        errors.append([out - truth, reduced - truth])
    assert_same_on_all(comm, reduced)
    errors = np.array(errors)
    assert not errors[..., 3:200:7].any()
    for block in np.split(errors, 4, axis=2):
        spread = block.std(axis=0).max(axis=1, keepdims=True)
        assert (spread > 0).all()
        assert (abs(block.mean(axis=0)) < 5 * spread / calls**0.5 + 2e-5).all()


@pytest.mark.parametrize("codec", ["int4", "int8"])
def test_stochastic_rounding_has_no_bias_and_keeps_zeros(pool, codec):
    pool.run(without_bias, codec)


def seeds(comm):
    def results(all_reduce, counts=(700, 900)):
        xs = [noise(count, comm.rank) for count in counts]
        for x in xs:
            all_reduce(x)
        return np.concatenate(xs)

    first, same, other = (CompressedAllReduce(comm, "int4", seed=seed) for seed in (5, 5, 6))
    expected = results(first)
    with short_segments():
        assert (results(same) == expected).all()
    assert (results(other) != expected).any()
    (resumed := CompressedAllReduce(comm, "int4", seed=5)).load_state_dict(first.state_dict())
    assert (results(resumed) == (later := results(first))).all()
    assert (later != expected).any()
    with pytest.raises(ValueError, match="saved with a seed"):
        CompressedAllReduce(comm, "int4").load_state_dict(first.state_dict())


def test_a_seed_determines_the_results(pool):
    pool.run(seeds)


def exact_within_hosts(comm):
    x = random((comm.size, 5000), comm.rank).mul_(100).round_()
    for rank, host in enumerate([0, 0, 1, 1, 1]):
        x[rank] *= host == comm.host_index
    comm.reduce_scatter(truth := torch.empty(5000), x)
    CompressedReduceScatter(comm, "int4")(out := torch.empty(5000), x)
    assert torch.equal(out, truth)
    with comm.split(0, key=comm.local_rank) as interleaved:
        x = torch.arange(5.0).repeat_interleave(512)
        CompressedReduceScatter(interleaved, "fp16")(out[:512], x)
        assert (out[:512] == 5 * interleaved.rank).all()
    large = torch.full([5, 3], 60_000, dtype=torch.float16)
    CompressedReduceScatter(comm, "fp16", "avg")(large[0], large)
    assert (large[0] == 60_000).all()


def test_what_a_host_adds_to_its_own_parts_is_exact(layout):
    layout(2, 3).run(exact_within_hosts)


def not_finite(comm, codec):
    for bad in torch.inf, torch.nan:
        x, out = random((comm.size, 900), comm.rank), torch.empty(900)
        x[:, 500] = bad if comm.rank == 0 else 0
        CompressedReduceScatter(comm, codec)(out, x)
        assert not out[500].isfinite()
        assert out[:256].isfinite().all()


@pytest.mark.parametrize("codec", TOLERANCES)
def test_an_inf_or_nan_reaches_its_rank(pool, codec):
    pool.run(not_finite, codec)


def in_torch_operations(comm, codec):
    coder = TorchCoder(CODECS[codec], torch.device("cpu"))
    for dtype in torch.float32, torch.bfloat16:
        whole = random(comm.size * 1500, comm.rank, dtype=dtype)
        for new, tensors in [
            (lambda: CompressedReduceScatter(comm, codec, "avg"), [whole[:1500], whole]),
            (lambda: CompressedAllGather(comm, codec), [whole, whole[:1500]]),
            (lambda: CompressedAllReduce(comm, codec, seed=3), [whole]),
        ]:
            ours, theirs = ([x.clone() for x in tensors] for _ in range(2))
            new()(*ours)
            with mock.patch.object(coder, "segment_blocks", return_value=2):
                new()._run(coder, theirs, None)
            assert torch.equal(ours[0], theirs[0])


@pytest.mark.parametrize("codec", TOLERANCES)
def test_the_path_of_gpu_tensors_gives_the_same_results(pool, codec):
    pool.run(in_torch_operations, codec)


def refusals(comm):
    for new in CompressedReduceScatter, CompressedAllGather:
        with pytest.raises(ValueError, match=r"'1bit' works only with error feedback.* int4, int8"):
            new(comm, "1bit")
    with pytest.raises(ValueError, match="only with error feedback"):
        CompressedAllReduce(comm, "1bit", seed=0)
    with pytest.raises(TypeError, match="seed='a': expected a whole number"):
        CompressedReduceScatter(comm, "int8", seed="a")
    scatter, gather = CompressedReduceScatter(comm, "int8"), CompressedAllGather(comm, "int8")
    with pytest.raises(ValueError, match=r"out has 3 elements and x has 5, .* x must have 6"):
        scatter(torch.empty(3), torch.ones(5))
    with pytest.raises(ValueError, match="out must have 10"):
        gather(torch.empty(3), torch.ones(5))
    with pytest.raises(ValueError, match="one dtype"):
        gather(torch.empty(2), torch.ones(1).half())
    with pytest.raises(TypeError, match=r"out has dtype torch\.int64"):
        gather(torch.empty(2).long(), torch.ones(1).long())
    call, counts = (gather, (4, 2)) if comm.rank else (scatter, (1, 2))
    with pytest.raises(MismatchError, match=r"reduce_scatter in int8 .*all_gather in int8"):
        call(*map(torch.ones, counts))


def test_what_cannot_work_is_refused():
    with RankPool(2) as pool:
        pool.run(refusals)
