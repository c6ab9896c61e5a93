"""From what torch hands to a backend to the Communicator of a new process group."""

import contextlib
import os
import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import Store

from mixcomm import _core
from mixcomm._bootstrap.store_gather import StoreAllGather
from mixcomm._bootstrap.torch_store import TorchStore
from mixcomm._control import ControlPlane
from mixcomm._runtime.context import Context, pass_on, start
from mixcomm._runtime.routing import Table
from mixcomm._startup import connect
from mixcomm.backends.registry import check_name
from mixcomm.communicator import Communicator, context_of
from mixcomm.errors import CommError, PeerLostError
from mixcomm.settings import Settings, gpu_index, load_settings
from mixcomm.torch._group import Group

_PG_OPTIONS = ("backend", "backends", "device")


def create_group(request: Any, pg_options: Any) -> Group:
    """torch calls this on the members of a new group alone."""
    chosen = _read_options(pg_options)
    # torch fills in its default, so that is all there is to tell that no timeout was given.
    if request.timeout != dist.default_pg_timeout or not os.environ.get("MIXCOMM_TIMEOUT"):
        chosen["timeout"] = request.timeout.total_seconds()
    settings = load_settings(rank=request.group_rank, size=request.group_size, **chosen)
    world = dist.group.WORLD
    if not isinstance(world, Group):
        return Group(connect(settings, request.store), request.store)
    parent = context_of(world.comm)
    inherited = {name: getattr(parent.settings, name) for name in _PG_OPTIONS}
    settings = replace(settings, **(inherited | chosen))
    comm = _subgroup(parent, request.global_ranks_in_group, settings, request.store)
    return Group(comm, request.store)


def _read_options(pg_options: Any) -> dict[str, Any]:
    if pg_options is None:
        return {}
    if not isinstance(pg_options, Mapping) or not set(pg_options) <= set(_PG_OPTIONS):
        raise TypeError(
            f"pg_options={pg_options!r}: expected a dict with any of {', '.join(_PG_OPTIONS)}"
        )
    chosen = {name: value for name, value in pg_options.items() if value is not None}
    if (names := chosen.get("backends")) is not None:
        chosen["backends"] = (names,) if isinstance(names, str) else tuple(names)
    if "device" in chosen:
        chosen["device"] = gpu_index(chosen["device"])
    for name in (chosen.get("backend", "auto"), *chosen.get("backends", ())):
        check_name(name)
    return chosen


def _subgroup(
    world: Context, members: Sequence[int], settings: Settings, store: Store
) -> Communicator:
    """`split`, but agreed in the store, since the ranks that are left out take no part.

    So it shares the world's sockets and tuning table, and its errors name global ranks.
    """
    rank, timeout = members.index(world.group.rank), settings.timeout
    secret, deadline = os.fsencode(settings.secret or ""), time.monotonic() + timeout
    gone = partial(_gone, world.group, members)
    gather = StoreAllGather(TorchStore(store), rank, len(members), secret, timeout, deadline, gone)
    control = None
    with contextlib.closing(gather):
        try:
            group_id = gather.gather(secrets.randbits(63) + 1)[0]
            control = world.control.child(group_id, members, settings)
            gather.gather(None)  # All must have made it before any of them uses it.
        except CommError as error:
            cause = type(error)(
                f"new_group({members}) failed; counting within that list, {error}",
                [members[index] for index in error.ranks],
            )
            if control:  # Peers that have got further wait for this rank there.
                pass_on(control.group, cause)
            raise cause from None

        def prepare() -> tuple[ControlPlane, Table | None]:
            control.all_gather(None)  # Closing empties the store, so all must have read it.
            return control, world.table

        return Communicator(start(control.group, prepare))


def _gone(world: _core.Group, members: Sequence[int]) -> list[int]:
    """The places in `members` of the ranks that have died or left the world."""
    dead = []
    try:
        world.check()
    except CommError as error:
        dead = error.ranks if isinstance(error, PeerLostError) else []
    return [place for place, rank in enumerate(members) if rank in dead or world.has_left(rank)]
