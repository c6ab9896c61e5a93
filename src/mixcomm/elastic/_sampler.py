"""Deals a data set to a job whose size changes."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mixcomm._runtime.validate import integer
from mixcomm.compress._state import check_format

FORMAT, VERSION = "mixcomm-sampler", 1


class Sampler:
    """Cuts an endless run of epochs into batches, and gives each rank one for each step.

    Pass it to `DataParallel`. The batch of a rank that dies is dealt again at the next step.
    """

    def __init__(
        self, length: int, batch_size: int, *, shuffle: bool = True, seed: int = 0
    ) -> None:
        self._length = at_least(1, length, "length")
        self._batch_size = at_least(1, batch_size, "batch_size")
        self._seed = at_least(0, seed, "seed") if shuffle else None
        self._dealt = 0
        self._returned: list[int] = []
        """The numbers of batches that were dealt, but not trained on."""
        self._rank: int | None = None

    @property
    def epoch(self) -> int:
        """How many times all of the data has been trained on, so far."""
        return self._batch_of(0) * self._batch_size // self._length

    def indices(self) -> Tensor:
        """This rank's batch for the present step. It may reach into the next epoch."""
        if self._rank is None:
            raise RuntimeError("the sampler has no job: pass it to DataParallel(sampler=...)")
        start = self._batch_of(self._rank) * self._batch_size
        end, length = start + self._batch_size, self._length
        parts = [
            _order(length, self._seed, epoch)[max(start - epoch * length, 0) : end - epoch * length]
            for epoch in range(start // length, (end - 1) // length + 1)
        ]
        return torch.cat(parts)

    def state_dict(self) -> dict[str, Any]:
        """It is the same on all ranks, and suits a job of any size."""
        place = {"dealt": self._dealt, "returned": list(self._returned)}
        return {"format": FORMAT, "version": VERSION, **self._shape(), **place}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_format(state, FORMAT, VERSION, (*self._shape(), "dealt", "returned"))
        for key, mine in self._shape().items():
            if state[key] != mine:
                raise ValueError(f"the state is for a sampler with {key}={state[key]}, not {mine}")
        self._dealt, self._returned = state["dealt"], list(state["returned"])

    def _shape(self) -> dict[str, int | None]:
        return {"length": self._length, "batch_size": self._batch_size, "seed": self._seed}

    def _batch_of(self, rank: int) -> int:
        returned = self._returned
        return returned[rank] if rank < len(returned) else self._dealt + rank - len(returned)

    def _bind(self, rank: int) -> None:
        self._rank = rank

    def _advance(self, size: int, trained: Collection[int]) -> None:
        """End a step that was dealt to `size` ranks, of which those in `trained` took part."""
        missed = [self._batch_of(rank) for rank in range(size) if rank not in trained]
        self._dealt += max(size - len(self._returned), 0)
        self._returned = missed + self._returned[size:]


def at_least(least: int, value: int, name: str) -> int:
    if (number := integer(value, name)) < least:
        raise ValueError(f"{name}={value!r}: expected {least} or more")
    return number


@functools.lru_cache(maxsize=2)
def _order(length: int, seed: int | None, epoch: int) -> Tensor:
    if seed is None:
        return torch.arange(length, device="cpu")
    # NumPy promises that RandomState gives the same numbers in every version.
    return torch.from_numpy(
        np.random.RandomState([*divmod(seed, 2**32), epoch]).permutation(length)
    )
