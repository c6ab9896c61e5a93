"""From a call's `group` and ranks to what runs it. The groups are torch's own."""

import warnings

import torch.distributed as dist

from mixcomm.torch._collectives import Collectives
from mixcomm.torch._lookup import collectives_of, known

AnyGroup = dist.ProcessGroup | None
"""None is the world. As in torch, it may also be what `new_group` gave a rank that it left out."""


def joined(group: AnyGroup) -> Collectives | None:
    """The calls of `group`, or None, with torch's warning, if this rank is not in it."""
    if found := known.get(id(dist.group.WORLD if group is None else group)):
        return found
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        warnings.warn("this rank is not in the group, so the call does nothing", stacklevel=3)
        return None
    return collectives_of(group)


def or_world(group: AnyGroup) -> dist.ProcessGroup:
    found = dist.group.WORLD if group is None else group
    assert found is not None
    return found


def peer_in(group: AnyGroup, name: str, global_rank: int | None, group_rank: int | None) -> int:
    """The rank within `group` that a call gave as `name`, or as `group_` + `name`."""
    if group_rank is None and global_rank is not None:
        return dist.get_group_rank(or_world(group), global_rank)
    if group_rank is None or global_rank is not None:
        raise ValueError(f"give either {name} or group_{name}")
    return group_rank


def root_in(
    group: AnyGroup, call: str, name: str, global_rank: int | None, group_rank: int | None
) -> int:
    """The same for a collective, which keeps its place in the order if it is refused."""
    try:
        return peer_in(group, name, global_rank, group_rank)
    except ValueError:
        collectives_of(group).keep_place(call)
        raise
