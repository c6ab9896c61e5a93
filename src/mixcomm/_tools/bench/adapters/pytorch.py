"""torch.distributed, called directly."""

import os
import socket
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed
from torch.distributed import TCPStore

from mixcomm._bootstrap.environment import Placement
from mixcomm._tools.bench.adapters.base import (
    LibraryAdapter,
    UnsupportedError,
    arguments,
    as_tensor,
)
from mixcomm._tools.bench.devices import Device, DeviceBytes
from mixcomm._tools.bench.dtypes import DType
from mixcomm._tools.bench.operations import Case
from mixcomm._tools.bench.timing import BoundCall
from mixcomm.settings import load_settings

_ADDRESS_BYTES = 512  # A host name has at most 255.


class TorchAdapter(LibraryAdapter):
    dist = "torch"
    coordinator_order = 2
    unsupported_errors = (RuntimeError, TypeError, ValueError)
    arrays = "torch tensors"

    def __init__(self, backend: str, device: Device, placement: Placement) -> None:
        super().__init__(backend, device, placement.rank, placement.size)
        self._api: Any = torch.distributed
        self.version = str(torch.__version__)
        if not (self._api.is_available() and self._api.is_backend_available(backend)):
            raise UnsupportedError(f"torch {self.version} was built without {backend}")
        if backend in load_settings().replace:
            raise UnsupportedError(f"MIXCOMM_REPLACE would have mixcomm measured as {backend}")
        if backend == "nccl" and device.kind != "cuda":
            raise UnsupportedError("nccl needs --device cuda")
        self._owns_world = not self._api.is_initialized()
        if self._owns_world:
            init_arguments = {} if backend == "mpi" else _init_arguments(placement)
            self._api.init_process_group(backend, **init_arguments)
        same_backend = self._api.get_backend() == backend
        self._group = {} if same_backend else {"group": self._api.new_group(backend=backend)}

    def wrap(self, buffer: DeviceBytes, dtype: DType) -> Any:
        return as_tensor(buffer, dtype)

    def bind_collective(self, case: Case, input: Any, output: Any) -> BoundCall:
        operation = case.operation
        names = operation.torch or [operation.name]
        function = next((getattr(self._api, n) for n in names if hasattr(self._api, n)), None)
        if function is None:
            raise UnsupportedError(f"{self.dist} has no {names[0]}")
        positional = arguments(case, input, output)
        if operation.rooted and operation.in_parts:  # These take a part, then a list of all parts.
            part, whole = (input, output) if operation.input == "part" else (output, input)
            parts = None if whole is None else list(whole.tensor_split(self.size))
            positional = [part, parts, case.root]
        keywords = self._group | ({"async_op": True} if case.async_op else {})
        if operation.reduces:
            name = "PRODUCT" if case.reduction == "prod" else case.reduction.upper()
            positional.append(getattr(self._api.ReduceOp, name))
        return partial(function, *positional, **keywords)

    def bind_transfer(self, case: Case, tensor: Any, peer: int, *, sending: bool) -> BoundCall:
        name = ("i" if case.async_op else "") + ("send" if sending else "recv")
        return partial(getattr(self._api, name), tensor, peer, **self._group)

    def close(self, *, failed: bool) -> None:
        if self._owns_world and not failed:
            torch.distributed.destroy_process_group()


def _init_arguments(placement: Placement) -> dict[str, Any]:
    """The arguments with which `init_process_group` finds the other ranks."""
    identity = {"rank": placement.rank, "world_size": placement.size}
    if "MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ:
        return identity
    # mpirun and srun name no address, so rank 0 opens a store and a short-lived job says where.
    from mixcomm._startup import init

    address = np.zeros(1, f"S{_ADDRESS_BYTES}")
    with init() as comm:
        if comm.rank == 0:
            host = "127.0.0.1" if comm.local_size == comm.size else socket.gethostname()
            store = TCPStore(host, 0, is_master=True, wait_for_workers=False)
            address[0] = f"{host} {store.port}"
        comm.broadcast(address.view(np.uint8), 0)
    if placement.rank != 0:
        host, port = address[0].decode().split()
        store = TCPStore(host, int(port))
    return identity | {"store": store}
