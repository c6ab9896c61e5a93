"""Sends and receives on a library: they progress unattended, and never wait for a lost rank."""

import math
import threading
import time
from collections.abc import Callable, Sequence

from mixcomm import _core
from mixcomm._buffers import Message
from mixcomm._runtime.labels import Labelled
from mixcomm.backends._common import gpu_context
from mixcomm.backends.base import CHECK_INTERVAL, Collectives, Library
from mixcomm.errors import CommError, MismatchError, name_ranks

# How long the control channel gets to name the cause of a library's error, and how long the
# data of a rank that has left may still be on its way.
GRACE = 0.5
# How often unattended transfers are polled: briskly, until nothing has happened for a while.
_BRISK_POLL, _BRISK_TIME, _IDLE_POLL = 0.0005, 1.0, 0.005


def report_failure(group: _core.Group, name: str, error: Exception, grace: float = GRACE) -> None:
    """Fail the group for a library's error, unless a better explanation comes first."""
    if isinstance(error, CommError):
        group.fail(type(error).__name__, str(error), error.ranks)
    deadline = time.monotonic() + grace
    while not group.failed and time.monotonic() < deadline:
        time.sleep(CHECK_INTERVAL)
    me = group.world_ranks[group.rank]
    group.fail("CommError", f"{name} failed on rank {me}: {error}", [me])


def begin_entries(
    library: Collectives, sends: Sequence[Message], receives: Sequence[Message]
) -> list[_core.Entry]:
    """The transfers' entries in the log and the trace, receives first; none while both are off."""
    recorder = library.group.recorder
    if not recorder.is_on:
        return []
    sides = (False, receives), (True, sends)
    begun = (
        recorder.begin_transfer(sending, library.name, *m) for sending, ms in sides for m in ms
    )
    return list(filter(None, begun))


class Postman:
    """All the transfers of one communicator on one library."""

    def __init__(self, library: Library, count: Callable[[str, int], None]) -> None:
        self.library = library
        self._count = count
        self._changed = threading.Condition()
        self._unattended: list[Batch] = []
        self._thread: threading.Thread | None = None
        self._stopped = False
        self._lost_a_send = False

    def post(
        self, sends: Sequence[Message], receives: Sequence[Message], unattended: bool
    ) -> "Batch":
        self.library.group.refuse_if_unusable()
        for _, peer, tag in (*sends, *receives):
            self.library.check_letter(peer, tag)
        batch = Batch(self.library, sends, receives)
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
        return all(batch.poll() for batch in self._in_flight())

    def finish_matched_receives(self) -> None:
        """A library does not say whether a receive has been matched, so the senders are asked."""
        deadline = time.monotonic() + GRACE
        waiting = [batch for batch in self._in_flight() if batch.receives and not batch.poll()]
        if waiting:
            _Claims(self.library).invite()
        while waiting and time.monotonic() < deadline:
            time.sleep(_BRISK_POLL)
            waiting = [batch for batch in waiting if not batch.poll()]
            if any(batch.is_claimed() for batch in waiting):
                deadline = time.monotonic() + GRACE

    def flush(self) -> bool:
        """Deliver the sends, and return whether that worked."""
        sending = [batch for batch in self._in_flight() if batch.sends]
        for batch in sending:
            batch.settle(math.inf)
        return not self._lost_a_send and all(batch.succeeded for batch in sending)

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
        batches: list[Batch] = []
        last_news = time.monotonic()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._unattended or self._stopped)
                if self._stopped:
                    return
                if batches != self._unattended:
                    batches, last_news = list(self._unattended), time.monotonic()
            gpu_context.adopt()
            if any([batch.poll() for batch in batches]):  # noqa: C419
                self._forget_ended()
                batches = []  # which would keep their tensors alive
            else:
                brisk = time.monotonic() - last_news < _BRISK_TIME
                time.sleep(_BRISK_POLL if brisk else _IDLE_POLL)

    def _forget_ended(self) -> None:
        with self._changed:
            ended = {batch for batch in self._unattended if batch.ended}
            self._lost_a_send |= any(batch.sends and not batch.succeeded for batch in ended)
            self._unattended = [batch for batch in self._unattended if batch not in ended]


class _Claims:
    """A closing rank invites its peers to claim those of its receives that they are sending to."""

    def __init__(self, library: Library) -> None:
        self._name, self._group = library.name, library.group
        self._made: set[str] = set()

    def invite(self) -> None:
        self._group.post_notice(f"{self._name}/closing/{self._group.rank}", b"1")

    def make_if_invited(self, peer: int | None, tag: int) -> None:
        if self._group.read_notice(f"{self._name}/closing/{peer}", False):
            key = self._key(self._group.rank, peer, tag)
            self._made.add(key)
            if not self._group.read_notice(key, False):
                self._group.post_notice(key, b"1")

    def withdraw(self) -> None:
        while self._made:
            self._group.post_notice(self._made.pop(), b"")

    def is_made(self, peer: int | None, tag: int) -> bool:
        senders = range(self._group.size) if peer is None else [peer]
        keys = (self._key(sender, self._group.rank, tag) for sender in senders)
        return any(self._group.read_notice(key, False) for key in keys)

    def _key(self, sender: int, receiver: int | None, tag: int) -> str:
        return f"{self._name}/claim/{sender}/{receiver}/{tag}"


def _stage(
    library: Library, buffer: _core.Buffer, sending: bool, copy: bool = False
) -> _core.Staged | Labelled:
    staged = _core.Staged.to_send(buffer, copy) if sending else _core.Staged.to_receive(buffer)
    return Labelled(staged, buffer, sending) if library.checking else staged


class Batch:
    """Transfers that are in flight together, with the methods of the core's `Work`."""

    def __init__(
        self, library: Library, sends: Sequence[Message], receives: Sequence[Message]
    ) -> None:
        self.sends = [(peer, tag) for _, peer, tag in sends]
        self.receives = [(peer, tag) for _, peer, tag in receives]
        self.ended = self.succeeded = False
        self._error: Exception | None = None
        self._claims = _Claims(library)
        self._name, self._group = library.name, library.group
        self._messages = [("recv", *m) for m in receives] + [("send", *m) for m in sends]
        self._lock = threading.RLock()  # A finalizer may close the communicator on any thread.
        self._deserted_at = math.inf
        self._entries = begin_entries(library, sends, receives)
        # A tensor may be sent and received into by one exchange.
        self._outgoing = [
            _stage(library, buffer, True, any(buffer.overlaps(other[0]) for other in receives))
            for buffer, _, _ in sends
        ]
        self._incoming = [_stage(library, buffer, False) for buffer, _, _ in receives]
        _UNFINISHED.add(self)
        try:
            self._request = library.post(
                [(s.view(), m[1], m[2]) for s, m in zip(self._outgoing, sends, strict=True)],
                [(s.view(), m[1], m[2]) for s, m in zip(self._incoming, receives, strict=True)],
            )
        except Exception as error:
            self._report(error)
            self._group.check()

    def is_completed(self) -> bool:
        self._group.refuse_forked_child()
        return self.poll(attended=True)

    def poll(self, attended: bool = False) -> bool:
        """Whether it has ended. A peer's leaving is no failure until the program asks."""
        if self._lock.acquire(blocking=False):
            try:
                self._advance(0, attended)
            finally:
                self._lock.release()
        return self.ended

    def is_claimed(self) -> bool:
        return any(self._claims.is_made(peer, tag) for peer, tag in self.receives)

    def wait(self, timeout: float | None = None) -> bool:
        self._group.refuse_forked_child()
        self.settle(math.inf if timeout is None else time.monotonic() + timeout)
        if self.ended and not self.succeeded:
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
                    self._advance(
                        max(0, min(CHECK_INTERVAL, deadline - time.monotonic())), attended=True
                    )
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

    def _advance(self, seconds: float, attended: bool) -> None:
        if self.ended:
            return
        try:
            done = self._error is None and self._request.wait(seconds)
            if done:
                self._compare_labels()
        except Exception as error:
            self._error, done = error, False
        if done:
            for staged in self._incoming:
                staged.write_back()
            self._outgoing = self._incoming = []
            for index, entry in enumerate(self._entries):
                entry.end(True, self.sender() if index == 0 and self.receives else None)
            self.succeeded = self.ended = True
            _UNFINISHED.discard(self)
            self._claims.withdraw()
            return
        if self._error is None:
            for peer, tag in self.sends:
                self._claims.make_if_invited(peer, tag)
            if attended and self._is_deserted():
                self._deserted_at = min(self._deserted_at, time.monotonic())
                if time.monotonic() - self._deserted_at >= GRACE:
                    self._blame(self._peers())
        elif attended or isinstance(self._error, CommError):
            self._report(self._error)
        if self._group.failed:
            self._give_up()

    def _compare_labels(self) -> None:
        for staged, (peer, tag) in zip(self._incoming, self.receives, strict=True):
            if isinstance(staged, Labelled) and staged.label != staged.expected:
                source = self.sender() or 0 if peer is None else peer
                sender, me = self._world_ranks([source, self._group.rank])
                raise MismatchError(
                    f"rank {sender} sent {staged.label} with tag {tag} on {self._name}, "
                    f"but rank {me} receives {staged.expected}",
                    {sender, me},
                )

    def _report(self, error: Exception) -> None:
        if not isinstance(error, CommError):
            # A library sees a broken connection where a rank has merely left.
            deadline = time.monotonic() + GRACE
            while not self._group.failed and time.monotonic() < deadline:
                time.sleep(CHECK_INTERVAL)
                if gone := list(filter(self._group.has_left, self._peers())):
                    self._blame(gone)
        report_failure(self._group, self._name, error)

    def _give_up(self) -> None:
        if not self.ended:
            self._request.cancel()
            for entry in self._entries:
                entry.end(False)
            self.ended = True

    def _is_deserted(self) -> bool:
        # A closing rank matches nothing more, but it still delivers its sends.
        is_gone = self._group.has_left if self.receives else self._group.is_closing
        peers = self._peers()
        return bool(peers) and all(map(is_gone, peers))

    def _blame(self, peers: Sequence[int]) -> None:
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


# A library may still touch the memory of a transfer that failed, or whose caller was interrupted.
_UNFINISHED: set[Batch] = set()
