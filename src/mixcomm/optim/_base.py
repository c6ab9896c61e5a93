"""What the optimizers share: their parameters, ranks and saved state."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim.optimizer import ParamsT

from mixcomm.communicator import Communicator
from mixcomm.compress import CompressedAllReduce
from mixcomm.optim import _callers, _checks, _ddp, _ranks, _replicas, _saved
from mixcomm.optim._flat import FlatBuffers, ParamGroup, State
from mixcomm.optim._variance import Variance


class AveragingOptimizer(torch.optim.Optimizer):
    """Making one, `add_param_group`, `step` and `load_state_dict` are collective."""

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
        self._weights_compared = False
        self._progress = dict(self._PROGRESS)
        super().__init__(params, options)
        _checks.check_parameters(_checks.members(self.param_groups))
        # torch.distributed.checkpoint's flattened form keeps only the keys that a group has.
        self.param_groups[0][_saved.HEADER] = None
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

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Average the gradients and update the weights. `grad` is left as it is."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        _ddp.renew_claim(self)
        with torch.no_grad():
            if self._lay_out(_trains) and not self._is_only_initializing():
                self._require_replicas()
                self._take_step()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """This rank's state. Only with its own does each rank resume exactly."""
        with self.register_state_dict_post_hook(lambda _, saved: self._add_to(saved), prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Another rank's state will do, or one from another number of ranks, or AdamW's."""
        saved: _saved.Saved

        def set_aside(_: object, given: dict[str, Any]) -> dict[str, Any]:
            # torch would round the tensors to their parameters' dtypes, so they go around it.
            nonlocal saved
            saved = self._read(given)
            return given | {"state": {}, "param_groups": saved.groups}

        with (
            self.register_load_state_dict_pre_hook(set_aside),
            self.register_load_state_dict_post_hook(lambda _: self._restore(saved), prepend=True),
            torch.no_grad(),
        ):
            super().load_state_dict(state_dict)
        _ddp.renew_claim(self)

    def __getstate__(self) -> NoReturn:
        raise TypeError(f"{self._ALGORITHM} holds a communicator: copy or save its state_dict()")

    # Steps

    def _take_step(self) -> None:
        raise NotImplementedError

    def _is_only_initializing(self) -> bool:
        """torch.distributed.checkpoint makes a new optimizer's state by a step of zeros."""
        entries = self._flat.entries
        if any(group["lr"] for group in self.param_groups) or any(e.state["step"] for e in entries):
            return False
        gradients = (entry.param.grad for entry in entries)
        is_real = any(grad is None or grad.is_sparse or grad.any() for grad in gradients)
        return not _ranks.on_any(self._comm, [is_real], self._device)[0]

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Otherwise GradScaler leaves out `step` on a rank that overflowed, and the others wait.

        If all ranks see the overflow they had better leave it out: only then does Lightning clip,
        and Accelerate hold back its scheduler. But GradScaler cannot unscale float16.
        """
        has_half = any(p.dtype == torch.float16 for p in _checks.members(self.param_groups))
        return has_half or not _ddp.has_shared_overflows(self)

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
            _callers.report_overflow(self._scaler, self)
        else:
            warn(f"{self._ALGORITHM} skipped a step: a rank has an inf or NaN gradient")

    def _reset_errors(self) -> None:
        self._one_bit = CompressedAllReduce(self._comm, "1bit", op="avg")

    # Parameters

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
        """Whatever shards the parameters may do so at any time before they first take a step."""
        if self._weights_compared or self._has_own_weights():
            return
        params = [entry.param for entry in self._flat.entries]
        _replicas.require_equal(self._comm, params, self._device)
        _replicas.require_telling(self._comm, [p for p in params if p not in self._replicas])
        self._weights_compared = True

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
                self.state[param] = self._new_state(param) | _moved(self.state[param], param.device)
            self._flat = FlatBuffers(
                [(p, group, self.state[p]) for p, group in chosen], self._BUFFERS
            )
            self._variance = Variance(self._flat, self._comm)
            self._reset_errors()
            self._laid_out, self._weights_compared = layout, False
        return bool(chosen)

    def _new_state(self, param: Tensor) -> State:
        """All but the buffers. No key may come later, or a checkpoint could not be loaded in."""
        return self._SCALARS | ({"remainder": _zeros(param)} if param.element_size() < 4 else {})

    def _before_new_layout(self) -> None:
        pass

    # Saving

    def _add_to(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Give every parameter that trains a full state, so that there is one to load into."""
        keys, states = _checks.members(state_dict["param_groups"]), state_dict["state"]
        in_use = {index: states[key] for index, key in enumerate(keys) if states.get(key)}
        for key, param in zip(keys, _checks.members(self.param_groups), strict=True):
            if states.get(key):
                states[key] = dict(states[key])
            elif param.requires_grad:
                states[key] = self._new_state(param) | {
                    name: _zeros(param) for name in self._BUFFERS
                }
        saved = _saved.Saved(
            state_dict["param_groups"], in_use, self._progress, self._per_rank_state()
        )
        return state_dict | _saved.write(saved, self._ALGORITHM, self._comm, self._device)

    def _per_rank_state(self) -> State:
        return {"errors": self._one_bit.state_dict() if self._laid_out else None}

    def _read(self, state_dict: dict[str, Any]) -> _saved.Saved:
        saved = _saved.read(state_dict, self._ALGORITHM, self.param_groups, self._comm.rank)
        for group in saved.groups if saved.is_adams else ():
            _checks.check_options(group, self.defaults, shared=())
        steps = _saved.steps_of(saved.states, saved.progress)
        if not _ranks.same_on_all(self._comm, steps.encode(), self._device):
            raise ValueError("the ranks are loading states that were saved at different steps")
        return saved

    def _restore(self, saved: _saved.Saved) -> None:
        params = _checks.members(self.param_groups)
        for index, state in saved.states.items():
            self.state[params[index]] = _moved(state, params[index].device, copy=True)
        self._laid_out, self._progress = [], dict(self._PROGRESS)
        started = self._lay_out(lambda _: False)
        self._progress.update(saved.progress)
        if started and saved.is_adams:
            self._take_over_from_adam()
        elif started:
            self._restore_errors(saved.per_rank)

    def _take_over_from_adam(self) -> None:
        """Fill in what Adam's state does not have."""

    def _restore_errors(self, per_rank: State) -> None:
        rank, size = per_rank.get("rank"), per_rank.get("size")
        is_foreign = (rank, size) != (self._comm.rank, self._comm.size)
        if _ranks.on_any(self._comm, [is_foreign], self._device)[0]:
            origin = f" (this is that of rank {rank} of {size})" if per_rank else ""
            warn(
                f"{self._ALGORITHM}: the compression errors were reset, since not every one of "
                f"the {self._comm.size} ranks loaded its own state{origin}. Training goes on, but "
                "not bit for bit"
            )
        else:
            self._one_bit.load_state_dict(per_rank["errors"])


def _trains(param: Tensor) -> bool:
    return param.requires_grad or param.grad is not None


def _zeros(param: Tensor) -> Tensor:
    return param.new_zeros(param.shape, dtype=torch.float32)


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
