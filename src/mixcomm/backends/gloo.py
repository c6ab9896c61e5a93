"""The `gloo` backend."""

import _thread
import contextlib
import itertools
import os
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as c10d

from mixcomm._control import ControlPlane
from mixcomm.backends._common.memory import Bytes
from mixcomm.backends._common.process_group import NO_TIMEOUT, NoticeStore, ProcessGroupLibrary
from mixcomm.backends.base import CHECK_INTERVAL, MAX_TAG, Letter

# Seconds that a closing rank stays, since its sockets may not have delivered all they hold.
_LINGER = 1.0


class Gloo(ProcessGroupLibrary):
    name = "gloo"

    @classmethod
    def check(cls, control: ControlPlane) -> None:
        if not c10d.is_available() or not c10d.is_gloo_available():
            raise RuntimeError("this torch was built without Gloo: pip install torch")
        _devices(control)

    def __init__(self, control: ControlPlane) -> None:
        super().__init__(control)
        kind: Any = c10d.ProcessGroupGloo
        options = kind._Options()
        options._devices = devices = _devices(control)
        options._timeout = timedelta(seconds=min(control.timeout, NO_TIMEOUT.total_seconds()))
        options._threads = 1
        self._device_count = len(devices)
        self._in_flight: set[_Requests] = set()
        self._store = NoticeStore(self.group, self.name)
        self.process_group = kind(self._store, self.rank, self.size, options)
        self.process_group._set_default_timeout(NO_TIMEOUT)

    def tensor(self, x: Bytes, dtype: str = "uint8") -> torch.Tensor:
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
            with contextlib.suppress(RuntimeError):
                work.wait()  # So that it lets go of the caller's memory.
            raise
        work.wait()

    def break_off(self) -> None:
        self.disconnect()
        with contextlib.suppress(RuntimeError):
            self.barrier()  # Gloo's one thread fails this after the call that it was given before.

    def check_letter(self, peer: int | None, tag: int) -> None:
        if peer == self.rank or self.size == 1:
            raise ValueError("gloo: a rank cannot send to itself; use another backend for that")
        if tag == MAX_TAG:
            raise ValueError(f"gloo: tag={tag} is reserved")

    def post(self, sends: Sequence[Letter], receives: Sequence[Letter]) -> "_Requests":
        group = self.process_group
        incoming = [
            group.recv_anysource([self.tensor(x)], tag)
            if peer is None
            else group.recv([self.tensor(x)], peer, tag)
            for x, peer, tag in receives
        ]
        outgoing = [group.send([self.tensor(x)], peer, tag) for x, peer, tag in sends]
        requests = _Requests(incoming, outgoing, self.disconnect)
        requests.start(self._in_flight)
        return requests

    def disconnect(self) -> None:
        """End all that is in flight. Gloo cannot abort, but a timeout closes its connections."""
        tags = range(MAX_TAG, MAX_TAG - self._device_count, -1)  # A tag picks its interface.
        for peer, tag in itertools.product(range(self.size), tags):
            if peer != self.rank and self.process_group is not None:
                with contextlib.suppress(RuntimeError):
                    unmatched = self.process_group.recv([torch.empty(1, device="cpu")], peer, tag)
                    unmatched.wait(timedelta(milliseconds=1))

    def flush(self) -> None:
        deadline = time.monotonic() + _LINGER
        while not self.group.failed and time.monotonic() < deadline:
            if all(map(self.group.is_closing, range(self.size))):
                return
            time.sleep(0.001)

    def close(self) -> None:
        # Ctrl-C may have orphaned a thread, which would abort the process if it woke during exit.
        for requests in list(self._in_flight):
            requests.cancel()
        self.process_group = None


class _Requests:
    """Gloo tells that a transfer has ended only to a thread that waits for it without a limit."""

    def __init__(
        self, incoming: list[Any], outgoing: list[Any], disconnect: Callable[[], None]
    ) -> None:
        self.sender: int | None = None
        self._disconnect = disconnect
        self._error: RuntimeError | None = None
        self._incoming, self._outgoing = incoming, outgoing
        self._ended = False
        self._running = _thread.allocate_lock()
        self._running.acquire()

    def start(self, in_flight: "set[_Requests]") -> None:
        in_flight.add(self)
        # Freeing a `threading.Thread` runs a weakref callback, in which Python drops a Ctrl-C.
        _thread.start_new_thread(self._serve, (in_flight,))

    def wait(self, seconds: float) -> bool:
        if not self._ended and not self._running.acquire(timeout=seconds):
            return False
        if self._error:
            raise self._error
        return True

    def cancel(self) -> None:
        self._disconnect()
        if not self._ended:
            self._running.acquire(timeout=_LINGER)

    def _serve(self, in_flight: "set[_Requests]") -> None:
        try:
            self._wait_all()
        except RuntimeError as error:
            self._error = error
        # torch's destructors must not run on this thread once the interpreter may be ending.
        self._incoming = self._outgoing = []
        in_flight.discard(self)
        self._ended = True
        self._running.release()

    def _wait_all(self) -> None:
        for work in self._incoming + self._outgoing:
            work.wait(NO_TIMEOUT)
        if self._incoming:
            self.sender = self._incoming[0]._source_rank()


def _ends_soon(work: Any) -> bool:
    try:
        work.wait(timedelta(seconds=CHECK_INTERVAL))
    except RuntimeError:  # Either the call's own error, or that it has not ended.
        return bool(work.is_completed())
    return True


def _devices(control: ControlPlane) -> list[Any]:
    create: Any = c10d.ProcessGroupGloo.create_device
    if names := os.environ.get("GLOO_SOCKET_IFNAME"):
        return [create(interface=name) for name in names.split(",")]
    return [create(hostname=control.address or "127.0.0.1")]
