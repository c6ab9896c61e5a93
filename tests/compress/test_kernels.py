"""The AVX2 kernels, the portable ones and the torch operations, against each other and the rule."""

import numpy as np
import pytest
import torch

from mixcomm import _core
from mixcomm.compress._codecs import BLOCK, CODECS, blocks_in
from mixcomm.compress._coder import Dither, Feedback, KernelCoder, ScratchPool, new_errors
from mixcomm.compress._costs import codec_seconds, wire_bytes
from mixcomm.compress._torch_coder import TorchCoder

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(params=["best", "portable"])
def kernels(request):
    _core.use_kernel_level(_core.kernel_levels()[0 if request.param == "portable" else -1])
    yield
    _core.use_kernel_level(_core.kernel_levels()[-1])


def awkward_blocks():
    noise = torch.randn(BLOCK, generator=torch.Generator().manual_seed(0))
    scaled = [noise * scale for scale in (1, 0, 1e-42, 1e-30, 1e-6, 1e3, 1e30)]
    return torch.cat([*scaled, noise + 1000, noise.relu(), noise * 0 - 3, noise[:77] + 9])


def all_passes(coder, x, view, parts, rounding):
    """Everything that is written in two calls, by a rank that is sent all of its own payloads."""
    owned = blocks_in(blocks_in(len(x)) * BLOCK // parts) * BLOCK - 5
    width = blocks_in(owned) * coder.codec.block_bytes
    lengths = [blocks_in(n) * BLOCK for n in (len(x), owned) * 2]
    errors = [torch.from_numpy(new_errors(n)).to(x.device) for n in lengths]
    sent, reduced = (
        Feedback(*map(view, errors[i::2])) if rounding == "feedback" else rounding for i in range(2)
    )
    payloads, merged = (x.new_full([n * width], 0xA5, dtype=torch.uint8) for n in (parts, 1))
    out = torch.empty_like(x)
    for _ in range(2):
        coder.encode(view(x), 0.5, sent, view(payloads), parts)
        coder.merge(view(payloads), owned, 3, reduced, view(merged))
        finite = bool(coder.decode(view(payloads), parts, view(out)))
        for old, updated in zip(errors[:2], errors[2:], strict=True):
            old.copy_(updated)
    sums = x.new_empty(owned // 2)
    coder.sum(view(payloads), parts, 1, view(x[: len(sums)]), 0.5, 7, view(sums))
    return finite, out, [payloads, merged, sums, *errors, torch.as_tensor(coder.widen(view(x)))]


def as_array(x):
    return (x.view(torch.uint16) if x.dtype == torch.bfloat16 else x).numpy()


def by_kernels(codec, x, parts=3, rounding="feedback"):
    return all_passes(KernelCoder(CODECS[codec], ScratchPool()), x, as_array, parts, rounding)


def by_torch(codec, x, parts=3, rounding="feedback"):
    coder = TorchCoder(CODECS[codec], x.device)
    return all_passes(coder, x, lambda each: each, parts, rounding)


ROUNDINGS = [
    *((name, "feedback") for name, codec in CODECS.items() if codec.has_feedback),
    *((name, None) for name, codec in CODECS.items() if not codec.needs_feedback),
    *((name, Dither(2**32 - 3)) for name in ("int4", "int8")),
]


@pytest.mark.parametrize("parts", [2, 3])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("codec", "rounding"), ROUNDINGS, ids=str)
def test_kernels_and_torch_operations_give_the_same_bits(kernels, codec, rounding, dtype, parts):
    largest = 6e4 if codec == "fp16" or dtype == torch.float16 else torch.inf
    x = awkward_blocks().clamp(-largest / 2, largest / 2).to(dtype)
    (finite, out, written), (torch_finite, torch_out, theirs) = (
        way(codec, x, parts, rounding) for way in (by_kernels, by_torch)
    )
    assert finite
    assert torch_finite
    for ours, other in zip([out, *written], [torch_out, *theirs], strict=True):
        assert torch.equal(ours.view(torch.uint8), other.view(torch.uint8))


@pytest.mark.parametrize("way", [by_kernels, by_torch])
@pytest.mark.parametrize(("codec", "rounding"), ROUNDINGS, ids=str)
def test_what_is_not_finite_shows_and_stays_in_its_block(kernels, codec, rounding, way):
    largest_nan = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)
    for index, bad in (0, torch.nan), (300, -torch.inf), (599, torch.inf), (13, largest_nan):
        x = torch.ones(600)
        x[index] = bad
        finite, out, _ = way(codec, x, rounding=rounding)
        assert not finite
        assert not out[index].isfinite()
        assert out[torch.arange(600) // BLOCK != index // BLOCK].isfinite().all()


def round_trip(codec, x):
    coder, size = KernelCoder(CODECS[codec], ScratchPool()), blocks_in(len(x))
    payload, out = np.empty(size * coder.codec.block_bytes, np.uint8), np.empty_like(x)
    coder.encode(x, 1, Feedback(new_errors(size * BLOCK), new_errors(size * BLOCK)), payload, 1)
    coder.decode(payload, 1, out)
    return out


def test_each_block_follows_the_published_rule(kernels):
    x = awkward_blocks().numpy()
    signs, nibbles, levels = (round_trip(codec, x) for codec in ("1bit", "int4", "int8"))
    for start in range(0, len(x), BLOCK):
        span = slice(start, start + BLOCK)
        block = x[span].astype(float)
        expected = np.sqrt(np.mean(block**2)) * np.where(block < 0, -1, 1)
        np.testing.assert_allclose(signs[span], expected, rtol=1e-6, atol=1e-44)
        np.testing.assert_allclose(levels[span], block, rtol=1e-6, atol=np.ptp(block) / 509 + 1e-38)
        np.testing.assert_allclose(nibbles[span], block, rtol=1e-6, atol=np.ptp(block) / 29 + 1e-38)
    assert not levels[x == 0].any()
    assert not nibbles[x == 0].any()


@pytest.mark.parametrize(("codec", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_casts_round_as_torch_does_at_every_value_and_midpoint(kernels, codec, dtype):
    values = torch.arange(1 << 16).to(torch.int16).view(dtype).float()
    midpoints = values[1:] / 2 + values[:-1] / 2
    nudged = [midpoints.nextafter(torch.tensor(side)) for side in (-torch.inf, torch.inf)]
    x = torch.cat([values, midpoints, *nudged, torch.tensor([65519.0, 65520.0, 3.4e38])])
    np.testing.assert_array_equal(round_trip(codec, x.numpy()), x.to(dtype).float())


def test_the_kernels_refuse_memory_that_does_not_fit():
    x, errors, payload = np.ones(300, np.float32), new_errors(512), np.empty(72, np.uint8)
    with pytest.raises(ValueError, match="too short"):
        _core.encode_blocks("1bit", x, "float32", 1, errors[:300], errors, None, payload, 1)
    with pytest.raises(ValueError, match="do not fit"):
        _core.decode_blocks("int8", payload, 1, x, "float32")


def test_costs():
    assert [wire_bytes(codec, 1024, 2) for codec in CODECS] == [144, 544, 1056, 2048, 2048]
    assert codec_seconds("int8", 1000, 3, "bfloat16") > 0
