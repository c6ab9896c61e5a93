"""Importing this registers the `torch.distributed` backend "mixcomm"."""

import torch.distributed as dist

from mixcomm.communicator import Communicator
from mixcomm.torch import _torch_version  # noqa: F401
from mixcomm.torch._compression import register_compression
from mixcomm.torch._group import NAME, Group
from mixcomm.torch._joining import create_group

__all__ = ["communicator", "register_compression"]

dist.Backend.register_backend(NAME, create_group, extended_api=True, devices=["cpu", "cuda"])


def communicator(group: dist.ProcessGroup | None = None) -> Communicator:
    """The Communicator behind `group`, by default the world. Their calls share one order."""
    if group is None:
        if not dist.is_initialized():
            raise ValueError(f'there is no process group yet: call init_process_group("{NAME}")')
        group = dist.group.WORLD
    if isinstance(group, Group):
        return group.comm
    if isinstance(group, dist.ProcessGroup):
        raise ValueError(f"the group's backend is {dist.get_backend(group)}, not {NAME}")
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this rank is not in the group")
    raise TypeError(f"group must be a ProcessGroup, not {type(group).__name__}")
