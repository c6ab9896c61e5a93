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


def differing(comm: Communicator, values: Sequence[int], device: torch.device) -> list[bool]:
    """Whether each value differs between the ranks."""
    own = torch.tensor(values, dtype=torch.int64, device=device)
    bounds = torch.stack([own, -own])
    comm.all_reduce(bounds, op="max")
    return bounds.sum(0).bool().tolist()


def same_on_all(comm: Communicator, data: bytes | memoryview, device: torch.device) -> bool:
    return not differing(comm, [zlib.crc32(data)], device)[0]


def in_default_group(comm: Communicator, device: torch.device) -> set[int]:
    """What torch calls these ranks, or will call them if the launcher is to number them."""
    own = dist.get_rank() if dist.is_initialized() else comm.world_ranks[comm.rank]
    ranks = torch.empty(comm.size, dtype=torch.int64, device=device)
    comm.all_gather(ranks, ranks.new_tensor([own]))
    return set(ranks.tolist())
