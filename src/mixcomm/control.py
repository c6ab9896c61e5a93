"""Agreement among a group's ranks over the control channel, which needs no backend."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from mixcomm import _core
from mixcomm.errors import CommError, name_ranks

T = TypeVar("T")


@dataclass(frozen=True)
class Control:
    """A group and where its ranks are. The methods are for use within a collective's turn."""

    group: _core.Group
    hosts: tuple[int, ...]
    """A number for each rank's host, equal for ranks that can share memory."""
    crowded: bool = False
    """Whether the job's ranks on this host outnumber the cores that they may use."""

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's `value`, which must fit in JSON."""
        group, note = self.group, json.dumps(value).encode()
        for peer in range(group.size):
            if peer != group.rank:
                group.send_note(peer, note)
        return [
            json.loads(note if rank == group.rank else group.receive_note(rank)[0])
            for rank in range(group.size)
        ]

    def together(self, what: str, step: Callable[[], T]) -> T:
        """Run `step` on every rank. If it fails on any, all raise the same error."""
        try:
            result = step()
        except CommError:
            raise
        except Exception as error:
            self._agree(what, f"{type(error).__name__}: {error}")
            raise
        self._agree(what, None)
        return result

    def child(self, group_id: int, members: list[int]) -> "Control":
        """The group of `members`. All must have made it before any of them uses it."""
        world_ranks = self.group.world_ranks
        group = self.group.make_child(
            group_id, [world_ranks[rank] for rank in members], members.index(self.group.rank)
        )
        return replace(self, group=group, hosts=tuple(self.hosts[rank] for rank in members))

    def _agree(self, what: str, my_problem: str | None) -> None:
        ranks_with: dict[str, list[int]] = {}
        for rank, problem in zip(self.group.world_ranks, self.gather(my_problem), strict=True):
            if problem:
                ranks_with.setdefault(problem, []).append(rank)
        if not ranks_with:
            return
        details = "; ".join(f"{name_ranks(ranks)}: {text}" for text, ranks in ranks_with.items())
        culprits = [rank for ranks in ranks_with.values() for rank in ranks]
        # Through the group, so that a rank that hears of it early still raises the same error.
        self.group.fail(f"{what} failed on {details}", culprits)
        self.group.check()
