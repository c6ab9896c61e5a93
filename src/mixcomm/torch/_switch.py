"""`MIXCOMM_COMPRESS`: compresses each DDP or FSDP2 model at its first forward pass.

By then the script has had its chance to register hooks of its own. No function of torch's that is
wrapped here runs in a later pass, so those cost nothing.
"""

import warnings
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch.distributed as dist
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from mixcomm import _switch_notices as notices
from mixcomm import _torch_private as private
from mixcomm._bootstrap.environment import detect
from mixcomm.settings import Compression
from mixcomm.torch import _fsdp
from mixcomm.torch._compression import register_compression
from mixcomm.torch._ddp_models import is_averaged_elsewhere
from mixcomm.torch._dynamo import wrap_uncompiled
from mixcomm.torch._hook import HookTakenError
from mixcomm.torch._lookup import find

# Stochastic rounding keeps nothing that a checkpoint would have to hold.
_SEED = 0
_JOIN = "a hook cannot follow Join's divide_by_initial_world_size=False"

Proceed = Callable[[], Any]

_setting: Compression | None = None
_switched: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
_seen: weakref.WeakSet[Module] = weakref.WeakSet()


def follow(setting: Compression | None) -> None:
    """Take the setting that the ranks of a new world have agreed on."""
    global _setting
    _setting = setting
    if setting:
        notices.note_own_group()
        _wrap_torch()


@cache
def _wrap_torch() -> None:
    wrap_uncompiled("ddp_first_forward", _after_ddp_begins)
    wrap_uncompiled("ddp_python_reducer", _after_ddp_begins)
    wrap_uncompiled("ddp_join", _after_ddp_joins)
    wrap_uncompiled("fsdp_first_forward", _after_fsdp_begins)
    wrap_uncompiled("register_comm_hook", _refuse_late_hook)
    wrap_uncompiled("ddp_getstate", _copy_without_hook)


def _after_ddp_begins(proceed: Proceed, arguments: dict[str, Any]) -> None:
    proceed()  # It registers the hook of optimizers that run in backward.
    _switch(arguments["self"], "DDP", _compress_ddp)


def _after_ddp_joins(proceed: Proceed, arguments: dict[str, Any]) -> Any:
    """Under Join, a rank with no inputs at all never runs a forward pass."""
    join_hook, ddp = proceed(), arguments["self"]
    _switch(ddp, "DDP", _compress_ddp)
    if ddp in _switched and not _divides_by_world_size(ddp):
        warnings.warn(f"MIXCOMM_COMPRESS has given this model a hook, and {_JOIN}", stacklevel=1)
    return join_hook


def _after_fsdp_begins(proceed: Proceed, arguments: dict[str, Any]) -> None:
    proceed()
    _switch(private.get(arguments["self"], "fsdp_modules")[0], "FSDP2", _compress_fsdp)


def _switch(model: Module, kind: str, compress: Callable[[Any, Compression], str]) -> None:
    """`compress` returns what it has compressed, or raises the reason why it cannot."""
    if _setting is None or model in _seen:
        return
    _seen.add(model)
    try:
        notices.say_compressed(compress(model, _setting))
    except (TypeError, ValueError, HookTakenError) as reason:
        notices.say_left_alone(kind, str(reason))


def _compress_ddp(ddp: DistributedDataParallel, setting: Compression) -> str:
    _check_groups([ddp.process_group])
    if not _divides_by_world_size(ddp):
        raise ValueError(_JOIN)
    if is_averaged_elsewhere(ddp):
        raise ValueError("a mixcomm optimizer averages this model's gradients, and compresses them")
    register_compression(ddp, setting.gradients, seed=_SEED)
    _switched.add(ddp)
    unused = f"; weights={setting.weights} is only for FSDP2" if setting.weights else ""
    return f"DDP's gradients with {setting.gradients}{unused}"


def _divides_by_world_size(ddp: DistributedDataParallel) -> bool:
    return getattr(ddp, private.spelling("divides_by_world_size"), True)


def _compress_fsdp(model: Module, setting: Compression) -> str:
    _check_groups(_fsdp.process_groups(model))
    register_compression(model, setting.gradients, setting.weights, seed=_SEED)
    weights = f", and its weights with {setting.weights}" if setting.weights else ""
    return f"FSDP2's gradients with {setting.gradients}{weights}"


def _check_groups(groups: Sequence[dist.ProcessGroup]) -> None:
    if not (groups := [group for group in groups if group.size() > 1]):
        raise ValueError("its group has only one rank")
    comms = []
    for group in groups:
        if (collectives := find(group)) is None:
            raise ValueError(f"its group is {dist.get_backend(group)}'s, not mixcomm's")
        comms.append(collectives.comm)
    if all(comm.local_size == comm.size for comm in comms) and _job_spans_hosts():
        raise ValueError("its group lies within one host, where exact calls are faster")


def _job_spans_hosts() -> bool:
    if world := find(dist.group.WORLD):
        return world.comm.local_size < world.comm.size
    place = detect()
    return place is not None and place.local_size not in (None, place.size)


def _refuse_late_hook(proceed: Proceed, arguments: dict[str, Any]) -> None:
    if arguments["self"] in _switched:
        raise RuntimeError(
            "MIXCOMM_COMPRESS has given this model a communication hook, and DDP takes only one: "
            "register yours before the first forward pass, or unset the variable"
        )
    proceed()


def _copy_without_hook(proceed: Proceed, arguments: dict[str, Any]) -> Any:
    """A copy or a pickle is of a model that has not run yet, and holds nothing of mixcomm's."""
    state = proceed()
    if arguments["self"] in _switched:
        state |= {private.spelling("comm_hooks"): [], private.spelling("has_run_forward"): False}
    return state
