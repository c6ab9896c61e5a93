"""Keeps `torch.compile` out of the methods that torch's C++ calls in the middle of a step."""

from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

import torch

from mixcomm import _torch_private as private

Class = TypeVar("Class", bound=type)
Function = TypeVar("Function", bound=Callable[..., Any])

_CAN_SKIP_FRAMES = private.has("FrameAction", "FrameStrategy", "set_frame_strategy")


def never_compiled(cls: Class) -> Class:
    for name, method in list(vars(cls).items()):
        if isinstance(method, FunctionType):
            setattr(cls, name, uncompiled(method))
    return cls


def wrap_uncompiled(name: str, wrapper: private.Wrapper) -> None:
    """`private.wrap`, for a function of torch's that may run within a compiled step."""
    private.wrap(name, wrapper, finish=uncompiled)


def uncompiled(function: Function) -> Function:
    """`torch.compiler.disable`, without its wrapper or the second that importing Dynamo takes."""
    if not _CAN_SKIP_FRAMES:
        return torch.compiler.disable(function)  # type: ignore[no-any-return, no-untyped-call]
    skip = private.FrameAction.SKIP
    private.set_frame_strategy(function.__code__, private.FrameStrategy(skip, skip))
    setattr(function, private.spelling("dynamo_disable"), True)
    return function
