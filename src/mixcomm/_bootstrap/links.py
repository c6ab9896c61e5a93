"""Makes authenticated links with many peers at once, by connecting and by accepting."""

import errno
import os
import selectors
import socket
import time
import weakref
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mixcomm._bootstrap import handshake
from mixcomm._bootstrap.handshake import Steps

# The head start of each route over the next, as RFC 8305 advises.
_STAGGER_SECONDS = 0.25
# And once it has connected. The peer is then probably just busy, and a slower card must not win.
_ANSWER_SECONDS = 5.0
_TRIES_PER_ROUTE = 3
# Connections that have proved nothing yet. Beyond this many, the oldest is dropped.
MAX_PENDING_CONNECTIONS = 16

_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


class NetworkRoute(NamedTuple):
    family: socket.AddressFamily
    target: str | tuple[str, int]
    source: str | None = None

    def __str__(self) -> str:
        return (
            "its Unix socket" if isinstance(self.target, str) else "{} port {}".format(*self.target)
        )


@dataclass
class ConnectAttempts:
    """The attempts to reach one peer."""

    queued: deque[NetworkRoute]
    due: float = 0.0
    open: set[socket.socket] = field(default_factory=set)
    tries: Counter[NetworkRoute] = field(default_factory=Counter)
    outcomes: dict[NetworkRoute, OSError] = field(default_factory=dict)

    def __str__(self) -> str:
        tried = "; ".join(
            f"{route}: {error.strerror or error}" for route, error in self.outcomes.items()
        )
        return tried or "the two have no address family in common"


class Linker(ABC):
    """It connects over `routes` and accepts on `listeners`, for as long as `_step` is called."""

    def __init__(
        self,
        rank: int,
        key: bytes,
        listeners: Sequence[socket.socket],
        routes: Mapping[int, Sequence[NetworkRoute]],
    ) -> None:
        self._rank = rank
        self._key = key
        self._connecting = {peer: ConnectAttempts(deque(each)) for peer, each in routes.items()}
        self._pending: dict[socket.socket, None] = {}  # Oldest first.
        self._selector = selectors.DefaultSelector()
        for listener in listeners:
            self._selector.register(_prepared(listener), selectors.EVENT_READ)

    def close(self) -> None:
        """Close the connections that are still waiting for something."""
        for waiting in list(self._selector.get_map().values()):
            if isinstance(waiting.fileobj, socket.socket) and waiting.data is not None:
                waiting.fileobj.close()
        self._selector.close()

    @abstractmethod
    def _add_link(self, link: socket.socket, peer: int) -> Steps[None]: ...

    def _awaits(self, peer: int) -> bool:
        """Whether to take a link that `peer` has made."""
        return peer != self._rank

    def _give_up(self, peer: int, attempts: ConnectAttempts) -> None:  # noqa: B027
        """Every route to `peer` has failed."""

    def _listener_name(self, rank: int) -> int:
        """What the handshake calls a rank that listens."""
        return rank

    def _step(self, deadline: float) -> None:
        for peer, attempts in list(self._connecting.items()):
            if attempts.queued and attempts.due <= time.monotonic():
                self._start_connecting(peer, attempts)
            if not attempts.queued and not attempts.open:
                del self._connecting[peer]
                self._give_up(peer, attempts)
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

    def _start_connecting(self, peer: int, attempts: ConnectAttempts) -> None:
        route = attempts.queued.popleft()
        link = _prepared(socket.socket(route.family))
        attempts.open.add(link)
        attempts.outcomes[route] = TimeoutError("no answer")
        attempts.due = time.monotonic() + _STAGGER_SECONDS
        self._advance(link, self._connect_over(link, peer, attempts, route))

    def _connect_over(
        self, link: socket.socket, peer: int, attempts: ConnectAttempts, route: NetworkRoute
    ) -> Steps[None]:
        try:
            yield from _connect_socket(link, route)
            attempts.due = time.monotonic() + _ANSWER_SECONDS
            yield from handshake.initiate(link, self._key, self._rank, self._listener_name(peer))
        except OSError as error:
            link.close()
            attempts.open.remove(link)
            attempts.outcomes[route] = error
            attempts.due = min(attempts.due, time.monotonic() + _STAGGER_SECONDS)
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
        self._pending[_prepared(link)] = None
        self._advance(link, self._authenticate(link))

    def _authenticate(self, link: socket.socket) -> Steps[None]:
        name = self._listener_name(self._rank)
        try:
            peer, nonce = yield from handshake.receive_hello(link, self._key, name)
            del self._pending[link]
            yield from handshake.challenge(link, self._key, name, peer, nonce)
            if not self._awaits(peer):
                raise ConnectionError("no such rank is awaited")
        except OSError:
            self._pending.pop(link, None)
            link.close()
            return
        yield from self._add_link(link, peer)


def _prepared(link: socket.socket) -> socket.socket:
    link.setblocking(False)
    if link.family != socket.AF_UNIX:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    _sockets.add(link)
    return link


def _close_inherited() -> None:
    """A forked child that held them open would hide its parent's death."""
    for link in list(_sockets):
        link.close()


os.register_at_fork(after_in_child=_close_inherited)


def _connect_socket(link: socket.socket, route: NetworkRoute) -> Steps[None]:
    if route.source:
        link.bind((route.source, 0))
    status = link.connect_ex(route.target)
    if status == errno.EINPROGRESS:
        yield selectors.EVENT_WRITE
        status = link.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
    if status:
        raise OSError(status, os.strerror(status))
