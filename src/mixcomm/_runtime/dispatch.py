"""Takes a checked call to its backend, which it starts if this is the first."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from mixcomm import _core
from mixcomm._buffers import Message
from mixcomm._control import ControlPlane
from mixcomm._runtime.backend_set import BackendSet, Carrier, Running
from mixcomm._runtime.routing import Router, Table
from mixcomm._runtime.routing.table import layout_of, routes_to_json
from mixcomm._runtime.transfers import Postman
from mixcomm.backends import native
from mixcomm.backends._common import cuda_mpi
from mixcomm.backends.base import Library
from mixcomm.backends.registry import BACKENDS, NAMES, check_name
from mixcomm.settings import Settings
from mixcomm.work import Handle

if TYPE_CHECKING:
    from mixcomm._runtime.gpu_dispatch import GpuFront

# In shared memory a call costs about as much as packing 16 KiB; elsewhere far more.
_LOCAL_BUCKET_BYTES, _BUCKET_BYTES = 128 << 10, 8 << 20
_GPU_ONLY = frozenset(name for name, kind in BACKENDS.items() if kind.gpu_only)


class Dispatcher:
    """It is made within its group's first collective."""

    def __init__(
        self, control: ControlPlane, engine: _core.Engine, settings: Settings, table: Table | None
    ) -> None:
        self._control = control
        self._engine = engine
        self._settings = settings
        self._default = settings.backend
        self.plan_cache = _core.PlanCache(engine)
        named = {settings.backend, *settings.backends}
        if settings.device is not None and "auto" in named:
            named.add("auto on a GPU")
        self.backends = BackendSet(control, engine, named)
        self._mpi_platforms: set[str] = set()
        self.router = Router(table, layout_of(control.hosts), self.backends.usable)
        self._first_calls: dict[str, Handle] = {}
        needed = set(self.backends.named)
        if "auto" in needed:
            needed |= self.router.backends("cpu")
        if "auto on a GPU" in needed:
            needed |= self.router.backends("cuda")
        for name in NAMES:
            if name in needed:
                self.start(name)

    def start(self, name: str, device: int = -1) -> Running:
        """Within a collective's turn. A GPU library starts on `device`, if that is known."""
        if name not in self.backends.running:
            if name in _GPU_ONLY:
                self.backends.require(name)
                self.backends.running[name] = self._gpu.start(name, device)
            else:
                self.backends.start(name)
            if name == "mpi":
                self._mpi_platforms = cuda_mpi.agree_on_platforms(self._control)
        return self.backends.running[name]

    def aware_library(self, name: str, platform: str) -> Library | None:
        carrier = self.backends.running[name].carrier
        if name == "mpi" and platform in self._mpi_platforms and isinstance(carrier, Postman):
            return carrier.library
        return None

    def choose(self, name: str | None, op: str, device: int, nbytes: int | None) -> str:
        """The backend of a call whose `backend=` is `name`."""
        name = self._default if name is None else name
        check_name(name)
        if name == "auto":
            name = self.router.choose(op, "cpu" if device < 0 else "cuda", nbytes)
        self.backends.require(name)
        if device >= 0:
            self._gpu.check(device, name)
        elif name in _GPU_ONLY and nbytes != 0:
            raise ValueError(
                f"backend {name!r} takes only GPU tensors: move these to the GPU, "
                'or pass backend="auto"'
            )
        return name

    def bucket_bytes(self, name: str | None, device: int) -> int:
        if device >= 0 or (name or self._default) in _GPU_ONLY:
            return _BUCKET_BYTES
        small_calls_take = self.choose(name, "all_reduce", -1, _LOCAL_BUCKET_BYTES)
        in_shared_memory = small_calls_take == "native" and len(set(self._control.hosts)) == 1
        return _LOCAL_BUCKET_BYTES if in_shared_memory else _BUCKET_BYTES

    def run(self, call: _core.Call, name: str) -> None:
        if call.device >= 0 or name in _GPU_ONLY:
            self._gpu.run(call, name)
        elif running := self.backends.running.get(name):
            self.plan_cache.learn(call, running.backend)
            self._engine.run(call, running.backend)
        else:
            self._engine.run_body(call, name, lambda: self._start_and_perform(call, name))

    def submit(self, call: _core.Call, name: str) -> Handle:
        running = self.backends.running.get(name)
        if call.device >= 0 or name in _GPU_ONLY:
            work = self._gpu.submit(call, name)
        elif running:
            return self._engine.submit(call, running.backend)
        else:
            work = self._engine.submit_body(call, name, lambda: self._start_and_perform(call, name))
        if not running:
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
        device = devices.pop()
        name = self.choose(name, "pt2pt", device, None if sends or receives else 0)
        carrier = self._carrier(name)
        if device >= 0 and name not in _GPU_ONLY:
            return self._gpu.stage(name, carrier, sends, receives, unattended)
        if not unattended and len(sends) + len(receives) == 1 and isinstance(carrier, _core.Native):
            ((_, peer, tag),) = *sends, *receives
            self.plan_cache.learn_transfer(bool(sends), peer, tag, carrier)
        return carrier.post(sends, receives, unattended)

    def stats(self) -> dict[str, Any]:
        stats: dict[str, Any] = {}
        for name, running in list(self.backends.running.items()):
            counters_by_op = running.backend.counters_by_op()
            ops = {
                op: {"calls": calls, "bytes": size} for op, (calls, size) in counters_by_op.items()
            }
            totals = {key: sum(op[key] for op in ops.values()) for key in ("calls", "bytes")}
            stats[name] = {**totals, "ops": ops}
            if isinstance(running.backend, _core.Native):
                stats[name] |= native.describe(running.backend, name, self._control)
        return {**stats, "routes": routes_to_json(self.router.routes)}

    @cached_property
    def _gpu(self) -> "GpuFront":
        from mixcomm._runtime.gpu_dispatch import GpuFront

        return GpuFront(self._control, self._engine, self._settings, self)

    def _start_and_perform(self, call: _core.Call, name: str) -> None:
        self._engine.perform(call, self.start(name).backend)

    def _carrier(self, name: str) -> Carrier:
        if name not in self.backends.running and name in self._first_calls:
            self._first_calls[name].wait()
        if name not in self.backends.running:
            raise ValueError(
                f"a send or receive cannot start backend {name!r}, which takes all ranks: "
                f"name it in init(backends=[{name!r}])"
            )
        return self.backends.running[name].carrier
