"""An optimizer's ranks and parameters, and the place of each parameter in its buffers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim.optimizer import ParamsT

from mixcomm.communicator import Communicator
from mixcomm.compress import CompressedAllReduce
from mixcomm.optim import _checks, _ddp, _ranks, _replicas, _state_format
from mixcomm.optim._flat import FlatBuffers, ParamGroup, State
from mixcomm.optim._variance import Variance

# A comparison takes about as long as a step of the optimizer.
_MOST_STEPS_UNCOMPARED = 256


class ReplicatedOptimizer(torch.optim.Optimizer):
    """All its ranks hold the same parameters, with the same options."""

    _ALGORITHM: ClassVar[str]
    # The state of each parameter, and that of the optimizer as a whole.
    _BUFFERS: ClassVar[tuple[str, ...]] = ("momentum", "variance")
    _SCALARS: ClassVar[State] = {"step": 0, "variance_step": 0}
    _PROGRESS: ClassVar[State] = {}
    _SHARED: ClassVar[tuple[str, ...]] = ("max_grad_norm",)

    _flat: FlatBuffers
    _variance: Variance
    _one_bit: CompressedAllReduce

    def __init__(
        self,
        params: ParamsT,
        comm: Communicator | None,
        scaler: GradScaler | None,
        options: ParamGroup,
    ) -> None:
        _checks.check_scaler(scaler)
        self._scaler = scaler
        self._ready = False
        self._laid_out: list[object] = []
        self._replicas: set[Tensor] = set()
        """The parameters that the program gave us, unlike any that were put in their place."""
        self._steps_in_layout = self._next_comparison = 0
        self._progress = dict(self._PROGRESS)
        super().__init__(params, options)
        _checks.check_parameters(_checks.members(self.param_groups))
        # torch.distributed.checkpoint's flattened form keeps only the keys that a group has.
        self.param_groups[0][_state_format.HEADER] = None
        self._comm = _ranks.choose(comm)
        self._ranks_compared = self._comm.size == 1
        self._replicate(self.param_groups)
        _ddp.claim(self, self._comm, self._device)
        self._ready = True

    @staticmethod
    def _options(arguments: Mapping[str, Any]) -> ParamGroup:
        """The hyper-parameters among a constructor's arguments."""
        others = ("self", "params", "comm", "scaler", "__class__")
        return {name: value for name, value in arguments.items() if name not in others}

    def add_param_group(self, param_group: ParamGroup) -> None:
        super().add_param_group(param_group)
        try:
            _checks.check_options(param_group, self.defaults, self._SHARED)
            if self._ready:
                _checks.check_parameters(_checks.members(self.param_groups))
                self._replicate([param_group])
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise

    @property
    def _device(self) -> torch.device:
        first: Tensor = next(group["params"][0] for group in self.param_groups if group["params"])
        return first.device

    def _replicate(self, groups: Sequence[ParamGroup]) -> None:
        params = _checks.members(groups)
        options = [[_plain(group[name]) for name in self.defaults] for group in groups]
        names = [group.get("param_names") for group in groups]
        self._require_same([options, names, [(p.shape, p.dtype) for p in params]])
        _replicas.copy_from_rank_0(self._comm, params, self._device)
        self._replicas.update(params)

    def _require_replicas(self) -> None:
        """At the first step, since parameters may be sharded until then, and ever more rarely."""
        self._steps_in_layout += 1
        if self._steps_in_layout < self._next_comparison or self._has_own_weights():
            return
        params = [entry.param for entry in self._flat.entries]
        _replicas.require_equal(self._comm, params + _ddp.other_replicas(self), self._device)
        if not self._next_comparison:
            _replicas.require_telling(self._comm, [p for p in params if p not in self._replicas])
        steps = self._steps_in_layout
        self._next_comparison = steps + min(steps, _MOST_STEPS_UNCOMPARED)

    def _has_own_weights(self) -> bool:
        return False

    def _require_same(self, description: object) -> None:
        if not _ranks.same_on_all(self._comm, repr(description).encode(), self._device):
            raise ValueError(
                "the ranks differ in their hyper-parameters, or in the names, shapes, dtypes or "
                "requires_grad of their parameters; sharded parameters cannot work"
            )

    def _lay_out(self, trains: Callable[[Tensor], bool]) -> bool:
        """Make room for the parameters that train or once did. False if there are none."""
        chosen = [
            (param, group)
            for group in self.param_groups
            for param in group["params"]
            if self.state.get(param) or trains(param)
        ]
        layout: list[object] = [(id(p), id(group), p.device, p.shape) for p, group in chosen]
        if chosen and layout != self._laid_out:
            _checks.check_parameters([param for param, _ in chosen])
            self._require_same([param.shape for param, _ in chosen])
            self._before_new_layout()
            for param, _ in chosen:
                self.state[param] = self._new_state(param) | moved(self.state[param], param.device)
            self._flat = FlatBuffers(
                [(p, group, self.state[p]) for p, group in chosen], self._BUFFERS
            )
            self._variance = Variance(self._flat, self._comm)
            self._reset_errors()
            self._laid_out, self._steps_in_layout, self._next_comparison = layout, 0, 0
        return bool(chosen)

    def _new_state(self, param: Tensor) -> State:
        """All but the buffers. No key may come later, or a checkpoint could not be loaded in."""
        return self._SCALARS | ({"remainder": zeros_for(param)} if param.element_size() < 4 else {})

    def _before_new_layout(self) -> None:
        pass

    def _reset_errors(self) -> None:
        self._one_bit = CompressedAllReduce(self._comm, "1bit", op="avg")


def zeros_for(param: Tensor) -> Tensor:
    return param.new_zeros(param.shape, dtype=torch.float32)


def moved(state: State, device: torch.device, *, copy: bool = False) -> State:
    return {
        name: value.to(device, copy=copy) if isinstance(value, Tensor) else value
        for name, value in state.items()
    }


def _plain(option: Any) -> object:
    """An option without what may differ between ranks that agree on it, such as a device."""
    return [*map(_plain, option)] if isinstance(option, Sequence) else float(option)
