"""Before 2.14, torch's functions take a backend in Python for a whole ProcessGroup."""

import warnings
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from mixcomm import _torch_private as private

NAME = "mixcomm"

# Not in `bound_device_id`, from which a device mesh concludes that it can split the group.
_device_ids: "weakref.WeakKeyDictionary[object, torch.device]" = weakref.WeakKeyDictionary()
new_device_id: ContextVar[torch.device | None] = ContextVar("new_device_id", default=None)
"""That of the group which is being made, since torch does not tell the backend."""


def is_in_use() -> bool:
    return torch.__version__ < "2.14"


@cache
def adapt() -> None:
    """Wrap the functions that would pass over such a group."""
    if is_in_use():
        private.wrap("new_group_helper", _warn_of_other_backends)
        private.wrap("new_group_helper", _bind_device)
        private.wrap("new_group_with_tag", _inherit_device)
        private.wrap("set_pg_timeout", _set_timeout)


def _warn_of_other_backends(proceed: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    asked = str(arguments["backend"])
    names = {pair.rpartition(":")[2] for pair in asked.lower().split(",")}
    if NAME in names and len(names) > 1:
        warnings.warn(
            f"{asked!r} needs torch 2.14. On {torch.__version__} a group has one backend in Python "
            "or none, so mixcomm carries the tensors of all devices",
            stacklevel=2,
        )
    return proceed()


def _bind_device(proceed: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    """torch gives `device_id` to a group of its own, which it then drops for ours."""
    new_device_id.set(device := arguments["device_id"])
    group, store = proceed()
    if device is not None and isinstance(group, dist.ProcessGroup) and group.name() == NAME:
        _device_ids[group] = device
        private.get(group, "get_backend")(device).eager_connect_single_device(device)
    return group, store


def _inherit_device(proceed: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    if arguments["device_id"] is None and dist.is_initialized():
        arguments["device_id"] = _device_ids.get(dist.group.WORLD)
    return proceed()


def _set_timeout(proceed: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    group = arguments["group"] or dist.group.WORLD
    if isinstance(group, dist.ProcessGroup) and group.name() == NAME:
        return group.set_timeout(arguments["timeout"])
    return proceed()
