"""The objects that FSDP2 calls in place of its all-gather, reduce-scatter and all-reduce."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mixcomm import _torch_private as private
from mixcomm.communicator import Communicator
from mixcomm.compress import CompressedAllGather, CompressedAllReduce, CompressedReduceScatter
from mixcomm.compress._collective import CompressedCollective
from mixcomm.torch._compressible import is_compressible
from mixcomm.torch._lookup import communicator_of
from mixcomm.torch._options import Options, reduction
from mixcomm.torch._work import TorchWork
from mixcomm.work import request_of


class WeightGather:
    """`exact` is FSDP's own, which serves what must not be rounded."""

    def __init__(
        self, exact: Any, group: dist.ProcessGroup, codec: str, backend: str | None
    ) -> None:
        self.allocate = exact.allocate
        self._exact, self._group, self._backend = exact, group, backend
        self._comm = communicator_of(group)
        self._all_gather = CompressedAllGather(self._comm, codec)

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
        if not is_compressible(input_tensor):
            warnings.warn(
                "mixcomm gathers the weights of a module exactly, since they are not all float32, "
                "all bfloat16 or all float16",
                stacklevel=1,
            )
            return self._exact(output_tensor, input_tensor, group, async_op)
        # A CPU has no stream to prefetch on. FSDP waits for a Work whenever it is given one.
        async_op = async_op or input_tensor.is_cpu
        work = self._all_gather(
            output_tensor, input_tensor, backend=self._backend, async_op=async_op
        )
        return TorchWork(request_of(work), [output_tensor], self._comm) if async_op else None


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
        # The groups of a mesh number their ranks alike, and must not draw alike.
        seed = seed * dist.get_world_size() + dist.get_rank()

        def by_op(kind: Callable[..., Any], comm: Communicator) -> dict[str, Any]:
            return {op: kind(comm, codec, op, seed=seed) for op in ("sum", "avg")}

        self._scatters = by_op(CompressedReduceScatter, communicator_of(shards)) if shards else {}
        self._all_reduces = (
            by_op(CompressedAllReduce, communicator_of(replicas)) if replicas else {}
        )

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
        self._scatters[name](out, x, backend=self._backend)
        if factor is not None:
            out.mul_(factor)
        return None

    def all_reduce(self, x: Tensor, op: Any) -> None:
        name, _ = reduction(Options(reduceOp=op))
        self._all_reduces[name](x, backend=self._backend)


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
