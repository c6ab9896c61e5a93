"""`CompressedAllReduce`: argument checks, and the errors that it keeps between calls."""

import warnings
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from mixcomm import _core
from mixcomm._buffers import Tensor, writable
from mixcomm._control import require_same
from mixcomm.communicator import Communicator, context_of
from mixcomm.compress._codecs import CODECS, codec_named
from mixcomm.compress._coder import (
    HOST_DTYPES,
    AnyArray,
    Array,
    Coder,
    Feedback,
    Flag,
    HostArray,
    KernelCoder,
    new_errors,
    on_host,
)
from mixcomm.compress._exchange import Exchange
from mixcomm.compress._executor import Executor
from mixcomm.compress._state import check_format, stored
from mixcomm.work import Work

if TYPE_CHECKING:
    from mixcomm._gpu.streams import Event

FORMAT, VERSION = "mixcomm-compressed-all-reduce", 1
_STAGES = ("worker_error", "server_error")
_OPS = ("sum", "avg")


class CompressedAllReduce:
    """A lossy all-reduce of one tensor. Calling it reduces the tensor in place.

    `codec` is "1bit", "int8", "bf16" or "fp16". The first two keep what they round away, and add
    it to the next call. Making the first instance on a communicator is a collective.
    """

    def __init__(self, comm: Communicator, codec: str, op: str = "sum") -> None:
        if not isinstance(comm, Communicator):
            raise TypeError(f"comm must be a mixcomm.Communicator, not {type(comm).__name__}")
        self._codec = codec_named(codec)
        if op not in _OPS:
            raise ValueError(f"op={op!r} is not one of {', '.join(_OPS)}")
        self._comm = comm
        self._op = op
        self._executor = Executor.of(comm)
        self._count: int | None = None
        self._errors: AnyArray | None = None
        self._last_on_gpu: Event | None = None
        """The end of the last call, if it was on a GPU."""

    def __call__(self, x: Tensor, *, backend: str | None = None, async_op: bool = False) -> Any:
        """Replace `x` on every rank with the same estimate of the reduction of all ranks' `x`.

        If the result holds an inf or a NaN, or the call fails, the errors stay as they were.
        """
        request = self._executor.issue(partial(self._start, x, backend, async_op))
        if request is None:
            return None
        work = Work(request, self)
        return work if async_op else work.wait()

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's errors, once the calls in flight have ended."""
        self._wait_for_calls()
        state = {"format": FORMAT, "version": VERSION, "codec": self._codec.name, "op": self._op}
        stages: tuple[HostArray | None, ...] = (None, None)
        if self._errors is not None:
            stages = self._executor.layout.stages(self._count or 0, on_host(self._errors))
        errors = {k: v if v is None else stored(v) for k, v in zip(_STAGES, stages, strict=True)}
        return {**state, "count": self._count, "place": self._place(), **errors}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume. A state from another rank or layout resets the errors, with a warning."""
        if notice := self._load(state):
            warnings.warn(notice, stacklevel=2)

    def __repr__(self) -> str:
        return f"<mixcomm.compress.CompressedAllReduce: {self._codec.name}, op={self._op}>"

    def _start(self, x: Tensor, backend: str | None, async_op: bool) -> _core.Request | None:
        buffer = self._check(x, backend)
        self._count = buffer.count
        if buffer.device >= 0:
            return self._launch(buffer, backend)
        task = partial(self._reduce_on_host, buffer, backend)
        if async_op:
            return self._executor.submit(task)
        self._executor.run(task)
        return None

    def _check(self, x: Tensor, backend: str | None) -> _core.Buffer:
        buffer = writable(x, "x")
        if buffer.dtype not in HOST_DTYPES:
            raise TypeError(
                f"x has dtype {getattr(x, 'dtype', buffer.dtype)}, "
                f"but only {', '.join(HOST_DTYPES)} can be compressed"
            )
        if self._count not in (None, buffer.count):
            raise ValueError(
                f"x has {buffer.count} elements, but this CompressedAllReduce serves a tensor of "
                f"{self._count}: make one for each tensor"
            )
        context_of(self._comm).dispatcher.choose(backend, "all_to_all", buffer.device, None)
        return buffer

    def _reduce_on_host(self, buffer: _core.Buffer, backend: str | None) -> None:
        if self._comm.size == 1:
            return
        self._check_same_call(buffer, backend)
        if buffer.count == 0:
            return
        self._await_gpu()
        contiguous = _core.Contiguous(buffer)
        flat = np.frombuffer(contiguous.view(), HOST_DTYPES[buffer.dtype])
        self._reduce(KernelCoder(self._codec, self._executor.memory), flat, backend)
        contiguous.write_back()

    def _launch(self, buffer: _core.Buffer, backend: str | None) -> _core.Request:
        from mixcomm._gpu.launch import Launch
        from mixcomm.compress._torch_coder import reduce_beside_caller

        group = self._executor.context.group
        launch, reduce = Launch(group, buffer.device), partial(self._reduce, backend=backend)

        def task() -> None:
            self._last_on_gpu = reduce_beside_caller(buffer.owner, self._codec, reduce, launch)

        self._executor.run(task, inline=True)
        return self._executor.watch(launch)

    def _reduce(self, coder: Coder[Array], flat: Array, backend: str | None) -> Flag:
        if self._comm.size == 1 or len(flat) == 0:
            return True
        feedback = None
        if self._codec.has_feedback:
            if self._errors is None:
                self._errors = new_errors(self._executor.layout.errors_needed(len(flat)))
            feedback = self._feedback(coder, coder.to_device(self._errors))
            self._errors = feedback.errors
        exchange = Exchange(self._executor, coder, feedback, self._op, backend)
        return exchange.run(flat)

    def _feedback(self, coder: Coder[Array], errors: Array) -> Feedback[Array]:
        return Feedback(errors, coder.scratch("backup", len(errors), "float32"))

    def _check_same_call(self, buffer: _core.Buffer, backend: str | None) -> None:
        """Calls that differ can have payloads of one size, which would pass for each other."""
        choices = list(CODECS), _OPS, list(HOST_DTYPES)
        mine = self._codec.name, self._op, buffer.dtype
        calls = self._executor.memory.take("calls", 4 * self._comm.size, "int64").reshape(-1, 4)
        own = calls[self._comm.rank]
        own[:] = *(names.index(n) for names, n in zip(choices, mine, strict=True)), buffer.count
        self._executor.everyone.all_gather(calls, own, backend=backend)
        if (calls == own).all():
            return
        texts = [
            f"{choices[0][codec]} of {choices[2][dtype]}[{count}], op={choices[1][op]}"
            for codec, op, dtype, count in calls
        ]
        require_same(
            dict(zip(self._comm.world_ranks, texts, strict=True)), "a compressed all-reduce"
        )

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
        return notice

    def _place(self) -> dict[str, int]:
        return {"rank": self._comm.rank, "size": self._comm.size, **asdict(self._executor.layout)}

    def _wait_for_calls(self) -> None:
        self._executor.drain()
        self._await_gpu()

    def _await_gpu(self) -> None:
        if self._last_on_gpu is not None:
            self._last_on_gpu.synchronize()
            self._last_on_gpu = None


def _notice(saved: Mapping[str, int], here: Mapping[str, int]) -> str:
    was, now = (f"rank {place['rank']} of {place['size']}" for place in (saved, here))
    reason = f"by {was}, and this is {now}" if was != now else "with the ranks on other hosts"
    return f"the compression errors were reset: the state was saved {reason}"
