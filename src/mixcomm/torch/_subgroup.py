"""`split`, but agreed in torch's store, since the ranks that are left out take no part."""

import contextlib
import os
import secrets
import time
from collections.abc import Sequence
from functools import partial

from torch.distributed import Store

from mixcomm import _core
from mixcomm._bootstrap.store_gather import StoreAllGather
from mixcomm._bootstrap.torch_store import TorchStore
from mixcomm._control import ControlPlane
from mixcomm._runtime.context import Context, pass_on, start
from mixcomm._runtime.routing import Table
from mixcomm._runtime.voting import failure_of
from mixcomm.communicator import Communicator
from mixcomm.errors import CommError, PeerLostError
from mixcomm.settings import Settings


def subgroup(
    parent: Context, members: Sequence[int], settings: Settings, store: Store
) -> Communicator:
    """It shares the parent's sockets and tuning table, and its errors name global ranks."""
    rank, timeout = members.index(parent.group.rank), settings.timeout
    secret, deadline = os.fsencode(settings.secret or ""), time.monotonic() + timeout
    gone = partial(_gone, parent.group, members)
    gather = StoreAllGather(TorchStore(store), rank, len(members), secret, timeout, deadline, gone)
    control = None
    with contextlib.closing(gather):
        try:
            group_id = gather.gather(secrets.randbits(63) + 1)[0]
            control = parent.control.child(group_id, members, settings)
            gather.gather(None)  # All must have made it before any of them uses it.
        except CommError as error:
            world_ranks = _world_ranks(parent.group, members)
            cause = type(error)(
                f"new_group({world_ranks}) failed; counting within that list, {error}",
                [world_ranks[index] for index in error.ranks],
            )
            if control:  # Peers that have got further wait for this rank there.
                pass_on(control.group, cause)
            raise cause from None

        def prepare() -> tuple[ControlPlane, Table | None]:
            control.all_gather(None)  # Closing empties the store, so all must have read it.
            return control, parent.table

        return Communicator(start(control.group, prepare))


def _gone(parent: _core.Group, members: Sequence[int]) -> list[int]:
    """The places in `members` of the ranks that have died or left the parent."""
    error = failure_of(parent)
    dead = error.ranks if isinstance(error, PeerLostError) else []
    pairs = enumerate(zip(members, _world_ranks(parent, members), strict=True))
    return [place for place, (rank, name) in pairs if name in dead or parent.has_left(rank)]


def _world_ranks(parent: _core.Group, members: Sequence[int]) -> list[int]:
    names = parent.world_ranks
    return [names[rank] for rank in members]
