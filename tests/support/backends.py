"""The backends that the conformance suite is pointed at."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest

from tests.support.pool import RankPool, fork_ranks, mpirun_ranks


@dataclass(frozen=True)
class Backend:
    name: str
    sizes: tuple[int, ...] = (1, 2, 3, 5, 8)
    # Declared limits, out of "tags", "any-source" and "self-send".
    lacks: tuple[str, ...] = ()
    launch: Callable = fork_ranks

    def pool(self, size):
        return RankPool(size, launch=self.launch, backend=self.name)

    def require(self, *features):
        if missing := [feature for feature in features if feature in self.lacks]:
            pytest.skip(f"{self.name} has no {' and no '.join(missing)}")


BACKENDS = [
    Backend("native"),
    Backend("mpi", sizes=(1, 3), launch=mpirun_ranks),
    Backend("gloo", sizes=(1, 3), lacks=("self-send",)),
]
