"""Takes a checked call to its backend, which it starts if this is the first."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from mixcomm import _core
from mixcomm._buffers import Message
from mixcomm._control import ControlPlane
from mixcomm._runtime.backend_set import BackendSet
from mixcomm._runtime.routing import Router, Table
from mixcomm._runtime.routing.table import layout_of, routes_to_json
from mixcomm.backends import native
from mixcomm.backends.registry import BACKENDS, check_name

if TYPE_CHECKING:
    from mixcomm._runtime.gpu_dispatch import GpuDispatcher

# In shared memory a call costs about as much as packing 16 KiB; elsewhere far more.
_LOCAL_BUCKET_BYTES, _BUCKET_BYTES = 128 << 10, 8 << 20


class Dispatcher:
    """It is made within its group's first collective."""

    def __init__(self, control: ControlPlane, engine: _core.Engine, table: Table | None) -> None:
        self._control = control
        self._engine = engine
        self._default = control.settings.backend
        self._on_stream = {name for name, spec in BACKENDS.items() if spec.stream_ordered}
        self._first_calls: dict[str, _core.Request] = {}
        self.backends = BackendSet(control, engine)
        layout = layout_of(control.hosts)
        self.router = Router(table, layout, self.backends.usable, not control.why_not_mpi)
        for name in self._needed_at_once():
            if name in self._on_stream:
                self.gpu.start(name)
            else:
                self.backends.start(name)

    def choose(self, name: str | None, op: str, device: int, nbytes: int | None) -> str:
        """The backend of a call whose `backend=` is `name`."""
        name = self._default if name is None else name
        check_name(name)
        if name == "auto":
            name = self.router.choose(op, "cpu" if device < 0 else "cuda", nbytes)
        self.backends.require(name)
        if device >= 0:
            self.gpu.check(device, name)
        elif name in self._on_stream and nbytes != 0:
            raise ValueError(
                f"backend {name!r} takes only GPU tensors: move these to the GPU, "
                'or pass backend="auto"'
            )
        return name

    def bucket_bytes(self, name: str | None, device: int) -> int:
        if device >= 0 or (name or self._default) in self._on_stream:
            return _BUCKET_BYTES
        small_calls_take = self.choose(name, "all_reduce", -1, _LOCAL_BUCKET_BYTES)
        in_shared_memory = small_calls_take == "native" and len(set(self._control.hosts)) == 1
        return _LOCAL_BUCKET_BYTES if in_shared_memory else _BUCKET_BYTES

    def route(
        self, name: str | None, op: str, nbytes: int | None, device: str = "cpu"
    ) -> "_core.Route":
        """What `choose` gives for tensors of each size, as far as a plan can use it."""
        name = self._default if name is None else name
        ranges = self.router.ranges(op, device, nbytes) if name == "auto" else [(None, name)]
        running, on_gpu = self.backends.running, device != "cpu"
        return [
            (end, running.get(to) if (to in self._on_stream) == on_gpu else None)
            for end, to in ranges
        ]

    def plan(
        self, result: object, call: _core.Call, name: str | None, chosen: str, async_op: bool
    ) -> object:
        """The `result` of a collective, within the plan that repeats it if there is one."""
        if call.device < 0:
            route = self.route(name, call.op, call.nbytes)
            return _core.Plan.collective(result, call, route, async_op)
        route = self.route(name, call.op, call.nbytes, "cuda")
        return self.gpu.plan(result, call, chosen, route, async_op) or result

    def gpu_backends(self) -> list[str]:
        """The stream-ordered backends that calls which name none can lead to."""
        names = self.router.backends("cuda") if self._default == "auto" else {self._default}
        return sorted(names & self._on_stream)

    def nccl_for_transfers(self) -> str | None:
        """The backend of a GPU tensor's send that names none, if it is stream-ordered."""
        name = self._default
        name = self.router.choose("pt2pt", "cuda", None) if name == "auto" else name
        return name if name in self._on_stream else None

    def nccl_device(self) -> int | None:
        """The GPU on which a stream-ordered backend has been started, if any has."""
        for name, library in list(self.backends.libraries.items()):
            if name in self._on_stream:
                backend: Any = library.backend
                return int(backend.device)
        return None

    def run(self, call: _core.Call, name: str) -> None:
        if call.device >= 0 or name in self._on_stream:
            self.gpu.run(call, name)
        elif backend := self.backends.running.get(name):
            self._engine.run(call, backend)
        else:
            self._engine.run_body(call, name, partial(self._start_and_perform, call, name))

    def submit(self, call: _core.Call, name: str) -> _core.Request:
        backend = self.backends.running.get(name)
        if call.device >= 0 or name in self._on_stream:
            request = self.gpu.submit(call, name)
        elif backend:
            return self._engine.submit(call, backend)
        else:
            start = partial(self._start_and_perform, call, name)
            request = self._engine.submit_body(call, name, start)
        if not backend:
            self._first_calls[name] = request
        return request

    def choose_for_transfers(
        self, name: str | None, sends: Sequence[Message], receives: Sequence[Message]
    ) -> tuple[str, int]:
        """Their backend, which is running and can take them, and their device."""
        devices = {buffer.device for buffer, _, _ in (*sends, *receives)} or {-1}
        if len(devices) > 1:
            raise ValueError("the tensors of an exchange must all be on one device")
        device = devices.pop()
        name = self.choose(name, "pt2pt", device, None if sends or receives else 0)
        if name not in self.backends.running and name in self._first_calls:
            self._first_calls[name].wait()
        if name not in self.backends.running:
            raise ValueError(
                f"a send or receive cannot start backend {name!r}, which takes all ranks: "
                f"name it in init(backends=[{name!r}]), or make a collective on it first"
            )
        if library := self.backends.libraries.get(name):
            library.check_messages(sends, receives)
        return name, device

    def post(
        self,
        sends: Sequence[Message],
        receives: Sequence[Message],
        name: str,
        device: int,
        async_op: bool,
    ) -> _core.Request:
        if device >= 0 or name in self._on_stream:
            return self.gpu.post(sends, receives, name, async_op)
        return self.backends.running[name].post(sends, receives, async_op)

    def stats(self) -> dict[str, Any]:
        stats: dict[str, Any] = {}
        for name, backend in list(self.backends.running.items()):
            counters = backend.counters_by_op()
            ops = {op: {"calls": calls, "bytes": size} for op, (calls, size) in counters.items()}
            totals = {key: sum(op[key] for op in ops.values()) for key in ("calls", "bytes")}
            stats[name] = {**totals, "ops": ops}
            if isinstance(backend, _core.Native):
                stats[name] |= native.describe(backend, name, self._control)
        return {**stats, "routes": routes_to_json(self.router.routes)}

    @cached_property
    def gpu(self) -> "GpuDispatcher":
        from mixcomm._runtime.gpu_dispatch import GpuDispatcher

        return GpuDispatcher(self._control, self._engine, self.backends)

    def _needed_at_once(self) -> list[str]:
        """The backends that any rank has named in `init`, or that its `auto` leads to."""
        settings = self._control.settings
        mine = {settings.backend, *settings.backends}
        if "auto" in mine:
            mine.remove("auto")
            mine |= self.router.backends("cpu")
            mine |= set() if settings.device is None else self.router.backends("cuda")
        needed = set().union(*self._control.all_gather(sorted(mine)))
        for name in sorted(needed):
            self.backends.require(name)
        return [name for name in self.backends.usable if name in needed]

    def _start_and_perform(self, call: _core.Call, name: str) -> None:
        self._engine.perform(call, self.backends.start(name))
