"""Which parameters of a DDP model are averaged by their optimizer, and so not by DDP."""

import weakref

from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

averaging_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def is_averaged_elsewhere(ddp: DistributedDataParallel) -> bool:
    """Whether a living mixcomm optimizer averages any of its parameters."""
    held = {id(param) for param in ddp.parameters()}
    groups = (group for optimizer in averaging_optimizers for group in optimizer.param_groups)
    return any(id(param) in held for group in groups for param in group["params"])
