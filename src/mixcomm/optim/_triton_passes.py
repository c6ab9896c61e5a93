"""The passes of a step on a GPU, where each is one Triton kernel for a whole range of tensors."""

import itertools
import struct
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from mixcomm.compress._triton.launch import Kernel
from mixcomm.optim import _triton_kernels as kernels
from mixcomm.optim._flat import FlatParam, ParamRange, entries_of, share_memory
from mixcomm.optim._passes import Passes, clip_factor, implied_gradient_weights, norm_from

_DTYPES = {
    torch.float32: tl.float32,
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
    torch.float64: tl.float64,
}
_ROW = struct.Struct(
    "".join({int: "q", float: "d"}[t] for t in kernels.Row.__annotations__.values())
)
_WIDTH = 4  # The elements of the widest load of float32.


@dataclass
class _Operand:
    """A tensor that suits the kernels, and the rest of its row in their table."""

    entry: FlatParam
    data: Tensor
    remainder: Tensor | None = None
    anchor: Tensor | None = None
    rate: float = 0
    decay: float = 1


class TritonPasses(Passes):
    """The bits do not depend on a tensor's strides, and are those of `KernelPasses` where it has a
    kernel. Norms are summed in another order.
    """

    def read_gradients(
        self, scale: Tensor | None, max_norm: float, frozen: Sequence[ParamRange], limit: float
    ) -> float:
        gradients = {e: _Operand(e, e.gradient_for_kernels(_DTYPES)) for e in self._flat.entries}
        scale = None if scale is None else scale.to(self._flat.scratch.device, torch.float32)

        def read(entries: Sequence[FlatParam], stores: str, factor: float, beta1: float) -> None:
            if entries:
                operands = [gradients[entry] for entry in entries]
                self._read(operands, stores, scale, factor, beta1, limit)

        def store(factor: float) -> None:
            for part in frozen:
                read(part.entries, "update", factor, part.next_beta1())
            done = set(entries_of(frozen))
            read([entry for entry in gradients if entry not in done], "gradient", factor, 0)

        if max_norm:
            read(self._flat.entries, "nothing", 1, 0)
        else:
            store(1)
        norm = norm_from(float(self._figures[:, 0].sum(dtype=torch.float64)))
        if max_norm:
            store(clip_factor(norm, max_norm))
        return norm

    def local_updates(self, ranges: Sequence[ParamRange], limit: float) -> None:
        for part in ranges:
            self._read(_in_scratch(part), "update", None, 1, part.next_beta1(), limit)

    def exact_step(self, ranges: Sequence[ParamRange], *, descend: bool) -> None:
        for part in ranges:
            alpha1, alpha2 = part.sample_weights()
            arguments = *self._moments(part.group), alpha1, alpha2, 1 - alpha2, descend
            self._step(kernels.exact_step, part, arguments, descend=descend)

    def frozen_step(self, ranges: Sequence[ParamRange]) -> None:
        for part in ranges:
            self._step(kernels.frozen_step, part, (*self._moments(part.group), False))

    def descend(self, ranges: Sequence[ParamRange]) -> None:
        for part in ranges:
            self._step(kernels.descend, part, [self._flat.scratch])

    def normalize(self, part: ParamRange, limit: float) -> None:
        self._read(_in_scratch(part), "update", None, 1, 0, limit)

    def clipped_step(self, part: ParamRange, alpha: float | None) -> None:
        sample = (0, "nothing") if alpha is None else (alpha, "normalized")
        self._step(kernels.clipped_step, part, (*self._moments(part.group), None, *sample, True))

    def local_step(self, part: ParamRange, alpha: float, *, descend: bool) -> None:
        arguments = *self._moments(part.group), self._flat["drift"], alpha, "gradient", descend
        self._step(kernels.clipped_step, part, arguments, descend=descend)

    def set_anchors(self) -> None:
        operands = [_weights(entry, anchored=True) for entry in self._flat.entries]
        self._launch(kernels.set_anchors, operands, ())

    def sync_step(self, part: ParamRange) -> None:
        steps = {entry: (entry.state["lr_sum"], entry.state["decay"]) for entry in part.entries}
        self._move(kernels.frozen_step, steps, (*self._moments(part.group), True), anchored=True)

    def measure_exact_updates(self, ranges: Sequence[ParamRange]) -> Tensor:
        return self._measure(ranges, is_frozen=False)[:, :2].contiguous()

    def measure_frozen_updates(self, ranges: Sequence[ParamRange]) -> Tensor:
        return self._measure(ranges, is_frozen=True)

    def descend_at(self, rates: Mapping[FlatParam, float]) -> None:
        steps = {entry: (rate, 1.0) for entry, rate in rates.items()}
        self._move(kernels.descend, steps, [self._flat.scratch])

    @cached_property
    def _tiles(self) -> dict[FlatParam, range]:
        entries, size = self._flat.entries, kernels.TILE.value
        bounds = itertools.accumulate((-(-e.scratch.numel() // size) for e in entries), initial=0)
        return dict(zip(entries, itertools.starmap(range, itertools.pairwise(bounds)), strict=True))

    @cached_property
    def _figures(self) -> Tensor:
        return self._flat.scratch.new_zeros(self._tiles[self._flat.entries[-1]].stop, 3)

    def _moments(self, group: Mapping[str, Any]) -> tuple[Tensor, Tensor, Tensor, float, float]:
        """The arguments that most kernels have after their table."""
        flat, eps = self._flat, float(group["eps"])
        inner, outer = (eps, 0.0) if group["eps_inside_sqrt"] else (0.0, eps)
        return flat.scratch, flat["momentum"], flat["variance"], inner, outer

    def _read(
        self,
        operands: Sequence[_Operand],
        stores: str,
        scale: Tensor | None,
        factor: float,
        beta1: float,
        limit: float,
    ) -> None:
        """Tensors of several groups may be read together unless it stores their update."""
        moments = self._moments(operands[0].entry.group)
        arguments = *moments, self._figures, scale, factor, beta1, limit, stores
        self._launch(kernels.read_gradients, operands, arguments)

    def _measure(self, ranges: Sequence[ParamRange], *, is_frozen: bool) -> Tensor:
        for part in ranges:
            buffers = *self._moments(part.group), self._figures, self._flat["fresh_variance"]
            numbers = float(part.group["weight_decay"]), *implied_gradient_weights(part)
            operands = [*map(_weights, part.entries)]
            self._launch(kernels.measure_updates, operands, (*buffers, *numbers, is_frozen))
        tiles = [self._tiles[entry] for entry in entries_of(ranges)]
        bounds = self._upload(struct.pack("qq", each.start, each.stop) for each in tiles)
        out = self._figures.new_empty(len(tiles), 3)
        kernels.combine_figures(len(tiles), bounds, self._figures, out)
        return out

    def _step(
        self, kernel: Kernel, part: ParamRange, arguments: Sequence[Any], *, descend: bool = True
    ) -> None:
        """At the group's learning rate and weight decay."""
        rate = float(part.group["lr"])
        if descend:
            decay = 1 - rate * float(part.group["weight_decay"])
            self._move(kernel, dict.fromkeys(part.entries, (rate, decay)), arguments)
        else:
            self._launch(kernel, _in_scratch(part, rate), arguments)

    def _move(
        self,
        kernel: Kernel,
        steps: Mapping[FlatParam, tuple[float, float]],
        arguments: Sequence[Any],
        *,
        anchored: bool = False,
    ) -> None:
        """Have `kernel` change each tensor's weights, with the rate and decay in `steps`."""
        params = [entry.param for entry in steps]
        torch.autograd.graph.increment_version(params)
        for batch in ([entry] for entry in steps) if share_memory(params) else [list(steps)]:
            operands = [_weights(entry, *steps[entry], anchored=anchored) for entry in batch]
            self._launch(kernel, operands, arguments)
            for operand in operands:
                if operand.data is not operand.entry.param:
                    operand.entry.param.copy_(operand.data)

    def _launch(
        self, kernel: Kernel, operands: Iterable[_Operand], arguments: Sequence[Any]
    ) -> None:
        """Once for each dtype, and once more for its tensors that do not allow wide loads."""
        tables: dict[tuple[torch.dtype, int], list[bytes]] = defaultdict(list)
        programs: dict[tuple[torch.dtype, int], int] = defaultdict(int)
        for operand in operands:
            if not (tiles := self._tiles[operand.entry]):
                continue
            span, arrays = operand.entry.span, (operand.data, operand.remainder, operand.anchor)
            length = span.stop - span.start
            if any(array is not None and array.numel() != length for array in arrays):
                raise ValueError("a parameter and its optimizer state differ in length")
            addresses = [0 if array is None else array.data_ptr() for array in arrays]
            is_wide = not any(address % 16 for address in addresses)
            is_wide = is_wide and span.start % _WIDTH == span.stop % _WIDTH == 0
            kind = operand.data.dtype, _WIDTH if is_wide else 1
            place = programs[kind], tiles.start, span.start, length
            tables[kind].append(_ROW.pack(*place, *addresses, operand.rate, operand.decay))
            programs[kind] += len(tiles)
        for (dtype, width), rows in tables.items():
            table = self._upload(rows)
            kernel(programs[dtype, width], table, len(rows), *arguments, _DTYPES[dtype], width)

    def _upload(self, rows: Iterable[bytes]) -> Tensor:
        """From pinned memory, so that the host does not wait for the stream."""
        table = torch.frombuffer(bytearray().join(rows), dtype=torch.int64)
        device = self._flat.scratch.device
        return table.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else table


def _in_scratch(part: ParamRange, rate: float = 0) -> list[_Operand]:
    return [_Operand(entry, entry.scratch, rate=rate) for entry in part.entries]


def _weights(
    entry: FlatParam, rate: float = 0, decay: float = 1, *, anchored: bool = False
) -> _Operand:
    """With a copy of the parameter, if that does not suit the kernels itself."""
    data, anchor = entry.param, None
    if not entry.suits_kernels(data, _DTYPES):
        dtype = data.dtype if data.dtype in _DTYPES else torch.float32
        data = torch.empty_like(entry.scratch, dtype=dtype).copy_(data)
    if anchored:  # A loaded state, or the parameter, may have changed in layout or dtype.
        dtype = torch.promote_types(data.dtype, torch.float32)
        anchor = entry.state["anchor"] = entry.state["anchor"].to(dtype).contiguous()
    return _Operand(entry, data, entry.remainder() if entry.rounds else None, anchor, rate, decay)
