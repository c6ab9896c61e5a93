"""What the optimizers share: their parameters, ranks and saved state."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from mixcomm.communicator import Communicator
from mixcomm.compress import CompressedAllReduce
from mixcomm.optim import _callers, _checks, _ranks
from mixcomm.optim._flat import FlatBuffers, ParamGroup, State
from mixcomm.optim._variance import Variance
from mixcomm.torch import _ddp_models


class AveragingOptimizer(torch.optim.Optimizer):
    """Making one, `add_param_group`, `step` and `load_state_dict` are collective."""

    _ALGORITHM: ClassVar[str]
    # The state of each parameter, and that of the optimizer as a whole.
    _BUFFERS: ClassVar[tuple[str, ...]] = ("momentum", "variance")
    _SCALARS: ClassVar[State] = {"step": 0, "variance_step": 0}
    _PROGRESS: ClassVar[State] = {}
    _SHARED: ClassVar[tuple[str, ...]] = ("max_grad_norm",)

    # Otherwise GradScaler leaves out `step` on a rank that overflowed, and the others wait for it.
    _step_supports_amp_scaling = True

    _flat: FlatBuffers
    _variance: Variance
    _one_bit: CompressedAllReduce

    def __init__(self, params: ParamsT, comm: Communicator | None, options: ParamGroup) -> None:
        self._ready = False
        self._laid_out: list[object] = []
        self._progress = dict(self._PROGRESS)
        super().__init__(params, options)
        _checks.check_parameters(_checks.members(self.param_groups))
        self._comm = _ranks.choose(comm)
        self._ranks_compared = self._comm.size == 1
        self._broadcast_parameters(self.param_groups)
        self._ready = True
        _ddp_models.averaging_optimizers.add(self)

    @staticmethod
    def _options(arguments: Mapping[str, Any]) -> ParamGroup:
        """The hyper-parameters among a constructor's arguments."""
        others = ("self", "params", "comm", "__class__")
        return {name: value for name, value in arguments.items() if name not in others}

    def add_param_group(self, param_group: ParamGroup) -> None:
        super().add_param_group(param_group)
        try:
            _checks.check_options(param_group, self.defaults, self._SHARED)
            if self._ready:
                _checks.check_parameters(_checks.members(self.param_groups))
                self._broadcast_parameters([param_group])
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Average the gradients and update the weights. `grad` is left as it is."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            if self._lay_out(lambda param: param.requires_grad or param.grad is not None):
                self._take_step()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """This rank's state. Only with its own does each rank resume exactly."""
        with self.register_state_dict_post_hook(
            lambda _, saved: saved | self._saved_extras(), prepend=True
        ):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Another rank's state will do, or one from another number of ranks, with a warning."""
        # torch would round the tensors to their parameters' dtypes, so they go around it.
        saved: dict[str, Any] = {}

        def set_aside(_: object, given: dict[str, Any]) -> dict[str, Any]:
            _checks.check_state(given, self._ALGORITHM, self.param_groups)
            # Merely looking at `state[param]` leaves an empty entry.
            steps = [given["progress"], [each["step"] for each in given["state"].values() if each]]
            if not _ranks.same_on_all(self._comm, repr(steps).encode(), self._device):
                raise ValueError("the ranks are loading states that were saved at different steps")
            saved.update(given)
            return given | {"state": {}}

        with (
            self.register_load_state_dict_pre_hook(set_aside),
            self.register_load_state_dict_post_hook(lambda _: self._restore(saved), prepend=True),
            torch.no_grad(),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> NoReturn:
        raise TypeError(f"{self._ALGORITHM} holds a communicator: copy or save its state_dict()")

    # Steps

    def _take_step(self) -> None:
        raise NotImplementedError

    def _scaling(self) -> tuple[Tensor | None, bool]:
        """What the gradients must be divided by, and whether a scaler has seen them overflow."""
        return getattr(self, "grad_scale", None), bool(getattr(self, "found_inf", False))

    def _refuse_sparse(self) -> NoReturn:
        raise ValueError(
            f"{self._ALGORITHM} cannot take sparse gradients, since it sends a bit for every "
            "weight: make the embedding with sparse=False; its unused rows still stay as they are"
        )

    def _skip(self) -> None:
        if hasattr(self, "found_inf"):
            _callers.report_overflow(self)
        else:
            warn(f"{self._ALGORITHM} skipped a step: a rank has an inf or NaN gradient")

    def _reset_errors(self) -> None:
        self._one_bit = CompressedAllReduce(self._comm, "1bit", op="avg")

    # Parameters

    @property
    def _device(self) -> torch.device:
        first: Tensor = next(group["params"][0] for group in self.param_groups if group["params"])
        return first.device

    def _broadcast_parameters(self, groups: Sequence[ParamGroup]) -> None:
        params = _checks.members(groups)
        options = [[_plain(group[name]) for name in self.defaults] for group in groups]
        self._require_same([options, [(p.shape, p.dtype) for p in params]])
        for param in params:
            self._comm.broadcast(param.detach(), 0)

    def _require_same(self, description: object) -> None:
        if not _ranks.same_on_all(self._comm, repr(description).encode(), self._device):
            raise ValueError(
                "the ranks differ in their hyper-parameters, or in the shapes, dtypes or "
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
        layout: list[object] = [(id(param), id(group), param.device) for param, group in chosen]
        if chosen and layout != self._laid_out:
            _checks.check_parameters([param for param, _ in chosen])
            self._require_same([param.shape for param, _ in chosen])
            self._before_new_layout()
            for param, _ in chosen:
                self.state[param] = self._SCALARS | _moved(self.state[param], param.device)
            self._flat = FlatBuffers(
                [(p, group, self.state[p]) for p, group in chosen], self._BUFFERS
            )
            self._variance = Variance(self._flat, self._comm)
            self._reset_errors()
            self._laid_out = layout
        return bool(chosen)

    def _before_new_layout(self) -> None:
        pass

    # Saving

    def _saved_extras(self) -> dict[str, Any]:
        return {
            "format": _checks.FORMAT,
            "version": _checks.VERSION,
            "algorithm": self._ALGORITHM,
            "rank": self._comm.rank,
            "size": self._comm.size,
            "progress": dict(self._progress),
            "errors": self._one_bit.state_dict() if self._laid_out else None,
        }

    def _restore(self, saved: dict[str, Any]) -> None:
        keys, params = _checks.members(saved["param_groups"]), _checks.members(self.param_groups)
        for key, param in zip(keys, params, strict=True):
            if state := saved["state"].get(key):
                self.state[param] = _moved(state, param.device, copy=True)
        self._laid_out, self._progress = [], dict(self._PROGRESS)
        started = self._lay_out(lambda _: False)
        self._progress = dict(saved["progress"])
        if not started:
            return
        foreign = (saved["rank"], saved["size"]) != (self._comm.rank, self._comm.size)
        if _ranks.on_any(self._comm, [foreign], self._device)[0]:
            warn(
                f"{self._ALGORITHM}: the compression errors were reset, since not every one of "
                f"the {self._comm.size} ranks loaded its own state (this is that of rank "
                f"{saved['rank']} of {saved['size']}). Training goes on, but not bit for bit"
            )
        else:
            self._one_bit.load_state_dict(saved["errors"])


def _moved(state: State, device: torch.device, *, copy: bool = False) -> State:
    return {
        name: value.to(device, copy=copy) if isinstance(value, Tensor) else value
        for name, value in state.items()
    }


def _plain(option: Any) -> object:
    """An option without what may differ between ranks that agree on it, such as a device."""
    return [*map(_plain, option)] if isinstance(option, Sequence) else float(option)


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
