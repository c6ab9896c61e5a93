"""Reading the state of torch's AdamW as that of a 1-bit optimizer."""

from collections.abc import Mapping, Sequence
from typing import Any

from mixcomm.optim._flat import ParamGroup, State, quotient

# What torch's Adam has in a group, and the 1-bit optimizers do not.
_TORCH_OPTIONS = (
    "maximize",
    "foreach",
    "capturable",
    "differentiable",
    "fused",
    "decoupled_weight_decay",
)


def is_adams(state_dict: Mapping[str, Any]) -> bool:
    """Of torch's optimizers, only Adam and AdamW have both of these options."""
    groups = state_dict.get("param_groups", ())
    return bool(groups) and all({"amsgrad", "maximize"} <= group.keys() for group in groups)


def convert(
    groups: Sequence[ParamGroup], states: Mapping[Any, State], own_groups: Sequence[ParamGroup]
) -> tuple[list[ParamGroup], dict[Any, State]]:
    """Adam's options win, as in any loading, and `own_groups` give those that it lacks."""
    new_groups, new_states = [], {}
    for group, own in zip(groups, own_groups, strict=True):
        _check_equivalent(group)
        new_groups.append(own | {k: v for k, v in group.items() if k not in _TORCH_OPTIONS})
        for key in group["params"]:
            if state := states.get(key):
                new_states[key] = _convert_moments(state, new_groups[-1])
    return new_groups, new_states


def _check_equivalent(group: ParamGroup) -> None:
    if group["maximize"]:
        raise ValueError("the state is that of an Adam with maximize=True: negate the loss instead")
    # Before torch 2.6 a state did not say, and Adam's cannot be told from AdamW's.
    if group["weight_decay"] and not group.get("decoupled_weight_decay", True):
        raise ValueError(
            "the state is that of an Adam that adds its weight decay to the gradient, and the "
            "1-bit optimizers decouple it as AdamW does. To go on all the same, set "
            '"decoupled_weight_decay" to True in the state\'s param_groups'
        )


def _convert_moments(state: State, group: ParamGroup) -> State:
    if not state.keys() >= {"step", "exp_avg", "exp_avg_sq"}:
        raise ValueError(f"the state has {', '.join(state)} where Adam has exp_avg and exp_avg_sq")
    step = int(state["step"])
    first, second = (
        1 - float(beta) ** step if step and group["bias_correction"] else 1
        for beta in group["betas"]
    )
    return {
        "step": step,
        "variance_step": step,
        "momentum": quotient(state["exp_avg"].float(), first),
        "variance": quotient(state["exp_avg_sq"].float(), second),
    }
