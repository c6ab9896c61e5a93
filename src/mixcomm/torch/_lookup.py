"""From one of torch's groups to what mixcomm has behind it."""

import weakref
from typing import Any

import torch.distributed as dist

from mixcomm import _torch_private as private
from mixcomm.torch._collectives import NAME, Collectives

# By the group's id, since a WeakKeyDictionary would add a quarter to a small call.
known: dict[int, Collectives] = {}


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


def backends_of(group: dist.ProcessGroup, kind: str | None = None) -> list[Any]:
    """Those for one kind of device, or for any."""
    devices = [each for each in private.get(group, "device_types") if kind in (None, each.type)]
    backends = map(private.get(group, "get_backend"), devices)
    # TORCH_DISTRIBUTED_DEBUG=DETAIL puts a wrapper around each.
    return [getattr(backend, "wrapped_pg", backend) for backend in backends]
