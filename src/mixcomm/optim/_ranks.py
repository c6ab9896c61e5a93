"""Which ranks train together, and small agreements among them."""

import functools
import weakref
import zlib
from collections.abc import Sequence

import torch
import torch.distributed as dist

from mixcomm._startup import init
from mixcomm.communicator import Communicator
from mixcomm.torch import communicator

_communicators: weakref.WeakKeyDictionary[object, Communicator] = weakref.WeakKeyDictionary()
_whole_job = functools.cache(init)


def choose(comm: Communicator | None) -> Communicator:
    """`comm`, else the ranks of torch's default group, else those that the launcher started."""
    if isinstance(comm, Communicator):
        return comm
    if comm is not None:
        raise TypeError(
            f"comm must be a mixcomm.Communicator, not {type(comm).__name__}; "
            "mixcomm.torch.communicator(group) gives that of a process group"
        )
    if not dist.is_initialized():
        return _whole_job()
    if dist.get_backend() == "mixcomm":
        return communicator()
    if dist.group.WORLD not in _communicators:
        _communicators[dist.group.WORLD] = communicator(dist.new_group(backend="mixcomm"))
    return _communicators[dist.group.WORLD]


def on_any(comm: Communicator, flags: Sequence[bool], device: torch.device) -> list[bool]:
    """Whether each flag is set on some rank."""
    votes = torch.tensor(flags, dtype=torch.uint8, device=device)
    comm.all_reduce(votes, op="max")
    return [bool(vote) for vote in votes.tolist()]


def same_on_all(comm: Communicator, data: bytes | memoryview, device: torch.device) -> bool:
    digest = zlib.crc32(data)
    bounds = torch.tensor([digest, -digest], device=device)
    comm.all_reduce(bounds, op="max")
    return not bounds.sum()
