"""What the compressed collectives share: checking a call, and running it on the host or a GPU."""

import hashlib
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from mixcomm import _core
from mixcomm._buffers import Tensor, readable, writable
from mixcomm._control import require_same
from mixcomm.communicator import Communicator, context_of
from mixcomm.compress._codecs import CODECS, Codec
from mixcomm.compress._coder import HOST_DTYPES, Array, Coder, Dither, KernelCoder
from mixcomm.compress._executor import Executor
from mixcomm.work import Work

if TYPE_CHECKING:
    from mixcomm._gpu.streams import Event

_OPS = ("sum", "avg")
_CHOICES: tuple[Sequence[str | None], ...] = (
    ("all_reduce", "reduce_scatter", "all_gather"),
    tuple(CODECS),
    tuple(HOST_DTYPES),
    (*_OPS, None),
)


class CompressedCollective:
    """A call's tensors are the output, and then the input unless it works in place."""

    _NAME: ClassVar[str]

    def __init__(self, comm: Communicator, codec: Codec, op: str | None, seed: int | None) -> None:
        if not isinstance(comm, Communicator):
            raise TypeError(f"comm must be a mixcomm.Communicator, not {type(comm).__name__}")
        self.calls = 0
        """The calls so far, which with the seed determine the next one's random numbers."""
        self._comm = comm
        self._codec = codec
        self._op = op
        self._seed = seed
        self._executor = Executor.of(comm)
        self._last_on_gpu: Event | None = None
        """The end of the last call, if it was on a GPU."""

    def __repr__(self) -> str:
        op = f", op={self._op}" if self._op else ""
        return f"<mixcomm.compress.{type(self).__name__}: {self._codec.name}{op}>"

    def _run(self, coder: Coder[Array], flats: Sequence[Array], backend: str | None) -> None:
        raise NotImplementedError

    def _issue(
        self, check: Callable[[], Sequence[_core.Buffer]], backend: str | None, async_op: bool
    ) -> Any:
        request = self._executor.issue(self._NAME, lambda: self._start(check(), backend, async_op))
        if request is None:
            return None
        work = Work(request, self)
        return work if async_op else work.wait()

    def _check_pair(self, out: Tensor, x: Tensor, *, gathers: bool) -> list[_core.Buffer]:
        buffers = [compressible(out, "out", writable), compressible(x, "x", readable)]
        for quality in "dtype", "device":
            if len({getattr(buffer, quality) for buffer in buffers}) > 1:
                raise ValueError(f"out and x must have one {quality}")
        part, whole = reversed(buffers) if gathers else buffers
        if whole.count != part.count * self._comm.size:
            raise ValueError(
                f"out has {buffers[0].count} elements and x has {buffers[1].count}, but on "
                f"{self._comm.size} ranks {'out' if gathers else 'x'} must have "
                f"{part.count * self._comm.size}"
            )
        return buffers

    def _dither(self) -> Dither:
        """Another for every call and rank, so that their errors cancel."""
        name = f"{self._NAME} {self._seed} {self._comm.rank} {self.calls}"
        digest = hashlib.blake2s(name.encode(), digest_size=4).digest()
        return Dither(int.from_bytes(digest, "little"))

    def _wait_for_calls(self) -> None:
        self._executor.drain()
        self._await_gpu()

    def _start(
        self, buffers: Sequence[_core.Buffer], backend: str | None, async_op: bool
    ) -> _core.Request | None:
        device = buffers[0].device
        context_of(self._comm).dispatcher.choose(backend, "all_to_all", device, None)
        if device >= 0:
            return self._launch(buffers, backend)
        task = partial(self._run_on_host, buffers, backend)
        if async_op:
            return self._executor.submit(task)
        self._executor.run(task)
        return None

    def _run_on_host(self, buffers: Sequence[_core.Buffer], backend: str | None) -> None:
        if self._comm.size > 1:
            self._check_same_call(buffers[-1], backend)
        if buffers[0].count == 0:
            return
        self._await_gpu()
        contiguous = [_core.Contiguous(buffer) for buffer in buffers]
        flats = [np.frombuffer(each.view(), HOST_DTYPES[buffers[0].dtype]) for each in contiguous]
        self._run_apart(buffers, KernelCoder(self._codec, self._executor.memory), flats, backend)
        contiguous[0].write_back()

    def _launch(self, buffers: Sequence[_core.Buffer], backend: str | None) -> _core.Request:
        from mixcomm._gpu import streams
        from mixcomm._gpu.launch import Launch
        from mixcomm.compress._on_gpu import run_beside_caller

        device = buffers[0].device
        streams.refuse_capture(device, "a compressed one keeps state on the host")
        launch, stream = Launch(self._executor.context.group, device), self._executor.stream(device)
        tensors = [buffer.owner for buffer in buffers]
        run = partial(self._run_apart, buffers, backend=backend)

        def task() -> None:
            self._last_on_gpu = run_beside_caller(tensors, self._codec, run, launch, stream)

        self._executor.run(task, inline=True)
        return self._executor.watch(launch)

    def _run_apart(
        self,
        buffers: Sequence[_core.Buffer],
        coder: Coder[Array],
        flats: list[Array],
        backend: str | None,
    ) -> None:
        """An input that overlaps the output is copied, since segments end at different times."""
        if len(buffers) > 1 and buffers[0].overlaps(buffers[1]):
            x, flats[1] = flats[1], coder.scratch_like("input", len(flats[1]), flats[1])
            flats[1][:] = x
        if len(flats[0]):
            self._run(coder, flats, backend)
            self.calls += 1

    def _check_same_call(self, x: _core.Buffer, backend: str | None) -> None:
        """Calls that differ can have payloads of one size, which would pass for each other."""
        mine = self._NAME, self._codec.name, x.dtype, self._op
        calls = self._executor.memory.take("calls", 5 * self._comm.size, "int64").reshape(-1, 5)
        own = calls[self._comm.rank]
        own[:] = *map(operator.indexOf, _CHOICES, mine), x.count
        self._executor.everyone.all_gather(calls, own, backend=backend)
        if (calls == own).all():
            return
        texts = []
        for *numbers, count in calls:
            name, codec, dtype, op = map(operator.getitem, _CHOICES, numbers)
            text = f"{codec} of {dtype}[{count}]" + f", op={op}" * bool(op)
            texts.append(text if (calls[:, 0] == own[0]).all() else f"{name} in {text}")
        subject = f"a compressed {self._NAME.replace('_', '-')}"
        require_same(dict(zip(self._comm.world_ranks, texts, strict=True)), subject)

    def _await_gpu(self) -> None:
        if self._last_on_gpu is not None:
            self._last_on_gpu.synchronize()
            self._last_on_gpu = None


def compressible(
    x: Tensor, name: str, describe: Callable[[Tensor, str], _core.Buffer]
) -> _core.Buffer:
    buffer = describe(x, name)
    if buffer.dtype not in HOST_DTYPES:
        raise TypeError(
            f"{name} has dtype {getattr(x, 'dtype', buffer.dtype)}, "
            f"but only {', '.join(HOST_DTYPES)} can be compressed"
        )
    return buffer


def checked_op(op: str) -> str:
    if op not in _OPS:
        raise ValueError(f"op={op!r} is not one of {', '.join(_OPS)}")
    return op


def checked_seed(seed: int) -> int:
    try:
        return operator.index(seed)
    except TypeError:
        raise TypeError(f"seed={seed!r}: expected a whole number") from None
