"""Communicators of two ranks, for single sends and receives of GPU tensors.

Starting NCCL on a group takes all its ranks, and a send has only two. torch then makes a
communicator for the pair, as it does whenever it has been given no `device_id`.
"""

import threading
from collections import defaultdict
from dataclasses import replace

import torch.distributed as dist

from mixcomm._runtime import lifetime
from mixcomm.communicator import Communicator, context_of
from mixcomm.torch._subgroup import subgroup


class Pairs:
    """Those of one group, which fail and close with it."""

    def __init__(self, comm: Communicator, store: dist.Store) -> None:
        self.always = False
        """Whether to make them also once the group has started NCCL."""
        self._comm, self._context, self._store = comm, context_of(comm), store
        self._made: dict[int, Communicator] = {}
        self._making: dict[int, threading.Lock] = defaultdict(threading.Lock)

    def route(self, peer: int, device: int) -> tuple[Communicator, int]:
        """The communicator for a message, and the peer's rank in it.

        Both ends agree: a rank that makes a pair stays here until its peer has made it too.
        """
        rank, dispatcher = self._comm.rank, self._context.dispatcher
        if peer not in self._made:
            if not self.always and dispatcher.nccl_device() is not None:
                return self._comm, peer
            name = dispatcher.choose(None, "pt2pt", device, None)
            is_peer = peer != rank and peer in range(self._comm.size)
            if not (is_peer and name in dispatcher.gpu_backends()):
                return self._comm, peer
            with self._making[peer]:
                if peer not in self._made:
                    self._made[peer] = self._make(sorted((rank, peer)), name, device)
        return self._made[peer], int(peer > rank)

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
