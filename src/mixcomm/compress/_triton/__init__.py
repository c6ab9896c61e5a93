"""Fused kernels for GPUs. Every module here imports Triton, but the package itself does not."""

import importlib.util
import warnings
from collections.abc import Callable
from typing import TypeVar

import torch

_T = TypeVar("_T")

# Below this, Triton's compiler may end the process instead of raising. Inductor has the same limit.
_OLDEST_GPU = (7, 0)

_failures: dict[torch.device, Exception] = {}


def if_it_works(trial: Callable[[], _T], device: torch.device) -> _T | None:
    """The result of `trial`, which imports kernels and runs some on memory of its own."""
    if device in _failures or importlib.util.find_spec("triton") is None:
        return None
    try:
        _check_age(device)
        return trial()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        if _failures.setdefault(device, error) is error:  # Two threads may get here.
            warnings.warn(
                f"Triton cannot run mixcomm's kernels on {device}, so compression and the 1-bit "
                f"optimizers use slower torch operations. {type(error).__name__}: {error}",
                stacklevel=1,
            )
        return None


def _check_age(device: torch.device) -> None:
    if device.type != "cuda" or torch.version.hip:
        return
    if (capability := torch.cuda.get_device_capability(device)) < _OLDEST_GPU:
        raise RuntimeError(f"the GPU's compute capability is {capability}, below {_OLDEST_GPU}")
