"""`CompressedAllReduce`: argument checks, and the errors that it keeps between calls."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from mixcomm import _core
from mixcomm._buffers import Tensor, writable
from mixcomm.communicator import Communicator
from mixcomm.compress._all_reduce_call import AllReduceCall
from mixcomm.compress._codecs import codec_named, stateless_codec_named
from mixcomm.compress._coder import (
    AnyArray,
    Array,
    Coder,
    Flag,
    HostArray,
    new_errors,
    on_host,
)
from mixcomm.compress._collective import (
    CompressedCollective,
    checked_op,
    checked_seed,
    compressible,
)
from mixcomm.compress._state import check_format, stored

FORMAT, VERSION = "mixcomm-compressed-all-reduce", 1
_STAGES = ("worker_error", "server_error")


class CompressedAllReduce(CompressedCollective):
    """A lossy all-reduce of one tensor. Calling it reduces the tensor in place.

    `codec` is "1bit", "int4", "int8", "bf16" or "fp16". The first three keep what they round away,
    and add it to the next call. With a `seed`, "int4" and "int8" round stochastically instead, and
    any tensor will do. Making the first compressed collective on a communicator is a collective.
    """

    _NAME = "all_reduce"
    _op: str

    def __init__(
        self, comm: Communicator, codec: str, op: str = "sum", *, seed: int | None = None
    ) -> None:
        if seed is None:
            super().__init__(comm, codec_named(codec), checked_op(op), None)
        else:
            super().__init__(comm, stateless_codec_named(codec), checked_op(op), checked_seed(seed))
        self._count: int | None = None
        self._errors: AnyArray | None = None
        self._spares = self._executor.memory

    def __call__(self, x: Tensor, *, backend: str | None = None, async_op: bool = False) -> Any:
        """Replace `x` on every rank with the same estimate of the reduction of all ranks' `x`.

        If the result holds an inf or a NaN, or the call fails, the errors stay as they were.
        """
        return self._issue(partial(self._check, x), backend, async_op)

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's errors, once the calls in flight have ended."""
        self._wait_for_calls()
        state = {"format": FORMAT, "version": VERSION, "codec": self._codec.name, "op": self._op}
        stages: tuple[HostArray | None, ...] = (None, None)
        if self._errors is not None:
            stages = self._executor.layout.stages(self._count or 0, on_host(self._errors))
        errors = {k: v if v is None else stored(v) for k, v in zip(_STAGES, stages, strict=True)}
        drawn = {} if self._seed is None else {"calls": self.calls}
        return {**state, "count": self._count, "place": self._place(), **errors, **drawn}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume. A state from another rank or layout resets the errors, with a warning."""
        if notice := self._load(state):
            warnings.warn(notice, stacklevel=2)

    def _check(self, x: Tensor) -> list[_core.Buffer]:
        buffer = compressible(x, "x", writable)
        if self._count not in (None, buffer.count):
            raise ValueError(
                f"x has {buffer.count} elements, but this CompressedAllReduce serves a tensor of "
                f"{self._count}: make one for each tensor"
            )
        if self._seed is None:
            self._count = buffer.count
        return [buffer]

    def _run(self, coder: Coder[Array], flats: Sequence[Array], backend: str | None) -> None:
        (x,) = flats
        if self._comm.size == 1:
            return
        if self._codec.has_feedback and self._seed is None:
            if self._errors is None:
                self._errors = new_errors(self._executor.layout.errors_needed(len(x)))
            feedback = coder.feedback(self._errors, self._spares)
            self._errors = feedback.errors
            finite = AllReduceCall(self._executor, coder, feedback, self._op, backend).run(x)
            self._conclude(partial(coder.commit, feedback, self._spares), finite)
        else:
            dither = self._dither() if self._codec.has_feedback else None
            AllReduceCall(self._executor, coder, dither, self._op, backend).run(x)

    def _conclude(self, commit: Callable[[Flag], AnyArray], finite: Flag) -> None:
        self._errors = commit(finite)

    def _residual(self) -> HostArray | None:
        """This rank's errors as an input: reducing all ranks' gives what the results still lack."""
        self._wait_for_calls()
        if self._errors is None or self._count is None:
            return None
        divisor = self._comm.size if self._op == "avg" else 1
        return divisor * self._executor.layout.residual(self._count, on_host(self._errors), divisor)

    def _load(self, state: Mapping[str, Any]) -> str | None:
        """Returns a notice if the errors were reset. A state that is refused changes nothing."""
        check_format(state, FORMAT, VERSION, ("codec", "op", "count", "place", *_STAGES))
        for key, mine in ("codec", self._codec.name), ("op", self._op):
            if state[key] != mine:
                raise ValueError(f"the state is for {key}={state[key]!r}, not {mine!r}")
        if ("calls" in state) != (self._seed is not None):
            raise ValueError(
                f"the state was saved {'with' if 'calls' in state else 'without'} a seed"
            )
        count, place, layout = state["count"], state["place"], self._executor.layout
        if None not in (count, self._count) and count != self._count:
            raise ValueError(f"the state is for a tensor of {count} elements, not {self._count}")
        errors = notice = None
        if state["worker_error"] is not None and place != self._place():
            notice = _notice(place, self._place())
        elif state["worker_error"] is not None:
            errors = new_errors(layout.errors_needed(count))
            for key, stage in zip(_STAGES, layout.stages(count, errors), strict=True):
                if getattr(state[key], "shape", None) != stage.shape:
                    raise ValueError(f"the state is damaged: {key} is not {len(stage)} long")
                stage[:] = on_host(state[key])
        self._wait_for_calls()
        self._count, self._errors = self._count if count is None else count, errors
        self.calls = state.get("calls", self.calls)
        return notice

    def _place(self) -> dict[str, int]:
        return {"rank": self._comm.rank, "size": self._comm.size, **asdict(self._executor.layout)}


def _notice(saved: Mapping[str, int], here: Mapping[str, int]) -> str:
    was, now = (f"rank {place['rank']} of {place['size']}" for place in (saved, here))
    reason = f"by {was}, and this is {now}" if was != now else "with the ranks on other hosts"
    return f"the compression errors were reset: the state was saved {reason}"
