"""What the harness needs of a library."""

from abc import ABC, abstractmethod
from functools import partial
from typing import Any, ClassVar

from mixcomm._tools.bench.buffer_pool import BufferSlot
from mixcomm._tools.bench.devices import Device, DeviceBytes
from mixcomm._tools.bench.dtypes import DType
from mixcomm._tools.bench.operations import Case
from mixcomm._tools.bench.results import label
from mixcomm._tools.bench.timing import BoundCall
from mixcomm._tools.bench.transports import Transport


class UnsupportedError(Exception):
    """A library cannot do this. The message is the reason, for the user."""


class AgreedError(Exception):
    """All ranks raise it together between calls, so their libraries can close in good order."""


class LibraryAdapter(ABC):
    """One library on one backend. Creating and closing one are collective."""

    dist: ClassVar[str]
    # The lowest coordinates. The tighter its barrier, the more accurate the samples.
    coordinator_order: int
    # The exceptions with which the library rejects a dtype, a reduction or an operation.
    unsupported_errors: tuple[type[Exception], ...]
    # What it may allocate during a call, as a multiple of the call's buffers. MPI and Gloo make up
    # to two copies in their reductions.
    scratch = 2.0
    version: str
    arrays: str  # What its calls are given, in words.
    tcp_streams: int | None = None  # The count that it was asked to use.
    codec: str | None = None
    shared_tensors = False  # Its buffers come from `allocate_shared`.
    remark: str | None = None  # What else a reader must know to tell what was measured.

    def __init__(self, backend: str, device: Device, rank: int, size: int) -> None:
        self.backend, self.device, self.rank, self.size = backend, device, rank, size

    @property
    def label(self) -> str:
        return label(self.dist, self.backend, self.tcp_streams, self.codec, self.shared_tensors)

    def transports(self) -> dict[str, Transport]:
        """By backend, what its calls travel over on this rank, where the library tells."""
        return {}

    def allocate_shared(self, _size: int, /) -> DeviceBytes:
        """Memory that the host's other ranks map. Collective."""
        raise UnsupportedError(f"{self.dist} has no shared tensors")

    @abstractmethod
    def wrap(self, buffer: DeviceBytes, dtype: DType) -> Any:
        """`buffer` as the library takes it, sharing its memory."""

    @abstractmethod
    def bind_collective(self, case: Case, input: Any, output: Any) -> BoundCall:
        """The library's call with its arguments. With `case.async_op` it returns a handle."""

    @abstractmethod
    def bind_transfer(self, case: Case, tensor: Any, peer: int, *, sending: bool) -> BoundCall:
        """The same for a send or a receive."""

    @abstractmethod
    def close(self, *, failed: bool) -> None:
        """Where this rank has `failed`, its peers may be anywhere: do not wait for them."""

    def why_unsupported(self, _case: Case, /) -> str | None:
        return None

    def needs_copy(self, case: Case) -> bool:
        """Whether the library lacks the out-of-place form, so that its user would copy first."""
        return case.operation.in_place and not case.in_place

    def awaited(self, start: BoundCall) -> BoundCall:
        return lambda: start().wait()

    def bind(self, case: Case, slot: BufferSlot) -> BoundCall:
        """One whole call, with all that can be done ahead of it done."""
        input, output = (None if each is None else self.wrap(each, case.dtype) for each in slot)
        if case.operation.echoed:
            return self._bind_round_trip(case, input, output)
        if case.operation.name != "pt2pt":
            call = self.bind_collective(case, input, output)
        elif input is not None:
            (peer,) = (r for r in range(case.ranks) if case.operation.receivers(r, case.root))
            call = self.bind_transfer(case, input, peer, sending=True)
        elif output is not None:
            call = self.bind_transfer(case, output, 0, sending=False)
        else:
            return lambda: None
        if case.async_op:
            call = self.awaited(call)
        if input is not None and output is not None and self.needs_copy(case):
            return partial(_call_both, self.device.bind_copy(slot.output, slot.input), call)
        return call

    def _bind_round_trip(self, case: Case, input: Any, output: Any) -> BoundCall:
        peer, starts = self.rank ^ 1, input is not None
        send = self.bind_transfer(case, input if starts else output, peer, sending=True)
        receive = self.bind_transfer(case, output, peer, sending=False)
        if case.async_op:
            send, receive = self.awaited(send), self.awaited(receive)
        return partial(_call_both, send, receive) if starts else partial(_call_both, receive, send)

    def try_call(self, case: Case, slot: BufferSlot) -> None:
        """Make one call. Raises UnsupportedError where the library rejects it."""
        try:
            self.bind(case, slot)()
        except self.unsupported_errors as error:
            raise UnsupportedError(str(error).partition("\n")[0] or repr(error)) from error


def arguments(case: Case, input: Any, output: Any) -> list[Any]:
    """The positional arguments, in the order that mixcomm and torch.distributed share."""
    operation = case.operation
    tensors = [input if output is None else output] if operation.in_place else [output, input]
    return (tensors if operation.moves_data else []) + [case.root] * operation.rooted


def as_tensor(buffer: DeviceBytes, dtype: DType) -> Any:
    import torch

    tensor, torch_dtype = torch.as_tensor(buffer), getattr(torch, dtype.name)
    return tensor.view(torch_dtype) if len(tensor) else tensor.new_empty(0, dtype=torch_dtype)


def _call_both(first: BoundCall, second: BoundCall) -> None:
    first()
    second()
