"""`shrink_group`: the communicator of the ranks that stay, and a store for their group."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from mixcomm._runtime.context import Context
from mixcomm._runtime.shrink import Formation, shrink
from mixcomm.backends._common.control_store import ControlStore
from mixcomm.backends._common.polling import poll
from mixcomm.communicator import Communicator, context_of
from mixcomm.errors import CommTimeoutError, PeerLostError, name_ranks


class Survivors:
    """What is left of one group. It outlasts a `shrink_group` that has named too few ranks."""

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        self._names = comm.world_ranks

    def without(
        self, ranks: Sequence[int], aborts: bool, device: torch.device | None
    ) -> Communicator:
        """`ranks` count within the original group. NCCL starts at once if there is a `device`."""
        context, named = context_of(self.comm), {self._names[rank] for rank in ranks}
        if aborts and not context.engine.is_idle():
            context.group.abort("aborted the calls in flight, to shrink the group")
        excluded = [rank for rank, name in enumerate(self.comm.world_ranks) if name in named]
        self.comm = Communicator(shrink(context, _Connecting(device), excluded))
        gone = set(self._names) - set(self.comm.world_ranks)
        if further := sorted(gone - named):
            # torch would number the new group as if they were in it.
            raise PeerLostError(
                f"the group has also lost {name_ranks(further)}: call shrink_group again, with "
                f"ranks_to_exclude={sorted(map(self._names.index, gone))}",
                further,
            )
        return self.comm


class _Connecting(Formation):
    def __init__(self, device: torch.device | None) -> None:
        self._device = device

    def finish(self, context: Context) -> None:
        if self._device is not None:
            context.start_gpu_backends(self._device.index)


class GroupStore(ControlStore):
    """Every rank has a copy, so it needs no host. For the same reason nothing in it is atomic."""

    def __init__(self, comm: Communicator) -> None:
        super().__init__(context_of(comm).group, "torch")

    def clone(self) -> "GroupStore":
        return self

    def get(self, key: str) -> bytes:
        self.wait([key])
        return super().get(key)

    def wait(self, keys: Sequence[str], *timeout: timedelta) -> None:
        group = self._group
        seconds = timeout[0].total_seconds() if timeout else group.timeout
        poll(lambda: self.check(keys) or group.failed, seconds or None)
        if not self.check(keys):
            group.check()
            raise CommTimeoutError(f"no rank has set {list(keys)} in the store in {seconds:g} s")

    def compare_set(self, key: str, expected: Any, desired: Any) -> Any:
        """Only as a way to read without waiting."""
        if expected != desired:
            raise _not_atomic("compare_set")
        return self.get(key) if self.check([key]) else expected

    def add(self, _key: str, _amount: int) -> int:
        raise _not_atomic("add")

    def delete_key(self, _key: str) -> bool:
        return False


def _not_atomic(method: str) -> Exception:
    return dist.DistStoreError(f"the store of a shrunk group has no {method}: make a TCPStore")
