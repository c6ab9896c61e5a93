"""Sees a vote on who is left through to its end: whom to give up on, and when.

Whatever is chosen here, the consensus in C++ lets at most one set of ranks go on.
"""

import time
from collections.abc import Sequence
from typing import NamedTuple

from mixcomm import _core
from mixcomm.errors import CommError, CommTimeoutError, PeerLostError, name_ranks

# Seconds between looks at the heartbeats, and for Ctrl-C.
_LOOK_EVERY = 0.02
# Seconds for a rank that has had its timeout to come after all.
_GRACE = 1.0
# Seconds without a quorum, in which news of a death or a withdrawal may still make one.
_LAST_CHANCE = 2.0


class Outcome(NamedTuple):
    members: list[int]
    all_agree: bool
    """Whether every voter is a member, and voted yes."""


def decide(group: _core.Group, vote: _core.Vote, voters: Sequence[int], yes: bool) -> Outcome:
    """Raises `CommError` if this rank is a voter, but cannot go on with the others."""
    began = time.monotonic()
    overdue, had_quorum = _overdue(group), began
    is_voter = group.rank in voters
    _suspect_silent(group, vote)  # First, or the others would relay a decision that keeps them.
    vote.cast(voters, yes)
    while (tally := vote.wait(_LOOK_EVERY)).members is None:
        now = time.monotonic()
        _suspect_silent(group, vote)
        for rank in tally.absent if is_voter else ():
            if now - began > (_GRACE if rank in overdue else group.timeout):
                vote.dismiss(rank)
        if tally.has_quorum:
            had_quorum = now
        elif now - had_quorum > _LAST_CHANCE:
            raise _without_quorum(group, tally, voters)
    if tally.has_withdrawn:
        raise _shut_out(group, [rank for rank in tally.members if rank != group.rank])
    return Outcome(tally.members, tally.unanimous and len(tally.members) == len(voters))


def failure_of(group: _core.Group) -> CommError | None:
    try:
        group.check()
    except CommError as error:
        return error.with_traceback(None)
    return None


def _suspect_silent(group: _core.Group, vote: _core.Vote) -> None:
    for rank in _ranks_of(group, set(group.silent_ranks())):
        vote.suspect(rank)


def _overdue(group: _core.Group) -> list[int]:
    """The ranks that the group's timeout has singled out."""
    error = failure_of(group)
    if not isinstance(error, CommTimeoutError) or len(error.ranks) == group.size:
        return []
    return _ranks_of(group, set(error.ranks))


def _ranks_of(group: _core.Group, world_ranks: set[int]) -> list[int]:
    return [rank for rank, name in enumerate(group.world_ranks) if name in world_ranks]


def _broken_link(group: _core.Group) -> str:
    """A rank that lives is among the lost only as one end of a link."""
    error = failure_of(group)
    is_link = isinstance(error, PeerLostError) and group.world_ranks[group.rank] in error.ranks
    return f" ({error})" if is_link else ""


def _shut_out(group: _core.Group, others: Sequence[int]) -> CommError:
    names = group.world_ranks
    who = name_ranks(names[rank] for rank in others) if others else "the others"
    return CommError(
        f"rank {names[group.rank]} was shut out: it was stopped, cut off or late, and {who} went "
        f"on without it{_broken_link(group)}",
        [names[group.rank]],
    )


def _without_quorum(group: _core.Group, tally: _core.Tally, voters: Sequence[int]) -> CommError:
    if tally.has_withdrawn:
        return _shut_out(group, ())
    names = group.world_ranks
    lost = [names[rank] for rank in voters if rank not in tally.live]
    return CommError(
        f"rank {names[group.rank]} is shut out: it has lost touch with {name_ranks(lost)}, of "
        f"which some may be alive, and only a majority may then go on{_broken_link(group)}",
        lost,
    )
