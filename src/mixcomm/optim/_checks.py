"""Refusing the options and parameters that cannot work."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mixcomm.optim._callers import caller
from mixcomm.optim._flat import ParamGroup

_Rule = tuple[Callable[[float], bool], str]
_NOT_NEGATIVE: _Rule = (lambda value: 0 <= value < math.inf, "0 or more")
_POSITIVE: _Rule = (lambda value: value > 0, "more than 0")
_FRACTION: _Rule = (lambda value: 0 <= value < 1, "at least 0 and less than 1")
_STEPS: _Rule = (lambda value: value >= 1 and value % 1 == 0, "a whole number, 1 or more")
_RULES = {
    "lr": _NOT_NEGATIVE,
    "eps": _POSITIVE,
    "weight_decay": _NOT_NEGATIVE,
    "max_grad_norm": _NOT_NEGATIVE,
    "freeze_step": _STEPS,
    "var_freeze_step": _STEPS,
    "var_update_scaler": _STEPS,
    "local_step_scaler": _STEPS,
    "local_step_clipper": _STEPS,
    "min_coeff": _NOT_NEGATIVE,
    "max_coeff": _POSITIVE,
    "coeff_beta": _FRACTION,
    "factor_min": _POSITIVE,
    "factor_max": _POSITIVE,
    "factor_threshold": _NOT_NEGATIVE,
}
_RANGES = (("min_coeff", "max_coeff"), ("factor_min", "factor_max"))
NOT_REPLICATED = "every rank must hold all the weights, as in plain data parallelism"


def check_options(group: ParamGroup, defaults: ParamGroup, shared: Sequence[str]) -> None:
    """`shared` are the options that one group cannot have to itself."""
    for name, rule in _RULES.items():
        if name in defaults:
            _check_number(name, group[name], rule)
    if not isinstance(group["betas"], Sequence) or len(group["betas"]) != 2:
        raise TypeError(f"betas={group['betas']!r}: expected a pair of numbers")
    for index, beta in enumerate(group["betas"]):
        _check_number(f"betas[{index}]", beta, _FRACTION)
    for low, high in _RANGES:
        if low in defaults and group[low] > group[high]:
            raise ValueError(f"{low}={group[low]} is more than {high}={group[high]}")
    for name in shared:
        if group[name] != defaults[name]:
            raise ValueError(f"{name} holds for the whole optimizer: a group cannot set it")
    if group["amsgrad"]:
        raise ValueError("amsgrad cannot work with a frozen variance")
    if "exp_avg_mask" in group:
        raise ValueError("remove exp_avg_mask: weights with no gradient stay still without it")
    if group.get("non_freeze") and "freeze_step" not in defaults:
        raise ValueError("non_freeze needs communication at every step: use OneBitAdam")


def _check_number(name: str, value: Any, rule: _Rule) -> None:
    holds, wording = rule
    if not isinstance(value, numbers.Real | Tensor):
        raise TypeError(f"{name}={value!r}: expected a number")
    if not holds(float(value)):
        raise ValueError(f"{name}={value}: must be {wording}")


def check_scaler(scaler: object) -> None:
    if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
        raise TypeError(f"scaler must be a torch.amp.GradScaler, not {type(scaler).__name__}")


def check_parameters(params: Sequence[Tensor]) -> None:
    if not params:
        raise ValueError("the optimizer has no parameters")
    if caller("ZeroRedundancyOptimizer"):
        raise ValueError(f"ZeroRedundancyOptimizer shards the parameters: {NOT_REPLICATED}")
    if len(set(params)) != len(params):
        raise ValueError("a parameter appears twice")
    for param in params:
        if sharder := _sharder(param):
            raise ValueError(f"a parameter is sharded ({sharder}): {NOT_REPLICATED}")
        if param.layout != torch.strided:
            raise ValueError("a parameter is sparse: only dense tensors can be compressed")
        if param.is_complex():
            raise TypeError("a parameter is complex: store it as torch.view_as_real gives it")
    if len(devices := {str(param.device) for param in params}) > 1:
        raise ValueError(
            f"the parameters are on {' and '.join(sorted(devices))}: use an optimizer for each"
        )


def _sharder(param: Tensor) -> str | None:
    if type(param).__name__ in ("DTensor", "ShardedTensor"):
        return f"it is a {type(param).__name__}"
    if hasattr(param, "_is_flat_param") or getattr(param, "_fsdp_flattened", False):
        return "by FSDP"
    return "by DeepSpeed ZeRO" if hasattr(param, "ds_id") else None


def members(groups: Sequence[ParamGroup]) -> list[Any]:
    return [param for group in groups for param in group["params"]]
