"""Which cases a run covers, and in what order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from mixcomm._tools.bench.dtypes import DType
from mixcomm._tools.bench.operations import Case, OpSpec
from mixcomm._tools.bench.sizes import Sizes


@dataclass(frozen=True)
class Sweep:
    operations: Sequence[OpSpec]
    sizes: Sizes
    dtypes: Sequence[DType]
    reductions: Sequence[str] = ("sum",)
    root: int | None = 0  # None takes each rank in turn.
    async_op: bool = False
    both_placements: bool = False  # Otherwise only the one that the call's signature implies.
    cycles: int = 1  # How often each call goes through its sizes.

    def check_ranks(self, ranks: int) -> None:
        if self.root is not None and self.root >= ranks:
            raise ValueError(f"--root {self.root} is not a rank of this job of {ranks}")

    def cases(self, ranks: int, memory: int) -> Iterator[Case]:
        """Each sweep ends with its first case that is too large for `memory`, if it has one."""
        self.check_ranks(ranks)
        roots = range(ranks) if self.root is None else [self.root]
        for operation in self.operations:
            twice = self.both_placements and operation.can_be_in_place
            for dtype, reduction, root, _cycle in product(
                self.dtypes if operation.moves_data else self.dtypes[:1],
                self.reductions if operation.reduces else ["sum"],
                roots if operation.rooted else [0],
                range(self.cycles),
            ):
                in_place = operation.in_place and not twice
                empty = Case(operation, dtype, ranks, 0, in_place, reduction, root, self.async_op)
                for case in self.sizes.apply(empty, memory) if operation.moves_data else [empty]:
                    yield case
                    if case.footprint > memory:
                        break
                    if twice:
                        yield replace(case, in_place=True)
