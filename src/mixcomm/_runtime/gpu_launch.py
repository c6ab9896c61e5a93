"""Puts one communicator's calls on a GPU library, in the order of the caller's stream."""

import contextlib
from collections.abc import Iterator, Sequence

from mixcomm import _core
from mixcomm._buffers import Message
from mixcomm._control import ControlPlane
from mixcomm._gpu import streams, timing
from mixcomm._gpu.packing import Packer
from mixcomm._runtime.gpu_watchdog import Launch, Link, Overseer
from mixcomm._runtime.plans import make_plan
from mixcomm._runtime.transfers import begin_entries, report_failure
from mixcomm.backends._common import nccl_sockets
from mixcomm.backends._common.nccl_base import GpuLibrary
from mixcomm.backends.registry import BACKENDS
from mixcomm.settings import Settings


def connect(name: str, control: ControlPlane, settings: Settings, device: int) -> GpuLibrary:
    """Connect all ranks, within a collective's turn. A refusal to load leaves the group usable."""

    def check() -> type[GpuLibrary]:
        kind: type[GpuLibrary] = BACKENDS[name].library_class()
        nccl_sockets.configure(settings, control.interface)
        kind.check(control)
        if device >= (count := streams.cuda.device_count()):
            raise ValueError(f"device={device} was asked for, but torch sees {count} GPUs")
        return kind

    kind = control.run_on_all(f"starting {name}", check)
    with _guarded(control.group, kind), streams.cuda.device(device):
        return kind(control, device)


class Launcher:
    def __init__(self, library: GpuLibrary, engine: _core.Engine) -> None:
        self.device = library.device
        self._library = library
        self._engine = engine
        self._overseer = Overseer(library)
        self.backend = _core.adopt_library(engine, library.name, self._overseer)
        self._everyone = [("all", [rank for rank in range(library.size) if rank != library.rank])]

    def launch(self, call: _core.Call, ready: streams.Event) -> Launch:
        """Queue a collective, within its turn, behind `ready`."""
        library, packer = self._library, Packer(self.device)
        launch = Launch(library, f"{_describe(call)} on {library.name}", call)
        launch.holds_host = call.op == "barrier"
        out = x = None
        entry = self._engine.take_entry()
        with self._queued(launch, self._everyone, ready, [entry] if entry else []):
            if call.nbytes != 0 or call.op == "barrier":
                out, x = packer.collective(call)
                make_plan(call, library)(out, x)
                packer.write_back()
        self.backend.count(call.op, max(0 if data is None else len(data) for data in (out, x)))
        return launch

    def post(
        self, sends: Sequence[Message], receives: Sequence[Message], _unattended: bool, /
    ) -> Launch:
        library, packer = self._library, Packer(self.device)
        library.group.refuse_if_unusable()
        targets, sources = self._peers(sends), self._peers(receives)
        self._check_own_messages(sends, receives)
        links = [(f"{library.rank} to {peer}", [peer]) for peer in targets]
        links += [(f"{peer} to {library.rank}", [peer]) for peer in sources]
        description = f"{_describe_transfer(sends, receives)} on {library.name}"
        launch = Launch(library, description, (sends, receives), sources[0] if sources else None)
        entries = begin_entries(library, sends, receives)
        with self._queued(launch, links, streams.mark(self.device), entries):
            outgoing, incoming = packer.messages(sends, receives)
            library.transfer(
                list(zip(outgoing, targets, strict=True)), list(zip(incoming, sources, strict=True))
            )
            packer.write_back()
        for op, messages in (("send", sends), ("recv", receives)):
            for buffer, _, _ in messages:
                self.backend.count(op, buffer.nbytes)
        return launch

    @contextlib.contextmanager
    def _queued(
        self, launch: Launch, links: list[Link], ready: streams.Event, entries: list[_core.Entry]
    ) -> Iterator[None]:
        library = self._library
        with _guarded(library.group, type(library)), streams.launching(self.device, ready):
            self._overseer.add(launch, links)
            with timing.timed(entries, library.group, self.device):
                yield
            launch.done = streams.mark(self.device)

    def _peers(self, messages: Sequence[Message]) -> list[int]:
        name, peers = self._library.name, []
        for _, peer, tag in messages:
            if peer is None:
                raise ValueError(f"{name}: NCCL cannot receive from any source (src=None)")
            if tag != 0:
                raise ValueError(f"{name}: NCCL has no tags (tag={tag}); it matches in order")
            peers.append(peer)
        return peers

    def _check_own_messages(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        sent, received = (
            [(b.dtype, b.count) for b, peer, _ in messages if peer == self._library.rank]
            for messages in (sends, receives)
        )
        if sent != received:
            raise ValueError(
                f"{self._library.name}: a rank can send to itself only in an exchange that also "
                "receives the same dtype and count"
            )


@contextlib.contextmanager
def _guarded(group: _core.Group, kind: type[GpuLibrary]) -> Iterator[None]:
    """Whatever breaks off a call into the library leaves the ranks out of step."""
    try:
        with contextlib.ExitStack() as stack:
            if not kind.cancellable:
                group.set_uncancellable(True)
                stack.callback(group.set_uncancellable, False)
            yield
    except Exception as error:
        report_failure(group, kind.name, error)
        group.check()
    except BaseException:
        group.abort(f"was interrupted in a call on {kind.name}")
        raise


def _describe(call: _core.Call) -> str:
    if not call.nbytes:
        return call.op
    return f"{call.op}({call.dtype}[{call.nbytes // call.itemsize}])"


def _describe_transfer(sends: Sequence[Message], receives: Sequence[Message]) -> str:
    if len(sends) + len(receives) != 1:
        return "exchange"
    ((buffer, _, _),) = *sends, *receives
    return f"{'send' if sends else 'recv'}({buffer.dtype}[{buffer.count}])"
