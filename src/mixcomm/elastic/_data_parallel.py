"""`DataParallel`: the step, and how it commits on all living ranks or on none."""

import copy
import inspect
import logging
import math
import os
import time
import weakref
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mixcomm._bootstrap.wire import WIRE_VERSION
from mixcomm._runtime import lifetime
from mixcomm._runtime.shrink import MOST_TRIES
from mixcomm._startup import init
from mixcomm.compress._codecs import codec_named
from mixcomm.elastic._membership import Membership, log
from mixcomm.elastic._reducer import Reducer
from mixcomm.elastic._replica import Replica
from mixcomm.elastic._sampler import Sampler, at_least
from mixcomm.elastic._sigterm import EXIT_STATUS, Sigterm
from mixcomm.elastic._starting import start
from mixcomm.elastic._transfer import host_backend
from mixcomm.errors import CommError, CommTimeoutError, MismatchError, name_ranks
from mixcomm.settings import load_settings
from mixcomm.torch._compressible import check_gradients

# Seconds between looks for candidates, while the job is below `min_size`.
_LOOK_EVERY = 0.02
_open: "weakref.WeakValueDictionary[int, DataParallel]" = weakref.WeakValueDictionary()


class _Result(NamedTuple):
    """What a finished reduction says of its step, beside the averages."""

    members: dict[str, Any]
    """Its entry for the history."""
    next_slots: list[int | None]
    loss: float | None


class DataParallel:
    """Trains a replicated model on whichever ranks are alive. Making one joins or founds the job.

    A new rank gets the weights, buffers and optimizer state from the others, and also `state`,
    whose values have `state_dict` and `load_state_dict`, or are dicts. `codec` compresses the
    gradients, and `steps` is where a job that is founded starts counting. `settings` are `init`'s.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        min_size: int = 1,
        state: Mapping[str, Any] | None = None,
        *,
        sampler: Sampler | None = None,
        codec: str | None = None,
        steps: int = 0,
        **settings: Any,
    ) -> None:
        if os.getpid() in _open:
            raise RuntimeError("a process is in one elastic job at a time: close the other first")
        self._min_size = at_least(1, min_size, "min_size")
        state = {} if state is None else state
        self._replica = replica = Replica(
            model, optimizer, state, sampler, at_least(0, steps, "steps")
        )
        if unknown := settings.keys() - inspect.signature(init).parameters.keys() - {"join"}:
            raise TypeError(f"DataParallel got an unexpected keyword argument {min(unknown)!r}")
        settings.setdefault("device", replica.device)
        chosen = load_settings(**settings)
        if codec is None and chosen.compress:
            codec = chosen.compress.gradients
        if codec is not None:
            codec_named(codec)
            check_gradients(model.named_parameters())
        terms = {
            "mixcomm's wire version": str(WIRE_VERSION),
            **replica.describe(),
            "min_size": str(min_size),
            "the codec": str(codec),
            "the backend": chosen.backend,
        }
        backends = (*chosen.backends, host_backend(chosen))
        chosen = replace(chosen, backends=backends, compress=None, without_mpi=True)
        self._membership = start(chosen, replica, terms)
        self._reducer = Reducer(model, replica.buffers, codec)
        self._sigterm = Sigterm(chosen.heartbeat_timeout)
        self._end = partial(_end, os.getpid(), self._membership, self._reducer, self._sigterm)
        self._finalizer = weakref.finalize(self, self._end)
        self._result: _Result | None = None
        self._loss: float | None = None
        self._wait_until = math.inf
        self._is_settled = False
        """Whether all ranks are known to be at the same step, with no change of members to come."""
        self._deal(self._membership.roster.slots)
        _open[os.getpid()] = self

    @property
    def steps(self) -> int:
        """How many steps the job has committed."""
        return self._replica.steps

    @property
    def rank(self) -> int:
        """Which of the `size` shares of the present step this process computes."""
        return self._rank

    @property
    def size(self) -> int:
        """Like `rank`, it changes only in `step`, and alike on all ranks."""
        return len(self._membership.roster.slots)

    @property
    def history(self) -> list[dict[str, Any]]:
        """Who took part: an entry for the first step, and for each one after a change."""
        return copy.deepcopy(self._replica.history)

    @property
    def loss(self) -> float | None:
        """The mean of the losses that the ranks gave to the last `step`, if any did."""
        return self._loss

    def step(
        self, *, loss: Tensor | float | None = None, max_norm: float | None = None
    ) -> Tensor | None:
        """Average the gradients among the living, step the optimizer, and clear the gradients.

        With `max_norm` it clips the average first, and returns its norm. If it raises, this
        process has left the job. After SIGTERM it raises `SystemExit`, once the step is done.
        """
        if not self._finalizer.alive:
            raise RuntimeError("this process has left the job")
        if max_norm is not None and not max_norm > 0:
            raise ValueError(f"max_norm={max_norm!r}: expected a positive number")
        own_loss = loss.item() if isinstance(loss, Tensor) else loss
        try:
            self._replica.catch_up()
            return self._commit(self._reduce(own_loss), max_norm)
        except BaseException as error:
            self._leave(error)
            raise

    def close(self) -> None:
        """Leave the job. Any other ranks go on."""
        self._leave(None)

    def __enter__(self) -> "DataParallel":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._leave(error)

    def __repr__(self) -> str:
        return f"<mixcomm.elastic.DataParallel: rank {self.rank} of {self.size}, step {self.steps}>"

    def _reduce(self, loss: float | None) -> _Result:
        """Return once this step's averages are known to count on all living ranks."""
        membership, in_vain = self._membership, 0
        while True:
            try:
                if not self._is_settled and (earlier := self._settle()):
                    return earlier
                self._result = self._average(loss)
                # Whoever passes this knows that every rank has the averages.
                membership.comm.barrier(backend=host_backend(membership.context.settings))
                return self._result
            except CommError as error:
                before, self._is_settled = membership.world_ranks, False
                is_final = isinstance(error, MismatchError) or membership.context.group.is_closed
                if is_final or in_vain == MOST_TRIES or not membership.context.group.failed:
                    raise
                membership.change()
                in_vain += membership.world_ranks == before

    def _average(self, loss: float | None) -> _Result:
        membership, checksum = self._membership, self._replica.hyperparameters()
        slots, names = membership.roster.slots, membership.world_ranks
        leaving = [self._sigterm.has_come and name == membership.world_rank for name in names]
        mine = [checksum, loss or 0, loss is not None, len(membership.server.candidates())]
        checksums, total, losses, candidates, *left = self._reducer.reduce([*mine, *leaving])
        if checksums != checksum * len(names):
            raise MismatchError(
                f"at step {self.steps} the ranks' optimizers differ in a setting such as the "
                "learning rate, so their weights would too: give a scheduler only values that are "
                "the same on all ranks, such as job.loss",
                names,
            )
        staying = [name for name, leaves in zip(names, left, strict=True) if not leaves]
        members = {
            "size": len(slots),
            "ranks": [slot for slot, name in enumerate(slots) if name in names],
            "hosts": list(membership.context.control.hosts),
            "world_ranks": list(names),
            "communicator": membership.context.group.id,
        }
        return _Result(
            members, [*staying, *[None] * int(candidates)], total / losses if losses else None
        )

    def _settle(self) -> _Result | None:
        """Bring the ranks to one step, and fill vacancies. Returns a result that still counts."""
        membership = self._membership
        while True:
            mine = self.steps, self._result is not None, membership.server.candidates()
            reports = membership.context.all_gather(mine)
            oldest = min(steps for steps, _, _ in reports)
            # Then some rank, perhaps a lost one, may have committed that step, so all must.
            if all(steps > oldest or has_result for steps, has_result, _ in reports):
                if self.steps == oldest:
                    return self._result
                continue
            self._result = None
            asked = zip(membership.world_ranks, reports, strict=True)
            candidates = [(name, address) for name, report in asked for address in report[2]]
            if candidates and membership.vacancies():
                membership.change(candidates)
                if len(membership.world_ranks) > len(reports):
                    self._wait_until = math.inf
            elif len(reports) >= self._min_size:
                self._reducer.attach(membership.comm)
                self._is_settled = True
                return None
            else:
                self._await_ranks()

    def _await_ranks(self) -> None:
        membership = self._membership
        lack = f"only {name_ranks(membership.world_ranks)} left, and min_size is {self._min_size}"
        timeout = membership.context.settings.timeout
        if self._wait_until == math.inf:
            self._wait_until = time.monotonic() + timeout
            membership.report(
                f"the job has {lack}, so it waits up to {timeout:g} s", logging.WARNING
            )
        if self._sigterm.has_come:
            self._exit()
        if time.monotonic() > self._wait_until:
            raise CommTimeoutError(f"no rank joined within {timeout:g} s: the job has {lack}")
        time.sleep(_LOOK_EVERY)

    def _commit(self, result: _Result, max_norm: float | None) -> Tensor | None:
        replica, membership, members = self._replica, self._membership, result.members
        self._reducer.commit()
        norm = None
        if max_norm is not None:
            norm = nn.utils.clip_grad_norm_(replica.model.parameters(), max_norm)
        replica.optimizer.step()
        replica.end_step(members)
        self._result, self._loss = None, result.loss
        self._is_settled &= result.next_slots == members["world_ranks"]
        self._reducer.begin_step(overlap=self._is_settled)
        if membership.world_rank not in result.next_slots:
            self._exit()
        self._deal(result.next_slots)
        return norm

    def _deal(self, slots: list[int | None]) -> None:
        """There are always `min_size` shares, so that a rank which is awaited finds one."""
        self._membership.roster.slots = slots + [None] * (self._min_size - len(slots))
        self._rank = slots.index(self._membership.world_rank)
        if self._replica.sampler:
            self._replica.sampler._bind(self._rank)

    def _exit(self) -> None:
        name = self._membership.world_rank
        log.warning("mixcomm: at step %d, rank %d leaves after SIGTERM", self.steps, name)
        raise SystemExit(EXIT_STATUS)

    def _leave(self, error: BaseException | None) -> None:
        if self._finalizer.detach():
            self._end(error)


def _end(
    pid: int,
    membership: Membership,
    reducer: Reducer,
    sigterm: Sigterm,
    error: BaseException | None = None,
) -> None:
    """Also when the job is collected, or the program ends."""
    if pid != os.getpid():
        return
    _open.pop(pid, None)
    sigterm.restore()
    reducer.close()
    membership.close(error or lifetime.uncaught())
