"""GPU tensors on the backends that run on the host: through pinned memory, or by pointer."""

import copy
import functools
import threading
from collections.abc import Callable, Sequence

import torch

from mixcomm import _core
from mixcomm._buffers import Message
from mixcomm._gpu import streams
from mixcomm._gpu.packing import Packer, as_host_buffer
from mixcomm._runtime.backend_set import Carrier
from mixcomm._runtime.plans import make_plan
from mixcomm._runtime.transfers import report_failure
from mixcomm.backends._common import gpu_context
from mixcomm.backends._common.gpu_memory import GpuMemory
from mixcomm.backends._common.memory import Bytes
from mixcomm.backends.base import Library
from mixcomm.work import Handle


def perform_staged(call: _core.Call, perform: Callable[[_core.Call], None]) -> None:
    """Carry out `call`, whose tensors are ready, by having `perform` do it on host copies."""
    packer, like = Packer(call.device), call.out or call.x or call.fused[0]
    with streams.copying(call.device):
        out, x = packer.collective(call)
        host_x = None if x is None else _download(x)
    host_out = host_x if out is x else None if out is None else _pinned(len(out))
    buffers = (None if data is None else as_host_buffer(data, like) for data in (host_out, host_x))
    perform(call.with_buffers(*buffers))
    if out is not None:
        with streams.copying(call.device):
            out.copy_(host_out, non_blocking=True)
            packer.write_back()


def perform_by_pointer(call: _core.Call, library: Library, backend: _core.Backend) -> None:
    """Carry out `call`, whose tensors are ready, on a library that can reach GPU memory."""
    group, packer = library.group, Packer(call.device)
    _share_context(call.device)
    library = copy.copy(library)
    library.memory = _FinishedAtOnce(call.device)
    with streams.copying(call.device):
        out, x = packer.collective(call)
        _finish()
        group.set_uncancellable(not library.cancellable)
        try:
            make_plan(call, library)(out, x)
        except Exception as error:
            group.set_uncancellable(False)
            report_failure(group, library.name, error)
            group.check()
        finally:
            group.set_uncancellable(False)
        packer.write_back()
    backend.count(call.op, max(len(data) for data in (out, x) if data is not None))


class StagedTransfers:
    """Sends and receives whose tensors are ready. What arrives is delivered when asked after."""

    def __init__(
        self,
        carrier: Carrier,
        sends: Sequence[Message],
        receives: Sequence[Message],
        unattended: bool,
        by_pointer: bool,
    ) -> None:
        self._device = (*sends, *receives)[0][0].device
        self._packer: Packer | None = Packer(self._device)
        self._lock = threading.Lock()
        self._uploads: list[tuple[Bytes, Bytes]] = []
        with streams.copying(self._device):
            # Flat and apart, so that a carrier has no cause to touch them itself.
            outgoing, incoming = self._packer.messages(sends, receives)
            if not by_pointer:
                self._uploads = [(data, _pinned(len(data))) for data in incoming]
                outgoing = [_download(data) for data in outgoing]
                incoming = [pinned for _, pinned in self._uploads]
        if by_pointer:
            _share_context(self._device)
        # MPI works in the calling thread's context, and the program's may be another GPU's.
        with streams.cuda.device(self._device):
            self._handle: Handle = carrier.post(
                _readdress(sends, outgoing), _readdress(receives, incoming), unattended
            )

    def is_completed(self) -> bool:
        with streams.cuda.device(self._device):
            if not self._handle.is_completed():
                return False
        self._deliver()  # After a failure the tensors are undefined anyway.
        return True

    def wait(self, timeout: float | None = None) -> bool:
        with streams.cuda.device(self._device):
            if not self._handle.wait(timeout):
                return False
        self._deliver()
        return True

    def sender(self) -> int | None:
        return self._handle.sender()

    def _deliver(self) -> None:
        with self._lock:
            if self._packer:
                with streams.copying(self._device):
                    for data, pinned in self._uploads:
                        data.copy_(pinned, non_blocking=True)
                    self._packer.write_back()
                self._packer, self._uploads = None, []


class _FinishedAtOnce(GpuMemory):
    """For a library that knows nothing of streams."""

    def empty(self, length: int) -> Bytes:
        _finish()  # The allocator hands out memory that queued work may still be using.
        return super().empty(length)

    def copy(self, out: Bytes, x: Bytes) -> None:
        super().copy(out, x)
        _finish()

    def reduce(self, out: Bytes, x: Bytes, parts: int, dtype: str, op: str) -> None:
        super().reduce(out, x, parts, dtype, op)
        _finish()


def _share_context(device: int) -> None:
    gpu_context.offer(functools.partial(streams.enter, device))


def _finish() -> None:
    streams.cuda.current_stream().synchronize()


def _pinned(length: int) -> Bytes:
    return torch.empty(length, dtype=torch.uint8, device="cpu", pin_memory=True)


def _download(data: Bytes) -> Bytes:
    return _pinned(len(data)).copy_(data, non_blocking=True)


def _readdress(messages: Sequence[Message], contents: Sequence[Bytes]) -> list[Message]:
    return [
        (as_host_buffer(data, buffer), peer, tag)
        for (buffer, peer, tag), data in zip(messages, contents, strict=True)
    ]
