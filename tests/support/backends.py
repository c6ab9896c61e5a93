"""The backends that the conformance suite is pointed at."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest

from tests.support.mpi_ranks import mpi_ranks
from tests.support.pool import RankPool, fork_ranks, own_hosts


@dataclass(frozen=True)
class Backend:
    name: str
    sizes: tuple[int, ...] = (1, 2, 3, 5, 8)
    # Declared limits, out of "tags", "any-source" and "self-send".
    lacks: tuple[str, ...] = ()
    launch: Callable = fork_ranks

    # The ranks on each test host. If set, it stands for `sizes` and `launch`.
    hosts: tuple[int, ...] = ()

    def jobs(self, sizes=()):
        if self.hosts:
            return {f"{self.name}-hosts-{'-'.join(map(str, self.hosts))}": (self, sum(self.hosts))}
        return {f"{self.name}-{size}": (self, size) for size in sizes or self.sizes}

    def pool(self, size):
        launch = own_hosts(self.hosts) if self.hosts else self.launch
        return RankPool(size, launch=launch, backend=self.name)

    def require(self, *features):
        if missing := [feature for feature in features if feature in self.lacks]:
            pytest.skip(f"{self.name} has no {' and no '.join(missing)}")


BACKENDS = [
    Backend("native"),
    Backend("tcp", sizes=(5,)),
    Backend("native", hosts=(2, 2)),
    Backend("native", hosts=(1, 2, 3)),
    Backend("mpi", sizes=(1, 3), launch=mpi_ranks),
    Backend("gloo", sizes=(1, 3), lacks=("self-send",)),
    Backend("files", sizes=(3,), lacks=("any-source",)),
]
