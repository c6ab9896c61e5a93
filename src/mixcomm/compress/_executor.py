"""The communicators, thread and memory that all compressed calls on one communicator share."""

import contextlib
import os
import queue
import threading
from collections.abc import Callable

import numpy as np

from mixcomm.communicator import Communicator
from mixcomm.compress._coder import ScratchPool
from mixcomm.compress._layout import ShardLayout
from mixcomm.errors import CommError

Body = Callable[[], None]


class Executor:
    """Runs calls first in, first out, beside the parent's own. It fails and ends with the parent.

    It must not refer to the parent, which closes when it is collected.
    """

    def __init__(self, parent: Communicator) -> None:
        self.memory = ScratchPool()
        self.groups = [parent._control.group]
        self._children: list[Communicator] = []
        self._pid = os.getpid()
        self._turn = threading.RLock()
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._last_job: Job | None = None
        self._worker: threading.Thread | None = None
        self._failure: BaseException | None = None
        self._failure_is_known = False

        everyone = self._split(parent, 0, parent.rank)
        assert everyone is not None
        self.everyone = everyone
        self.intra_host: Communicator | None = None
        self.peers: Communicator | None = everyone
        self.layout = ShardLayout(0, 1, parent.rank, parent.size)
        hosts = np.unique(parent._control.hosts, return_counts=True)[1]
        self.most_on_a_host = int(hosts.max())
        if len(hosts) > 1 and self.most_on_a_host > 1:
            share, shares = parent.local_rank, int(hosts.min())
            self.intra_host = self._split(parent, parent.host_index, share)
            self.peers = self._split(parent, share if share < shares else None, parent.host_index)
            self.layout = ShardLayout(share, shares, parent.host_index, len(hosts))

    @staticmethod
    def of(comm: Communicator) -> "Executor":
        """The first call for a communicator is a collective."""
        for companion in comm._companions:
            if isinstance(companion, Executor):
                return companion
        comm._companions.append(executor := Executor(comm))
        return executor

    def admit(self) -> None:
        """Raise if no more calls can be made."""
        try:
            for group in self.groups:
                group.refuse_if_unusable()
        except CommError:
            self._failure_is_known = True
            raise

    def run(self, body: Body) -> None:
        self.drain()
        try:
            self._perform(body)
        except BaseException:
            self._failure_is_known = True
            raise

    def submit(self, body: Body) -> "Job":
        if self._worker is None:
            self._worker = threading.Thread(target=self._serve, name="mixcomm-codec", daemon=True)
            self._worker.start()
        self._last_job = job = Job(self, body)
        self._jobs.put(job)
        return job

    def reject(self) -> None:
        """Use up a place in the order, so that the peers' call is not paired with our next."""
        engine = self.everyone._engine
        if self.is_idle():
            engine.reject("all_reduce")
        else:
            self.submit(lambda: engine.reject("all_reduce"))

    def drain(self) -> None:
        if not self.is_idle() and threading.current_thread() is not self._worker:
            assert self._last_job is not None
            self._last_job.await_end(None)

    def is_idle(self) -> bool:
        job = self._last_job
        return job is None or job.ended.is_set() or os.getpid() != self._pid

    def abort(self, reason: str) -> None:
        self._failure_is_known = True
        for group in self.groups:
            group.abort(reason)

    def close(self) -> None:
        """Finish the calls in flight. It raises if one failed and nothing has said so yet."""
        if os.getpid() != self._pid:
            return
        try:
            self.drain()
        finally:
            self._jobs.put(None)
            if self._worker and self._worker is not threading.current_thread():
                self._worker.join()
            for child in self._children:
                with contextlib.suppress(CommError):  # The call that it broke has noted it.
                    child.close()
            self.memory.release()
        if isinstance(self._failure, CommError) and not self._failure_is_known:
            self._failure_is_known = True
            raise self._failure

    def _split(self, parent: Communicator, color: int | None, key: int) -> Communicator | None:
        child = parent.split(color, key=key)
        if child is not None:
            child._finalizer.detach()  # At exit it would close ahead of the calls that need it.
            self._children.append(child)
            self.groups.append(child._control.group)
        return child

    def _perform(self, body: Body) -> None:
        """Other ranks may be waiting on any of the communicators, so a failure goes to all."""
        try:
            with self._turn:
                body()
        except CommError as error:
            # A traceback would keep the parent alive.
            self._failure = self._failure or type(error)(str(error), error.ranks)
            for group in self.groups:
                group.fail(type(error).__name__, str(error), error.ranks)
                with contextlib.suppress(CommError):
                    group.check()  # so that the group's own `close` does not repeat it
            raise
        except BaseException as error:
            self.abort(f"broke off a compressed all-reduce: {error!r}")
            raise

    def _serve(self) -> None:
        while job := self._jobs.get():
            job.perform()


class Job:
    """The handle of a call in a executor."""

    def __init__(self, executor: Executor, body: Body) -> None:
        self.ended = threading.Event()
        self._executor = executor
        self._body: Body | None = body
        self._error: BaseException | None = None

    def perform(self) -> None:
        body, self._body = self._body, None  # A job that has ended keeps no tensor alive.
        assert body is not None
        try:
            self._executor._perform(body)
        except BaseException as error:
            self._error = error.with_traceback(None)
        self.ended.set()

    def await_end(self, timeout: float | None) -> bool:
        self._executor.groups[0].refuse_forked_child()
        try:
            return self.ended.wait(timeout and min(timeout, threading.TIMEOUT_MAX))
        except BaseException as error:
            # Afterwards the caller's memory must be left alone. A failed executor ends at once.
            self._executor.abort(f"broke off a wait: {error!r}")
            self.ended.wait()
            raise

    def is_completed(self) -> bool:
        self._executor.groups[0].refuse_forked_child()
        return self.ended.is_set()

    def wait(self, timeout: float | None = None) -> bool:
        if not self.await_end(timeout):
            return False
        if self._error is not None:
            self._executor._failure_is_known = True
            raise self._error
        return True

    def sender(self) -> None:
        return None
