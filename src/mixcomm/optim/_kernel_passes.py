"""The passes of a step in host memory, where each is one kernel of csrc/kernels/adam.h."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mixcomm import _core
from mixcomm._buffers import readable
from mixcomm.optim._flat import BLOCK, FlatParam, ParamRange, share_memory
from mixcomm.optim._passes import Passes, clip_factor, norm_from

_T = TypeVar("_T")
_Array = NDArray[Any]

_DTYPES = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}
# The most weights in one call of a kernel, and the fewest for a thread. A pass over them took
# 0.6 ms on an EPYC core, which is many times what it costs to make the call.
_PIECE = 1 << 20


class KernelPasses(Passes):
    """The bits depend neither on the CPU, nor on the threads, nor on a tensor's strides."""

    def read_gradients(
        self, scale: Tensor | None, max_norm: float, frozen: Sequence[ParamRange], limit: float
    ) -> float:
        gradients = {entry: entry.gradient_for_kernels(_DTYPES) for entry in self._flat.entries}
        parts = {entry: part for part in frozen for entry in part.entries}
        divisor = 1.0 if scale is None else float(scale)

        def measure() -> Iterator[partial[float]]:
            for entry, gradient in gradients.items():
                scaled = (*_typed(gradient), divisor, 1)
                yield partial(_core.adam_sum_squares, self._values(entry), scaled)

        def store(factor: float) -> Iterator[partial[float]]:
            for entry, gradient in gradients.items():
                scaled = (*_typed(gradient), divisor, factor)
                if part := parts.get(entry):
                    yield self._local_update(entry, scaled, part, limit)
                else:
                    yield partial(_core.adam_copy_gradient, self._values(entry), scaled)

        if not max_norm:
            return norm_from(sum(_run(store(1))))
        norm = norm_from(sum(_run(measure())))
        _run(store(clip_factor(norm, max_norm)))
        return norm

    def local_updates(self, ranges: Sequence[ParamRange], limit: float) -> None:
        _run(
            self._local_update(entry, (self._values(entry), "float32", 1, 1), part, limit)
            for part in ranges
            for entry in part.entries
        )

    def exact_step(self, ranges: Sequence[ParamRange], *, descend: bool) -> None:
        def kernel(entry: FlatParam, part: ParamRange, weights: Any) -> partial[None]:
            moments, alphas = self._moments(entry), part.sample_weights()
            return partial(_core.adam_exact_step, self._values(entry), moments, *alphas, weights)

        if descend:
            self._descend_by(kernel, ranges)
        else:
            _run(kernel(entry, part, None) for part in ranges for entry in part.entries)

    def frozen_step(self, ranges: Sequence[ParamRange]) -> None:
        def kernel(entry: FlatParam, _: ParamRange, weights: Any) -> partial[None]:
            moments = self._moments(entry)
            return partial(_core.adam_frozen_step, self._values(entry), moments, weights)

        self._descend_by(kernel, ranges)

    def descend(self, ranges: Sequence[ParamRange]) -> None:
        self._descend_by(
            lambda entry, _, weights: partial(_core.adam_descend, self._values(entry), weights),
            ranges,
        )

    def find_first_gradients(self, gradients: Tensor) -> Tensor:
        blocks = self._unused_blocks()
        found = torch.empty_like(blocks, dtype=torch.uint8)
        self._run_on_blocks(_core.adam_find_first_gradients, gradients, blocks, found)
        return found

    def mask_unused(self) -> None:
        self._run_on_blocks(_core.adam_mask_unused, self._flat.scratch, self._unused_blocks())

    @cached_property
    def _buffers(self) -> tuple[_Array, _Array, _Array]:
        flat = self._flat
        return flat.scratch.numpy(), flat["momentum"].numpy(), flat["variance"].numpy()

    def _values(self, entry: FlatParam) -> _Array:
        return self._buffers[0][entry.span]

    def _moments(self, entry: FlatParam) -> tuple[_Array, _Array, float, bool]:
        _, momentum, variance = self._buffers
        eps, inside = float(entry.group["eps"]), bool(entry.group["eps_inside_sqrt"])
        return momentum[entry.span], variance[entry.span], eps, inside

    def _local_update(
        self, entry: FlatParam, gradient: Any, part: ParamRange, limit: float
    ) -> partial[float]:
        moments, beta1 = self._moments(entry), part.next_beta1()
        return partial(
            _core.adam_local_update, self._values(entry), gradient, moments, beta1, limit
        )

    def _descend_by(
        self,
        kernel: Callable[[FlatParam, ParamRange, Any], partial[None]],
        ranges: Sequence[ParamRange],
    ) -> None:
        """`kernel` changes the weights that it is given. Given None, it stores their update."""
        calls, changed, left = [], [], []
        for part in ranges:
            rate = float(part.group["lr"])
            decay_rate = rate * float(part.group["weight_decay"])
            for entry in part.entries:
                if entry.suits_kernels(entry.param, _DTYPES):
                    remainder = _array(entry.remainder()) if entry.rounds else None
                    weights = (*_typed(entry.param), remainder, rate, 1 - decay_rate)
                    calls.append(kernel(entry, part, weights))
                    changed.append(entry.param)
                else:
                    calls.append(kernel(entry, part, None))
                    left.append((entry, rate, decay_rate))
        torch.autograd.graph.increment_version(changed)
        _run(calls, in_order=share_memory(changed))
        for entry, rate, decay_rate in left:
            entry.scratch.mul_(rate)  # By itself, since torch fuses a multiply-add on some CPUs.
            entry.descend(1, decay_rate)

    def _run_on_blocks(self, kernel: Callable[..., None], values: Tensor, *rows: Tensor) -> None:
        """`rows` have an element for each block."""
        arrays = values.numpy(), self._flat["variance"].numpy()
        pieces = zip(*(torch.split(row, _PIECE // BLOCK) for row in rows), strict=True)
        calls = [partial(kernel, *arrays, *map(Tensor.numpy, piece)) for piece in pieces]
        _in_parallel(calls, len(rows[0]) * BLOCK)


def _run(calls: Iterable[partial[_T]], *, in_order: bool = False) -> list[_T]:
    """Each call's arrays are equally long, and its first argument is one of them."""
    pieces, weights = [], 0
    for call in calls:
        weights += (count := len(call.args[0]))
        if count <= _PIECE:
            pieces.append(call)
            continue
        for start in range(0, count, _PIECE):
            pieces.append(partial(call.func, *_cut(call.args, slice(start, start + _PIECE))))
    return _in_parallel(pieces, 0 if in_order else weights)


def _in_parallel(calls: Sequence[Callable[[], _T]], weights: int) -> list[_T]:
    """On as many threads as torch's own operations would take."""
    threads = min(torch.get_num_threads(), weights // _PIECE)
    if threads <= 1:
        return [call() for call in calls]
    with ThreadPoolExecutor(threads, "mixcomm-step") as pool:
        return list(pool.map(lambda call: call(), calls))


def _cut(argument: Any, piece: slice) -> Any:
    if isinstance(argument, tuple):
        return tuple(_cut(member, piece) for member in argument)
    return argument[piece] if isinstance(argument, np.ndarray) else argument


def _typed(tensor: Tensor) -> tuple[_Array, str]:
    return _array(tensor), _DTYPES[tensor.dtype]


def _array(tensor: Tensor) -> _Array:
    """A flat view that lasts as long as `tensor`, whose `numpy()` would forbid resizing it."""
    memory = _core.Contiguous(readable(tensor, "a parameter")).view()
    return np.frombuffer(memory, np.float32 if tensor.dtype == torch.float32 else np.uint16)
