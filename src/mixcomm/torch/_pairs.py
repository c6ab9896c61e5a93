"""Communicators of two ranks, for sends and receives of GPU tensors.

Starting NCCL on a group takes all its ranks, and a send has only two. torch then makes a
communicator for the pair, as it does whenever it has been given no `device_id`.
"""

import threading
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import torch.distributed as dist
from torch import Tensor

from mixcomm._runtime import lifetime
from mixcomm.communicator import Communicator, context_of
from mixcomm.torch._subgroup import subgroup

Messages = list[tuple[Tensor, int]]
Batch = tuple[Communicator, Messages, Messages]


class Pairs:
    """Those of one group, which fail and close with it."""

    def __init__(self, comm: Communicator, store: dist.Store) -> None:
        self.always = False
        """Whether to make them also once the group has started NCCL."""
        self._comm, self._context, self._store = comm, context_of(comm), store
        self._made: dict[int, Communicator] = {}
        self._making: dict[int, threading.Lock] = defaultdict(threading.Lock)

    def are_needed(self) -> bool:
        """Whether messages go to an NCCL backend that the group has not started."""
        dispatcher = self._context.dispatcher
        name = dispatcher.nccl_for_transfers()
        return name is not None and name not in dispatcher.backends.running

    def route(self, peer: int, device: int) -> tuple[Communicator, int]:
        """The communicator for a message, and the peer's rank in it.

        Both ends agree: a rank that makes a pair stays here until its peer has made it too.
        """
        rank, dispatcher = self._comm.rank, self._context.dispatcher
        if peer not in self._made:
            is_wanted = dispatcher.nccl_for_transfers() if self.always else self.are_needed()
            if not is_wanted or peer == rank or peer not in range(self._comm.size):
                return self._comm, peer
            name = dispatcher.choose(None, "pt2pt", device, None)
            with self._making[peer]:
                if peer not in self._made:
                    self._made[peer] = self._make(sorted((rank, peer)), name, device)
        return self._made[peer], int(peer > rank)

    def route_batch(self, sends: Messages, receives: Messages, device: int) -> Iterator[Batch]:
        """An exchange for each peer. Connecting blocks, so all ranks take them in one order."""
        for peer in sorted({peer for _, peer in (*sends, *receives)}):
            comm, rank = self.route(peer, device)
            out, back = ([(x, rank) for x, to in each if to == peer] for each in (sends, receives))
            yield comm, out, back

    def close(self) -> None:
        """A store that lived on would keep its port."""
        self._store = dist.HashStore()

    def _make(self, members: list[int], backend: str, device: int) -> Communicator:
        context = self._context
        context.group.refuse_if_unusable()
        settings = replace(
            context.settings,
            backend=backend,
            backends=(),
            device=device,
            timeout=context.group.timeout,
        )
        pair = subgroup(context, members, settings, dist.PrefixStore(f"{members}", self._store))
        lifetime.forget(context_of(pair))
        context.adopt(context_of(pair))
        return pair
