"""Joins the job if it is running, and else founds it."""

import contextlib
import itertools
import logging
import os
import secrets
import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from mixcomm._bootstrap import handshake, wire
from mixcomm._bootstrap.environment import RUN_MARKER
from mixcomm._bootstrap.joining import placement_of
from mixcomm._bootstrap.links import ConnectAttempts, NetworkRoute
from mixcomm._bootstrap.stores import Store
from mixcomm._bootstrap.wire import JsonObject
from mixcomm._control import require_same
from mixcomm._startup import connect
from mixcomm.communicator import Communicator, context_of
from mixcomm.elastic import _transfer
from mixcomm.elastic._admission import Arrival, Process, Roster
from mixcomm.elastic._membership import Membership, log
from mixcomm.elastic._registry import Registry, fingerprint
from mixcomm.elastic._replica import Replica
from mixcomm.elastic._server import CANDIDATE, Client, JoinServer, Sockets, await_answer, key_for
from mixcomm.errors import CommError, CommTimeoutError, MismatchError, name_ranks
from mixcomm.settings import Settings

# Seconds between looks for the job, and for its members to answer a connection.
_LOOK_EVERY, _CONNECT_SECONDS = 0.1, 3.0
# Each try that fails holds the job up, so a process that cannot get in must stop.
_MOST_TRIES = 5
_searches = itertools.count()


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

    key: bytes
    link: socket.socket | None
    silence: str = ""


class _Search:
    def __init__(self, process: Process, registry: Registry) -> None:
        self._process, self._settings, self._registry = process, process.settings, registry
        self._deadline = time.monotonic() + self._settings.timeout
        self._records: list[JsonObject] = []
        self._has_ended = False
        # Only `mixcomm run` restarts one rank by itself, and then for the job that it was in.
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._is_restart = next(_searches) == 0 and restarts != "0" and RUN_MARKER in os.environ
        self._tries = 0

    def run(self) -> Membership:
        has_warned, obstacle = False, "another process was founding it"
        while time.monotonic() < self._deadline:
            try:
                with self._registry.right_to_found() as may_found:
                    self._look(self._registry.read())
                    if may_found:
                        return self._found()
            except _Sighting as job:
                if job.link and (membership := self._join(job.key, job.link)):
                    return membership
                obstacle = job.silence or "its members took no step"
                if job.silence and not has_warned:
                    has_warned = True
                    log.warning("mixcomm: waiting for the job, since %s", job.silence)
            time.sleep(_LOOK_EVERY)
        raise CommTimeoutError(
            f"could not join the job in {self._settings.timeout:g} s: {obstacle}"
        )

    def _look(self, records: list[JsonObject]) -> None:
        """Raise `_Sighting`, unless it is certain that no job is running."""
        settings, sockets, self._records = self._settings, self._process.sockets, records
        if settings.join:
            self._ask(key_for(settings, ""), list(map(_resolve, settings.join)), None)
        for record in records:
            routes = [sockets.routes_for(address) for address in record["members"]]
            self._ask(key_for(settings, record["token"]), routes, record)
        if self._has_ended or (self._is_restart and any(record["ended"] for record in records)):
            log.warning("mixcomm: the job has ended, so this process has nothing to join")
            raise SystemExit(0)
        if settings.join:
            places = ", ".join(f"{host}:{port}" for host, port in settings.join)
            raise CommError(f"no member of a job listens at {places} (MIXCOMM_JOIN)")

    def _ask(self, key: bytes, routes: list[list[NetworkRoute]], record: JsonObject | None) -> None:
        client = Client(CANDIDATE, key, dict(enumerate(routes)))
        until = time.monotonic() + _CONNECT_SECONDS
        client.connect(lambda: client.links or time.monotonic() > until)
        if client.links:
            link, *spare = client.links.values()
            for each in spare:
                each.close()
            raise _Sighting(key, link)
        errors = [e for attempts in client.attempts.values() for e in attempts.outcomes.values()]
        has_hung_up = any(type(e) in (ConnectionError, ConnectionResetError) for e in errors)
        if has_hung_up and (record is None or record["key"] != fingerprint(key)):
            raise MismatchError("the running job has another secret (MIXCOMM_SECRET)")
        silent = [attempts for attempts in client.attempts.values() if _is_silent(attempts)]
        if silent and not (record and record["ended"]):
            advice = f"; if it is over, remove its record from {self._registry.shared}"
            silence = f"its members do not answer ({silent[0]}){advice if record else ''}"
            raise _Sighting(key, None, silence)

    def _join(self, key: bytes, link: socket.socket) -> Membership | None:
        process = self._process
        with link, contextlib.ExitStack() as undo:
            server = JoinServer(process.sockets, key, process.terms)
            undo.callback(server.stop)
            request = {"terms": process.terms, "address": process.sockets.address}
            with contextlib.suppress(OSError):
                handshake.send_message(link, wire.encode(request))
            # This member may have been cut off meanwhile, so ask anew from time to time.
            patience = min(self._settings.heartbeat_timeout, self._settings.timeout)
            answer = await_answer(link, patience) or {"ended": False}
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
        if registry.problem:
            raise registry.problem
        comm = connect(self._settings, registry.shared and _Watched(registry.shared, self._watch))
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
        level = logging.WARNING if self._settings.secret else logging.INFO
        membership.report(
            f"the job starts at step {process.replica.steps}, with {name_ranks(comm.world_ranks)}",
            level,
        )
        return membership

    def _watch(self) -> None:
        """While this rank waits for its fellow founders, the record of a running job may come."""
        if (records := self._registry.read()) != self._records:
            self._look(records)


class _Watched(Store):
    """Calls `watch` now and then while it is polled, and stays open for the job's record."""

    def __init__(self, store: Store, watch: Callable[[], None]) -> None:
        self._store, self._watch, self._due = store, watch, 0.0

    def __str__(self) -> str:
        return str(self._store)

    def get(self, key: str) -> bytes | None:
        if time.monotonic() > self._due:
            self._due = float("inf")  # Cleaning up reads the store too.
            self._watch()
            self._due = time.monotonic() + _LOOK_EVERY
        return self._store.get(key)

    def put(self, key: str, value: bytes) -> None:
        self._store.put(key, value)

    def remove(self, key: str) -> None:
        self._store.remove(key)


def _copy_from_rank_0(comm: Communicator, replica: Replica) -> None:
    if comm.rank > 0:
        replica.load(*_transfer.receive(comm, replica.device, [0]), mid_step=False)
    elif comm.size > 1:
        _transfer.send(comm, replica, [0])
    # A rank that passes this may die at once, and the first step then recovers from that.
    with contextlib.suppress(CommError):
        context_of(comm).all_gather(None)


def _is_silent(attempts: ConnectAttempts) -> bool:
    """Whether no route has led to a host that says that the member has gone."""
    errors = attempts.outcomes
    over_network = [error for route, error in errors.items() if route.family != socket.AF_UNIX]
    is_stopped = any(
        isinstance(e, TimeoutError) for r, e in errors.items() if r.family == socket.AF_UNIX
    )
    return is_stopped or (
        bool(over_network) and not any(isinstance(e, ConnectionError) for e in over_network)
    )


def _resolve(endpoint: tuple[str, int]) -> list[NetworkRoute]:
    try:
        found = socket.getaddrinfo(*endpoint, type=socket.SOCK_STREAM)
    except OSError as error:
        raise ValueError(f"MIXCOMM_JOIN names {endpoint[0]}: {error.strerror}") from None
    return [NetworkRoute(family, (str(address[0]), endpoint[1])) for family, *_, address in found]
