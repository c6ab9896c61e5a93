"""Calls on Python objects: the lengths of their pickles, and then the bytes.

As in torch, unpickling runs whatever a peer sends, unless the receiver says `weights_only`.
"""

import io
import pickle
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mixcomm.backends.registry import BACKENDS
from mixcomm.communicator import context_of
from mixcomm.dist._collectives import root_with_list
from mixcomm.dist._groups import AnyGroup, joined, root_in
from mixcomm.dist._transfers import recv, send
from mixcomm.torch._collectives import Collectives

Device = torch.device | str | None

# What `torch.save` writes is a zip file. No pickle begins so.
_ZIP = b"PK"


def all_gather_object(
    object_list: list[Any],
    obj: Any,
    group: AnyGroup = None,
    weights_only: bool = False,
    *,
    backend: str | None = None,
) -> None:
    """Fill `object_list` with every rank's `obj`."""
    if (calls := joined(group)) is None:
        return
    if len(object_list) != calls.comm.size:
        calls.keep_place("all_gather")
        raise ValueError(f"object_list has {len(object_list)} places for {calls.comm.size} ranks")
    mine, lengths = _offer(calls, obj, weights_only, backend)
    whole = mine.new_empty(sum(lengths))
    calls.comm.all_gather(whole, mine, counts=lengths, backend=backend)
    object_list[:] = [_unpickled(part, weights_only) for part in torch.split(whole, lengths)]


def gather_object(
    obj: Any,
    object_gather_list: list[Any] | None = None,
    dst: int | None = None,
    group: AnyGroup = None,
    group_dst: int | None = None,
    weights_only: bool = False,
    *,
    backend: str | None = None,
) -> None:
    """Fill `object_gather_list` on `dst`, by default rank 0, with every rank's `obj`."""
    if (calls := joined(group)) is None:
        return
    root = root_with_list(group, "gather", "dst", dst, group_dst, object_gather_list)
    mine, lengths = _offer(calls, obj, weights_only, backend)
    whole = mine.new_empty(sum(lengths) if object_gather_list else 0)
    calls.comm.gather(whole, mine, root, counts=lengths, backend=backend)
    if object_gather_list:
        object_gather_list[:] = [
            _unpickled(part, weights_only) for part in torch.split(whole, lengths)
        ]


def broadcast_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: AnyGroup = None,
    device: Device = None,
    group_src: int | None = None,
    weights_only: bool = False,
    *,
    backend: str | None = None,
) -> None:
    """Copy the `object_list` of `src`, by default rank 0, into the others'."""
    if (calls := joined(group)) is None:
        return
    src = 0 if src is None and group_src is None else src
    root = root_in(group, "broadcast", "src", src, group_src)
    is_root, device = calls.comm.rank == root, device or _device(calls, backend)
    offered = list(object_list) if is_root else None
    (data,) = _pickled_for(calls, "broadcast", [offered], device, weights_only)
    length = torch.tensor([len(data)], device=device)
    calls.comm.broadcast(length, root, backend=backend)
    data = data if is_root else data.new_empty(int(length))
    calls.comm.broadcast(data, root, backend=backend)
    if not is_root:
        _fill(object_list, _unpickled(data, weights_only))


def scatter_object_list(
    scatter_object_output_list: list[Any],
    scatter_object_input_list: Sequence[Any] | None = None,
    src: int | None = None,
    group: AnyGroup = None,
    group_src: int | None = None,
    weights_only: bool = False,
    *,
    backend: str | None = None,
) -> None:
    """Put input r of `src`, by default rank 0, first in rank r's output list."""
    if (calls := joined(group)) is None:
        return
    src = 0 if src is None and group_src is None else src
    root = root_in(group, "scatter", "src", src, group_src)
    # torch lets every rank pass the inputs, and reads the root's.
    inputs = (
        (scatter_object_input_list or ()) if calls.comm.rank == root else [None] * calls.comm.size
    )
    if len(inputs) != calls.comm.size or not scatter_object_output_list:
        calls.keep_place("scatter")
        raise ValueError(
            f"src needs {calls.comm.size} inputs, and each rank a place for its output"
        )
    device = _device(calls, backend)
    parts = _pickled_for(calls, "scatter", inputs, device, weights_only)
    sizes = torch.tensor([len(part) for part in parts], device=device)
    calls.comm.broadcast(sizes, root, backend=backend)
    lengths = sizes.tolist()
    mine = parts[0].new_empty(lengths[calls.comm.rank])
    calls.comm.scatter(mine, torch.cat(parts), root, counts=lengths, backend=backend)
    scatter_object_output_list[0] = _unpickled(mine, weights_only)


def send_object_list(
    object_list: Sequence[Any],
    dst: int | None = None,
    group: AnyGroup = None,
    device: Device = None,
    group_dst: int | None = None,
    *,  # torch has `use_batch` here.
    weights_only: bool = False,
    backend: str | None = None,
) -> None:
    """Send `object_list` to `dst`, as two messages with tag 0."""
    if (calls := joined(group)) is None:
        return
    data = _pickled(list(object_list), device or _device(calls, backend), weights_only)
    for message in (torch.tensor([len(data)], device=data.device), data):
        send(message, dst, group, group_dst=group_dst, backend=backend)


def recv_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: AnyGroup = None,
    device: Device = None,
    group_src: int | None = None,
    *,  # torch has `use_batch` here.
    weights_only: bool = False,
    backend: str | None = None,
) -> int:
    """Fill `object_list` from `src`, by default any rank, and return the sender's global rank."""
    if (calls := joined(group)) is None:
        return -1
    length = torch.tensor([0], device=device or _device(calls, backend))
    sender = recv(length, src, group, group_src=group_src, backend=backend)
    data = length.new_empty(int(length), dtype=torch.uint8)
    recv(data, sender, group, backend=backend)
    _fill(object_list, _unpickled(data, weights_only))
    return sender


def _offer(
    calls: Collectives, obj: Any, weights_only: bool, backend: str | None
) -> tuple[Tensor, list[int]]:
    """The pickle of `obj`, and the length of every rank's."""
    (mine,) = _pickled_for(calls, "all_gather", [obj], _device(calls, backend), weights_only)
    length = torch.tensor([len(mine)], device=mine.device)
    lengths = length.new_empty(calls.comm.size)
    calls.comm.all_gather(lengths, length, backend=backend)
    return mine, lengths.tolist()


def _device(calls: Collectives, backend: str | None) -> Device:
    kind = BACKENDS.get(backend or context_of(calls.comm).settings.backend)
    return "cuda" if kind and kind.stream_ordered and torch.cuda.is_available() else "cpu"


def _pickled(obj: Any, device: Device, weights_only: bool) -> Tensor:
    file = io.BytesIO()
    (torch.save if weights_only else pickle.dump)(obj, file)
    return torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8).to(device)


def _pickled_for(
    calls: Collectives, call: str, objects: Sequence[Any], device: Device, weights_only: bool
) -> list[Tensor]:
    try:
        return [_pickled(obj, device, weights_only) for obj in objects]
    except Exception:
        calls.keep_place(call)
        raise


def _unpickled(data: Tensor, weights_only: bool) -> Any:
    view = data.cpu().numpy().data
    if (view[: len(_ZIP)] == _ZIP) != bool(weights_only):
        raise ValueError(f"weights_only is {weights_only} here, but not on the object's sender")
    return torch.load(io.BytesIO(view), weights_only=True) if weights_only else pickle.loads(view)


def _fill(object_list: list[Any], objects: list[Any]) -> None:
    if len(objects) != len(object_list):
        raise ValueError(f"{len(objects)} objects came for a list of {len(object_list)}")
    object_list[:] = objects
