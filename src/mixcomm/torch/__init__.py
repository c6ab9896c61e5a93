"""The `torch.distributed` backend "mixcomm". Before torch 2.14, importing this registers it."""

import torch.distributed as dist

from mixcomm.communicator import Communicator
from mixcomm.torch import _torch_version  # noqa: F401
from mixcomm.torch._compression import register_compression
from mixcomm.torch._hook import CompressionState, bind_states_at_registration, compression_hook
from mixcomm.torch._joining import register
from mixcomm.torch._lookup import collectives_of

__all__ = ["CompressionState", "communicator", "compression_hook", "register_compression"]

register()
bind_states_at_registration()


def communicator(group: dist.ProcessGroup | None = None) -> Communicator:
    """The Communicator behind `group`, by default the world. Their calls share one order."""
    return collectives_of(group).comm
