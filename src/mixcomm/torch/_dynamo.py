"""Keeps `torch.compile` out of the methods that torch's C++ calls in the middle of a step."""

from types import FunctionType
from typing import Any, TypeVar

import torch

Class = TypeVar("Class", bound=type)

_frames: Any = torch._C._dynamo.eval_frame


def never_compiled(cls: Class) -> Class:
    for name, method in list(vars(cls).items()):
        if isinstance(method, FunctionType):
            setattr(cls, name, _disable(method))
    return cls


def _disable(method: Any) -> Any:
    """`torch.compiler.disable`, without its wrapper or the second that importing Dynamo takes."""
    skip = _frames._FrameAction.SKIP
    _frames.set_code_exec_strategy(method.__code__, _frames._FrameExecStrategy(skip, skip))
    method._torchdynamo_disable = True
    return method
