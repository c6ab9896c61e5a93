"""Links every rank to every other.

A rank connects to the ranks below it and listens for those above. Over each link it then sends one
*report*: that it has all its links, or the error that stops it. So all ranks blame the rank at
fault, and not the first one to give up.
"""

import contextlib
import socket
import time
from collections.abc import Callable, Mapping, Sequence

from mixcomm._bootstrap import handshake, wire
from mixcomm._bootstrap.handshake import Steps
from mixcomm._bootstrap.links import ConnectAttempts, Linker, NetworkRoute
from mixcomm.errors import CommError, CommTimeoutError, PeerLostError, name_ranks

# How long a rank that has an error goes on linking, to pass the error on.
_GRACE_SECONDS = 2.0
# Keeps a report well within a socket's buffer.
_MAX_MESSAGE_CHARACTERS = 2000


class Mesh(Linker):
    def __init__(
        self,
        rank: int,
        size: int,
        key: bytes,
        listeners: Sequence[socket.socket],
        routes: Mapping[int, Sequence[NetworkRoute]],
        is_master: bool,
    ) -> None:
        super().__init__(rank, key, listeners, routes)
        self._is_master = is_master
        self._peers = set(range(size)) - {rank}
        self._links: dict[int, socket.socket] = {}
        self._reported: set[int] = set()  # Peers that have reported, or never will.
        self._reported_to: set[int] = set()
        self._error: CommError | None = None

    def connect(
        self, timeout: float, deadline: float, leave_store: Callable[[], None]
    ) -> dict[int, socket.socket]:
        """Return the links. By then every rank has called `leave_store`, the master last."""
        try:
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
            self.close()
        for link in self._links.values():
            link.setblocking(True)
        return dict(sorted(self._links.items()))

    def _may_report(self) -> bool:
        # A peer that has linked is past reading the store. The master may be the store's server,
        # so it also waits until the others have left.
        return len(self._reported if self._is_master else self._links) == len(self._peers)

    def _awaits(self, peer: int) -> bool:
        return peer in self._peers and peer not in self._links

    def _give_up(self, peer: int, attempts: ConnectAttempts) -> None:
        self._peer_lost(peer, f"cannot be reached from rank {self._rank} ({attempts})")

    def _add_link(self, link: socket.socket, peer: int) -> Steps[None]:
        self._links[peer] = link
        try:
            report = yield from handshake.receive_message(link)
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
                handshake.send_message(self._links[peer], report)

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
