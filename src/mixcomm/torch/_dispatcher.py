"""Shows torch's dispatcher a call that did not come through it.

Such calls come from `mixcomm.dist`, and from torch before 2.14. As an operator of its own, a call
reaches the profiler and dispatch modes, a tensor subclass unwraps it, and a meta tensor skips it.
That takes several microseconds, so it is done only where one of those is there.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from mixcomm import _torch_private as private
from mixcomm.torch._dynamo import uncompiled
from mixcomm.torch._work import TorchWork, joint_work


def _check_or_never(name: str) -> Callable[[], bool]:
    return getattr(private, name) if private.has(name) else bool


_is_in_dispatch_mode = _check_or_never("is_in_dispatch_mode")
_is_jit_tracing = _check_or_never("is_jit_tracing")
_is_profiling = _check_or_never("is_profiling")

_library: Any = torch.library.Library("mixcomm", "FRAGMENT")  # type: ignore[no-untyped-call]


class _InProgress(threading.local):
    call: Callable[[Sequence[Tensor]], None] | None = None


_in_progress = _InProgress()


def may_bypass(*values: Any) -> bool:
    """Whether the dispatcher has no part to play in a call with these arguments."""
    if _is_in_dispatch_mode() or _is_profiling() or _is_jit_tracing():
        return False
    return are_plain(values)


@uncompiled
def dispatch(method: Any, *args: Any) -> TorchWork:
    """Call a method of a `Collectives`."""
    if may_bypass(*args):
        work: TorchWork = method(*args)
        return work
    if _is_jit_tracing() or (_is_in_dispatch_mode() and private.proxy_mode()):
        raise RuntimeError(
            f"{method.__name__} cannot be traced, and would be missing from the graph: use torch's "
            "functional collectives, or torch.distributed on torch 2.14 or newer"
        )
    # A subclass that holds several tensors makes the call for each.
    works: list[TorchWork] = []
    outer = _in_progress.call
    _in_progress.call = lambda plain: works.append(method(*_replaced(args, iter(plain))))
    try:
        _operator(method.__name__)(list(_tensors_in(args)))
    finally:
        _in_progress.call = outer
    return works[0] if len(works) == 1 else joint_work([*filter(None, works)], method.__self__.comm)


@cache
def _operator(name: str) -> Any:
    _library.define(f"{name}(Tensor[] tensors) -> ()")
    _library.impl(name, _kernel, "CompositeExplicitAutograd")
    _library.impl(name, lambda _tensors: None, "Meta")
    return getattr(torch.ops.mixcomm, name).default


@uncompiled
def _kernel(tensors: Sequence[Tensor]) -> None:
    if _in_progress.call is None:
        raise RuntimeError("mixcomm's operators cannot be recorded and run later")
    _in_progress.call(tensors)


def are_plain(values: Sequence[Any]) -> bool:
    for value in values:
        kind = type(value)
        if kind is Tensor or kind is Parameter:
            if value.is_meta:
                return False
        elif kind is list or kind is tuple:
            if not are_plain(value):
                return False
        elif issubclass(kind, Tensor):
            return False
    return True


def _tensors_in(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif type(value) in (list, tuple):
            yield from _tensors_in(value)


def _replaced(value: Any, tensors: Iterator[Tensor]) -> Any:
    if type(value) in (list, tuple):
        return [_replaced(each, tensors) for each in value]
    return next(tensors) if isinstance(value, Tensor) else value
