"""Links every rank to every other.

A rank connects to the ranks below it and listens for those above. Over each link it then sends one
*report*: that it has all its links, or the error that stops it. So all ranks blame the rank at
fault, and not the first one to give up.
"""

import contextlib
import errno
import os
import selectors
import socket
import struct
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mixcomm._bootstrap import handshake, wire
from mixcomm._bootstrap.handshake import Steps
from mixcomm.errors import CommError, CommTimeoutError, PeerLostError, name_ranks

# The head start of each route over the next, as RFC 8305 advises.
_STAGGER_SECONDS = 0.25
_TRIES_PER_ROUTE = 3
# How long a rank that has an error goes on linking, to pass the error on.
_GRACE_SECONDS = 2.0
# Connections that have proved nothing yet. Beyond this many, the oldest is dropped.
MAX_PENDING_CONNECTIONS = 16
_LENGTH = struct.Struct("!H")
# Keeps a report well within a socket's buffer.
_MAX_MESSAGE_CHARACTERS = 2000


class NetworkRoute(NamedTuple):
    family: socket.AddressFamily
    target: str | tuple[str, int]
    source: str | None = None

    def __str__(self) -> str:
        return (
            "its Unix socket" if isinstance(self.target, str) else "{} port {}".format(*self.target)
        )


@dataclass
class _ConnectAttempts:
    """The attempts to reach one peer."""

    queued: deque[NetworkRoute]
    due: float = 0.0
    open: set[socket.socket] = field(default_factory=set)
    tries: Counter[NetworkRoute] = field(default_factory=Counter)
    outcomes: dict[NetworkRoute, str] = field(default_factory=dict)

    def __str__(self) -> str:
        tried = "; ".join(f"{route}: {outcome}" for route, outcome in self.outcomes.items())
        return tried or "the two have no address family in common"


class Mesh:
    def __init__(
        self,
        rank: int,
        size: int,
        key: bytes,
        listeners: Sequence[socket.socket],
        routes: Mapping[int, Sequence[NetworkRoute]],
    ) -> None:
        self._rank = rank
        self._key = key
        self._peers = set(range(size)) - {rank}
        self._listeners = listeners
        self._connecting = {
            peer: _ConnectAttempts(deque(peer_routes)) for peer, peer_routes in routes.items()
        }
        self._selector = selectors.DefaultSelector()
        self._pending: dict[socket.socket, None] = {}  # Oldest first.
        self._links: dict[int, socket.socket] = {}
        self._reported: set[int] = set()  # Peers that have reported, or never will.
        self._reported_to: set[int] = set()
        self._error: CommError | None = None

    def connect(
        self, timeout: float, deadline: float, leave_store: Callable[[], None]
    ) -> dict[int, socket.socket]:
        """Return the links. By then every rank has called `leave_store`, rank 0 last."""
        try:
            for listener in self._listeners:
                listener.setblocking(False)
                self._selector.register(listener, selectors.EVENT_READ)
            while self._reported != self._peers and time.monotonic() < deadline:
                self._step(deadline)
                if self._error:
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
                    self._report()
                elif not self._reported_to and self._may_report():
                    leave_store()
                    self._report()
            if self._reported != self._peers:
                self._error = self._error or self._timeout_error(timeout)
                self._report()
            if self._error:
                raise self._error
        except BaseException:
            for link in self._links.values():
                link.close()
            raise
        finally:
            for waiting in list(self._selector.get_map().values()):
                if isinstance(waiting.fileobj, socket.socket):
                    waiting.fileobj.close()
            self._selector.close()
        for link in self._links.values():
            link.setblocking(True)
        return dict(sorted(self._links.items()))

    def _may_report(self) -> bool:
        # A peer that has linked is past reading the store. Rank 0 may be the store's server, so
        # it also waits until the others have left.
        return len(self._reported if self._rank == 0 else self._links) == len(self._peers)

    def _step(self, deadline: float) -> None:
        for peer, attempts in list(self._connecting.items()):
            if attempts.queued and attempts.due <= time.monotonic():
                self._start_connecting(peer, attempts)
            if not attempts.queued and not attempts.open:
                del self._connecting[peer]
                self._peer_lost(peer, f"cannot be reached from rank {self._rank} ({attempts})")
                return
        wait = min(_STAGGER_SECONDS, deadline - time.monotonic())
        wait = min(
            [wait, *(d.due - time.monotonic() for d in self._connecting.values() if d.queued)]
        )
        ready = [key for key, _ in self._selector.select(wait)]
        # Listeners come last, so that no peer is dropped while pending, with its hello unread.
        for key in sorted(ready, key=lambda key: key.data is None):
            assert isinstance(key.fileobj, socket.socket)
            if key.data is None:
                self._accept(key.fileobj)
            elif key.fileobj.fileno() >= 0:
                self._selector.unregister(key.fileobj)
                self._advance(key.fileobj, key.data)

    def _advance(self, link: socket.socket, steps: Steps[None]) -> None:
        if (event := next(steps, None)) is not None:
            self._selector.register(link, event, steps)

    def _drop(self, link: socket.socket) -> None:
        self._selector.unregister(link)
        link.close()

    def _start_connecting(self, peer: int, attempts: _ConnectAttempts) -> None:
        route = attempts.queued.popleft()
        link = socket.socket(route.family)
        link.setblocking(False)
        attempts.open.add(link)
        attempts.outcomes[route] = "no answer"
        attempts.due = time.monotonic() + _STAGGER_SECONDS
        self._advance(link, self._connect_over(link, peer, attempts, route))

    def _connect_over(
        self, link: socket.socket, peer: int, attempts: _ConnectAttempts, route: NetworkRoute
    ) -> Steps[None]:
        try:
            yield from _connect_socket(link, route)
            yield from handshake.initiate(link, self._key, self._rank, peer)
        except OSError as error:
            link.close()
            attempts.open.remove(link)
            attempts.outcomes[route] = error.strerror or str(error)
            # A full backlog or a busy listener shows that somebody is there.
            attempts.tries[route] += error.errno not in (
                errno.EAGAIN,
                errno.EPIPE,
                errno.ECONNRESET,
            )
            if attempts.queued and attempts.queued[0] not in attempts.outcomes:
                attempts.due = 0.0  # The next route is untried.
            if attempts.tries[route] < _TRIES_PER_ROUTE:
                attempts.queued.append(route)
            return
        for redundant in self._connecting.pop(peer).open - {link}:
            self._drop(redundant)
        yield from self._add_link(link, peer)

    def _accept(self, listener: socket.socket) -> None:
        try:
            link, _ = listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        if len(self._pending) == MAX_PENDING_CONNECTIONS:
            oldest = next(iter(self._pending))
            del self._pending[oldest]
            self._drop(oldest)
        link.setblocking(False)
        self._pending[link] = None
        self._advance(link, self._authenticate(link))

    def _authenticate(self, link: socket.socket) -> Steps[None]:
        try:
            peer, nonce = yield from handshake.receive_hello(link, self._key, self._rank)
            del self._pending[link]
            yield from handshake.challenge(link, self._key, self._rank, peer, nonce)
            if peer not in self._peers or peer in self._links:
                raise ConnectionError("no such rank is awaited")
        except OSError:
            self._pending.pop(link, None)
            link.close()
            return
        yield from self._add_link(link, peer)

    def _add_link(self, link: socket.socket, peer: int) -> Steps[None]:
        self._links[peer] = link
        try:
            if link.family != socket.AF_UNIX:
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            (length,) = _LENGTH.unpack((yield from handshake.receive(link, _LENGTH.size)))
            report = yield from handshake.receive(link, length)
        except OSError:
            self._peer_lost(peer, "died or left during init")
            return
        self._reported.add(peer)
        if report and not self._error:
            self._error = wire.error_from_json(wire.decode(report))

    def _peer_lost(self, peer: int, what_happened: str) -> None:
        self._reported.add(peer)
        self._error = self._error or PeerLostError(f"rank {peer} {what_happened}", [peer])

    def _report(self) -> None:
        report = b""
        if self._error:
            record = wire.error_to_json(self._error)
            record["message"] = record["message"][:_MAX_MESSAGE_CHARACTERS]
            report = wire.encode(record)
        for peer in self._links.keys() - self._reported_to:
            self._reported_to.add(peer)
            with contextlib.suppress(OSError):  # Reading from the peer tells of its death.
                handshake.send(self._links[peer], _LENGTH.pack(len(report)) + report)

    def _timeout_error(self, timeout: float) -> CommError:
        silent = self._peers - self._reported
        late = self._peers - self._links.keys() or silent - {0} or silent
        routes = "".join(
            f"; rank {peer} at {attempts}" for peer, attempts in self._connecting.items()
        )
        return CommTimeoutError(
            f"{name_ranks(late)} did not link with rank {self._rank} within {timeout:g} s{routes}",
            late,
        )


def _connect_socket(link: socket.socket, route: NetworkRoute) -> Steps[None]:
    if route.source:
        link.bind((route.source, 0))
    status = link.connect_ex(route.target)
    if status == errno.EINPROGRESS:
        yield selectors.EVENT_WRITE
        status = link.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
    if status:
        raise OSError(status, os.strerror(status))
