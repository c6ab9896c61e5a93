"""Takes one communicator's calls on GPU tensors, or on a GPU library, to their backends."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from mixcomm import _core
from mixcomm._buffers import Message
from mixcomm._control import ControlPlane
from mixcomm._gpu import streams
from mixcomm._runtime.backend_set import Carrier, Running
from mixcomm._runtime.gpu_launch import Launcher, connect
from mixcomm._runtime.gpu_staging import StagedTransfers, perform_by_pointer, perform_staged
from mixcomm.backends.base import Library
from mixcomm.backends.registry import BACKENDS
from mixcomm.settings import Settings
from mixcomm.work import Handle

_PLATFORM = "rocm" if torch.version.hip else "cuda"
# So that a communicator from `split`, whose local ranks differ, follows its parent.
_devices_in_use: deque[int] = deque(maxlen=1)


class Backends(Protocol):
    def start(self, name: str, device: int = -1) -> Running: ...

    def aware_library(self, name: str, platform: str) -> Library | None:
        """The library of a host backend, if it takes this platform's pointers on every rank."""


class GpuFront:
    def __init__(
        self, control: ControlPlane, engine: _core.Engine, settings: Settings, backends: Backends
    ) -> None:
        self._control = control
        self._engine = engine
        self._settings = settings
        self._backends = backends
        self._launchers: dict[str, Launcher] = {}
        self._last_launch: streams.Event = None

    def check(self, device: int, name: str) -> None:
        """Raise `ValueError` if a tensor on `device` cannot go to the backend now."""
        launcher = self._launchers.get(name)
        expected = launcher.device if launcher else self._settings.device
        if expected not in (None, device):
            raise ValueError(
                f"a tensor is on cuda:{device}, but this communicator uses cuda:{expected} "
                f"for {name}: init(device=) chooses the GPU"
            )
        with streams.cuda.device(device):
            if streams.cuda.is_current_stream_capturing():
                raise ValueError("a call cannot be captured in a CUDA graph")

    def start(self, name: str, device: int) -> Running:
        """Start a GPU library on `device`, or on the default GPU if that is negative."""
        library = connect(name, self._control, self._settings, self._resolve(device))
        _devices_in_use.append(library.device)
        self._launchers[name] = launcher = Launcher(library, self._engine)
        return Running(launcher.backend, launcher)

    def run(self, call: _core.Call, name: str) -> None:
        if BACKENDS[name].gpu_only:
            self._launch(call, name).wait()
        else:
            self._engine.run_body(call, name, self._on_host(call, name))

    def submit(self, call: _core.Call, name: str) -> Handle:
        if BACKENDS[name].gpu_only:
            return self._launch(call, name)
        return self._engine.submit_body(call, name, self._on_host(call, name))

    def stage(
        self,
        name: str,
        carrier: Carrier,
        sends: Sequence[Message],
        receives: Sequence[Message],
        unattended: bool,
    ) -> Handle:
        """Post sends and receives of GPU tensors on a host backend."""
        group = self._control.group
        group.refuse_if_unusable()
        # Here and now, so that messages keep their order.
        streams.await_event(streams.mark((*sends, *receives)[0][0].device), group)
        library = self._backends.aware_library(name, _PLATFORM)
        by_pointer = library is not None and not library.checking  # Labels are put on by the host.
        return StagedTransfers(carrier, sends, receives, unattended, by_pointer)

    def _launch(self, call: _core.Call, name: str) -> Handle:
        """The caller waits for the call's turn: a worker could reorder it with other groups'."""
        self._control.group.refuse_if_unusable()
        if name in self._launchers:
            device = self._launchers[name].device
        else:
            device = self._resolve(call.device)
        # A barrier may be the call that finds out that there is no GPU.
        ready = streams.mark(device) if name in self._launchers or call.device >= 0 else None

        def launch() -> Handle:
            self._backends.start(name, device)
            launched = self._launchers[name].launch(call, ready or streams.mark(device))
            self._last_launch = launched.done
            return launched

        return self._engine.run_body(call, name, launch)

    def _on_host(self, call: _core.Call, name: str) -> Callable[[], None]:
        self._control.group.refuse_if_unusable()
        ready = streams.mark(call.device)

        def perform() -> None:
            backend = self._backends.start(name).backend
            # A worker thread would otherwise make itself a context on GPU 0.
            with streams.cuda.device(call.device):
                # An earlier collective on a GPU library may still be writing the same tensors.
                for event in filter(None, (ready, self._last_launch)):
                    streams.await_event(event, self._control.group)
                if library := self._backends.aware_library(name, _PLATFORM):
                    perform_by_pointer(call, library, backend)
                else:
                    perform_staged(call, lambda staged: self._engine.perform(staged, backend))

        return perform

    def _resolve(self, device: int) -> int:
        if device >= 0:
            return device
        if self._settings.device is not None:
            return self._settings.device
        if _devices_in_use:
            return _devices_in_use[-1]
        if streams.cuda.is_initialized():
            return int(streams.cuda.current_device())
        hosts, rank = self._control.hosts, self._control.group.rank
        # A launcher may show each rank only its own GPU.
        return hosts[:rank].count(hosts[rank]) % max(1, int(streams.cuda.device_count()))
