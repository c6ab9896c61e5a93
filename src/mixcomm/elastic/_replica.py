"""What every rank of an elastic job holds a copy of."""

import copy
import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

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
        self._keep_buffers()

    def describe(self) -> dict[str, str]:
        """What must be the same on all ranks."""
        tensors = [*self.model.named_parameters(), *self.model.named_buffers()]
        layout = repr([(name, tuple(x.shape), x.dtype) for name, x in tensors]).encode()
        groups = [len(group["params"]) for group in self.optimizer.param_groups]
        count = sum(x.numel() for _, x in tensors)
        return {
            "the model": f"{count} values in layout {hashlib.sha256(layout).hexdigest()[:8]}",
            "the optimizer": f"{type(self.optimizer).__name__} with groups of {groups} tensors",
            "the keys of state=": repr(sorted(self._state)),
            "the sampler": repr(self.sampler and self.sampler._shape()),
        }

    def common_part(self) -> dict[str, Any]:
        """The bulk, which is alike on all ranks also between a backward pass and its step."""
        state = dict(sorted(self.optimizer.state_dict()["state"].items()))
        return {"parameters": list(self.model.parameters()), "optimizer": state}

    def rest(self) -> dict[str, Any]:
        return {
            "buffers": self._buffers,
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
        mine = [*self.model.parameters(), *self.model.buffers()]
        for tensor, value in zip(mine, common["parameters"] + rest["buffers"], strict=True):
            tensor.copy_(value)
        for param, trainable in zip(self.model.parameters(), rest["trainable"], strict=True):
            param.requires_grad_(trainable).grad = None
        self._received = copy.deepcopy(rest) if mid_step else None
        groups = rest["param_groups"]
        self.optimizer.load_state_dict({"state": common["optimizer"], "param_groups": groups})
        self._load_program_state(rest["state"])
        if self.sampler:
            self.sampler.load_state_dict(rest["sampler"])
        self.steps, self.history = rest["steps"], rest["history"]
        self._keep_buffers()

    def end_step(self, members: Mapping[str, Any]) -> None:
        """Count a step that `members` have committed."""
        if not self.history or any(self.history[-1][key] != members[key] for key in members):
            self.history.append({"step": self.steps, **members})
        if self.sampler:
            self.sampler._advance(members["size"], set(members["ranks"]))
        self.steps += 1
        self._keep_buffers()

    def catch_up(self) -> None:
        """At a new rank's first `step`, undo what its loop has now done for the second time."""
        rest, self._received = self._received, None
        if rest is not None:
            for group, sent in zip(self.optimizer.param_groups, rest["param_groups"], strict=True):
                group.update(sent, params=group["params"])
            self._load_program_state(rest["state"])

    def _keep_buffers(self) -> None:
        """A new rank makes the present step's forward pass itself, so it needs them from before."""
        self._buffers = [buffer.detach().clone() for buffer in self.model.buffers()]

    def _program_state(self) -> dict[str, Any]:
        return {
            key: dict(value) if isinstance(value, dict) else value.state_dict()
            for key, value in self._state.items()
        }

    def _load_program_state(self, state: Mapping[str, Any]) -> None:
        for key, value in self._state.items():
            if isinstance(value, dict):
                value.clear()
                value.update(state[key])
            else:
                value.load_state_dict(state[key])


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
