"""The form in which the optimizers' state is saved, and reading all the forms that they take.

Version 2 is shaped by torch.distributed.checkpoint, which keeps only `state` and `param_groups`,
loads just the keys that a new optimizer's state has, and saves one rank's value for each key.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from mixcomm.communicator import Communicator
from mixcomm.optim import _adam_state
from mixcomm.optim._checks import members
from mixcomm.optim._flat import ParamGroup, State

FORMAT = "mixcomm-optimizer"
VERSION = 2
# The key, in the first parameter group, of all that belongs to no parameter.
HEADER = "mixcomm"
# A checkpoint has a key for this many ranks at least, so that a larger job finds those it asks for.
_RANKS_WITH_A_KEY = 64


@dataclass
class Saved:
    """A state of any form. Parameters go by their place in the optimizer."""

    groups: list[ParamGroup]
    states: dict[int, State]
    progress: State
    per_rank: State = field(default_factory=dict)
    """What differs between ranks, with the "rank" and "size" of the one that saved it."""
    is_adams: bool = False


def write(saved: Saved, algorithm: str, comm: Communicator, device: torch.device) -> dict[str, Any]:
    """All of a state_dict but `state`, where any entry that `saved` lacks is only a blank."""
    states, progress = saved.states, saved.progress
    label = {"format": FORMAT, "version": VERSION, "algorithm": algorithm}
    own = saved.per_rank | {
        "rank": comm.rank,
        "size": comm.size,
        "steps": steps_of(states, progress),
    }
    has_stepped = any(state["step"] for state in states.values())
    spare = range(comm.size, _RANKS_WITH_A_KEY if has_stepped else 0)
    ranks = {str(comm.rank): _pack(own, device)} | {str(rank): () for rank in spare}
    header = label | {"in_use": json.dumps([*states]), "progress": dict(progress), "ranks": ranks}
    return label | {"param_groups": [saved.groups[0] | {HEADER: header}, *saved.groups[1:]]}


def steps_of(states: Mapping[int, State], progress: State) -> str:
    """Equal for states that were saved at the same point of a run."""
    steps = sorted((index, state["step"]) for index, state in states.items())
    return repr([sorted(progress.items()), steps])


def read(
    state_dict: Mapping[str, Any], algorithm: str, own_groups: Sequence[ParamGroup], rank: int
) -> Saved:
    groups = state_dict.get("param_groups")
    header = (groups[0].get(HEADER) if groups else None) or {}
    label = {**header, **state_dict}
    is_adams = "format" not in label and _adam_state.is_adams(state_dict)
    if not is_adams:
        _check_label(label, algorithm)
    groups = [dict(group) for group in state_dict["param_groups"]]
    sizes = [[len(group["params"]) for group in each] for each in (groups, own_groups)]
    if sizes[0] != sizes[1]:
        raise ValueError(f"the state has groups of {sizes[0]} parameters, not {sizes[1]}")
    keys, params = members(groups), members(own_groups)
    by_key = {key: _state_of(state_dict["state"], key) for key in keys}
    if is_adams:
        groups, by_key = _adam_state.convert(groups, by_key, own_groups)
    groups[0][HEADER] = None
    # Merely looking at `state[param]` leaves an empty entry.
    states = {index: by_key[key] for index, key in enumerate(keys) if by_key.get(key)}
    _check_shapes(states, params)
    if is_adams:
        return Saved(groups, states, {}, is_adams=True)
    if label["version"] == 1:
        per_rank = {key: label.get(key) for key in ("rank", "size", "errors", "weights")}
        return Saved(groups, states, label["progress"], per_rank)
    if not header:
        raise ValueError(f'the state is damaged: its first parameter group has no "{HEADER}"')
    in_use = json.loads(header["in_use"])
    # `set_state_dict` drops the state of a frozen parameter, and a dictionary that is empty.
    if lost := [i for i in in_use if i not in states and params[i].requires_grad]:
        raise ValueError(f"the state is damaged: it lacks the moments of parameter {lost[0]}")
    states = {index: states[index] for index in in_use if index in states}
    progress = header.get("progress", {})
    return Saved(groups, states, progress, _part_for(rank, header, steps_of(states, progress)))


def _part_for(rank: int, header: State, steps: str) -> State:
    """Its own, or else any. What was loaded into may still hold a part from other steps."""
    parts = [_unpack(packed) for packed in header["ranks"].values() if packed]
    current = [part for part in parts if part["steps"] == steps]
    return min(current, key=lambda part: part["rank"] != rank, default={})


def _pack(part: State, device: torch.device) -> tuple[Tensor, ...]:
    """A description in JSON, and then its tensors, which a new optimizer need not foresee.

    A checkpoint stores a tuple whole. With `full_state_dict` it does look inside, and then takes
    nothing but tensors that it has no place for.
    """
    tensors: list[Tensor] = []

    def refer(tensor: Tensor) -> State:
        tensors.append(tensor)
        return {"tensor": len(tensors)}

    text = json.dumps(part, default=refer).encode()
    return torch.tensor(list(text), dtype=torch.uint8, device=device), *tensors


def _unpack(packed: Sequence[Tensor]) -> State:
    def follow(value: State) -> object:
        return packed[value["tensor"]] if "tensor" in value else value

    part: State = json.loads(bytes(packed[0].tolist()), object_hook=follow)
    return part


def _state_of(states: Mapping[Any, State], key: Any) -> State:
    """torch.distributed.checkpoint loads tensors under the key 0, but numbers under "0"."""
    return {**states.get(key, {}), **states.get(str(key), {})}


def _check_label(label: Mapping[str, Any], algorithm: str) -> None:
    if label.get("format") != FORMAT:
        raise ValueError(
            "this is not the state of a mixcomm optimizer, or of torch's Adam or AdamW: "
            f'no format "{FORMAT}"'
        )
    if label.get("version") not in range(1, VERSION + 1):
        raise ValueError(
            f"the state has version {label.get('version')}, and this mixcomm reads up to "
            f"{VERSION}: upgrade mixcomm"
        )
    if label["algorithm"] != algorithm:
        raise ValueError(f"the state is that of {label['algorithm']}, not {algorithm}")


def _check_shapes(states: Mapping[int, State], params: Sequence[Tensor]) -> None:
    for index, state in states.items():
        for value in state.values():
            if isinstance(value, Tensor) and value.shape != params[index].shape:
                raise ValueError(
                    f"parameter {index} has shape {tuple(params[index].shape)}, "
                    f"but {tuple(value.shape)} in the state"
                )
