"""The `nccl` backend: NCCL itself, through the low-level bindings of NVIDIA's nccl4py."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from nccl.bindings import nccl
from torch import Tensor

from mixcomm._control import ControlPlane
from mixcomm.backends._common.memory import ITEMSIZES
from mixcomm.backends._common.nccl_base import NcclBackend, Transfers, to_each
from mixcomm.backends._common.polling import poll
from mixcomm.backends.base import Parts

# 2.14 brought communicators that do not block, which are the only ones safe to abort.
_OLDEST_VERSION = 21400
_BYTE = nccl.DataType.Uint8


class Nccl(NcclBackend):
    @classmethod
    def check(cls, control: ControlPlane) -> None:
        super().check(control)
        if (version := nccl.get_version()) < _OLDEST_VERSION:
            raise RuntimeError(f"it needs NCCL 2.14 or newer, and found version code {version}")

    def __init__(self, control: ControlPlane) -> None:
        super().__init__(control)
        # NCCL must not be aborted while another thread is in it.
        self._lock = threading.RLock()
        mine = bytes(nccl.get_unique_id()).hex() if self.rank == 0 else None
        unique_id = bytearray.fromhex(control.all_gather(mine)[0])
        config = nccl.Config()
        config.blocking = 0
        with torch.cuda.device(self.device):
            self._comm: Any = nccl.comm_init_rank_config(
                self.size, unique_id, self.rank, config.ptr
            )
        try:
            self._await_nccl()
        except BaseException:
            self.abort()
            raise

    def broadcast(self, x: Tensor, root: int) -> None:
        self._call(nccl.broadcast, x.data_ptr(), x.data_ptr(), len(x), _BYTE, root)

    def all_reduce(self, x: Tensor, dtype: str, op: str) -> None:
        self._call(nccl.all_reduce, x.data_ptr(), x.data_ptr(), *_reduction(x, dtype, op))

    def reduce(self, x: Tensor, root: int, dtype: str, op: str) -> None:
        self._call(nccl.reduce, x.data_ptr(), x.data_ptr(), *_reduction(x, dtype, op), root)

    def all_gather_evenly(self, out: Tensor, x: Tensor) -> None:
        self._call(nccl.all_gather, x.data_ptr(), out.data_ptr(), len(x), _BYTE)

    def reduce_scatter_evenly(self, out: Tensor, x: Tensor, dtype: str, op: str) -> None:
        self._call(nccl.reduce_scatter, x.data_ptr(), out.data_ptr(), *_reduction(out, dtype, op))

    def all_to_all(self, out: Tensor, x: Tensor, received: Parts, sent: Parts, even: bool) -> None:  # noqa: ARG002
        self.post(to_each(x, sent), to_each(out, received))

    def post_group(self, sends: Transfers, receives: Transfers) -> None:
        def as_one_group(comm: Any, stream: int) -> None:
            nccl.group_start()
            try:
                for function, transfers in ((nccl.send, sends), (nccl.recv, receives)):
                    for each in transfers:
                        function(
                            each.data.data_ptr(), len(each.data), _BYTE, each.peer, comm, stream
                        )
            finally:
                nccl.group_end()

        self._call(as_one_group)

    def check_async_error(self) -> None:
        self._is_ready()

    def abort_communicator(self) -> None:
        with self._lock:
            comm, self._comm = self._comm, None
        with torch.cuda.device(self.device):
            nccl.comm_abort(comm)

    def _call(self, function: Callable[..., None], *arguments: Any) -> None:
        with self._lock:
            self.group.check()
            function(*arguments, self._comm, torch.cuda.current_stream().cuda_stream)
        self._await_nccl()

    def _await_nccl(self) -> None:
        """Until then a thread of NCCL's may be connecting, and the kernel is not on the stream."""
        poll(lambda: self.group.failed or self._is_ready())
        self.group.check()

    def _is_ready(self) -> bool:
        with self._lock:
            if self._comm is None:
                return True
            state = nccl.comm_get_async_error(self._comm)
            if state not in (nccl.Result.Success, nccl.Result.InProgress):
                raise RuntimeError(
                    f"{nccl.get_error_string(state)}: {nccl.get_last_error(self._comm)}"
                )
            return bool(state == nccl.Result.Success)


def _reduction(x: Tensor, dtype: str, op: str) -> tuple[int, int, int]:
    return (
        len(x) // ITEMSIZES[dtype],
        nccl.DataType[dtype.capitalize()],
        nccl.RedOp[op.capitalize()],
    )
