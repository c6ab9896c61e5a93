"""Compiling what a launch would run, for a GPU that is not there."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

TARGETS = {"sm_90": GPUTarget("cuda", 90, 32), "gfx942": GPUTarget("hip", "gfx942", 64)}


@contextlib.contextmanager
def instead_of_launching(target):
    """Gives a list of what each launch within it compiled to. Triton specialises as usual."""
    compiled, run = [], triton.JITFunction.run

    def compile_only(function, *arguments, **options):
        compiled.append(run(function, *arguments, **options | {"warmup": True}))

    driver = SimpleNamespace(
        get_current_device=lambda: target,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: TARGETS[target],
    )
    triton.runtime.driver.set_active(driver)
    with mock.patch.object(triton.JITFunction, "run", compile_only):
        yield compiled
