"""Where a running job takes links from processes that want to join it, and their way there."""

import contextlib
import hmac
import os
import queue
import selectors
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

from mixcomm._bootstrap import handshake, wire
from mixcomm._bootstrap.handshake import Steps
from mixcomm._bootstrap.links import Linker, NetworkRoute
from mixcomm._bootstrap.listeners import Endpoints, Listeners, local_route
from mixcomm.settings import Settings

# In the handshake, these stand for a process with no world rank yet, and for any that listens.
CANDIDATE, _SERVER = 2**32 - 1, 2**32 - 2
_LOOK_EVERY = 0.02  # Seconds.


class Address(TypedDict):
    host: str
    socket: str
    endpoints: Endpoints
    session: int
    """How the process's launcher knows it."""


def key_for(settings: Settings, token: str) -> bytes:
    """A secret stands alone, so that it is all that a process needs if the store has gone."""
    secret = os.fsencode(settings.secret or "")
    return hmac.digest(secret, b"elastic" + (b"" if secret else token.encode()), "sha256")


class Sockets(Listeners):
    """This process's listeners. They stay open for as long as it is a member."""

    def __init__(self, settings: Settings, on_network: bool) -> None:
        super().__init__(settings.interface)
        self.address = Address(
            host=socket.gethostname(),
            socket=self.listen_on_host(),
            endpoints=[],
            session=os.getsid(0),
        )
        with contextlib.suppress(ValueError):  # A host with no network has a job of its own.
            self.address["endpoints"] = self.listen_on_network() if on_network else []

    def routes_for(self, address: Address) -> list[NetworkRoute]:
        return [local_route(address["socket"]), *self.routes_to(address["endpoints"])]


class JoinServer(Linker):
    """Its thread takes requests to join, and the links of the ranks that are being let in."""

    def __init__(self, sockets: Sockets, key: bytes, terms: Mapping[str, str]) -> None:
        """A candidate's `terms` must equal ours."""
        super().__init__(_SERVER, key, sockets.sockets, {})
        self._terms = terms
        self._lock = threading.Lock()
        self._requests: list[tuple[socket.socket, Address]] = []
        self._links: queue.SimpleQueue[tuple[int, socket.socket]] = queue.SimpleQueue()
        self._stop, stopped = socket.socketpair()
        self._selector.register(stopped, selectors.EVENT_READ, self._stop_on(stopped))
        self._is_serving = True
        self._thread = threading.Thread(target=self._serve, name="mixcomm-join", daemon=True)
        self._thread.start()

    def candidates(self) -> list[Address]:
        """Those that are still waiting, the earliest first."""
        with self._lock:
            self._requests = [each for each in self._requests if _is_open(each[0])]
            return [address for _, address in self._requests]

    def take_request(self, address: Address) -> socket.socket:
        with self._lock:
            index = [each for _, each in self._requests].index(address)
            return self._requests.pop(index)[0]

    def take_link(self) -> tuple[int, socket.socket] | None:
        """The next world rank to have linked, after a short wait."""
        with contextlib.suppress(queue.Empty):
            return self._links.get(timeout=_LOOK_EVERY)
        return None

    def stop(self, job_has_ended: bool = False) -> None:
        with self._stop:
            self._stop.send(b"!")
        self._thread.join()
        for link, _ in self._requests:
            with link, contextlib.suppress(OSError):
                handshake.send_message(link, wire.encode({"ended": job_has_ended}))
        while not self._links.empty():
            self._links.get()[1].close()

    def _serve(self) -> None:
        with contextlib.closing(self):
            while self._is_serving:
                try:
                    self._step(float("inf"))
                except OSError:  # Out of descriptors, which need not last.
                    time.sleep(_LOOK_EVERY)

    def _stop_on(self, stopped: socket.socket) -> Steps[None]:
        self._is_serving = False
        stopped.close()
        yield from ()

    def _add_link(self, link: socket.socket, peer: int) -> Steps[None]:
        if peer != CANDIDATE:
            self._links.put((peer, link))
            return
        try:
            message = yield from handshake.receive_message(link)
            request = wire.decode(message, terms=dict, address=dict) or {"terms": {}}
            if reason := _objection(self._terms, request["terms"]):
                handshake.send_message(link, wire.encode({"refused": reason}))
                raise ConnectionError(reason)
        except OSError:
            link.close()
            return
        with self._lock:
            self._requests.append((link, request["address"]))


class Client(Linker):
    """Links with the servers of several members at once."""

    def __init__(self, rank: int, key: bytes, routes: Mapping[int, Sequence[NetworkRoute]]) -> None:
        super().__init__(rank, key, (), routes)
        self.links: dict[int, socket.socket] = {}
        self.attempts = dict(self._connecting)

    def connect(self, is_over: Callable[[], object]) -> None:
        with contextlib.closing(self):
            while self._connecting and not is_over():
                self._step(time.monotonic() + _LOOK_EVERY)

    def _listener_name(self, _rank: int) -> int:
        return _SERVER

    def _add_link(self, link: socket.socket, peer: int) -> Steps[None]:
        self.links[peer] = link
        yield from ()


def await_answer(link: socket.socket, seconds: float) -> Any:
    """The member's answer to a request, or None if it has none for us in that time."""
    steps = handshake.receive_message(link)
    link.settimeout(seconds)
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return wire.decode(end.value)
    except OSError:
        return None


def _objection(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str | None:
    for subject, value in ours.items():
        if theirs.get(subject) != value:
            return (
                f"they differ in {subject}, which is {value} there, and {theirs.get(subject)} here"
            )
    return None


def _is_open(link: socket.socket) -> bool:
    """A candidate sends nothing while it waits, so anything to read is its end."""
    try:
        link.recv(1)
    except OSError as error:
        if isinstance(error, BlockingIOError):
            return True
    link.close()
    return False
