"""Sends and receives on a library: they progress unattended, and never wait for a lost rank."""

import math
import threading
import time
from collections.abc import Callable, Sequence

from mixcomm import _core
from mixcomm.backends.library import Library
from mixcomm.calls import Message
from mixcomm.errors import CommError, name_ranks

# Seconds. A waiter looks up this often, for failures and signals.
NAP = 0.02
# How long the control channel gets to name the cause of a library's error, and how long the
# data of a rank that has left may still be on its way.
GRACE = 0.5
_POLL_INTERVAL = 0.0005


def report_failure(group: _core.Group, name: str, error: Exception) -> None:
    """Fail the group for a library's error, unless a better explanation comes first."""
    if isinstance(error, CommError):
        group.fail(type(error).__name__, str(error), error.ranks)
    deadline = time.monotonic() + GRACE
    while not group.failed and time.monotonic() < deadline:
        time.sleep(NAP)
    me = group.world_ranks[group.rank]
    group.fail("CommError", f"{name} failed on rank {me}: {error}", [me])


class Postman:
    """All the transfers of one communicator on one library."""

    def __init__(self, library: Library, count: Callable[[str, int], None]) -> None:
        self._library = library
        self._count = count
        self._changed = threading.Condition()
        self._unattended: list[Batch] = []
        self._thread: threading.Thread | None = None
        self._stopped = False

    def post(
        self, sends: Sequence[Message], receives: Sequence[Message], unattended: bool
    ) -> "Batch":
        self._library.group.refuse_if_unusable()
        for _, peer, tag in (*sends, *receives):
            self._library.check_letter(peer, tag)
        batch = Batch(self._library, sends, receives)
        for op, messages in (("send", sends), ("recv", receives)):
            for buffer, _, _ in messages:
                self._count(op, buffer.nbytes)
        if unattended:
            with self._changed:
                self._unattended.append(batch)
                if self._thread is None:
                    self._thread = threading.Thread(
                        target=self._serve, name="mixcomm-postman", daemon=True
                    )
                    self._thread.start()
                self._changed.notify()
        return batch

    def is_idle(self) -> bool:
        return all(batch.is_completed() for batch in self._in_flight())

    def flush(self) -> None:
        """Deliver the sends. A library does not say whether a receive has been matched."""
        deadline = time.monotonic() + GRACE
        for batch in self._in_flight():
            batch.settle(math.inf if batch.sends else deadline)

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify()
        if self._thread not in (None, threading.current_thread()):
            self._thread.join()
        for batch in self._in_flight():
            batch.abandon()
        self._unattended = []

    def _in_flight(self) -> "list[Batch]":
        with self._changed:
            return list(self._unattended)

    def _serve(self) -> None:
        """MPI moves data only while somebody is in one of its calls."""
        while True:
            with self._changed:
                self._unattended = [batch for batch in self._unattended if not batch.ended]
                self._changed.wait_for(lambda: self._unattended or self._stopped)
                if self._stopped:
                    return
            if not any([batch.is_completed() for batch in self._in_flight()]):  # noqa: C419
                time.sleep(_POLL_INTERVAL)


class Batch:
    """Transfers that are in flight together, with the methods of the core's `Work`."""

    def __init__(
        self, library: Library, sends: Sequence[Message], receives: Sequence[Message]
    ) -> None:
        self.sends = bool(sends)
        self.ended = False
        self._succeeded = False
        self._name, self._group = library.name, library.group
        self._messages = [("recv", *m) for m in receives] + [("send", *m) for m in sends]
        self._lock = threading.Lock()
        self._deserted_at = math.inf
        # A tensor may be sent and received into by one exchange.
        self._outgoing = [
            _core.Staged.to_send(buffer, any(buffer.overlaps(other[0]) for other in receives))
            for buffer, _, _ in sends
        ]
        self._incoming = [_core.Staged.to_receive(buffer) for buffer, _, _ in receives]
        try:
            self._request = library.post(
                [(s.view(), m[1], m[2]) for s, m in zip(self._outgoing, sends, strict=True)],
                [(s.view(), m[1], m[2]) for s, m in zip(self._incoming, receives, strict=True)],
            )
        except Exception as error:
            _ABANDONED.append(self)
            report_failure(self._group, self._name, error)
            self._group.check()

    def is_completed(self) -> bool:
        self._group.refuse_forked_child()
        if self._lock.acquire(blocking=False):
            try:
                self._advance(0)
            finally:
                self._lock.release()
        return self.ended

    def wait(self, timeout: float | None = None) -> bool:
        self._group.refuse_forked_child()
        self.settle(math.inf if timeout is None else time.monotonic() + timeout)
        if self.ended and not self._succeeded:
            self._group.check()
            raise CommError("the communicator is closed", self._world_ranks([self._group.rank]))
        return self.ended

    def sender(self) -> int | None:
        return self._request.sender

    def settle(self, deadline: float) -> None:
        watch = None
        try:
            while True:
                with self._lock:
                    self._advance(max(0, min(NAP, deadline - time.monotonic())))
                if self.ended or time.monotonic() >= deadline:
                    return
                watch = watch or self._group.watch_transfer(self._describe(), self._peers())
        except BaseException:
            self._group.abort("was interrupted in a send or receive")
            self.abandon()
            raise
        finally:
            del watch

    def abandon(self) -> None:
        with self._lock:
            self._give_up()

    def _advance(self, seconds: float) -> None:
        if self.ended:
            return
        try:
            done = self._request.wait(seconds)
        except Exception as error:
            # A library sees a broken connection where a rank has merely left.
            time.sleep(NAP)
            self._fail_if_deserted(patience=0)
            report_failure(self._group, self._name, error)
            done = False
        if done:
            for staged in self._incoming:
                staged.write_back()
            self._outgoing = self._incoming = []
            self._succeeded = self.ended = True
            return
        self._fail_if_deserted(patience=GRACE)
        if self._group.failed:
            self._give_up()

    def _give_up(self) -> None:
        if not self.ended:
            _ABANDONED.append(self)
            self._request.cancel()
            self.ended = True

    def _fail_if_deserted(self, patience: float) -> None:
        peers = self._peers()
        if not peers or not all(map(self._group.has_left, peers)):
            return
        self._deserted_at = min(self._deserted_at, time.monotonic())
        if time.monotonic() - self._deserted_at >= patience:
            gone, me = self._world_ranks(peers), self._world_ranks([self._group.rank])
            message = (
                f"{name_ranks(gone)} exited or closed the communicator without matching the "
                f"{self._describe()} of {name_ranks(me)}"
            )
            self._group.fail("PeerLostError", message, gone)

    def _peers(self) -> list[int]:
        named = {peer for _, _, peer, _ in self._messages}
        others = (rank for rank in range(self._group.size) if rank != self._group.rank)
        return [rank for rank in others if rank in named or None in named]

    def _describe(self) -> str:
        op, buffer, _, tag = self._messages[0]
        what = f"{op}({buffer.dtype}[{buffer.count}], tag={tag})"
        return f"{what if len(self._messages) == 1 else 'exchange'} on {self._name}"

    def _world_ranks(self, ranks: Sequence[int]) -> list[int]:
        return [self._group.world_ranks[rank] for rank in ranks]


# A library may still touch the memory of a transfer that it could not cancel.
_ABANDONED: list[Batch] = []
