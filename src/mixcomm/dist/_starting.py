"""Making the world and its subgroups, under any launcher that mixcomm knows."""

import os
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import HashStore, Store, TCPStore

from mixcomm._bootstrap.environment import Placement, detect, with_master
from mixcomm._launcher.local import free_port
from mixcomm._startup import init
from mixcomm.backends.registry import check_name
from mixcomm.communicator import context_of
from mixcomm.torch._collectives import NAME

Options = Mapping[str, Any] | None

_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_LOOPBACK = "127.0.0.1"


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: timedelta | None = None,
    world_size: int = -1,
    rank: int = -1,
    store: Store | None = None,
    *,
    pg_options: Options = None,
    device_id: torch.device | int | None = None,
) -> None:
    """Make torch's default group, on mixcomm. `backend` takes the calls that name none."""
    options = _with_backend(pg_options, backend)
    if init_method is None and store is None and rank == world_size == -1:
        if not all(map(os.environ.get, _VARIABLES)):
            discover(timeout)
        place = detect()
        assert place is not None
        rank, world_size, store = place.rank, place.size, _own_store(place, timeout)
    dist.init_process_group(
        NAME, init_method, timeout, world_size, rank, store, pg_options=options, device_id=device_id
    )


def _own_store(place: Placement, timeout: timedelta | None) -> Store | None:
    """A store for the jobs that `env://` does not suit, which has rank 0 serve one."""
    if place.size == 1:
        return HashStore()
    if place.is_first_on_master is None:
        return None
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    timeout = timeout or dist.default_pg_timeout
    return TCPStore(address, port, place.size, place.is_master, timeout, multi_tenant=True)


def discover(timeout: timedelta | None = None) -> dict[str, str]:
    """Set the variables of `env://` that the launcher did not, and return those."""
    place = detect() or with_master(Placement(0, 1, "none", local_rank=0))
    address, port, local_rank = place.master_addr, place.master_port, place.local_rank
    if place.is_first_on_master is not None and not os.environ.get("MASTER_ADDR"):
        address = None  # torch needs rank 0's.
    if address is None or port is None:
        # The ranks meet as `mixcomm.init` does, which also finds a route to rank 0 that works.
        with init(backend="native", timeout=timeout) as comm:
            mine = [address or context_of(comm).control.address or _LOOPBACK, port or free_port()]
            (address, port), local_rank = context_of(comm).all_gather(mine)[0], comm.local_rank
    values = dict(zip(_VARIABLES, (place.rank, place.size, address, port), strict=True))
    values["LOCAL_RANK"] = local_rank
    new = {n: str(v) for n, v in values.items() if v is not None and not os.environ.get(n)}
    os.environ.update(new)
    return new


def new_group(
    ranks: Sequence[int] | None = None,
    timeout: timedelta | None = None,
    backend: str | None = None,
    pg_options: Options = None,
    *more: Any,
    **named: Any,
) -> Any:
    """torch's `new_group`. `backend` takes the group's calls that name none."""
    options = _with_backend(pg_options, backend)
    return dist.new_group(ranks, timeout, NAME, options, *more, **named)


def new_subgroups(
    group_size: int | None = None,
    group: dist.ProcessGroup | None = None,
    timeout: timedelta | None = None,
    backend: str | None = None,
    pg_options: Options = None,
    group_desc: str | None = None,
) -> Any:
    """Cut `group` into groups of `group_size` ranks. Return this rank's, and all of them."""
    options = _with_backend(pg_options, backend)
    return dist.new_subgroups(  # type: ignore[no-untyped-call]
        group_size, group, timeout, NAME, options, group_desc
    )


def new_subgroups_by_enumeration(
    ranks_per_subgroup_list: list[list[int]],
    timeout: timedelta | None = None,
    backend: str | None = None,
    pg_options: Options = None,
    group_desc: str | None = None,
) -> Any:
    """Make a group of each list of ranks. Return this rank's, and all of them."""
    options = _with_backend(pg_options, backend)
    return dist.new_subgroups_by_enumeration(  # type: ignore[no-untyped-call]
        ranks_per_subgroup_list, timeout, NAME, options, group_desc
    )


def _with_backend(pg_options: Options, backend: str | None) -> dict[str, Any]:
    if not isinstance(pg_options, Mapping | None):
        raise TypeError(f"pg_options must be a dict, not {type(pg_options).__name__}")
    options = dict(pg_options or {})
    if backend not in (None, NAME):
        check_name(backend)
        if options.setdefault("backend", backend) != backend:
            raise ValueError(f"backend={backend!r} contradicts pg_options={pg_options!r}")
    return options
