"""Taking an optimizer's state out, and putting one in."""

import warnings
from typing import Any, NoReturn

import torch

from mixcomm.optim import _checks, _ddp, _ranks, _state_format
from mixcomm.optim._flat import State
from mixcomm.optim._set_up import ReplicatedOptimizer, moved, zeros_for


class SavingOptimizer(ReplicatedOptimizer):
    def state_dict(self) -> dict[str, Any]:
        """This rank's state. Only with its own does each rank resume exactly."""
        with self.register_state_dict_post_hook(lambda _, saved: self._add_to(saved), prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Another rank's state will do, or one from another number of ranks, or AdamW's."""
        saved: _state_format.Saved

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

    def _add_to(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Give every parameter that trains a full state, so that there is one to load into."""
        keys, states = _checks.members(state_dict["param_groups"]), state_dict["state"]
        in_use = {index: states[key] for index, key in enumerate(keys) if states.get(key)}
        for key, param in zip(keys, _checks.members(self.param_groups), strict=True):
            if states.get(key):
                states[key] = dict(states[key])
            elif param.requires_grad:
                states[key] = self._new_state(param) | {
                    name: zeros_for(param) for name in self._BUFFERS
                }
        saved = _state_format.Saved(
            state_dict["param_groups"], in_use, self._progress, self._per_rank_state()
        )
        return state_dict | _state_format.write(saved, self._ALGORITHM, self._comm, self._device)

    def _per_rank_state(self) -> State:
        return {"errors": self._one_bit.state_dict() if self._laid_out else None}

    def _read(self, state_dict: dict[str, Any]) -> _state_format.Saved:
        saved = _state_format.read(state_dict, self._ALGORITHM, self.param_groups, self._comm.rank)
        for group in saved.groups if saved.is_adams else ():
            _checks.check_options(group, self.defaults, shared=())
        steps = _state_format.steps_of(saved.states, saved.progress)
        if not _ranks.same_on_all(self._comm, steps.encode(), self._device):
            raise ValueError("the ranks are loading states that were saved at different steps")
        return saved

    def _restore(self, saved: _state_format.Saved) -> None:
        params = _checks.members(self.param_groups)
        for index, state in saved.states.items():
            self.state[params[index]] = moved(state, params[index].device, copy=True)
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
            warnings.warn(
                f"{self._ALGORITHM}: the compression errors were reset, since not every one of "
                f"the {self._comm.size} ranks loaded its own state{origin}. Training goes on, but "
                "not bit for bit",
                stacklevel=1,
            )
        else:
            self._one_bit.load_state_dict(per_rank["errors"])
