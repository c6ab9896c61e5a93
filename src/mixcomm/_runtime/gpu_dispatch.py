"""Takes one communicator's calls on GPU tensors, or on a GPU library, to their backends."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

import torch

from mixcomm import _core
from mixcomm._buffers import Message
from mixcomm._control import ControlPlane
from mixcomm._gpu import streams
from mixcomm._gpu.launch import Launch, LaunchOrder
from mixcomm._runtime import gpu_staging
from mixcomm._runtime.backend_set import BackendSet
from mixcomm._runtime.gpu_launch import StreamLauncher
from mixcomm._runtime.library import Library
from mixcomm.backends.registry import BACKENDS

_PLATFORM = "rocm" if torch.version.hip else "cuda"
# So that a communicator from `split`, whose local ranks differ, follows its parent.
_devices_in_use: deque[int] = deque(maxlen=1)


class GpuDispatcher:
    def __init__(self, control: ControlPlane, engine: _core.Engine, backends: BackendSet) -> None:
        self._control = control
        self._engine = engine
        self._backends = backends
        self._launchers: dict[str, StreamLauncher] = {}
        self._orders: dict[int, LaunchOrder] = {}

    def check(self, device: int, name: str) -> None:
        """Raise `ValueError` if a tensor on `device` cannot go to the backend now."""
        launcher = self._launchers.get(name)
        expected = launcher.device if launcher else self._control.settings.device
        if expected not in (None, device):
            raise ValueError(
                f"a tensor is on cuda:{device}, but this communicator uses cuda:{expected} "
                f"for {name}: init(device=) chooses the GPU"
            )
        if not (launcher and launcher.capturable):
            streams.refuse_capture(
                device, "only torch-nccl's calls can be, and not a group's first"
            )

    def check_barrier(self, device: int) -> None:
        streams.refuse_capture(device, "it is a barrier, which the host waits for")

    def start(self, name: str, device: int = -1) -> StreamLauncher:
        """Start a stream-ordered backend on `device`, or on the default GPU if that is negative."""
        if name not in self._launchers:
            device = self._resolve(device)
            self._backends.start(name, device)
            _devices_in_use.append(device)
            library = self._backends.libraries[name]
            self._launchers[name] = StreamLauncher(library, self._engine, self._order(device))
        return self._launchers[name]

    def run(self, call: _core.Call, name: str) -> None:
        if BACKENDS[name].stream_ordered:
            self._launch(call, name, async_op=False).wait()
        else:
            self._engine.run_body(call, name, self._on_host(call, name))

    def submit(self, call: _core.Call, name: str) -> _core.Request:
        if BACKENDS[name].stream_ordered:
            return self._launch(call, name, async_op=True)
        return self._engine.submit_body(call, name, self._on_host(call, name))

    def submit_steps(self, steps: Callable[[], None], device: int) -> _core.Request:
        """Make the blocking calls of `steps` beside the caller's stream, as one call would be."""
        launch = Launch(self._control.group, device, tensors=steps)
        work = partial(self._control.group.recorder.run_as_async, steps)
        launch.record(work, beside=self._order(device).stream)
        return _core.Request.on_stream(self._control.group, launch)

    def plan(
        self, result: object, call: _core.Call, name: str, route: "_core.Route", async_op: bool
    ) -> _core.Plan | None:
        launcher = self._launchers.get(name)
        return launcher.plan(result, call, route, async_op) if launcher else None

    def catching_up(self, device: int) -> Callable[[], None]:
        """A wait of the host's, for the stream as it is now and for the collectives before it."""
        streams.share_context(device)
        ready = streams.mark(device)

        def wait() -> None:
            launched = [each.last_collective for each in list(self._launchers.values())]
            for event in filter(None, (ready, *launched)):
                streams.await_event(event, self._control.group)

        return wait

    def post(
        self, sends: Sequence[Message], receives: Sequence[Message], name: str, async_op: bool
    ) -> _core.Request:
        group = self._control.group
        group.refuse_if_unusable()
        if BACKENDS[name].stream_ordered:
            return self._launchers[name].post(sends, receives, async_op)
        # Here and now, so that messages keep their order.
        streams.await_event(streams.mark((*sends, *receives)[0][0].device), group)
        # Labels are put on by the host.
        library = None if self._control.checking else self._takes_pointers(name)
        backend = self._backends.running[name]
        return gpu_staging.post(group, backend, library, sends, receives, async_op)

    def _launch(self, call: _core.Call, name: str, async_op: bool) -> _core.Request:
        """The caller waits for the call's turn: a worker could reorder it with other groups'."""
        if call.op == "barrier" and (launcher := self._launchers.get(name)):
            self.check_barrier(launcher.device)

        def launch() -> _core.Request:
            return self.start(name, call.device).launch(call, async_op)

        return self._engine.run_body(call, name, launch, inline=True)

    def _on_host(self, call: _core.Call, name: str) -> Callable[[], None]:
        self._engine.refuse_if_unusable()
        await_tensors = self.catching_up(call.device)
        staged = None if self._takes_pointers(name) else gpu_staging.staged(call)

        def perform() -> None:
            backend = self._backends.start(name)
            with torch.cuda.device(call.device):
                await_tensors()
                if library := self._takes_pointers(name):
                    gpu_staging.perform_by_pointer(call, library)
                elif staged:
                    staged(self._engine, backend)

        return perform

    def _order(self, device: int) -> LaunchOrder:
        return self._orders.get(device) or self._orders.setdefault(device, LaunchOrder(device))

    def _takes_pointers(self, name: str) -> Library | None:
        library = self._backends.libraries.get(name)
        return library if library and _PLATFORM in library.backend.gpu_platforms else None

    def _resolve(self, device: int) -> int:
        if device >= 0:
            return device
        if self._control.settings.device is not None:
            return self._control.settings.device
        if _devices_in_use:
            return _devices_in_use[-1]
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            return torch.cuda.current_device()
        hosts, rank = self._control.hosts, self._control.group.rank
        # A launcher may show each rank only its own GPU.
        return hosts[:rank].count(hosts[rank]) % max(1, torch.cuda.device_count())
