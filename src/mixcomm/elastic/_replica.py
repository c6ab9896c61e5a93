"""What every rank of an elastic job holds a copy of."""

import copy
import hashlib
import zlib
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from mixcomm.elastic._buckets import dense_strides
from mixcomm.elastic._buffers import Buffers, fill
from mixcomm.elastic._sampler import Sampler
from mixcomm.elastic._serialization import flatten

_SHARDING_CLASSES = {"FSDPModule", "FullyShardedDataParallel", "DTensor", "ZeroRedundancyOptimizer"}


class Replica:
    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        state: Mapping[str, Any],
        sampler: Sampler | None,
        steps: int,
    ) -> None:
        _check_model(model, optimizer)
        _check_state(state)
        if not isinstance(sampler, Sampler | None):
            kind = f"{type(sampler).__module__}.{type(sampler).__name__}"
            raise TypeError(f"sampler must be a mixcomm.elastic.Sampler, not {kind}")
        self.model, self.optimizer, self.sampler, self.steps = model, optimizer, sampler, steps
        self.history: list[dict[str, Any]] = []
        self.device = next(model.parameters()).device
        self._state = dict(state)
        self._received: dict[str, Any] | None = None
        flatten(self._program_state(), [], "state")
        self.buffers = Buffers(model)

    def describe(self) -> dict[str, str]:
        """What must be the same on all ranks."""
        tensors = list(self.model.named_parameters())
        layout = repr([(n, tuple(x.shape), dense_strides(x), x.dtype) for n, x in tensors]).encode()
        groups = [len(group["params"]) for group in self.optimizer.param_groups]
        count = sum(x.numel() for _, x in tensors)
        return {
            "the model": f"{count} weights in layout {hashlib.sha256(layout).hexdigest()[:8]}",
            "the optimizer": f"{type(self.optimizer).__name__} with groups of {groups} tensors",
            "the keys of state=": repr(sorted(self._state)),
            "the sampler": repr(self.sampler and self.sampler._shape()),
        }

    def hyperparameters(self) -> int:
        """A checksum of the learning rates and the like."""
        groups = self.optimizer.param_groups
        values = [value for group in groups for key, value in group.items() if key != "params"]
        return zlib.crc32(repr(list(_numbers_in(values))).encode())

    def common_part(self) -> dict[str, Any]:
        """The bulk, which is alike on all ranks also between a backward pass and its step."""
        state = dict(sorted(self.optimizer.state_dict()["state"].items()))
        return {"parameters": list(self.model.parameters()), "optimizer": state}

    def rest(self) -> dict[str, Any]:
        return {
            "buffers": self.buffers.state(),
            "groups": self._groups(),
            "trainable": [param.requires_grad for param in self.model.parameters()],
            "param_groups": self.optimizer.state_dict()["param_groups"],
            "state": self._program_state(),
            "sampler": self.sampler and self.sampler.state_dict(),
            "steps": self.steps,
            "history": self.history,
        }

    @torch.no_grad()
    def load(self, common: Mapping[str, Any], rest: dict[str, Any], *, mid_step: bool) -> None:
        """`mid_step`: the sender had run the part of the loop that comes before `step`."""
        params = list(self.model.parameters())
        for param, value, trains in zip(
            params, common["parameters"], rest["trainable"], strict=True
        ):
            param.copy_(value).requires_grad_(trains).grad = None
        self.buffers.load(rest["buffers"])
        self._received = copy.deepcopy(rest) if mid_step else None
        if rest["groups"] != self._groups():  # The program has added some since it began.
            self.optimizer.param_groups.clear()
            for places in rest["groups"]:
                self.optimizer.add_param_group({"params": [params[place] for place in places]})
        self._load_optimizer(common["optimizer"], rest["param_groups"])
        self._load_program_state(rest["state"])
        if self.sampler:
            self.sampler.load_state_dict(rest["sampler"])
        self.steps, self.history = rest["steps"], rest["history"]

    def end_step(self, members: Mapping[str, Any]) -> None:
        """Count a step that `members` have committed."""
        if not self.history or any(self.history[-1][key] != members[key] for key in members):
            self.history.append({"step": self.steps, **members})
        if self.sampler:
            self.sampler._advance(members["size"], set(members["ranks"]))
        self.steps += 1

    def catch_up(self) -> None:
        """At a new rank's first `step`, undo what its loop has now done for the second time."""
        rest, self._received = self._received, None
        if rest is not None:
            for group, sent in zip(self.optimizer.param_groups, rest["param_groups"], strict=True):
                group.update(sent, params=group["params"])
            self._load_program_state(rest["state"])

    def _groups(self) -> list[list[int]]:
        """The optimizer's parameters, by their places in the model."""
        places = {id(param): place for place, param in enumerate(self.model.parameters())}
        return [[places[id(x)] for x in group["params"]] for group in self.optimizer.param_groups]

    def _load_optimizer(self, state: Mapping[int, Any], groups: list[dict[str, Any]]) -> None:
        """torch casts what it loads to the parameter's dtype, which the senders have not done."""
        self.optimizer.load_state_dict({"state": state, "param_groups": groups})
        for group, sent in zip(self.optimizer.param_groups, groups, strict=True):
            for param, index in zip(group["params"], sent["params"], strict=True):
                for key, value in state.get(index, {}).items():
                    if isinstance(value, Tensor) and key in self.optimizer.state[param]:
                        self.optimizer.state[param][key] = value

    def _program_state(self) -> dict[str, Any]:
        return {
            key: dict(value) if isinstance(value, dict) else value.state_dict()
            for key, value in self._state.items()
        }

    def _load_program_state(self, state: Mapping[str, Any]) -> None:
        for key, value in self._state.items():
            if isinstance(value, dict):
                _update(value, state[key])
            else:
                value.load_state_dict(state[key])


def _numbers_in(value: object) -> Iterator[float]:
    if isinstance(value, list | tuple):
        for each in value:
            yield from _numbers_in(each)
    elif isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1):
        yield float(value)


def _update(mine: dict[Any, Any], theirs: Mapping[Any, Any]) -> None:
    """In place all the way down, since the program may hold a part, as of a `state_dict`."""
    for key in mine.keys() - theirs.keys():
        del mine[key]
    for key, value in theirs.items():
        if isinstance(mine.get(key), dict) and isinstance(value, dict):
            _update(mine[key], value)
        elif not fill(mine.get(key), value):
            mine[key] = value


def _check_model(model: nn.Module, optimizer: Optimizer) -> None:
    for name, value, kind in ("model", model, nn.Module), ("optimizer", optimizer, Optimizer):
        if not isinstance(value, kind):
            raise TypeError(f"{name} must be a torch {kind.__name__}, not {type(value).__name__}")
    params: list[Tensor] = list(model.parameters())
    # By name, since importing these classes takes a second.
    classes = {c.__name__ for x in (*model.modules(), *params, optimizer) for c in type(x).mro()}
    if sharding := sorted(classes & _SHARDING_CLASSES):
        raise TypeError(
            f"the model or its optimizer is sharded ({sharding[0]}), so a rank that dies takes the "
            "only copy of its shard with it: restart such a job from a checkpoint instead"
        )
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        raise TypeError("DataParallel takes the place of DDP: pass it the model itself")
    if "ReplicatedOptimizer" in classes:
        raise TypeError(
            f"{type(optimizer).__name__} communicates by itself, on a fixed set of ranks: use "
            "one of torch's optimizers, and compress with codec="
        )
    if len(devices := {str(param.device) for param in params}) != 1 or devices == {"meta"}:
        raise ValueError(
            f"the model's parameters must be on one real device, not {sorted(devices)}"
        )
    known = set(map(id, params))
    if not all(id(param) in known for group in optimizer.param_groups for param in group["params"]):
        raise ValueError("the optimizer has a parameter that is not the model's")


def _check_state(state: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict, not {type(state).__name__}")
    for key, value in state.items():
        if isinstance(value, Sampler):
            raise TypeError(f"state[{key!r}] is a Sampler: pass it as sampler=")
        has_methods = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
        if not (has_methods or isinstance(value, dict)):
            raise TypeError(
                f"state[{key!r}] is a {type(value).__name__}: it must have state_dict and "
                "load_state_dict, or be a dict, so that a new rank can update it in place"
            )
