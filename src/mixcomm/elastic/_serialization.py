"""Nested state as JSON and a list of tensors, so that reading it can run no code."""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mixcomm.elastic._buckets import dense_strides

_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}


def flatten(value: Any, tensors: list[Tensor], path: str) -> Any:
    """Return the JSON, and add to `tensors`. `path` names `value` in an error."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in _SEQUENCES.values():
        items = (flatten(item, tensors, f"{path}[{place}]") for place, item in enumerate(value))
        return [kind.__name__, *items]
    if kind in _MAPPINGS.values():
        pairs = [
            [flatten(key, tensors, f"a key of {path}"), flatten(item, tensors, f"{path}[{key!r}]")]
            for key, item in value.items()
        ]
        return [kind.__name__, *pairs]
    if kind is bytes:
        return ["bytes", value.hex()]
    if isinstance(value, Tensor) and value.layout == torch.strided:
        tensors.append(value.detach())
        dtype = str(value.dtype).removeprefix("torch.")
        return [
            "tensor",
            len(tensors) - 1,
            dtype,
            list(value.shape),
            value.is_cpu,
            *dense_strides(value),
        ]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        tensors.append(torch.from_numpy(np.array(value, order="C").reshape(-1).view(np.uint8)))
        is_scalar = isinstance(value, np.generic)
        return ["array", len(tensors) - 1, value.dtype.str, list(value.shape), is_scalar]
    raise TypeError(
        f"{path} is a {kind.__name__}, which cannot be sent to a new rank without pickling: use "
        "dense tensors, arrays, numbers and strings, and lists, tuples, sets or dicts of them"
    )


def unflatten(node: Any, data: Sequence[Tensor], device: torch.device) -> Any:
    """`data` has the bytes of each tensor. Those that were on a GPU go to `device`."""
    if not isinstance(node, list):
        return node
    kind, *items = node
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](unflatten(item, data, device) for item in items)
    if kind in _MAPPINGS:
        pairs = (
            (unflatten(key, data, device), unflatten(item, data, device)) for key, item in items
        )
        return _MAPPINGS[kind](dict(pairs))
    if kind == "bytes":
        return bytes.fromhex(items[0])
    index, dtype, shape, flag, *strides = items
    if kind == "array":
        array = data[index].numpy().view(dtype).reshape(shape)
        return array[()] if flag else array
    x = data[index].view(getattr(torch, dtype)).reshape(shape).to("cpu" if flag else device)
    return x if list(x.stride()) == strides else x.new_empty_strided(shape, strides).copy_(x)
