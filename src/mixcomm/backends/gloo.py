"""The `gloo` backend."""

import _thread
import contextlib
import itertools
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as c10d

from mixcomm import _core
from mixcomm import _torch_private as private
from mixcomm._control import ControlPlane
from mixcomm.backends._common.connecting import connect_aside
from mixcomm.backends._common.control_store import ControlStore
from mixcomm.backends._common.memory import HOST
from mixcomm.backends._common.polling import poll
from mixcomm.backends._common.process_group import NO_TIMEOUT, ProcessGroupBackend
from mixcomm.backends.base import MAX_TAG, Operation, Transfer, reduces_like_native

# How often a collective looks for failures and signals.
_CHECK_INTERVAL = timedelta(seconds=0.02)
# Seconds that a closing rank stays, since its sockets may not have delivered all they hold.
_LINGER = 1.0


class Gloo(ProcessGroupBackend[memoryview]):
    cancellable_start = True
    max_tag = MAX_TAG - 1  # `disconnect` needs the last.
    self_send = False

    @classmethod
    def check(cls, control: ControlPlane) -> None:
        if not c10d.is_available() or not c10d.is_gloo_available():
            raise RuntimeError("this torch was built without Gloo: pip install torch")
        _devices(control)

    def __init__(self, control: ControlPlane) -> None:
        super().__init__(control, HOST)
        kind: Any = c10d.ProcessGroupGloo
        options, devices = private.get(kind, "Options")(), _devices(control)
        timeout = timedelta(seconds=min(control.group.timeout, NO_TIMEOUT.total_seconds()))
        private.put(options, devices=devices, timeout=timeout, threads=1)
        self._device_count = len(devices)
        self._is_stuck = False
        self._store = ControlStore(self.group, "gloo")
        connect = partial(kind, self._store, self.rank, self.size, options)
        self.process_group = connect_aside(self.group, connect)
        private.get(self.process_group, "set_default_timeout")(NO_TIMEOUT)

    def can_reduce(self, dtype: str, op: str) -> bool:
        return reduces_like_native(dtype, op)

    def tensor(self, x: memoryview, dtype: str = "uint8") -> torch.Tensor:
        kind = getattr(torch, dtype)
        return (
            torch.frombuffer(x, dtype=kind) if len(x) else torch.empty(0, dtype=kind, device="cpu")
        )

    def finish(self, work: Any) -> None:
        try:
            while not _ends_soon(work):
                if self.group.failed:
                    raise RuntimeError("the call was given up")
        except BaseException:
            self.disconnect()
            # It must let go of the caller's memory. But Gloo never fails a message that it has
            # half read, and to destroy the process group would then wait for that call.
            if not self._is_stuck and not poll(work.is_completed, _LINGER):
                self._is_stuck = True
                _core.leak(self.process_group)
            raise
        work.wait()

    def abort(self) -> None:
        self.disconnect()
        with contextlib.suppress(RuntimeError):
            self.barrier()  # Gloo's one thread fails this after the call that it was given before.

    def post(
        self, sends: Sequence[Transfer[memoryview]], receives: Sequence[Transfer[memoryview]]
    ) -> list[Operation]:
        """Gloo sends nothing eagerly."""
        group = self.process_group
        operations: list[Operation] = []
        for each in receives:
            tensors = [self.tensor(each.data)]
            if each.peer is None:
                work = group.recv_anysource(tensors, each.tag)
            else:
                work = group.recv(tensors, each.peer, each.tag)
            operations.append(_Waiter(work, self.disconnect, receives=True))
        for each in sends:
            work = group.send([self.tensor(each.data)], each.peer, each.tag)
            operations.append(_Waiter(work, self.disconnect, receives=False))
        return operations

    def disconnect(self) -> None:
        """End all that is in flight. Gloo cannot abort, but a timeout closes its connections."""
        tags = range(MAX_TAG, MAX_TAG - self._device_count, -1)  # A tag picks its interface.
        for peer, tag in itertools.product(range(self.size), tags):
            if peer != self.rank and self.process_group is not None:
                with contextlib.suppress(RuntimeError):
                    unmatched = self.process_group.recv([torch.empty(1, device="cpu")], peer, tag)
                    unmatched.wait(timedelta(milliseconds=1))

    def flush(self) -> None:
        group = self.group
        poll(lambda: group.failed or all(map(group.is_closing, range(self.size))), _LINGER)

    def close(self) -> None:
        self.process_group = None


class _Waiter(Operation):
    """Gloo tells that a transfer has ended only to a thread that waits for it without a limit.

    It moves by itself, so a worker waits only if the program asks, or else for one send and one
    receive of the process at a time.
    """

    def __init__(self, work: Any, disconnect: Callable[[], None], receives: bool) -> None:
        self._work, self._disconnect, self._receives = work, disconnect, receives
        self._awaited = _awaited(os.getpid(), receives)
        self._error: RuntimeError | None = None
        self._started = self._ended = False
        # A plain lock, since Ctrl-C can leave those of `threading` in any state.
        self._running = _thread.allocate_lock()
        self._running.acquire()

    def test(self) -> bool:
        return (self._started or not self._awaited) and self.wait(0)

    def wait(self, timeout: float) -> bool:
        if not self._started:
            self._started = True
            self._awaited.add(self)
            _core.run_on_worker(self._wait_for_gloo)
        if not self._ended and not self._running.acquire(timeout=timeout):
            return False
        if self._error:
            raise self._error
        return True

    def cancel(self) -> None:
        self._disconnect()
        if self._started and not self._ended:
            self._running.acquire(timeout=_LINGER)
        self._awaited.discard(self)  # Half read, it would never end.

    def _wait_for_gloo(self) -> None:
        try:
            self._work.wait(NO_TIMEOUT)
            if self._receives:
                self.source = private.get(self._work, "source_rank")()
        except RuntimeError as error:
            self._error = error
        # torch's destructors must not run on this thread once the interpreter may be ending.
        self._work = None
        self._awaited.discard(self)
        self._ended = True
        self._running.release()


@cache
def _awaited(_pid: int, _receives: bool) -> set[_Waiter]:
    return set()


def _ends_soon(work: Any) -> bool:
    try:
        work.wait(_CHECK_INTERVAL)
    except RuntimeError:  # Either the call's own error, or that it has not ended.
        return bool(work.is_completed())
    return True


def _devices(control: ControlPlane) -> list[Any]:
    create: Any = c10d.ProcessGroupGloo.create_device
    if names := os.environ.get("GLOO_SOCKET_IFNAME"):
        return [create(interface=name) for name in names.split(",")]
    return [create(hostname=control.address or "127.0.0.1")]
