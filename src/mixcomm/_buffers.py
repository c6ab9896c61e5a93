"""Turns a tensor of any library into an address, a type and a layout, importing none of them."""

import sys
from functools import cache
from typing import Any, Protocol

import numpy as np

from mixcomm import _core
from mixcomm._core import Buffer


class SupportsDLPack(Protocol):
    def __dlpack__(self) -> object: ...

    def __dlpack_device__(self) -> tuple[int, int]: ...


class SupportsBuffer(Protocol):
    def __buffer__(self, flags: int, /) -> memoryview: ...


Tensor = SupportsDLPack | SupportsBuffer
"""A torch tensor, a NumPy array, or any DLPack or buffer object."""

Message = tuple[Buffer, int | None, int]
"""A buffer, its peer (None for any) and its tag."""

_DLPACK_CPU = 1

_core.read_arrays_quickly(np.ndarray)


def readable(tensor: object, name: str) -> Buffer:
    """Describe `tensor`, which errors call `name`."""
    if isinstance(tensor, np.ndarray):
        return _of_array(tensor, name)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(tensor, torch.Tensor):
        return _of_torch(torch, tensor, name)
    if hasattr(tensor, "__dlpack__"):
        return _of_dlpack(tensor, name)
    try:
        view = memoryview(tensor)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(
            f"{name} must be a tensor, an array, or a DLPack or buffer object, "
            f"not {type(tensor).__name__}"
        ) from None
    return _of_array(np.asarray(view), name)


def writable(tensor: object, name: str) -> Buffer:
    """Describe a tensor that a call will write to."""
    buffer = readable(tensor, name)
    if isinstance(tensor, np.generic):
        raise TypeError(f"{name} is a NumPy scalar, which cannot change: wrap it in np.array()")
    if buffer.readonly:
        raise ValueError(f"{name} is read-only, but the call writes to it")
    if buffer.repeats_elements():
        raise ValueError(
            f"{name} has elements that share memory (is it expanded?), but the call writes to it"
        )
    return buffer


def _of_array(array: "np.ndarray[Any, Any]", name: str) -> Buffer:
    if plain := Buffer.plain(array, array):
        return plain
    dtype = array.dtype
    if dtype.hasobject or dtype.itemsize == 0:
        raise TypeError(f"{name} has dtype {dtype}, whose values do not lie in the array")
    return Buffer(
        array,
        array.ctypes.data,
        str(dtype),
        dtype.itemsize,
        array.shape,
        array.strides,
        readonly=not array.flags.writeable,
    )


@cache
def _meet_torch(torch: Any) -> None:
    _core.read_tensors_quickly(torch.Tensor)
    _core.read_tensors_quickly(torch.nn.Parameter)


def _of_torch(torch: Any, tensor: Any, name: str) -> Buffer:
    _meet_torch(torch)
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        raise TypeError(f"{name} is sparse, quantized or nested: only dense tensors can be sent")
    on_gpu = not tensor.is_cpu
    if on_gpu and not tensor.is_cuda:  # which ROCm's tensors are too
        raise ValueError(f"{name} is on {tensor.device}: only CPU and CUDA tensors can be sent")
    try:
        # Holding the storage keeps the memory even if `tensor.data` is replaced during the call.
        storage = tensor.untyped_storage()
        has_memory = storage.data_ptr() != 0
    except (RuntimeError, NotImplementedError):
        has_memory = False
    if not has_memory:
        if tensor.numel() > 0:
            raise TypeError(
                f"{name} is a {type(tensor).__name__} with no memory of its own: "
                "pass the plain tensor that holds its values"
            )
        storage = None
    # On a GPU torch does the copying, and `data` is a view of which autograd knows nothing.
    owner = tensor.data if on_gpu else (tensor, storage)
    if plain := Buffer.plain(tensor, owner):
        return plain
    size = tensor.element_size()
    return Buffer(
        owner,
        tensor.data_ptr(),
        str(tensor.dtype).removeprefix("torch."),
        size,
        tuple(tensor.shape),
        [stride * size for stride in tensor.stride()],
        negated=tensor.is_neg(),
        conjugated=tensor.is_conj(),
        device=tensor.get_device() if on_gpu else -1,
    )


def _of_dlpack(tensor: Any, name: str) -> Buffer:
    if tensor.__dlpack_device__()[0] != _DLPACK_CPU:
        raise ValueError(f"{name} is not in host memory: pass torch.from_dlpack({name}) instead")
    try:
        try:
            capsule = tensor.__dlpack__(max_version=(1, 0))
        except TypeError:  # an exporter from before DLPack 1.0
            capsule = tensor.__dlpack__()
        return Buffer.from_dlpack(capsule)
    except BufferError as error:
        raise TypeError(f"{name} cannot be read through DLPack: {error}") from error
