"""Joins the job if it is running, and else founds it."""

import contextlib
import logging
import os
import secrets
import socket
import time
from collections.abc import Mapping
from dataclasses import dataclass

from mixcomm._bootstrap import exits, handshake, wire
from mixcomm._bootstrap.environment import RUN_MARKER
from mixcomm._bootstrap.joining import placement_of
from mixcomm._bootstrap.links import ConnectAttempts, NetworkRoute
from mixcomm._bootstrap.wire import JsonObject
from mixcomm._control import require_same
from mixcomm._startup import connect
from mixcomm.communicator import Communicator, context_of
from mixcomm.elastic import _transfer
from mixcomm.elastic._admission import Arrival, Process, Roster
from mixcomm.elastic._founding_store import FounderReplaced, FoundingStore
from mixcomm.elastic._membership import Membership, finished_jobs, log
from mixcomm.elastic._registry import Registry, fingerprint
from mixcomm.elastic._replica import Replica
from mixcomm.elastic._server import CANDIDATE, Client, JoinServer, Sockets, await_answer, key_for
from mixcomm.errors import CommError, CommTimeoutError, MismatchError, name_ranks
from mixcomm.settings import Settings

# Seconds between looks for the job, and for its members to answer a connection.
_LOOK_EVERY, _CONNECT_SECONDS = 0.1, 3.0
# Each try that fails holds the job up, so a process that cannot get in must stop.
_MOST_TRIES = 5
# Seconds for rank 0's port to come free. A dead rank's data loader holds it for about five.
_PORT_SECONDS = 15.0


def start(settings: Settings, replica: Replica, terms: Mapping[str, str]) -> Membership:
    if settings.join and not settings.secret:
        raise ValueError("MIXCOMM_JOIN needs the job's MIXCOMM_SECRET, since it reads no token")
    placement = placement_of(settings)
    # No other host could find a job that is alone, or in the directory of `mixcomm run`.
    is_shared = (
        settings.store != os.environ.get(RUN_MARKER) if settings.store else placement.size > 1
    )
    on_network = is_shared or bool(settings.join)
    with contextlib.ExitStack() as undo:
        registry = Registry(settings, placement)
        undo.callback(registry.close)
        sockets = Sockets(settings, on_network)
        undo.callback(sockets.close)
        membership = _Search(Process(settings, replica, terms, sockets), registry).run()
        undo.pop_all()
    return membership


@dataclass
class _Sighting(Exception):
    """A job that answers over `link`, or else that may be running behind a `silence`."""

    token: str
    link: socket.socket | None
    silence: str = ""


class _Search:
    def __init__(self, process: Process, registry: Registry) -> None:
        self._process, self._settings, self._registry = process, process.settings, registry
        self._records: list[JsonObject] = []
        self._has_ended = False
        """Whether the member that this process has asked has come to its end."""
        self._tries = 0

    def run(self) -> Membership:
        began, timeout = time.monotonic(), self._settings.timeout
        has_warned, obstacle = False, "another process was founding it"
        while (waited := time.monotonic() - began) < timeout:
            problem = self._open_store()
            try:
                with self._registry.right_to_found() as may_found:
                    self._look(self._registry.read())
                    if problem and waited > min(_PORT_SECONDS, timeout / 2):
                        raise problem
                    if may_found and not problem:
                        return self._found()
            except FounderReplaced:
                continue
            except _Sighting as job:
                if job.link and (membership := self._join(job.token, job.link)):
                    return membership
                obstacle = job.silence or "its members took no step"
                if job.silence and not has_warned:
                    has_warned = True
                    log.warning("mixcomm: waiting for the job, since %s", job.silence)
            time.sleep(_LOOK_EVERY)
        raise CommTimeoutError(f"could not join the job in {timeout:g} s: {obstacle}")

    def _open_store(self) -> CommError | None:
        try:
            self._registry.open()
        except CommError as error:
            return error
        return None

    def _look(self, records: list[JsonObject]) -> None:
        """Raise `_Sighting`, unless it is certain that no job is running."""
        settings, sockets, self._records = self._settings, self._process.sockets, records
        if settings.join:
            self._ask(list(map(_resolve, settings.join)), None)
        for record in records:
            self._ask([sockets.routes_for(address) for address in record["members"]], record)
        if self._has_ended or any(map(self._has_ended_without_us, records)):
            log.warning("mixcomm: the job has ended, so this process has nothing to join")
            if any(map(self._has_left_this_host, records)):
                exits.note_members([])
            raise SystemExit(0)
        if settings.join:
            places = ", ".join(f"{host}:{port}" for host, port in settings.join)
            raise CommError(f"no member of a job listens at {places} (MIXCOMM_JOIN)")

    def _has_ended_without_us(self, record: JsonObject) -> bool:
        """Whether `mixcomm run` has restarted this process for a job that is over by now."""
        # Python does not tell a member whether it is exiting with a status that means failure.
        is_over = record["ended"] and not os.path.exists(record["failure_marker"])
        was_here = self._registry.last_hosted(record["token"]) is not None
        return bool(is_over and was_here and not finished_jobs)

    def _has_left_this_host(self, record: JsonObject) -> bool:
        """Whether the job went on when all its ranks here had died, so that none could say so."""
        last = self._registry.last_hosted(record["token"])
        return last is not None and last < record["generation"]

    def _ask(self, routes: list[list[NetworkRoute]], record: JsonObject | None) -> None:
        token = record["token"] if record else ""
        key, until = key_for(self._settings, token), time.monotonic() + _CONNECT_SECONDS
        client = Client(CANDIDATE, key, dict(enumerate(routes)))
        client.connect(lambda: client.links or time.monotonic() > until)
        if client.links:
            link, *spare = client.links.values()
            for each in spare:
                each.close()
            raise _Sighting(token, link)
        errors = [e for attempts in client.attempts.values() for e in attempts.outcomes.values()]
        has_hung_up = any(type(e) in (ConnectionError, ConnectionResetError) for e in errors)
        if has_hung_up and (record is None or record["key"] != fingerprint(key)):
            raise MismatchError("the running job has another secret (MIXCOMM_SECRET)")
        for place, attempts in client.attempts.items() if not (record and record["ended"]) else ():
            host = record["members"][place]["host"] if record else self._settings.join[place][0]
            if not _has_gone(attempts, host):
                advice = f"; if it is over, remove its record from {self._registry.shared}"
                silence = f"its member on {host} cannot be reached ({attempts})"
                raise _Sighting(token, None, silence + advice * bool(record))

    def _join(self, token: str, link: socket.socket) -> Membership | None:
        process = self._process
        with link, contextlib.ExitStack() as undo:
            server = JoinServer(process.sockets, key_for(self._settings, token), process.terms)
            undo.callback(server.stop)
            request = {"terms": process.terms, "address": process.sockets.address}
            with contextlib.suppress(OSError):
                handshake.send_message(link, wire.encode(request))
            # This member may have been cut off meanwhile, so ask anew from time to time.
            patience = min(self._settings.heartbeat_timeout, self._settings.timeout)
            answer = await_answer(link, patience) or {"ended": False}
            if token in finished_jobs and "rank" not in answer:
                return None  # This process has gone on to its next job, and the others will.
            if "refused" in answer:
                raise CommError(f"the running job refuses this process: {answer['refused']}")
            if "ended" in answer:
                self._has_ended = answer["ended"]
                return None
            arrival = Arrival(process, server, link, answer)
            try:
                context = arrival.join()
            except CommError as error:
                self._tries += 1
                if isinstance(error, MismatchError) or self._tries == _MOST_TRIES:
                    raise
                log.warning("mixcomm: trying again to join the job: %s", error)
                return None
            undo.pop_all()
        return Membership(context, arrival.roster, process, server, self._registry)

    def _found(self) -> Membership:
        process, registry = self._process, self._registry
        with contextlib.ExitStack() as opened:
            store = registry.shared and opened.enter_context(
                FoundingStore(registry.shared, placement_of(self._settings).rank, self._watch)
            )
            comm = connect(self._settings, store)
        context = context_of(comm)
        with contextlib.ExitStack() as undo:
            undo.enter_context(comm)
            context.group.watch_heartbeats(self._settings.heartbeat_timeout, required=True)
            entries = context.all_gather(
                [process.terms, process.sockets.address, secrets.token_hex(32)]
            )
            terms, addresses, (token, *_) = zip(*entries, strict=True)
            for subject in process.terms:
                require_same({rank: each[subject] for rank, each in enumerate(terms)}, subject)
            server = JoinServer(process.sockets, key_for(self._settings, token), process.terms)
            undo.callback(server.stop)
            _copy_from_rank_0(comm, process.replica)
            undo.pop_all()
        roster = Roster(token, list(range(comm.size)), dict(enumerate(addresses)), comm.size)
        membership = Membership(context, roster, process, server, registry)
        # With a secret, the line gives the address to join at.
        has_news = self._settings.secret or any(not record["ended"] for record in self._records)
        level = logging.WARNING if has_news else logging.INFO
        founders = name_ranks(comm.world_ranks)
        membership.report(
            f"a new job starts at step {process.replica.steps}, with {founders}", level
        )
        return membership

    def _watch(self) -> None:
        """While this rank waits for its fellow founders, the record of a running job may come."""
        if (records := self._registry.read()) != self._records:
            self._look(records)


def _copy_from_rank_0(comm: Communicator, replica: Replica) -> None:
    if comm.rank > 0:
        replica.load(*_transfer.receive(comm, replica.device, [0]), mid_step=False)
    elif comm.size > 1:
        _transfer.send(comm, replica, [0])
    # A rank that passes this may die at once, and the first step then recovers from that.
    with contextlib.suppress(CommError):
        context_of(comm).all_gather(None)


def _has_gone(attempts: ConnectAttempts, host: str) -> bool:
    """Whether the member's own host has said so."""
    local = [e for route, e in attempts.outcomes.items() if route.family == socket.AF_UNIX]
    remote = [e for route, e in attempts.outcomes.items() if route.family != socket.AF_UNIX]
    if not all(isinstance(error, ConnectionError) for error in local):
        return False
    return (
        any(isinstance(e, ConnectionError) for e in remote)
        if remote
        else host == socket.gethostname()
    )


def _resolve(endpoint: tuple[str, int]) -> list[NetworkRoute]:
    try:
        found = socket.getaddrinfo(*endpoint, type=socket.SOCK_STREAM)
    except OSError as error:
        raise ValueError(f"MIXCOMM_JOIN names {endpoint[0]}: {error.strerror}") from None
    return [NetworkRoute(family, (str(address[0]), endpoint[1])) for family, *_, address in found]
