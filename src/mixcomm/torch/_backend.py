"""The `c10d.Backend` for torch 2.14 and later, which lives in torch's own ProcessGroup."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from mixcomm import _torch_private as private
from mixcomm._startup import connect
from mixcomm.communicator import Communicator, context_of
from mixcomm.settings import Settings
from mixcomm.torch._backward import Buckets
from mixcomm.torch._collectives import NAME, Collectives
from mixcomm.torch._dynamo import never_compiled
from mixcomm.torch._options import seconds_of
from mixcomm.torch._pairs import Pairs
from mixcomm.torch._shrinking import GroupStore, Survivors
from mixcomm.torch._subgroup import subgroup

_Base: Any = private.Backend
_SHRINK_ABORT = 1  # torch does not export it.
# The wrapper of TORCH_DISTRIBUTED_DEBUG=DETAIL holds only the C++ half of a backend.
_wrapped: "set[Backend]" = set()


@never_compiled
class Backend(Collectives, _Base):  # type: ignore[misc]
    supports_splitting = True
    batch_is_on_gpu = False

    def __init__(self, comm: Communicator, local_ranks: int, store: dist.Store) -> None:
        _Base.__init__(self, comm.rank, comm.size)
        Collectives.__init__(self, comm, Buckets(comm, local_ranks), Pairs(comm, store))
        self.store: dist.Store | None = None
        """The one that `shrink` made for it. torch's groups hold only the C++ half of that."""
        self._local_ranks = local_ranks
        self._survivors = Survivors(comm)
        if dist.get_debug_level() == dist.DebugLevel.DETAIL:
            _wrapped.add(self)

    def getBackendName(self) -> str:
        return NAME

    @property
    def supports_coalescing(self) -> bool:
        """`batch_isend_irecv` then gives one Work, as on NCCL, and else one each, as on Gloo."""
        return self.batch_is_on_gpu

    @property
    def supports_shrinking(self) -> bool:
        return private.has("finish_shrinking", "world")

    @property
    def options(self) -> Any:
        seconds = min(context_of(self.comm).group.timeout, timedelta(days=10_000).total_seconds())
        return _Base.Options(NAME, timedelta(seconds=seconds))

    def split(self, store: dist.Store, ranks: Sequence[int], options: Any) -> Any:
        if self.comm.rank not in ranks:
            return NonMember(-1, 0)
        # The other parts of the split may have been given the same store.
        store = dist.PrefixStore(f"{ranks[0]}", store)
        comm = subgroup(context_of(self.comm), ranks, self._settings(options), store)
        part = Backend(comm, self._local_ranks, store)
        part.replaces = self.replaces
        if (device := self.bound_device_id) is not None:
            part.eager_connect_single_device(device)
        return part

    def merge(self, store: dist.Store, options: Any, rank: int, size: int) -> "Backend":
        comm = connect(replace(self._settings(options), rank=rank, size=size), store)
        return Backend(comm, max(self._local_ranks, comm.local_size), store)

    def shrink(self, ranks: Sequence[int], flags: int = 0, options: Any = None) -> "Backend":
        if options is not None:
            if not isinstance(options, _Base.Options):
                raise TypeError(f"pg_options={options!r}: expected the Options of a torch backend")
            timeout = seconds_of(private.get(options, "timeout"))
            context_of(self._survivors.comm).set_timeout(timeout)
        comm = self._survivors.without(ranks, bool(flags & _SHRINK_ABORT), self.bound_device_id)
        self._survivors = Survivors(self.comm)  # It is no longer for this group to close.
        smaller = Backend(comm, self._local_ranks, store := GroupStore(comm))
        smaller.store, smaller.replaces = store, self.replaces
        smaller.pairs.always = self.pairs.always
        return smaller

    def shutdown(self) -> None:
        _wrapped.discard(self)
        Collectives.shutdown(self)
        self._survivors.comm.close()

    def _get_sequence_number_for_group(self) -> int:
        return self.issued

    def _settings(self, options: Any) -> Settings:
        timeout = private.get(options, "timeout").total_seconds()
        return replace(context_of(self.comm).settings, timeout=timeout)


class NonMember(_Base):  # type: ignore[misc]
    """What `split` gives a rank that it leaves out, since torch would crash on None."""

    def getBackendName(self) -> str:
        return NAME
