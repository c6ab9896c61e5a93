"""Agreement among a group's ranks over the control mesh, which needs no backend."""

import errno
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from mixcomm import _core
from mixcomm.errors import CommError, MismatchError, list_by_rank
from mixcomm.settings import DEFAULT_TCP_STREAMS, Settings

T = TypeVar("T")

# The values of many ranks together may be more than a message of the control mesh holds.
_PIECE_BYTES = 8 << 20


@dataclass(frozen=True)
class ControlPlane:
    """A group and where its ranks are. The methods are for use within a collective's turn."""

    group: _core.Group
    hosts: tuple[int, ...]
    """A number for each rank's host, equal for ranks that can share memory."""
    routes: tuple[tuple[str, str] | None, ...]
    """This rank's address and each rank's, on the link between them; None within a host."""
    settings: Settings
    address: str | None = None
    """This rank's address on the network between the job's hosts, if there is one."""
    interface: str | None = None
    tcp_streams: int = DEFAULT_TCP_STREAMS
    oversubscribed: bool = False
    """Whether the job's ranks on this host outnumber the cores that they may use."""
    checking: bool = False
    """Whether ranks compare each collective before a library sees it."""
    why_not_mpi: str | None = "it has not been considered"
    """Why untuned `auto` does not take MPI between hosts, or None if it does."""
    trace: tuple[str, str, float] | None = None
    """The trace's directory, and the run's name and start."""
    offer: Mapping[str, int | str] | None = None
    """This rank's backends, from the group that this one replaces. Looking again takes 1 ms."""
    transports: dict[str, dict[int, _core.Transport]] = field(default_factory=dict)
    """By backend and id. All groups that descend from one `init` or `shrink` share this."""

    def all_gather(self, value: Any) -> list[Any]:
        """Return every rank's `value`, which must fit in JSON.

        This is Bruck's algorithm, in which a rank sends log2(size) messages.
        """
        group, rank, size = self.group, self.group.rank, self.group.size
        known = [json.dumps(value).encode()]  # Of this rank, and then of those before it.
        while (count := len(known)) < size:
            _send(group, (rank + count) % size, b"\n".join(known[: size - count]))
            known += _receive(group, (rank - count) % size).split(b"\n")
        values: list[Any] = json.loads(b"[%b]" % b",".join(known))
        return values[rank::-1] + values[:rank:-1]

    def run_on_all(self, what: str, step: Callable[[], T]) -> T:
        """Run `step` on every rank. If it fails on any, all raise the same error."""
        try:
            result = step()
        except Exception as error:
            self.group.check()
            self._agree(what, _explain(error))
            raise
        self._agree(what, None)
        return result

    def child(
        self, group_id: int, members: Sequence[int], settings: Settings | None = None
    ) -> "ControlPlane":
        """The group of `members`. All must have made it before any of them uses it."""
        settings = settings or replace(self.settings, timeout=self.group.timeout)
        world_ranks = self.group.world_ranks
        group = self.group.make_child(
            group_id,
            [world_ranks[rank] for rank in members],
            members.index(self.group.rank),
            settings.timeout,
        )
        return replace(self._of(group, settings), offer=None)

    def successor(self, world_ranks: Sequence[int]) -> "ControlPlane":
        """The group that replaces this one. Each of its ranks may use it at once."""
        me = self.group.world_ranks[self.group.rank]
        group = self.group.make_successor(world_ranks, world_ranks.index(me))
        settings = replace(self.settings, timeout=group.timeout, without_mpi=True)
        # The old streams may have broken, and lead to no rank that is new.
        return replace(self._of(group, settings), transports={})

    def _of(self, group: _core.Group, settings: Settings) -> "ControlPlane":
        """Where a rank that is new to the job is, the caller must still find out."""
        rank_of = {name: rank for rank, name in enumerate(self.group.world_ranks)}
        ranks = [rank_of.get(name) for name in group.world_ranks]
        hosts = tuple(-1 if rank is None else self.hosts[rank] for rank in ranks)
        routes = tuple(None if rank is None else self.routes[rank] for rank in ranks)
        return replace(self, group=group, hosts=hosts, routes=routes, settings=settings)

    def _agree(self, what: str, my_problem: str | None) -> None:
        answers = zip(self.group.world_ranks, self.all_gather(my_problem), strict=True)
        if problems := {rank: problem for rank, problem in answers if problem}:
            raise CommError(f"{what} failed on {list_by_rank(problems)}", problems)


def _send(group: _core.Group, peer: int, message: bytes) -> None:
    for start in range(0, len(message) + 1, _PIECE_BYTES):
        group.send_message(peer, message[start : start + _PIECE_BYTES])


def _receive(group: _core.Group, peer: int) -> bytes:
    pieces = [group.receive_message(peer)[0]]
    while len(pieces[-1]) == _PIECE_BYTES:
        pieces.append(group.receive_message(peer)[0])
    return b"".join(pieces)


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno == errno.EMFILE:
        return "too many open files: raise the limit (ulimit -n)"
    plain = isinstance(error, RuntimeError | ValueError)
    return str(error) if plain else f"{type(error).__name__}: {error}"


def require_same(statements: Mapping[int, str], subject: str, advice: str = "") -> None:
    """Raise if the world ranks' `statements` on `subject` differ, and blame by majority."""
    if len(set(statements.values())) > 1:
        message = f"ranks disagree on {subject} ({list_by_rank(statements)}){advice}"
        raise MismatchError(message, _core.outside_majority(dict(statements)))
