"""How every kernel is compiled and launched."""

import inspect
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl


class Kernel:
    """`kernel(programs, *arguments)` queues it on the current stream of its first tensor's GPU.

    Triton would compile it anew for an integer that is 1, a multiple of 16 or beyond 32 bits. So
    each number is annotated with its type, and is not specialised, nor is the alignment of the
    pointers named in `unaligned`.
    """

    def __init__(
        self, function: Callable[..., None], warps: int, unaligned: Collection[str]
    ) -> None:
        types = {name: p.annotation for name, p in inspect.signature(function).parameters.items()}
        numbers = [name for name, kind in types.items() if isinstance(kind, tl.dtype)]
        self.function = triton.jit(function, do_not_specialize=[*numbers, *unaligned])
        self._is_float = [kind is tl.float32 for kind in types.values()]
        self._options = {
            "num_warps": warps,
            "enable_fp_fusion": False,  # A multiply-add rounds once, and the CPU's kernels twice.
            "sanitize_overflow": False,  # The random numbers of stochastic rounding wrap around.
        }

    def __call__(self, programs: int, *arguments: Any) -> None:
        if not programs:
            return
        # Triton's interpreter would compute with all 64 bits of a Python float.
        pairs = zip(arguments, self._is_float, strict=False)
        rounded = [float(np.float32(value)) if is_float else value for value, is_float in pairs]
        with torch.cuda.device_of(arguments[0]):  # type: ignore[no-untyped-call]
            self.function[programs,](*rounded, **self._options)


def kernel(warps: int, unaligned: Collection[str] = ()) -> Callable[[Callable[..., None]], Kernel]:
    return partial(Kernel, warps=warps, unaligned=unaligned)
