"""GPU tensors on the backends that run on the host: through pinned memory, or by pointer."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from mixcomm import _core
from mixcomm._buffers import Message
from mixcomm._gpu import streams
from mixcomm._gpu.packing import Packer, as_host_buffer
from mixcomm._runtime.library import Library
from mixcomm._runtime.steps import steps_for
from mixcomm.backends._common.gpu_memory import GpuMemory


def staged(call: _core.Call) -> Callable[[_core.Engine, _core.Backend], None]:
    """What carries out `call` on host copies, once its tensors are ready.

    Pinning memory can wait for a running kernel, which may be waiting for a rank that is waiting
    for this call. So it is done here and now, before the program can launch a later one.
    """
    host_out, host_x = None, _pinned(call.x.nbytes) if call.x else None
    if call.fused:
        host_out = host_x = _pinned(call.nbytes or 0)
    elif call.out:
        host_out = host_x if call.op in ("all_reduce", "reduce") else _pinned(call.out.nbytes)
    return partial(_perform_staged, call, host_out, host_x)


def _perform_staged(
    call: _core.Call,
    host_out: Tensor | None,
    host_x: Tensor | None,
    engine: _core.Engine,
    backend: _core.Backend,
) -> None:
    packer, like = Packer(call.device), call.out or call.x or call.fused[0]
    with streams.copying(call.device):
        out, x = packer.collective(call)
        if x is not None and host_x is not None:
            host_x.copy_(x, non_blocking=True)
    buffers = (None if data is None else as_host_buffer(data, like) for data in (host_out, host_x))
    engine.perform(call.with_buffers(*buffers), backend)
    if out is not None and host_out is not None:
        with streams.copying(call.device):
            out.copy_(host_out, non_blocking=True)
            packer.write_back()


def perform_by_pointer(call: _core.Call, library: Library) -> None:
    """Carry out `call`, whose tensors are ready, on a library that can reach GPU memory."""
    packer = Packer(call.device)
    backend = library.backend.on_memory(_FinishedAtOnce(call.device))
    with streams.copying(call.device):
        out, x = packer.collective(call)
        _finish()
        steps = partial(steps_for(call, backend), out, x)
        backend.group.call_library(library.name, backend.cancellable, steps)
        packer.write_back()
    library.core.count(call.op, max(len(data) for data in (out, x) if data is not None))


def post(
    group: _core.Group,
    backend: _core.Backend,
    by_pointer: Library | None,
    sends: Sequence[Message],
    receives: Sequence[Message],
    async_op: bool,
) -> _core.Request:
    """Start sends and receives whose tensors are ready. Data is delivered when asked for."""
    device = (*sends, *receives)[0][0].device
    packer, uploads = Packer(device), []
    with streams.copying(device):
        # Flat and apart, so that a backend has no cause to touch them itself.
        outgoing, incoming = packer.messages(sends, receives)
        if not by_pointer:
            uploads = [(data, _pinned(len(data))) for data in incoming]
            outgoing = [_download(data) for data in outgoing]
            incoming = [pinned for _, pinned in uploads]
    if by_pointer:
        streams.share_context(device)
        # MPI works in the calling thread's context, and the program's may be another GPU's.
        by_pointer.scope = partial(torch.cuda.device, device)
    with torch.cuda.device(device):
        posted = backend.post(_readdress(sends, outgoing), _readdress(receives, incoming), async_op)

    def deliver() -> None:
        with streams.copying(device):
            for data, pinned in uploads:
                data.copy_(pinned, non_blocking=True)
            packer.write_back()

    return _core.Request.all_of(group, [posted], deliver)


class _FinishedAtOnce(GpuMemory):
    """For a library that knows nothing of streams."""

    def empty(self, length: int) -> Tensor:
        _finish()  # The allocator hands out memory that queued work may still be using.
        return super().empty(length)

    def copy(self, out: Tensor, x: Tensor) -> None:
        super().copy(out, x)
        _finish()

    def reduce(self, out: Tensor, x: Tensor, parts: int, dtype: str, op: str) -> None:
        super().reduce(out, x, parts, dtype, op)
        _finish()


def _finish() -> None:
    torch.cuda.current_stream().synchronize()


def _pinned(length: int) -> Tensor:
    return torch.empty(length, dtype=torch.uint8, device="cpu", pin_memory=True)


def _download(data: Tensor) -> Tensor:
    return _pinned(len(data)).copy_(data, non_blocking=True)


def _readdress(messages: Sequence[Message], contents: Sequence[Tensor]) -> list[Message]:
    return [
        (as_host_buffer(data, buffer), peer, tag)
        for (buffer, peer, tag), data in zip(messages, contents, strict=True)
    ]
