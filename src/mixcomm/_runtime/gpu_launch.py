"""Puts one communicator's calls on a stream-ordered backend, behind the caller's stream."""

from collections.abc import Callable, Sequence

from torch import Tensor

from mixcomm import _core
from mixcomm._buffers import Message
from mixcomm._gpu import streams
from mixcomm._gpu.launch import Launch
from mixcomm._gpu.packing import Packer
from mixcomm._runtime.library import Library
from mixcomm._runtime.steps import steps_for
from mixcomm.backends.base import Backend, Transfer


class StreamLauncher:
    """Each request is made before the library is called, which may hold up the host."""

    def __init__(self, library: Library, engine: _core.Engine, device: int) -> None:
        self.device = device
        self._name, self._core = library.name, library.core
        self._backend: Backend[Tensor] = library.backend
        self._engine = engine
        streams.share_context(device)

    def launch(self, call: _core.Call, ready: streams.Event) -> tuple[_core.Request, streams.Event]:
        """Queue a collective, within its turn, behind `ready`. The event marks its end."""
        packer, entry = Packer(self.device), self._engine.take_entry()
        launch = Launch(self._backend.group, self.device, self._backend, call)
        request = self._core.watch_collective(launch, _describe(call), call.op == "barrier")

        def queue() -> None:
            out = x = None
            if call.nbytes != 0 or call.op == "barrier":
                out, x = packer.collective(call)
                steps_for(call, self._backend)(out, x)
                packer.write_back()
            self._core.count(call.op, max(0 if data is None else len(data) for data in (out, x)))

        return request, self._queue(launch, queue, ready, [entry] if entry else [])

    def post(self, sends: Sequence[Message], receives: Sequence[Message]) -> _core.Request:
        self._check_own_messages(sends, receives)
        packer, ready = Packer(self.device), streams.mark(self.device)
        launch = Launch(self._backend.group, self.device, self._backend)
        text = _describe_transfers(sends, receives)
        request, entries = self._core.watch_transfers(launch, text, sends, receives)

        def queue() -> None:
            outgoing, incoming = packer.messages(sends, receives)
            self._backend.post(_transfers(sends, outgoing), _transfers(receives, incoming))
            packer.write_back()

        self._queue(launch, queue, ready, entries)
        return request

    def _queue(
        self,
        launch: Launch,
        work: Callable[[], None],
        ready: streams.Event,
        entries: Sequence[_core.Entry],
    ) -> streams.Event:
        def guarded() -> streams.Event:
            with streams.launching(self.device, ready):
                return launch.record(work, entries)

        return self._backend.group.call_library(self._name, self._backend.cancellable, guarded)

    def _check_own_messages(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        sent, received = (
            [(b.dtype, b.count) for b, peer, _ in messages if peer == self._backend.rank]
            for messages in (sends, receives)
        )
        if sent != received:
            raise ValueError(
                f"{self._name}: a rank can send to itself only in an exchange that also "
                "receives the same dtype and count"
            )


def _transfers(messages: Sequence[Message], contents: Sequence[Tensor]) -> list[Transfer[Tensor]]:
    return [Transfer(data, m[1], m[2]) for data, m in zip(contents, messages, strict=True)]


def _describe(call: _core.Call) -> str:
    if not call.nbytes:
        return call.op
    return f"{call.op}({call.dtype}[{call.nbytes // call.itemsize}])"


def _describe_transfers(sends: Sequence[Message], receives: Sequence[Message]) -> str:
    if len(sends) + len(receives) != 1:
        return "exchange"
    ((buffer, _, _),) = *sends, *receives
    return f"{'send' if sends else 'recv'}({buffer.dtype}[{buffer.count}])"
