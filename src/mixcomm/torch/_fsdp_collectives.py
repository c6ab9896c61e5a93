"""The objects that FSDP2 calls in place of its all-gather, reduce-scatter and all-reduce."""

import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mixcomm import _torch_private as private
from mixcomm.communicator import context_of
from mixcomm.compress import CompressedAllGather, CompressedAllReduce, CompressedReduceScatter
from mixcomm.compress._collective import CompressedCollective
from mixcomm.torch._alignment import BlockAlignment
from mixcomm.torch._compressible import is_compressible
from mixcomm.torch._dynamo import wrap_uncompiled
from mixcomm.torch._lookup import communicator_of
from mixcomm.torch._options import Options, reduction
from mixcomm.torch._work import TorchWork
from mixcomm.work import request_of


class WeightGather:
    """For one module's `params`. `exact` is FSDP's own, which serves what must not be rounded."""

    def __init__(
        self,
        exact: Any,
        params: Sequence[Any],
        group: dist.ProcessGroup,
        codec: str,
        backend: str | None,
    ) -> None:
        self.allocate = exact.allocate
        self._exact, self._group, self._backend = exact, group, backend
        self._alignment = _alignment_of(params)
        self._comm = communicator_of(group)
        self._all_gather = CompressedAllGather(self._comm, codec)
        self._finite: bool | None = None

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> Any:
        # Another group holds weights that were resharded after the forward pass. Rounding those
        # again would give the backward pass other weights.
        if group is not self._group:
            return self._exact(output_tensor, input_tensor, group, async_op)
        if obstacle := self._obstacle(input_tensor):
            warnings.warn(
                f"mixcomm gathers the weights of a module exactly, since {obstacle}", stacklevel=1
            )
            return self._exact(output_tensor, input_tensor, group, async_op)
        out, x = self._alignment.empty_like(output_tensor), self._alignment.pad(input_tensor)
        request = request_of(self._all_gather(out, x, backend=self._backend, async_op=True))
        work = _Gathering(request, [output_tensor], self._comm)
        work.finish = partial(self._alignment.unpad, out, output_tensor)
        # A CPU has no stream to prefetch on. FSDP waits for a Work whenever it is given one.
        if async_op or x.is_cpu:
            return work
        work.wait()
        return None

    def _obstacle(self, shard: Tensor) -> str | None:
        if not is_compressible(shard):
            return "they are not all float32, all bfloat16 or all float16"
        if len(shard) != self._alignment.length:
            return "a tensor subclass sends them in a form of its own"
        if self._finite is None:
            self._finite = all(context_of(self._comm).all_gather(bool(shard.isfinite().all())))
        return None if self._finite else "they hold an inf or NaN, as a mask may"


class _Gathering(TorchWork):
    finish: Callable[[], None] | None = None

    def wait(self, timeout: timedelta | float | None = None) -> bool:
        super().wait(timeout)
        finish, self.finish = self.finish, None
        if finish:
            finish()
        return True


class GradientReduction:
    """The reduce-scatter among `shards`, and under hybrid sharding the all-reduce among `replicas`.

    Either is None if it stays exact.
    """

    def __init__(
        self,
        exact: Any,
        shards: dist.ProcessGroup | None,
        replicas: dist.ProcessGroup | None,
        codec: str,
        backend: str | None,
        seed: int,
    ) -> None:
        self._exact, self._backend = exact, backend
        self.replicas = replicas
        self.alignment = BlockAlignment([])
        """That of the gradients which FSDP is reducing now."""
        _watch_reductions()

        def by_op(kind: Callable[..., Any], group: dist.ProcessGroup) -> dict[str, Any]:
            return {op: kind(communicator_of(group), codec, op, seed=seed) for op in ("sum", "avg")}

        self._scatters = by_op(CompressedReduceScatter, shards) if shards else {}
        self._all_reduces = by_op(CompressedAllReduce, replicas) if replicas else {}

    @property
    def collectives(self) -> list[CompressedCollective]:
        return [*self._scatters.values(), *self._all_reduces.values()]

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        buffer: Tensor = self._exact.allocate(size, dtype=dtype, device=device)
        if self.replicas is not None:
            buffer = buffer.as_subclass(_GradientBuffer)
            buffer.reduction = self
        return buffer

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> Any:
        """The call has ended on return even with `async_op`, since FSDP would not wait for it."""
        out, x = output_tensor.detach(), input_tensor.detach()
        if not self._scatters:
            return self._exact(out, x, group, op, async_op)
        name, factor = reduction(Options(reduceOp=op))
        padded = self.alignment.empty_like(out)
        self._scatters[name](padded, self.alignment.pad(x), backend=self._backend)
        self.alignment.unpad(padded, out)
        if factor is not None:
            out.mul_(factor)
        return None

    def all_reduce(self, x: Tensor, op: Any) -> None:
        name, _ = reduction(Options(reduceOp=op))
        self._all_reduces[name](padded := self.alignment.pad(x), backend=self._backend)
        self.alignment.unpad(padded, x)


class _GradientBuffer(Tensor):
    """FSDP has no hook that replaces its all-reduce, but it makes that call on a buffer of ours."""

    reduction: GradientReduction

    @classmethod
    def __torch_function__(
        cls,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Any = None,
    ) -> Any:
        kwargs = kwargs or {}
        with private.without_subclasses():  # Results are plain tensors.
            if func is dist.all_reduce and not kwargs["async_op"]:
                (buffer,) = args
                if kwargs["group"] is buffer.reduction.replicas:
                    return buffer.reduction.all_reduce(buffer.detach(), kwargs["op"])
            return func(*args, **kwargs)


@cache
def _watch_reductions() -> None:
    """FSDP leaves out the parameters that have no gradient, and does not tell its hook which."""

    def note_params(proceed: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        if isinstance(reduction := arguments["reduce_scatter_comm"], GradientReduction):
            reduction.alignment = _alignment_of(arguments["fsdp_params"])
        return proceed()

    wrap_uncompiled("fsdp_reduce", note_params)


def _alignment_of(params: Sequence[Any]) -> BlockAlignment:
    return BlockAlignment(param.padded_sharded_param_size.numel() for param in params)
