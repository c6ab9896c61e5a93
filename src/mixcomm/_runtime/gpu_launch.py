"""Puts one communicator's calls on a stream-ordered backend, behind the caller's stream."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mixcomm import _core
from mixcomm._buffers import Message
from mixcomm._gpu import streams
from mixcomm._gpu.launch import Launch, LaunchOrder
from mixcomm._gpu.packing import Packer
from mixcomm._runtime.library import Library
from mixcomm._runtime.steps import steps_for
from mixcomm.backends._common.nccl_base import NcclBackend
from mixcomm.backends.base import Transfer


class StreamLauncher:
    def __init__(self, library: Library, engine: _core.Engine, order: LaunchOrder) -> None:
        assert isinstance(library.backend, NcclBackend)
        self._backend = library.backend
        self._name, self._core = library.name, library.core
        self._group, self._engine, self._order = self._backend.group, engine, order
        self.device, self.capturable = self._backend.device, self._backend.capturable
        self.last_collective: streams.Event | None = None
        """The end of the last one outside a graph."""

    def launch(self, call: _core.Call, async_op: bool) -> _core.Request:
        """Queue any collective, within its turn."""
        return self._launch(self._pack_and_call, async_op, call)

    def plan(
        self, result: object, call: _core.Call, route: "_core.Route", async_op: bool
    ) -> _core.Plan | None:
        """How to repeat `call` on contiguous tensors, if the library takes those as they are."""
        if (function := self._backend.direct_call(call)) is None:
            return None
        launch = partial(self._launch, function, async_op)
        return _core.Plan.launch(result, call, route, self._core, launch, async_op)

    def post(
        self, sends: Sequence[Message], receives: Sequence[Message], async_op: bool
    ) -> _core.Request:
        self._check_own_messages(sends, receives)
        launch = Launch(self._group, self.device, self._backend, (sends, receives))
        work = partial(self._pack_and_post, sends, receives)
        queue = partial(self._order.queue, launch, work, async_op)
        request = self._core.launch_transfers(sends, receives, launch, queue)
        if launch.is_captured:
            self._backend.note_capture()
        return request

    def _launch(self, work: Callable[..., object], async_op: bool, *args: Any) -> _core.Request:
        launch = Launch(self._group, self.device, self._backend, args if async_op else None)
        queue = partial(self._order.queue, launch, partial(work, *args), async_op)
        request = self._core.launch_collective(self._engine, launch, queue)
        if launch.is_captured:
            self._backend.note_capture()
        else:
            self.last_collective = launch.ended
        return request

    # Only in inference mode may a tensor that was made in it be written.
    @torch.inference_mode()
    def _pack_and_call(self, call: _core.Call) -> None:
        out = x = None
        if call.nbytes != 0 or call.op == "barrier":
            packer = Packer(self.device)
            out, x = packer.collective(call, in_place=not call.clobbers_input(self._group))
            steps_for(call, self._backend)(out, x)
            packer.write_back()
        self._core.count(call.op, max(0 if data is None else len(data) for data in (out, x)))

    def _pack_and_post(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        with torch.inference_mode():
            packer = Packer(self.device)
            outgoing, incoming = packer.messages(sends, receives)
            self._backend.post(_transfers(sends, outgoing), _transfers(receives, incoming))
            packer.write_back()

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
