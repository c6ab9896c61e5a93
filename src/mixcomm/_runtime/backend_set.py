"""The backends of one communicator: which all ranks have, and which have been started."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from mixcomm import _core
from mixcomm._buffers import Message
from mixcomm._control import ControlPlane, blame
from mixcomm._runtime import library as adapter
from mixcomm.backends import native
from mixcomm.backends.registry import BACKENDS, NAMES, probe
from mixcomm.errors import CommError
from mixcomm.work import Handle


class Carrier(Protocol):
    def post(
        self, sends: Sequence[Message], receives: Sequence[Message], unattended: bool, /
    ) -> Handle: ...


class Running(NamedTuple):
    backend: _core.Backend
    """For collectives, which go through the engine."""
    carrier: Carrier
    """For sends and receives, which do not."""


class BackendSet:
    """It is made, and starts backends, within a collective's turn."""

    def __init__(self, control: ControlPlane, engine: _core.Engine, named: Iterable[str]) -> None:
        self._control = control
        self._engine = engine
        self.running: dict[str, Running] = {}
        missing = {item.name: item.detail for item in probe() if not item.available}
        cards = control.all_gather([missing, list(named)])
        self._missing: list[dict[str, str]] = [card[0] for card in cards]
        self.named = {name for card in cards for name in card[1]}
        """The backends that any rank named in `init`."""
        self.usable = tuple(name for name in NAMES if not any(name in m for m in self._missing))

    def require(self, name: str) -> None:
        """Raise, alike on all ranks, if any of them lacks the backend."""
        if name not in self.usable:
            reasons = [missing.get(name) for missing in self._missing]
            details, ranks = blame(self._control.group.world_ranks, reasons)
            raise CommError(f"backend {name!r} is not available on {details}", ranks)

    def start(self, name: str) -> Running:
        if name not in self.running:
            self.require(name)
            self.running[name] = self._connect(name)
        return self.running[name]

    def _connect(self, name: str) -> Running:
        kind = BACKENDS[name]
        if kind.library is None:
            backend = native.start(name, self._control, self._engine)
            return Running(backend, backend)
        started = adapter.start(name, kind.library_class, self._control, self._engine)
        return Running(started.backend, started.postman)
