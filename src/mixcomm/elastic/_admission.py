"""Lets candidates into a running job, as part of a shrink.

They take no part in its votes. So if one dies or falls silent, the members go on as they were.
"""

import socket
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from mixcomm import _core
from mixcomm._bootstrap import handshake, wire
from mixcomm._bootstrap.joining import reserve_descriptors
from mixcomm._bootstrap.listeners import route_of
from mixcomm._control import ControlPlane
from mixcomm._runtime import lifetime
from mixcomm._runtime.context import Context
from mixcomm._runtime.routing import Table
from mixcomm._runtime.shrink import Attempt, Formation, give_up
from mixcomm._runtime.voting import Outcome
from mixcomm._startup import count_cores
from mixcomm._tracing.writer import create_file, explain, warn_of_no_trace
from mixcomm.communicator import Communicator
from mixcomm.elastic import _transfer
from mixcomm.elastic._replica import Replica
from mixcomm.elastic._server import Address, Client, JoinServer, Sockets, key_for
from mixcomm.errors import CommError, PeerLostError
from mixcomm.settings import Settings


@dataclass
class Roster:
    """Who is in the job. It is the same on all members."""

    token: str
    slots: list[int | None]
    """The world rank that computes each share of the step. One that has gone leaves it vacant."""
    addresses: dict[int, Address]
    next_rank: int


@dataclass(frozen=True)
class Process:
    """What this process brings to a job."""

    settings: Settings
    replica: Replica
    terms: Mapping[str, str]
    """What must be the same on all members."""
    sockets: Sockets


class _Linking(Formation):
    """What members and newcomers do alike."""

    def __init__(self, process: Process, server: JoinServer, roster: Roster) -> None:
        self._process, self._server, self._roster = process, server, roster
        self._newcomers: list[int] = []
        self._routes: dict[int, tuple[str, str] | None] = {}

    def _add_link(self, group: _core.Group, peer: int, link: socket.socket) -> None:
        self._routes[peer] = route_of(link)
        group.add_link(peer, link.detach())
        address = self._roster.addresses[peer]
        group.note_host(peer, address["host"], address["endpoints"])

    def _complete(self, control: ControlPlane) -> ControlPlane:
        """Await the newcomers that are to link with this rank, and learn where all ranks are."""
        group, names = control.group, control.group.world_ranks
        me = names[group.rank]
        reserve_descriptors(len(self._newcomers))
        while awaited := {new for new in self._newcomers if new > me} - self._routes.keys():
            group.check()
            if arrival := self._server.take_link():
                self._add_link(group, *arrival) if arrival[0] in awaited else arrival[1].close()
        routes = tuple(map(self._routes.get, names, control.routes))
        # A host that is new to the job takes the number of its first rank, which no other has.
        here = [rank for rank, route in enumerate(routes) if route is None]
        first = min(here, key=names.__getitem__)
        host = names[first] if names[first] in self._newcomers else control.hosts[first]
        address = control.address or next((route[0] for route in routes if route), None)
        control = replace(
            control,
            hosts=tuple(control.all_gather(host)),
            routes=routes,
            address=address,
            interface=self._process.sockets.interface_of(address),
        )
        return count_cores(control)

    def _sources(self, context: Context) -> tuple[Communicator, list[int]]:
        comm = Communicator(context)
        lifetime.forget(context)  # The attempt closes it.
        return comm, [r for r, name in enumerate(comm.world_ranks) if name not in self._newcomers]


class Admission(_Linking):
    """The members' side. `candidates` pairs each one's address with the rank that it has asked."""

    def __init__(
        self,
        process: Process,
        server: JoinServer,
        roster: Roster,
        candidates: list[tuple[int, Address]],
        table: Table | None,
    ) -> None:
        super().__init__(process, server, roster)
        self.vote = bool(candidates)
        self._candidates, self._table = candidates, table
        self._expected = set(roster.slots)

    def successor(self, control: ControlPlane, outcome: Outcome) -> ControlPlane:
        self._newcomers = []
        roster, old = self._roster, control.group.world_ranks
        if not outcome.all_agree:  # A rank is lost, or has not heard of the candidates.
            return control.successor([old[rank] for rank in outcome.members])
        vacant = [slot for slot, name in enumerate(roster.slots) if name not in old]
        for slot, (_, address) in zip(vacant, self._candidates, strict=False):
            roster.slots[slot], roster.addresses[roster.next_rank] = roster.next_rank, address
            self._newcomers.append(roster.next_rank)
            roster.next_rank += 1
        present = {*old, *self._newcomers}
        return control.successor(
            [name for name in roster.slots if name is not None and name in present]
        )

    def prepare(self, control: ControlPlane) -> ControlPlane:
        if not self._newcomers:
            return control
        group = control.group
        for name, (contact, address) in zip(self._newcomers, self._candidates, strict=False):
            if contact == group.world_ranks[group.rank]:
                with self._server.take_request(address) as link:
                    link.settimeout(control.settings.heartbeat_timeout)
                    handshake.send_message(link, wire.encode(self._invitation(control, name)))
                    self._add_link(group, name, link)
        return self._complete(control)

    def finish(self, context: Context) -> None:
        if self._newcomers:
            comm, sources = self._sources(context)
            _transfer.send(comm, self._process.replica, sources)
            context.all_gather(None)  # The newcomers have checked the hashes.

    def describe(self, before: set[int], after: set[int], cause: Exception | None) -> str:
        has_given_notice = before - after - self._expected
        change = super().describe(before, after, None if has_given_notice else cause)
        return f"at step {self._process.replica.steps}, {change}"

    def _invitation(self, control: ControlPlane, name: int) -> dict[str, Any]:
        group = control.group
        return {
            "rank": name,
            "contact": group.world_ranks[group.rank],
            "group": group.id,
            "world_ranks": group.world_ranks,
            "newcomers": self._newcomers,
            "roster": asdict(self._roster),
            "table": self._table and self._table.to_json(),
            "logging": group.recorder.is_logging,
            "control": {
                k: getattr(control, k) for k in ("hosts", "tcp_streams", "checking", "trace")
            },
        }


class Arrival(_Linking):
    """A newcomer's side, from the invitation that has come over `link`."""

    def __init__(
        self, process: Process, server: JoinServer, link: socket.socket, invitation: Any
    ) -> None:
        roster = Roster(**invitation["roster"])
        roster.addresses = {int(name): address for name, address in roster.addresses.items()}
        super().__init__(process, server, roster)
        self.roster = roster
        self._link, self._invitation, self._newcomers = link, invitation, invitation["newcomers"]

    def join(self) -> Context:
        """If it raises, the job has gone on without this process."""
        invitation, settings = self._invitation, self._process.settings
        names = invitation["world_ranks"]
        rank = names.index(invitation["rank"])
        group = _core.Group.joined(invitation["group"], names, rank, settings.timeout)
        control = ControlPlane(
            group, routes=(None,) * len(names), settings=settings, **invitation["control"]
        )
        table = invitation["table"] and Table.from_json(invitation["table"])
        attempt = Attempt(control, table, self)
        try:
            voters = [r for r, name in enumerate(names) if name not in self._newcomers]
            if not attempt.run(voters).all_agree:
                raise self.error or CommError("the job lost a rank while this one joined")
            self._process.replica.load(*self._state, mid_step=True)
        except BaseException as error:
            give_up(attempt.control, attempt.close, error)
            raise
        assert attempt.context is not None
        attempt.context.final_summary.is_due = settings.summarize
        return attempt.context

    def prepare(self, control: ControlPlane) -> ControlPlane:
        group, settings, sockets = control.group, control.settings, self._process.sockets
        me = self._invitation["rank"]
        self._add_link(group, self._invitation["contact"], self._link)
        earlier = {name for name in group.world_ranks if name < me} - self._routes.keys()
        routes = {name: sockets.routes_for(self.roster.addresses[name]) for name in earlier}
        client = Client(me, key_for(settings, self.roster.token), routes)
        client.connect(lambda: group.failed)
        for name, link in client.links.items():
            self._add_link(group, name, link)
        for name in earlier - client.links.keys():
            group.check()
            message = f"rank {name} cannot be reached from rank {me} ({client.attempts[name]})"
            raise PeerLostError(message, [name])
        control = self._complete(control)
        group.set_logging(self._invitation["logging"])
        if control.trace:
            directory, run, started = control.trace
            control = replace(control, trace=(settings.trace or directory, run, started))
            if error := create_file(control):
                warn_of_no_trace([me], explain(control, error))
        return control

    def finish(self, context: Context) -> None:
        comm, sources = self._sources(context)
        self._state = _transfer.receive(comm, self._process.replica.device, sources)
        context.all_gather(None)
