"""What torch 2.14 does not pass on to a backend in Python. Other backends are not affected."""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from mixcomm import _torch_private as private
from mixcomm.communicator import context_of
from mixcomm.torch._backend import Backend, NonMember
from mixcomm.torch._collectives import NAME, Collectives
from mixcomm.torch._dispatcher import dispatch
from mixcomm.torch._lookup import backends_of, find
from mixcomm.torch._options import DEFAULTS
from mixcomm.torch._work import work_within

_WORK_METHODS = ("is_completed", "is_success", "exception", "result", "synchronize", "source_rank")


@functools.cache
def apply() -> None:
    if private.has("OpType"):
        for name in (*_WORK_METHODS, private.spelling("source_rank")):
            _patch(dist.Work, name, functools.partial(_ask_own_work, name))
    _patch(dist.ProcessGroup, "name", _name)
    _patch(dist.ProcessGroup, "split_group", _split_group)
    for name in ("gather_single", "gather_into_tensor"):
        _patch(dist.ProcessGroup, name, _gather_single)
    private.wrap("split_source", _split_source)
    private.wrap("check_batch", _note_device_of_batch)
    private.wrap("finish_shrinking", _finish_shrinking)


def _patch(cls: type, name: str, replacement: Callable[..., Any]) -> None:
    if (original := getattr(cls, name, None)) is None:
        return

    @functools.wraps(original)
    def method(*args: Any, **named: Any) -> Any:
        return replacement(original, *args, **named)

    setattr(cls, name, method)


def _ask_own_work(name: str, original: Callable[..., Any], work: dist.Work) -> Any:
    """torch hands the program a holder, which passes on `wait` and `get_future` alone.

    Its `is_completed` would never be true, and a receive from any rank could not name the sender.
    """
    has_no_op = private.get(work, "op_type")() == int(private.OpType.UNKNOWN)
    own = work_within(work) if has_no_op and type(work) is dist.Work else None
    return original(work) if own is None else getattr(own, name)()


def _name(original: Callable[..., str], group: dist.ProcessGroup) -> str:
    """torch calls every backend that it does not know "custom"."""
    name = original(group)
    return NAME if name == "custom" and find(group) else name


def _split_group(original: Callable[..., Any], *args: Any, **named: Any) -> Any:
    part = original(*args, **named)
    if part is not None and any(isinstance(each, NonMember) for each in backends_of(part)):
        return None
    return part


def _split_source(proceed: Callable[[], Any], _arguments: dict[str, Any]) -> Any:
    """`new_group` takes a world that can split for NCCL's, and would hand it to NCCL."""
    source = proceed()
    return None if isinstance(source, Backend) else source


def _note_device_of_batch(proceed: Callable[[], Any], arguments: dict[str, Any]) -> None:
    """`batch_isend_irecv` next asks whether the backend coalesces, but not for which device."""
    proceed()
    first = arguments["p2p_op_list"][0]
    if isinstance(backend := find(first.group), Backend):
        backend.batch_is_on_gpu = first.tensor.is_cuda


def _finish_shrinking(proceed: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    """torch would keep the old store, whose host may be dead, and serve one kind of device."""
    if not isinstance(backend := arguments["new_backend"], Backend):
        return proceed()
    world, old = private.world, arguments["group_info"]["process_group"]
    is_world, devices = old is dist.group.WORLD, private.get(old, "device_types")
    # torch mixes up global ranks with those within the group, and does not renumber a new world's.
    before, excluded = dist.get_process_group_ranks(old), arguments["excluded_ranks_set"]
    staying = [name for rank, name in enumerate(before) if rank not in excluded]
    ranks = range(len(staying)) if is_world else staying
    world.pg_map[old] = world.pg_map[old][0], backend.store
    # The count names new groups, so it must stay equal on the ranks that take no part in this.
    count, world.group_count = world.group_count, context_of(backend.comm).group.id
    try:
        group = proceed()
    finally:
        world.group_count = 1 if is_world else count
    world.pg_group_ranks[group] = {name: rank for rank, name in enumerate(ranks)}
    custom = dist.ProcessGroup.BackendType.CUSTOM
    for device in devices:
        private.get(group, "register_backend")(device, custom, backend)
    private.get(group, "set_default_backend")(custom)
    return group


def _gather_single(
    original: Callable[..., Any],
    group: dist.ProcessGroup,
    output: Tensor,
    input: Tensor,
    opts: Any = None,
) -> Any:
    for backend in backends_of(group, input.device.type):
        if isinstance(backend, Collectives):
            return dispatch(backend.gather_single, output, input, opts or DEFAULTS)
    return original(group, output, input, *[opts] * (opts is not None))
