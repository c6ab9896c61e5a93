"""From a call's `group`, ranks and `backend` to what runs it. The groups are torch's own."""

import warnings
import weakref
from functools import partial
from inspect import signature
from typing import Any, cast

import torch.distributed as dist
from torch.distributed.distributed_c10d import _world

from mixcomm.communicator import Communicator, context_of
from mixcomm.torch import communicator
from mixcomm.torch._group import Group

AnyGroup = dist.ProcessGroup | None
"""None is the world. As in torch, it may also be what `new_group` gave a rank that it left out."""

_CALLS = [
    name
    for name, method in vars(Communicator).items()
    if callable(method) and not name.startswith("_") and "backend" in signature(method).parameters
]
_twins: "weakref.WeakKeyDictionary[Group, dict[str, Group]]" = weakref.WeakKeyDictionary()


def joined(group: AnyGroup) -> Group | None:
    """The group that is meant, or None, with torch's warning, if this rank is not in it."""
    found = _world.default_pg if group is None else group
    if type(found) is Group:
        return found
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        warnings.warn("this rank is not in the group, so the call does nothing", stacklevel=3)
        return None
    communicator(group)  # It raises, and says what is wrong with the group.
    return cast(Group, found)


def routed(group: Group, backend: str | None) -> Group:
    """`group`, or a twin that shares its order and gives every call `backend`."""
    if backend is None:
        return group
    twins = _twins.setdefault(group, {})
    if backend not in twins:
        twins[backend] = Group(cast(Communicator, _OnBackend(group.comm, backend)), group.get_group_store())
    return twins[backend]


class _OnBackend:
    def __init__(self, comm: Communicator, backend: str) -> None:
        self._comm = comm
        for name in _CALLS:
            setattr(self, name, partial(getattr(comm, name), backend=backend))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._comm, name)


def peer_in(group: Group, name: str, global_rank: int | None, group_rank: int | None) -> int:
    """The rank within `group` that a call gave as `name`, or as `group_` + `name`."""
    if group_rank is None and global_rank is not None:
        return dist.get_group_rank(group, global_rank)
    if group_rank is None or global_rank is not None:
        raise ValueError(f"give either {name} or group_{name}")
    return group_rank


def root_in(
    group: Group, call: str, name: str, global_rank: int | None, group_rank: int | None
) -> int:
    """The same for a collective, which keeps its place in the order if it is refused."""
    try:
        return peer_in(group, name, global_rank, group_rank)
    except ValueError:
        keep_place(group, call)
        raise


def keep_place(group: Group, call: str) -> None:
    """Without this, the peers' call would be paired with the one after the refused one."""
    context_of(group.comm).engine.reject(call)
