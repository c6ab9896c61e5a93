"""Adam's second moment, and the weights that have none because they never had a gradient."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mixcomm.communicator import Communicator
from mixcomm.compress import _triton
from mixcomm.optim import _ranks
from mixcomm.optim._flat import BLOCK, FlatBuffers, FlatParam, ParamRange, contiguous_ranges, zeros
from mixcomm.optim._kernel_passes import KernelPasses
from mixcomm.optim._passes import Passes, root

# A weight's first gradient, if it comes while the variance is frozen, counts as one of a hundred
# samples, the others zero. With the usual beta1 of 0.9, its first step is then of full size.
_LATE_SAMPLE_WEIGHT = 0.01


class Variance:
    """It is the same on all ranks, and zero for just those weights that no rank has used.

    A sign cannot say zero, so those weights must be left out of every compressed update.
    """

    def __init__(self, flat: FlatBuffers, comm: Communicator) -> None:
        values, self._comm = flat["variance"], comm
        values[flat.length :] = 1  # The padding is not waiting for a gradient.
        self._blocks = values.view(-1, BLOCK)
        self.divisors, self._unused = Divisors(values), UnusedBlocks(values)
        kind = KernelPasses if values.is_cpu else _gpu_passes(comm, values.device)
        self.passes = kind(flat, self.divisors, self._unused)

    def expire(self, part: ParamRange) -> None:
        """Call this before a pass changes the variance of `part`."""
        self.divisors.expire(part)
        self._unused.expire(part)

    def settled(self, entries: Sequence[FlatParam]) -> list[FlatParam]:
        """Those of `entries` that `initialize_late` neither reads nor changes."""
        if not entries or not len(unused := self._unused()):
            return list(entries)
        bounds = unused.new_tensor([_blocks_of(entry.span) for entry in entries])
        before = torch.searchsorted(unused, bounds).tolist()
        return [entry for entry, (first, end) in zip(entries, before, strict=True) if first == end]

    def initialize_late(self, gradients: Tensor) -> None:
        """Give a variance to the weights that get their first gradient now, on any rank.

        That costs a byte for each block with unused weights, and the blocks concerned in full.
        """
        if not len(blocks := self._unused()):
            return
        touched = self.passes.find_first_gradients(gradients)
        self._comm.all_reduce(touched, op="max")
        if not len(chosen := blocks[touched.bool()]):
            return
        variance = self._blocks[chosen]
        first = gradients.view(-1, BLOCK)[chosen].mul_(variance == 0)
        self._comm.all_reduce(first, op="avg")
        # One sample says little about one weight, so the new weights of a block pool theirs.
        new = first.square_() > 0
        pooled = first.sum(1, keepdim=True) / new.sum(1, keepdim=True).clamp_(min=1)
        self._blocks[chosen] = variance.add_(new * pooled * _LATE_SAMPLE_WEIGHT)
        self.divisors.expire_all()
        self._unused.refresh(chosen)


class UnusedBlocks:
    """The indices of the blocks that hold unused weights. It rereads only what has changed."""

    def __init__(self, variance: Tensor) -> None:
        self._blocks = variance.view(-1, BLOCK)
        self._flags = variance.new_zeros(len(self._blocks), dtype=torch.bool)
        self._expired = {(0, len(self._blocks))}
        self._indices: Tensor | None = None

    def __call__(self) -> Tensor:
        while self._expired:
            self.refresh(slice(*self._expired.pop()))
        if self._indices is None:
            self._indices = self._flags.nonzero().flatten()
        return self._indices

    def expire(self, part: ParamRange) -> None:
        self._expired.add(_blocks_of(part.span))

    def refresh(self, blocks: slice | Tensor) -> None:
        self._flags[blocks] = self._blocks[blocks].amin(1) == 0
        self._indices = None


class Divisors:
    """What Adam divides by, stored for torch's operations. A kernel takes the root as it goes."""

    def __init__(self, variance: Tensor) -> None:
        self._variance = variance
        self._values: Tensor | None = None
        self._valid_for: dict[FlatParam, tuple[float, bool]] = {}

    def __call__(self, ranges: Sequence[ParamRange]) -> Tensor:
        """A whole buffer, which is valid within `ranges`."""
        if self._values is None:
            self._values = zeros(len(self._variance), self._variance.device)
        for part in ranges:
            options = float(part.group["eps"]), part.group["eps_inside_sqrt"]
            expired = [entry for entry in part.entries if self._valid_for.get(entry) != options]
            for run in contiguous_ranges(expired):
                root(self._variance[run.span], run, out=self._values[run.span])
            self._valid_for.update(dict.fromkeys(expired, options))
        return self._values

    def expire(self, part: ParamRange) -> None:
        for entry in part.entries:
            self._valid_for.pop(entry, None)

    def expire_all(self) -> None:
        self._valid_for.clear()


def _gpu_passes(comm: Communicator, device: torch.device) -> type[Passes]:
    """Triton's kernels and torch's operations differ in the last bit, so all ranks use the same."""

    def fused() -> type[Passes]:
        from mixcomm.optim._triton_passes import TritonPasses

        group = {"lr": 0, "weight_decay": 0, "eps": 1, "eps_inside_sqrt": False}
        flat = FlatBuffers([(zeros(BLOCK, device), group, {})], ["momentum", "variance"])
        trial = TritonPasses(flat, Divisors(flat["variance"]), UnusedBlocks(flat["variance"]))
        trial.frozen_step([ParamRange(flat.entries)])
        return TritonPasses

    kind = _triton.if_it_works(fused, device) or Passes
    return Passes if _ranks.on_any(comm, [kind is Passes], device)[0] else kind


def _blocks_of(span: slice) -> tuple[int, int]:
    return span.start // BLOCK, -(-span.stop // BLOCK)
