"""Registers the backend, and makes one of what torch hands over for a new process group."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from mixcomm import _old_torch
from mixcomm import _torch_private as private
from mixcomm._startup import connect
from mixcomm.backends.registry import check_name
from mixcomm.communicator import Communicator, context_of
from mixcomm.settings import load_settings
from mixcomm.torch import _switch
from mixcomm.torch._backward import Buckets
from mixcomm.torch._collectives import NAME
from mixcomm.torch._lookup import find
from mixcomm.torch._old_group import OldBackend, OldGroup
from mixcomm.torch._pairs import Pairs
from mixcomm.torch._subgroup import subgroup

_PG_OPTIONS = ("backend", "backends", "device")


@cache
def register() -> None:
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
    register_module_module_registration_hook(_notice_ddp)
    _old_torch.adapt()


def _create(request: Any, pg_options: Any) -> Any:
    """torch calls this on the members of a new group alone."""
    world = find(dist.group.WORLD)
    with _making_current(request):
        comm = _join(request, _read_options(request, pg_options), world.comm if world else None)
    local_ranks = max(comm.local_size, world.comm.local_size if world else 0)
    if _old_torch.is_in_use() or not private.has("Backend"):
        backend = OldBackend(comm, Buckets(comm, local_ranks), Pairs(comm, request.store))
        return OldGroup(backend, request.store)
    from mixcomm.torch import _backend, _patches

    _patches.apply()
    return _backend.Backend(comm, local_ranks, request.store)


def _making_current(request: Any) -> torch.cuda.device:
    """The GPU of `device_id=`: an NCCL backend that the settings name starts on the current one."""
    is_old = _old_torch.is_in_use()
    device = _old_torch.new_device_id.get() if is_old else request.process_group.bound_device_id
    return torch.cuda.device(device if device and device.type == "cuda" else -1)


def _join(request: Any, chosen: dict[str, Any], world: Communicator | None) -> Communicator:
    settings = load_settings(rank=request.group_rank, size=request.group_size, **chosen)
    for name in (chosen.get("backend", "auto"), *settings.backends):
        check_name(name)
    # A group that lists no members is a world, also if it is a second one beside the default.
    if world is None or not request.global_ranks_in_group:
        comm = connect(settings, request.store)
        _switch.follow(settings.compress)
        return comm
    parent = context_of(world)
    inherited = {name: getattr(parent.settings, name) for name in _PG_OPTIONS if name not in chosen}
    settings = replace(settings, **inherited)
    return subgroup(parent, request.global_ranks_in_group, settings, request.store)


def _read_options(request: Any, pg_options: Any) -> dict[str, Any]:
    pg_options = {} if pg_options is None else pg_options
    if not isinstance(pg_options, Mapping) or not set(pg_options) <= set(_PG_OPTIONS):
        raise TypeError(
            f"pg_options={pg_options!r}: expected a dict with any of {', '.join(_PG_OPTIONS)}"
        )
    chosen = {name: value for name, value in pg_options.items() if value is not None}
    # torch fills in its default, so that is all there is to tell that no timeout was given.
    if request.timeout != dist.default_pg_timeout or not os.environ.get("MIXCOMM_TIMEOUT"):
        chosen["timeout"] = request.timeout.total_seconds()
    return chosen


def _notice_ddp(parent: Module, name: str, _child: Module) -> None:
    """DDP has chosen its group by the time that it takes the model as a submodule."""
    is_ddp = name == "module" and isinstance(parent, DistributedDataParallel)
    if is_ddp and (collectives := find(getattr(parent, "process_group", None))):
        collectives.buckets.watch(parent)
