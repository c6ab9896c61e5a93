"""Puts a backend that is written in Python under a communicator's engine."""

import signal
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from mixcomm import _core
from mixcomm._buffers import Message
from mixcomm._control import ControlPlane
from mixcomm._runtime import labels
from mixcomm._runtime.steps import steps_for
from mixcomm.backends.base import Backend, Operation, Transfer
from mixcomm.backends.registry import BACKENDS

Scope = Callable[[], AbstractContextManager[object]]


class Library:
    """Making it connects all ranks, within a collective's turn.

    A refusal to load leaves the group usable.
    """

    def __init__(self, name: str, control: ControlPlane, engine: _core.Engine) -> None:
        self.name = name
        self._control = control
        spec = BACKENDS[name]
        control.run_on_all(f"starting {name}", lambda: spec.load().check(control))
        control.run_on_all(f"starting {name}", lambda: spec.load().load(control))
        connect: Any = spec.load()
        if (
            not connect.cancellable
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        ):
            _core.count_interrupts()
        self.backend: Backend[Any] = control.group.call_library(
            name, connect.cancellable_start, partial(connect, control)
        )
        self.scope: Scope | None = None
        """What a thread must enter before it polls a transfer."""
        make_steps = partial(steps_for, backend=self.backend)
        # Labels, and the scope of pointers into a GPU, are added in `_post`.
        direct = not (control.checking or self.backend.gpu_platforms)
        self.core = _core.LibraryBackend.start(
            engine, name, self.backend, make_steps, self._post, direct
        )

    def check_messages(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        """Raise `ValueError` for a send or receive of a kind that the backend lacks."""
        backend = self.backend
        for _, peer, tag in (*sends, *receives):
            if tag > backend.max_tag:
                limit = f"tags up to {backend.max_tag}" if backend.max_tag else "no tags"
                raise ValueError(f"{self.name} has {limit}, but tag={tag}")
            if peer is None and not backend.any_source:
                raise ValueError(f"{self.name} cannot receive from any source (src=None)")
            if not backend.self_send and (peer == backend.rank or backend.size == 1):
                raise ValueError(
                    f"{self.name}: a rank cannot send to itself; use another backend for that"
                )

    def _post(self, transfers: "Sequence[_core.TransferInfo]") -> Sequence[Operation]:
        sends: list[Transfer[memoryview]] = []
        receives: list[Transfer[memoryview]] = []
        for sending, data, peer, tag, eager, _, _ in transfers:
            (sends if sending else receives).append(Transfer(data, peer, tag, eager))
        if self._control.checking:
            contents = [f"{dtype}[{count}]" for *_, dtype, count in transfers]
            operations = labels.post(self.name, self.backend, sends, receives, contents)
        else:
            operations = self.backend.post(sends, receives)
        scope = self.scope
        return operations if scope is None else [_Scoped(each, scope) for each in operations]


class _Scoped(Operation):
    def __init__(self, operation: Operation, scope: Scope) -> None:
        self._operation, self._scope = operation, scope

    def wait(self, timeout: float) -> bool:
        with self._scope():
            done = self._operation.wait(timeout)
        self.source = self._operation.source
        return done

    def cancel(self) -> None:
        with self._scope():
            self._operation.cancel()
