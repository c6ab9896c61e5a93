"""The communicators, queue and memory that all compressed calls on one communicator share."""

import contextlib
import weakref
from collections import Counter, deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from mixcomm import _core
from mixcomm._runtime import lifetime
from mixcomm.backends.base import Operation
from mixcomm.communicator import Communicator, context_of
from mixcomm.compress._coder import ScratchPool
from mixcomm.compress._layout import ShardLayout
from mixcomm.errors import CommError

if TYPE_CHECKING:
    from mixcomm._gpu.streams import Stream

Task = Callable[[], None]

_executors: "weakref.WeakKeyDictionary[Communicator, Executor]" = weakref.WeakKeyDictionary()


class Executor:
    """Runs tasks first in, first out, beside the parent's own calls, and ends with the parent.

    It must not refer to the parent, which closes when it is collected.
    """

    def __init__(self, parent: Communicator) -> None:
        self._parent = context_of(parent)
        self.memory = ScratchPool()
        self._parent.on_close(self.memory.release)
        everyone = self._split(parent, 0, parent.rank)
        assert everyone is not None
        self.everyone = everyone
        self.context = context_of(everyone)
        self._queue = self._parent.add_queue(self.context)
        self.intra_host: Communicator | None = None
        self.peers: Communicator | None = everyone
        self.layout = ShardLayout(0, 1, parent.rank, parent.size)
        self.hosts = self._parent.control.hosts
        self.host_sizes = list(Counter(self.hosts).values())
        if len(self.host_sizes) > 1 and max(self.host_sizes) > 1:
            share, shares = parent.local_rank, min(self.host_sizes)
            self.intra_host = self._split(parent, parent.host_index, share)
            self.peers = self._split(parent, share if share < shares else None, parent.host_index)
            self.layout = ShardLayout(share, shares, parent.host_index, len(self.host_sizes))
        self._launches: deque[_core.Request] = deque()
        self._streams: dict[int, Stream] = {}
        self._parent.on_close(self._finish_launches)

    @staticmethod
    def of(comm: Communicator) -> "Executor":
        """The first call for a communicator is a collective."""
        if comm not in _executors:
            _executors[comm] = Executor(comm)
        return _executors[comm]

    def issue(self, op: str, prepare: Callable[[], _core.Request | None]) -> _core.Request | None:
        """Call `prepare`, which ends in `run` or `submit`, and keep its place if it raises."""
        self._parent.group.refuse_if_unusable()
        return self._queue.attempt(prepare, partial(self._keep_place, op))

    def run(self, task: Task, inline: bool = False) -> None:
        self._queue.run(partial(self._perform, task), inline)

    def submit(self, task: Task) -> _core.Request:
        return self._queue.submit(partial(self._perform, task))

    def stream(self, device: int) -> "Stream":
        """Where its tasks queue their work, so that they do not wait for another group's."""
        from mixcomm._gpu import streams

        if device not in self._streams:
            streams.share_context(device)
            self._streams[device] = streams.new_stream(device, priority=0)
        return self._streams[device]

    def watch(self, launch: Operation) -> _core.Request:
        """The request for a task's work on a GPU stream, which closing waits for."""
        while self._launches and self._launches[0].test():
            self._launches.popleft()
        self._launches.append(request := _core.Request.on_stream(self.context.group, launch))
        return request

    def drain(self) -> None:
        self._queue.drain()

    def _finish_launches(self) -> None:
        with contextlib.suppress(CommError):  # The communicator's own close reports it.
            while self._launches:
                # A wait without a limit would hold up only the stream.
                self._launches.popleft().wait(self.context.group.timeout)

    def _split(self, parent: Communicator, color: int | None, key: int) -> Communicator | None:
        child = parent.split(color, key=key)
        if child is not None:
            lifetime.forget(context_of(child))
            self._parent.adopt(context_of(child))
        return child

    def _keep_place(self, op: str, error: BaseException) -> None:
        """Else the peers' call would be paired with our next."""
        reject = partial(self.context.engine.reject, op)
        if isinstance(error, Exception):
            with contextlib.suppress(MemoryError):
                reject() if self._queue.is_idle else self.submit(reject)
                return
        self.context.group.abort(f"could not begin a compressed collective: {error!r}")

    def _perform(self, task: Task) -> None:
        """A task that breaks off leaves the ranks out of step."""
        try:
            self.context.group.recorder.run_as_async(task)
        except CommError as error:
            self.context.fail(error)
            raise
        except BaseException as error:
            self.context.group.abort(f"broke off a compressed collective: {error!r}")
            raise
