"""From one of torch's groups to what mixcomm has behind it."""

import weakref
from typing import Any

import torch.distributed as dist

from mixcomm import _torch_private as private
from mixcomm._startup import connect
from mixcomm.communicator import Communicator
from mixcomm.settings import load_settings
from mixcomm.torch._collectives import NAME, Collectives

# By the group's id, since a WeakKeyDictionary would add a quarter to a small call.
known: dict[int, Collectives] = {}
_beside: "weakref.WeakKeyDictionary[dist.ProcessGroup, Communicator]" = weakref.WeakKeyDictionary()


def collectives_of(group: dist.ProcessGroup | None) -> Collectives:
    """None is the world. It raises, and says why, unless the group is on mixcomm."""
    if group is None and (group := dist.group.WORLD) is None:
        raise ValueError(f'there is no process group yet: call init_process_group("{NAME}")')
    if (found := find(group)) is not None:
        return found
    if isinstance(group, dist.ProcessGroup):
        raise ValueError(f"the group's backend is {dist.get_backend(group)}, not {NAME}")
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this rank is not in the group")
    raise TypeError(f"group must be a ProcessGroup, not {type(group).__name__}")


def find(group: Any) -> Collectives | None:
    if id(group) in known:
        return known[id(group)]
    for backend in backends_of(group) if isinstance(group, dist.ProcessGroup) else ():
        if isinstance(backend, Collectives):
            weakref.finalize(group, known.pop, id(group), None).atexit = False
            return known.setdefault(id(group), backend)
    return None


def communicator_of(group: dist.ProcessGroup) -> Communicator:
    """The group's own, or for a group of Gloo or NCCL a new one with the same ranks."""
    if collectives := find(group):
        return collectives.comm
    if group not in _beside:
        store = dist.PrefixStore("compression", group.get_group_store())
        _beside[group] = connect(load_settings(rank=group.rank(), size=group.size()), store)
    return _beside[group]


def backends_of(group: dist.ProcessGroup, kind: str | None = None) -> list[Any]:
    """Those for one kind of device, or for any."""
    devices = [each for each in private.get(group, "device_types") if kind in (None, each.type)]
    backends = map(private.get(group, "get_backend"), devices)
    # TORCH_DISTRIBUTED_DEBUG=DETAIL puts a wrapper around each.
    return [getattr(backend, "wrapped_pg", backend) for backend in backends]
