"""Replaces a group with the ranks that are left of it.

The ranks vote on the members, start the new group, and vote on whether that worked everywhere.
If it did not, that second vote has also chosen the members of the next try.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from mixcomm import _core
from mixcomm._bootstrap import exits
from mixcomm._control import ControlPlane
from mixcomm._runtime import lifetime
from mixcomm._runtime.backend_set import WHY_NOT_MPI
from mixcomm._runtime.context import Context, pass_on, start_on
from mixcomm._runtime.routing import Table
from mixcomm._runtime.voting import Outcome, decide, failure_of
from mixcomm.errors import CommError, name_ranks

# A group that fails this often, although it loses no rank, has a fault that shrinking cannot cure.
MOST_TRIES = 3


class Formation:
    """How the new group is made. An elastic job extends this, to let ranks in."""

    vote = True
    """This rank's part in the `all_agree` that the first `successor` is given."""
    error: Exception | None = None
    """Why the last try that failed on this rank did."""
    change = ""
    """What came of it all, in words."""

    def successor(self, control: ControlPlane, outcome: Outcome) -> ControlPlane:
        group, names = control.group, control.group.world_ranks
        lost = set(range(group.size)) - set(outcome.members)
        exits.note_left_out(names[rank] for rank in lost)
        exits.note_closed(names[rank] for rank in lost if group.has_left(rank))
        return control.successor([names[rank] for rank in outcome.members])

    def prepare(self, control: ControlPlane) -> ControlPlane:
        """Within the new group's first collective."""
        return control

    def finish(self, context: Context) -> None:
        """Whatever else must work on all ranks for the new group to count."""

    def describe(self, before: set[int], after: set[int], cause: Exception | None) -> str:
        changes = {"left": before - after, "joined": after - before}
        events = [f"{name_ranks(ranks)} {verb}" for verb, ranks in changes.items() if ranks]
        reason = " ({})".format(str(cause).partition("\n")[0]) if cause else ""
        return (
            f"{' and '.join(events) or 'no rank left or joined'}, which makes {len(after)}{reason}"
        )


class Attempt:
    """This rank's try at starting a group. It stays open after a failure, for the vote."""

    def __init__(self, control: ControlPlane, table: Table | None, formation: Formation) -> None:
        self.control = control
        self.context: Context | None = None
        self._engine = _core.Engine.create(control.group)
        self._table, self._formation = table, formation

    def run(self, voters: Sequence[int]) -> Outcome:
        group = self.control.group
        group.watch_heartbeats(self.control.settings.heartbeat_timeout, required=True)
        try:
            self.context = start_on(self._engine, self._prepare)
            self._formation.finish(self.context)
        except Exception as error:
            self._formation.error = error
            group.abort(f"could not start the new communicator: {error}")
            return decide(group, group.formation_vote, voters, yes=False)
        return decide(group, group.formation_vote, voters, yes=True)

    def close(self) -> None:
        self.context.close() if self.context else self._engine.close()

    def _prepare(self) -> tuple[ControlPlane, Table | None]:
        self.control = self._formation.prepare(self.control)
        return self.control, self._table


def shrink(
    context: Context, formation: Formation | None = None, excluded: Sequence[int] = ()
) -> Context:
    """Close `context`, and return its successor. `excluded` are left out even if they live."""
    _refuse_if_impossible(context)
    formation = formation or Formation()
    control = replace(context.control, offer=context.dispatcher.backends.offer)
    close: Callable[[], None] = partial(lifetime.close, context)
    before, cause = control.group.world_ranks, failure_of(control.group)
    try:
        outcome, tries = _vote_on_successor(context, formation.vote, excluded), 0
        while True:
            names = control.group.world_ranks
            members = {names[rank] for rank in outcome.members}
            attempt = Attempt(formation.successor(control, outcome), context.table, formation)
            retire = partial(_retire, control.group, members, close)
            control, close = attempt.control, attempt.close
            context.final_summary.is_replaced = True
            retire()
            voters = [r for r, name in enumerate(control.group.world_ranks) if name in members]
            outcome, control = attempt.run(voters), attempt.control
            if outcome.all_agree:
                break
            tries += len(outcome.members) == control.group.size
            if tries == MOST_TRIES:
                control.group.check()
    except BaseException as error:
        give_up(control, close, error)
        context.final_summary.report_if_replaced()
        raise
    assert attempt.context is not None
    control.group.watch_heartbeats(control.settings.heartbeat_timeout, required=False)
    after = set(control.group.world_ranks)
    formation.change = formation.describe(set(before), after, cause or formation.error)
    control.group.note("change", formation.change)
    attempt.context.final_summary.take_over(context.final_summary)
    return attempt.context


def give_up(control: ControlPlane, close: Callable[[], None], error: BaseException) -> None:
    """The others may have counted this rank in, so their next group must hear of it too."""
    pass_on(control.successor(control.group.world_ranks).group, error)
    pass_on(control.group, error)
    with contextlib.suppress(CommError):
        close()


def _refuse_if_impossible(context: Context) -> None:
    context.group.refuse_forked_child()
    if context.group.is_closed:
        context.group.refuse_if_unusable()
    if context.is_running_here():
        raise RuntimeError("shrink cannot be called from within a call on the same communicator")
    if "mpi" in context.dispatcher.backends.running:
        raise CommError(
            f"a communicator that has used the backend 'mpi' cannot shrink: {WHY_NOT_MPI} "
            "(set MIXCOMM_BACKEND=native), under a launcher that lets the survivors live",
            context.group.world_ranks,
        )


def _vote_on_successor(context: Context, yes: bool, excluded: Sequence[int]) -> Outcome:
    group = context.group
    group.watch_heartbeats(context.settings.heartbeat_timeout, required=True)
    with contextlib.suppress(CommError):
        context.drain()
    group.announce_closing()  # A peer that makes another call fails at once, and can follow.
    for rank in excluded:
        group.successor_vote.dismiss(rank)
    return decide(group, group.successor_vote, range(group.size), yes)


def _retire(group: _core.Group, members: set[int], close: Callable[[], None]) -> None:
    """Fail the old group first, so that closing it waits for nobody."""
    lost = sorted(set(group.world_ranks) - members)
    message = f"{name_ranks(members)} went on in a new communicator"
    message += f", without {name_ranks(lost)}" if lost else ""
    group.fail(CommError(message, lost), seen=True)
    with contextlib.suppress(CommError):
        close()
