"""Takes a checked call to its backend, which it starts if this is the first."""

from collections.abc import Sequence
from typing import Any

from mixcomm import _core
from mixcomm.backends import NAMES, check_name
from mixcomm.backends.roster import Carrier, Roster
from mixcomm.calls import Message
from mixcomm.control import Control
from mixcomm.routing import Router, Table
from mixcomm.routing.table import layout_of, routes_to_json
from mixcomm.settings import Settings
from mixcomm.work import Handle

# In shared memory a call costs about as much as packing 16 KiB; elsewhere far more.
_LOCAL_BUCKET_BYTES, _BUCKET_BYTES = 128 << 10, 8 << 20


class Dispatcher:
    """It is made within its group's first collective."""

    def __init__(
        self, control: Control, engine: _core.Engine, settings: Settings, table: Table | None
    ) -> None:
        self._engine = engine
        self._default = settings.backend
        self.shortcuts = _core.Shortcuts(engine)
        self.roster = Roster(control, engine, {settings.backend, *settings.backends})
        self.router = Router(table, layout_of(control.hosts), self.roster.usable)
        self._first_calls: dict[str, Handle] = {}
        needed = set(self.roster.named)
        if "auto" in needed:
            needed |= self.router.backends("cpu")
        for name in NAMES:
            if name in needed:
                self.roster.start(name)

    def choose(self, name: str | None, op: str, device: int, nbytes: int | None) -> str:
        """The backend of a call whose `backend=` is `name`."""
        name = self._default if name is None else name
        check_name(name)
        if name == "auto":
            name = self.router.choose(op, "cpu" if device < 0 else "cuda", nbytes)
        self.roster.require(name)
        return name

    def bucket_bytes(self, name: str | None) -> int:
        small_calls_take = self.choose(name, "all_reduce", -1, _LOCAL_BUCKET_BYTES)
        return _LOCAL_BUCKET_BYTES if small_calls_take == "native" else _BUCKET_BYTES

    def run(self, call: _core.Call, name: str) -> None:
        if running := self.roster.running.get(name):
            self.shortcuts.learn(call, running.backend)
            self._engine.run(call, running.backend)
        else:
            self._engine.run_body(call, name, lambda: self._start_and_perform(call, name))

    def submit(self, call: _core.Call, name: str) -> Handle:
        if running := self.roster.running.get(name):
            return self._engine.submit(call, running.backend)
        work = self._engine.submit_body(call, name, lambda: self._start_and_perform(call, name))
        self._first_calls[name] = work
        return work

    def post(
        self,
        sends: Sequence[Message],
        receives: Sequence[Message],
        name: str | None,
        unattended: bool,
    ) -> Handle:
        devices = {buffer.device for buffer, _, _ in (*sends, *receives)} or {-1}
        if len(devices) > 1:
            raise ValueError("the tensors of an exchange must all be on one device")
        carrier = self._carrier(self.choose(name, "pt2pt", devices.pop(), None))
        if not unattended and len(sends) + len(receives) == 1 and isinstance(carrier, _core.Native):
            ((_, peer, tag),) = *sends, *receives
            self.shortcuts.learn_transfer(bool(sends), peer, tag, carrier)
        return carrier.post(sends, receives, unattended)

    def stats(self) -> dict[str, Any]:
        stats: dict[str, Any] = {}
        for name, running in list(self.roster.running.items()):
            tallies = running.backend.tallies()
            ops = {op: {"calls": calls, "bytes": size} for op, (calls, size) in tallies.items()}
            totals = {key: sum(op[key] for op in ops.values()) for key in ("calls", "bytes")}
            stats[name] = {**totals, "ops": ops}
        return {**stats, "routes": routes_to_json(self.router.routes)}

    def _start_and_perform(self, call: _core.Call, name: str) -> None:
        self._engine.perform(call, self.roster.start(name).backend)

    def _carrier(self, name: str) -> Carrier:
        if name not in self.roster.running and name in self._first_calls:
            self._first_calls[name].wait()
        if name not in self.roster.running:
            raise ValueError(
                f"a send or receive cannot start backend {name!r}, which takes all ranks: "
                f"name it in init(backends=[{name!r}])"
            )
        return self.roster.running[name].carrier
