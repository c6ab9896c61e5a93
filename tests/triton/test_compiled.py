"""The code that a launch would run on a GPU, for what the interpreter cannot show."""

import contextlib
import importlib
import re
import subprocess
import tempfile
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mixcomm.compress import CompressedAllReduce
from mixcomm.compress._codecs import CODECS, blocks_in
from mixcomm.compress._coder import Dither
from tests.compress.test_kernels import DTYPES, ROUNDINGS, all_passes
from tests.optim.training import SCHEDULES, new_optimizer, new_params, train
from tests.triton.checks import long_blocks, triton_coder, triton_passes

CPU = torch.device("cpu")
TARGETS = {"sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}


@contextlib.contextmanager
def compiling(target="sm_90"):
    """Gives what each launch within it has compiled to. Triton specialises as it would on a GPU."""
    import triton
    from triton.backends.compiler import GPUTarget

    compiled, run = [], triton.JITFunction.run

    def compile_only(function, *arguments, **options):
        compiled.append(run(function, *arguments, **options | {"warmup": True}))

    driver = SimpleNamespace(
        get_current_device=lambda: target,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget(*TARGETS[target]),
    )
    triton.runtime.driver.set_active(driver)
    with mock.patch.object(triton.JITFunction, "run", compile_only):
        yield compiled


def triton_version():
    return tuple(map(int, importlib.import_module("triton").__version__.split(".")[:2]))


def check_code(kernel):
    import triton

    name, ptx = kernel.name, kernel.asm["ptx"]
    inexact = set(re.findall(r"\b(?:fma|mad)\.\S*f32|\S+\.(?:approx|full)\.\S+", ptx))
    assert not inexact, name
    # ptxas may contract these, unless they name their rounding.
    assert not re.findall(r"\b(?:add|sub|mul)\.f32", ptx), name
    flushing = set(re.findall(r"(\w+)\.\S*ftz", ptx))
    assert flushing <= (set() if name in ("decode", "add_up") else {"div", "sqrt"}), name
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        (stack,) = re.findall(r"STACK:(\d+)", subprocess.check_output(command, text=True))
    # The ptxas of Triton 3.6 and earlier may give up a few registers to fit more warps.
    assert int(stack) <= (32 if triton_version() < (3, 8) else 0), f"{name} spills"


def is_vectorised(kernel):
    return bool(re.search(r"(ld|st)\.global\.v[24]", kernel.asm["ptx"]))


def kernels_of(module):
    return {name for name, value in vars(module).items() if type(value).__name__ == "Kernel"}


def compile_codecs(comm):
    from mixcomm.compress._triton import kernels

    with compiling() as compiled:
        for codec, rounding in ROUNDINGS[comm.rank :: 2]:
            x = long_blocks().to(DTYPES[list(CODECS).index(codec) % 3])
            all_passes(coder := triton_coder(codec, CPU), x, lambda each: each, 3, rounding)
        coder.clip(x.float(), 1, coder.is_finite(x.float()))
        coder.commit(coder.feedback(x.float(), None), None, torch.tensor(True))
    for kernel in set(compiled):
        check_code(kernel)
        assert is_vectorised(kernel) or kernel.name == "merge", kernel.name
    assert {kernel.name for kernel in compiled} == kernels_of(kernels)


def take_steps(comm, name, params, steps, **options):
    """On this rank alone, at a rate that changes."""
    early = {"var_freeze_step": 3} if name == "ZeroOneAdam" else {"freeze_step": 1}
    with comm.split(comm.rank) as alone, triton_passes(alone, CPU):
        optimizer = new_optimizer(name, params, alone, **early | options)
        for step in range(1, steps + 1):
            optimizer.param_groups[0]["lr"] = step - 1 or 0.5
            train(optimizer, params, alone, [step])


def compile_steps(comm):
    from mixcomm.optim import _triton_kernels

    with compiling() as compiled:
        for name in SCHEDULES:
            params = new_params(dtype=DTYPES[comm.rank], shapes=[(8,), (2000,)])
            take_steps(comm, name, params, 7, max_grad_norm=comm.rank)
        wide = set(compiled)
        params = new_params(dtype=[torch.float64, torch.float16][comm.rank], shapes=[(3,)])
        take_steps(comm, "OneBitAdam", params, 2)
    for kernel in set(compiled):
        check_code(kernel)
        assert is_vectorised(kernel) or kernel not in wide or kernel.name == "combine_figures"
    assert {kernel.name for kernel in compiled} == kernels_of(_triton_kernels)


@pytest.mark.parametrize("function", [compile_codecs, compile_steps])
def test_the_code_for_sm_90_is_exact_and_vectorised_and_does_not_spill(compiler, function):
    compiler.run(function, timeout=110)


def compile_for_amd(comm):
    with compiling("gfx942") as compiled:
        codec = ["1bit", "int4"][comm.rank]
        all_passes(triton_coder(codec, CPU), long_blocks(), lambda each: each, 3, "feedback")
        take_steps(comm, "OneBitAdam", new_params(shapes=[(8,)]), 2)
    assert compiled
    assert all(kernel.asm["hsaco"] for kernel in compiled)


def test_some_of_each_kind_compile_for_gfx942(compiler):
    if triton_version() < (3, 6):
        pytest.skip("this Triton may need ROCm's linker")
    compiler.run(compile_for_amd, timeout=110)


def vary_everything(comm):
    with compiling():
        coder = triton_coder("int8", CPU)
    with compiling() as compiled:
        for count, parts, key in (1, 1, 1), (4096, 16, 0), (777, 3, 2**32 - 1), (256, 2, 2**31):
            width = -(-blocks_in(count) // parts) * coder.codec.block_bytes
            x, payloads = torch.ones(count), torch.zeros(8 + parts * width, dtype=torch.uint8)
            payloads = payloads[8:] if count % 2 else payloads[:-8]
            coder.encode(x, parts, Dither(key), payloads, parts)
            coder.merge(payloads, min(count, 256), parts, Dither(key), payloads[-width:])
            coder.sum(payloads, parts, parts // 2, x[:256], 1 / parts, parts, x[:256])
            coder.decode(payloads, parts, x)
        for shapes in [(4,)], [(16,)] * 16, [(4000,), (12,)]:
            take_steps(comm, "OneBitAdam", new_params(shapes=shapes), 3)
    variants = Counter(kernel.name for kernel in set(compiled))
    assert variants.pop("read_gradients") == 2  # In the warm-up, and after it.
    assert set(variants.values()) == {1}


def test_no_size_step_or_rate_compiles_a_kernel_again(compiler):
    compiler.run(vary_everything, timeout=110)


class Operations(TorchDispatchMode):
    """Those of torch that would launch a kernel, or wait for one."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view and "empty" not in function.__name__:
            self.names.append(function.__name__.partition(".")[0])
        return function(*args, **kwargs or {})


def count_launches(comm):
    all_reduce, x = CompressedAllReduce(comm, "1bit"), torch.ones(5000)
    with compiling():
        all_reduce._run(coder := triton_coder("1bit", CPU), [x], None)
    with compiling() as launched, Operations() as operations:
        all_reduce._run(coder, [x], None)
    assert [kernel.name for kernel in launched] == ["encode", "merge", "decode", "copy_unless"]
    assert operations.names == ["new_ones", "bitwise_and"]
    counts = []
    for tensors in 1, 16:
        with compiling() as launched:
            take_steps(comm, "OneBitAdam", new_params(shapes=[(8,)] * tensors), 3)
        counts.append(len(launched))
    assert counts[0] == counts[1]


def test_launches_are_few_and_nothing_waits_for_them(compiler):
    compiler.run(count_launches, timeout=110)
