"""Parameters laid end to end in fp32 buffers, so that one operation serves many of them."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Group = dict[str, Any]
State = dict[str, Any]

# Buffers are whole blocks, the unit in which ranks talk about weights that they first use late.
BLOCK = 256


@dataclass(eq=False)
class Slot:
    """One parameter's place in the buffers."""

    param: Tensor
    group: Group
    state: State
    span: slice
    wire: Tensor

    @contextlib.contextmanager
    def weights(self) -> Iterator[Tensor]:
        """The weights to change in place, in fp32 at least.

        A 16-bit parameter keeps what rounding took from it, not a master copy, which would undo
        whatever the program writes to the parameter between steps.
        """
        if self.param.element_size() >= 4:
            yield self.param
            return
        if "remainder" not in self.state:
            self.state["remainder"] = torch.zeros_like(self.wire)
        exact = self.state["remainder"].add_(self.param)
        yield exact
        exact.sub_(self.param.copy_(exact))

    def descend(self, rate: float, weight_decay: float = 0) -> None:
        """Step against the update that is in `wire`."""
        with self.weights() as weights:
            if weight_decay:
                weights.mul_(1 - rate * weight_decay)
            weights.sub_(self.wire, alpha=rate)


class Run:
    """Neighbouring slots that take the same step: usually a whole parameter group."""

    def __init__(self, slots: list[Slot]) -> None:
        self.slots = slots
        self.group, self.state = slots[0].group, slots[0].state
        self.span = slice(slots[0].span.start, slots[-1].span.stop)

    def count(self, counter: str, steps: int = 1) -> None:
        for slot in self.slots:
            slot.state[counter] += steps

    def share(self, moment: int, sample: int) -> float:
        """The weight of the `sample`-th value in the first (0) or second (1) moment.

        Bias correction is folded in, so a stored moment is unbiased and can be frozen as it is.
        """
        beta = float(self.group["betas"][moment])
        return (1 - beta) / (1 - beta**sample if self.group["bias_correction"] else 1)


def join(slots: Iterable[Slot]) -> list[Run]:
    def kind(slot: Slot) -> tuple[int, ...]:
        return id(slot.group), slot.state["step"], slot.state["variance_step"]

    runs: list[list[Slot]] = []
    for slot in slots:
        if runs and runs[-1][-1].span.stop == slot.span.start and kind(runs[-1][-1]) == kind(slot):
            runs[-1].append(slot)
        else:
            runs.append([slot])
    return [Run(members) for members in runs]


class Flat:
    """The buffers `names`, which take over what the states hold and leave views in its place.

    `wire` is one more, for scratch: gradients come in through it and updates go out.
    """

    def __init__(
        self, entries: Sequence[tuple[Tensor, Group, State]], names: Iterable[str]
    ) -> None:
        ends = list(itertools.accumulate((param.numel() for param, _, _ in entries), initial=0))
        self.length = ends[-1]
        self.wire = entries[0][0].new_zeros(self.length + -self.length % BLOCK, dtype=torch.float32)
        self._buffers = {name: torch.zeros_like(self.wire) for name in names}
        self.slots = []
        for (param, group, state), bounds in zip(entries, itertools.pairwise(ends), strict=True):
            span = slice(*bounds)
            self.slots.append(Slot(param, group, state, span, self.wire[span].view(param.shape)))
            for name, buffer in self._buffers.items():
                view = buffer[span].view(param.shape)
                state[name] = view.copy_(state[name]) if name in state else view

    def __getitem__(self, name: str) -> Tensor:
        return self._buffers[name]

    def gather_gradients(self) -> list[bool]:
        """Fill `wire`, with zeros where there is no dense gradient. Tells which slots had one."""
        present = []
        for slot in self.slots:
            gradient = slot.param.grad
            if gradient is not None and gradient.layout == torch.strided:
                slot.wire.copy_(gradient)
            else:
                slot.wire.zero_()
            present.append(gradient is not None)
        self.wire[self.length :].zero_()
        return present

    def clear_around(self, runs: Sequence[Run]) -> None:
        """Zero the rest of `wire`."""
        start = 0
        for run in runs:
            self.wire[start : run.span.start].zero_()
            start = run.span.stop
        self.wire[start:].zero_()
