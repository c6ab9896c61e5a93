"""Which parameters of a DDP model are averaged by their optimizer, and so not by DDP."""

import weakref
from dataclasses import dataclass, field

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from mixcomm.communicator import Communicator


@dataclass
class Claim:
    """An optimizer's notice that it averages the gradients of its parameters over `comm`."""

    comm: Communicator
    ranks: set[int]
    """What torch's default group calls the ranks of `comm`."""
    waived: set[Tensor] = field(default_factory=set)
    """The parameters that a plain optimizer has stepped since this one was last used."""
    models: weakref.WeakKeyDictionary[DistributedDataParallel, None] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    """Those that have run since then, in order."""


# Oldest first.
claims: weakref.WeakKeyDictionary[Optimizer, Claim] = weakref.WeakKeyDictionary()


def parameters_of(optimizer: Optimizer) -> set[Tensor]:
    return {param for group in optimizer.param_groups for param in group["params"]}


def is_averaged_elsewhere(ddp: DistributedDataParallel) -> bool:
    """Whether a living mixcomm optimizer averages any of its parameters."""
    return any(not parameters_of(optimizer).isdisjoint(ddp.parameters()) for optimizer in claims)
