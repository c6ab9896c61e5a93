"""Making sure that all ranks hold the same parameters, whatever may have sharded them."""

import itertools
import warnings
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from mixcomm import _core
from mixcomm._buffers import readable
from mixcomm.communicator import Communicator
from mixcomm.optim import _ranks
from mixcomm.optim._checks import NOT_REPLICATED

_ADVICE = "With tensor or expert parallelism, pass as comm= the ranks that hold the same shards"


def copy_from_rank_0(comm: Communicator, params: Sequence[Tensor], device: torch.device) -> None:
    """Replicas with different seeds look just like shards, unless those are still views."""
    differing = _differing(comm, params, device)
    if not differing:
        return
    sizes = _ranks.differing(comm, [p.untyped_storage().nbytes() for p in differing], device)
    offsets = _ranks.differing(comm, [int(p.storage_offset()) for p in differing], device)
    if any(offset and not size for offset, size in zip(offsets, sizes, strict=True)):
        raise ValueError(
            f"the ranks hold different slices of a tensor as a parameter: {NOT_REPLICATED}. "
            + _ADVICE
        )
    warnings.warn(
        f"{len(differing)} of {len(params)} parameters differ between the ranks, and are replaced "
        "by rank 0's. That is right for replicas with different seeds, but destroys shards. "
        + _ADVICE,
        stacklevel=1,
    )
    for param in differing:
        comm.broadcast(param.detach(), 0)


def require_equal(comm: Communicator, params: Sequence[Tensor], device: torch.device) -> None:
    if differing := _differing(comm, params, device):
        raise ValueError(
            f"the ranks hold different weights in {len(differing)} of {len(params)} parameters, "
            f"the first of shape {tuple(differing[0].shape)}. They are sharded, as by ZeRO, or "
            f"were written to on some ranks alone: {NOT_REPLICATED}. {_ADVICE}. Under DDP, `grad` "
            "and its norm are each rank's own: if the program needs their average, register "
            "torch's allreduce_hook"
        )


def require_telling(comm: Communicator, swapped_in: Sequence[Tensor]) -> None:
    """The shards of a constant tensor are equal, and would stay so for ever if averaged."""
    filled = [param for param in swapped_in if param.numel()]
    if comm.size > 1 and filled and all(param.min() == param.max() for param in filled):
        raise ValueError(
            "parameters were put into param_groups directly, as ZeRO does with its shards, and "
            f"hold constants, so they cannot be told from shards: {NOT_REPLICATED}. If they are "
            "replicas, give them to the constructor or to add_param_group"
        )


def _differing(comm: Communicator, params: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    if comm.size == 1:
        return []
    # `numpy()` would forbid resizing a parameter.
    contents = (_core.Contiguous(readable(p.detach().cpu(), "a parameter")) for p in params)
    digests = [zlib.crc32(each.view()) for each in contents]
    return list(itertools.compress(params, _ranks.differing(comm, digests, device)))
