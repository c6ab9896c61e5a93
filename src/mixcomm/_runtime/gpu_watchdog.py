"""Watches the calls that a GPU library has queued, and aborts it when the group fails.

A kernel that waits for a lost rank spins for ever, and the host has long left that call.
"""

import json
import threading
from collections import Counter, deque
from collections.abc import Sequence

from mixcomm import _core
from mixcomm._gpu import streams, timing
from mixcomm._runtime.transfers import report_failure
from mixcomm.backends._common.nccl_base import GpuLibrary
from mixcomm.backends._common.polling import poll
from mixcomm.backends.base import CHECK_INTERVAL
from mixcomm.errors import CommError, name_ranks

# Seconds that a closing rank stays for slower ones: its last data may not have left the host.
_LINGER = 5.0

Link = tuple[str, list[int]]
"""A name under which ranks count collectives, or messages one way, and the peers that share it."""


class Launch:
    """One call on the stream, with the methods of the core's `Work`."""

    def __init__(
        self, library: GpuLibrary, description: str, tensors: object, sender: int | None = None
    ) -> None:
        self.description = description
        self.done: streams.Event = None
        self.holds_host = False
        """Whether `wait` is for the host's sake and not a stream's."""
        self.needs: list[tuple[Link, int]] = []
        """How far the peers' count of each link must get for this launch to end."""
        self._group, self._device = library.group, library.device
        self._tensors = tensors
        self._sender = sender
        self._succeeded = False

    def has_succeeded(self) -> bool:
        # In this order, since an aborted kernel ends too.
        if not self._succeeded and self.done and self.done.query() and not self._group.failed:
            self._succeeded, self._tensors = True, None
        return self._succeeded

    def is_completed(self) -> bool:
        self._group.refuse_forked_child()
        return self.has_succeeded() or self._group.failed

    def wait(self, timeout: float | None = None) -> bool:
        self._group.refuse_forked_child()
        if timeout is None and not self.holds_host:
            streams.cuda.current_stream(self._device).wait_event(self.done)
        elif not poll(self.is_completed, timeout):
            return False
        if not self._succeeded:
            self._group.check()
        return True

    def sender(self) -> int | None:
        return self._sender


class Overseer:
    """The engine calls `is_idle`, `stop_receiving`, `flush` and `stop`."""

    def __init__(self, library: GpuLibrary) -> None:
        self._library = library
        self._group = library.group
        self._lock = threading.RLock()  # A finalizer may close the communicator on any thread.
        self._in_flight: deque[Launch] = deque()
        self._counts: Counter[str] = Counter()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="mixcomm-gpu", daemon=True)
        self._thread.start()

    def add(self, launch: Launch, links: Sequence[Link]) -> None:
        """Call it before the library, which may hold up the host while it connects."""
        self._oldest()
        with self._lock:
            self._counts.update(name for name, _ in links)
            launch.needs = [(link, self._counts[link[0]]) for link in links]
            self._in_flight.append(launch)

    def is_idle(self) -> bool:
        return self._oldest() is None

    def stop_receiving(self) -> None:
        """A receive that is on the stream cannot be withdrawn."""

    def flush(self) -> None:
        group = self._group
        poll(lambda: self.is_idle() or group.failed)
        if not self.is_idle():
            # The engine raises the group's failure in its place.
            raise CommError(f"{self._library.name} could not finish a call")
        timing.read_finished()
        group.post_notice(self._key(group.rank), json.dumps(self._counts).encode())
        poll(lambda: group.failed or all(map(self._has_finished, range(group.size))), _LINGER)

    def stop(self) -> None:
        self._stopped.set()
        if self._thread is not threading.current_thread():
            self._thread.join()
        self._library.abort()
        _ABANDONED.extend(self._in_flight)

    def _oldest(self) -> Launch | None:
        with self._lock:
            while self._in_flight and self._in_flight[0].has_succeeded():
                self._in_flight.popleft()
            return self._in_flight[0] if self._in_flight else None

    def _serve(self) -> None:
        watched: tuple[Launch, _core.TransferWatch] | None = None
        try:
            streams.enter(self._library.device)
            while not self._stopped.wait(CHECK_INTERVAL) and not self._group.failed:
                timing.read_finished()
                if (launch := self._oldest()) is None:
                    watched = None
                    continue
                self._fail_if_deserted(launch)
                self._library.raise_background_error()
                if not watched or watched[0] is not launch:
                    peers = sorted({peer for (_, peers), _ in launch.needs for peer in peers})
                    watched = launch, self._group.watch_transfer(launch.description, peers)
        except Exception as error:
            report_failure(self._group, self._library.name, error)
        self._library.abort()

    def _fail_if_deserted(self, launch: Launch) -> None:
        world_ranks = self._group.world_ranks
        gone = {
            world_ranks[peer]
            for (name, peers), needed in launch.needs
            for peer in filter(self._group.is_closing, peers)
            if (counts := self._final_counts(peer)) is not None and counts.get(name, 0) < needed
        }
        if gone:
            message = (
                f"{name_ranks(sorted(gone))} exited or closed the communicator without matching "
                f"the {launch.description} of {name_ranks([world_ranks[self._group.rank]])}"
            )
            self._group.fail("PeerLostError", message, sorted(gone))

    def _has_finished(self, rank: int) -> bool:
        return self._final_counts(rank) is not None or self._group.has_left(rank)

    def _final_counts(self, rank: int) -> dict[str, int] | None:
        notice = self._group.read_notice(self._key(rank), False)
        return None if notice is None else dict(json.loads(notice))

    def _key(self, rank: int) -> str:
        return f"{self._library.name}/finished/{rank}"


# Work that was queued around an aborted kernel may still touch its tensors.
_ABANDONED: list[Launch] = []
