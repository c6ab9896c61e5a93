"""Parameters laid end to end in fp32 buffers, so that one operation serves many of them."""

import contextlib
import itertools
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mixcomm.compress._coder import new_errors

ParamGroup = dict[str, Any]
State = dict[str, Any]

# Buffers are whole blocks, the unit in which ranks talk about weights that they first use late.
BLOCK = 256


@dataclass(eq=False)
class FlatParam:
    """One parameter's place in the buffers."""

    param: Tensor
    group: ParamGroup
    state: State
    span: slice
    scratch: Tensor

    @property
    def rounds(self) -> bool:
        return self.param.element_size() < 4

    def remainder(self) -> Tensor:
        """What rounding has taken from a 16-bit parameter.

        A master copy instead would undo whatever the program writes to the parameter between steps.
        """
        held: Tensor | None = self.state.get("remainder")
        remainder = torch.zeros_like(self.scratch) if held is None else held.float().contiguous()
        self.state["remainder"] = remainder
        return remainder

    def suits_kernels(self, tensor: Tensor, dtypes: Container[torch.dtype]) -> bool:
        """Whether `tensor` is plain memory of one of `dtypes`, laid out as `scratch` is."""
        return (
            type(tensor) in (Tensor, torch.nn.Parameter)
            and tensor.dtype in dtypes
            and tensor.layout == torch.strided
            and tensor.shape == self.scratch.shape
            and tensor.is_contiguous()
            and not tensor.is_neg()
        )

    def gradient_for_kernels(self, dtypes: Container[torch.dtype]) -> Tensor:
        """The gradient itself if it suits them, or else its copy in `scratch`."""
        gradient = self.param.grad
        if gradient is not None and self.suits_kernels(gradient, dtypes):
            return gradient
        self.copy_gradient()
        return self.scratch

    def copy_gradient(self) -> None:
        """Fill `scratch`, with zeros for want of a dense gradient."""
        gradient = self.param.grad
        if gradient is not None and gradient.layout == torch.strided:
            self.scratch.copy_(gradient)
        else:
            self.scratch.zero_()

    @contextlib.contextmanager
    def weights(self) -> Iterator[Tensor]:
        """The weights to change in place, in fp32 at least."""
        if not self.rounds:
            yield self.param
            return
        exact = self.remainder().add_(self.param)
        yield exact
        exact.sub_(self.param.copy_(exact))

    def descend(self, rate: float, weight_decay: float = 0) -> None:
        """Step against the update that is in `scratch`."""
        with self.weights() as weights:
            if weight_decay:
                weights.mul_(1 - rate * weight_decay)
            weights.sub_(self.scratch, alpha=rate)


class ParamRange:
    """Adjacent parameters that take the same step: usually a whole parameter group."""

    def __init__(self, entries: list[FlatParam]) -> None:
        self.entries = entries
        self.group, self.state = entries[0].group, entries[0].state
        self.span = slice(entries[0].span.start, entries[-1].span.stop)

    def increment(self, counter: str, steps: int = 1) -> None:
        for entry in self.entries:
            entry.state[counter] += steps

    def sample_weight(self, moment: int, sample: int) -> float:
        """The weight of the `sample`-th value in the first (0) or second (1) moment.

        Bias correction is folded in, so a stored moment is unbiased and can be frozen as it is.
        """
        beta = float(self.group["betas"][moment])
        return (1 - beta) / (1 - beta**sample if self.group["bias_correction"] else 1)

    def sample_weights(self) -> tuple[float, float]:
        """Those of the value that was last counted, in both moments."""
        first, second = self.state["step"], self.state["variance_step"]
        return self.sample_weight(0, first), self.sample_weight(1, second)

    def next_beta1(self) -> float:
        """The weight that the momentum keeps in the step that is not yet counted."""
        return 1 - self.sample_weight(0, self.state["step"] + 1)


def contiguous_ranges(entries: Iterable[FlatParam]) -> list[ParamRange]:
    def kind(entry: FlatParam) -> tuple[int, ...]:
        return id(entry.group), entry.state["step"], entry.state["variance_step"]

    ranges: list[list[FlatParam]] = []
    for entry in entries:
        if (
            ranges
            and ranges[-1][-1].span.stop == entry.span.start
            and kind(ranges[-1][-1]) == kind(entry)
        ):
            ranges[-1].append(entry)
        else:
            ranges.append([entry])
    return [ParamRange(members) for members in ranges]


class FlatBuffers:
    """The buffers `names`, which take over what the states hold and leave views in its place.

    `scratch` is one more: gradients come in through it and updates go out.
    """

    def __init__(
        self, params: Sequence[tuple[Tensor, ParamGroup, State]], names: Iterable[str]
    ) -> None:
        ends = list(itertools.accumulate((param.numel() for param, _, _ in params), initial=0))
        self.length = ends[-1]
        padded, device = self.length + -self.length % BLOCK, params[0][0].device
        self.scratch = zeros(padded, device)
        self._buffers = {name: zeros(padded, device) for name in names}
        self.entries = []
        for (param, group, state), bounds in zip(params, itertools.pairwise(ends), strict=True):
            span = slice(*bounds)
            self.entries.append(
                FlatParam(param, group, state, span, self.scratch[span].view(param.shape))
            )
            for name, buffer in self._buffers.items():
                view = buffer[span].view(param.shape)
                state[name] = view.copy_(state[name]) if name in state else view

    def __getitem__(self, name: str) -> Tensor:
        return self._buffers[name]

    def zero_outside(self, ranges: Sequence[ParamRange]) -> None:
        """Zero the rest of `scratch`."""
        start = 0
        for part in ranges:
            self.scratch[start : part.span.start].zero_()
            start = part.span.stop
        self.scratch[start:].zero_()


def entries_of(ranges: Iterable[ParamRange]) -> list[FlatParam]:
    return [entry for part in ranges for entry in part.entries]


def share_memory(tensors: Iterable[Tensor]) -> bool:
    spans = sorted((tensor.data_ptr(), tensor.nbytes) for tensor in tensors)
    return any(start + size > later for (start, size), (later, _) in itertools.pairwise(spans))


def quotient(values: Tensor, divisor: float, *, out: Tensor | None = None) -> Tensor:
    """Given a number, CUDA would multiply by its reciprocal, which can change the last bit."""
    return torch.div(values, values.new_full((), divisor), out=out)


def zeros(count: int, device: torch.device) -> Tensor:
    if device.type == "cpu":  # NumPy asks for huge pages, and these start at a cache line.
        return torch.from_numpy(new_errors(count))
    return torch.zeros(count, dtype=torch.float32, device=device)
