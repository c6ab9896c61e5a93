"""What a program may still expect of a DDP's gradients, although some stay on their ranks."""

import functools
import itertools
import weakref

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from mixcomm import _torch_private as private
from mixcomm.communicator import Communicator
from mixcomm.optim import _ranks
from mixcomm.optim._reducer import Reduction, requiring_grad
from mixcomm.torch._dynamo import never_compiled


@never_compiled
class LocalGradients:
    """Follows the backward passes of a DDP that leaves the `claimed` parameters alone."""

    def __init__(
        self,
        ddp: DistributedDataParallel,
        reduction: Reduction,
        claimed: set[Tensor],
        comm: Communicator,
    ) -> None:
        self.params, self.claimed, self.comm = set(reduction.params), claimed, comm
        self.is_synchronized = False
        """Whether the last backward pass was one in which DDP would have averaged."""
        self._ddp, self._reduction = weakref.ref(ddp), reduction
        self._device = reduction.params[0].device
        self._expects_backward = self._reducer_has_started = False
        self._equalized: set[Tensor] = set()
        # As for DDP's own hooks, the node is also run for a gradient that is undefined.
        with requiring_grad(reduction.params):
            self._nodes = [get_gradient_edge(param).node for param in reduction.params]
        self._hooks = [
            node.register_hook(functools.partial(self._on_gradient, param not in claimed))
            for node, param in zip(self._nodes, reduction.params, strict=True)
        ]
        self._finalizer = weakref.finalize(ddp, self.remove_hooks)

    def remove_hooks(self) -> None:
        self.is_synchronized = False
        self._finalizer.detach()
        for hook in self._hooks:
            hook.remove()

    def expect_backward(self) -> None:
        self._expects_backward |= self._may_synchronize()

    @torch.no_grad()
    def equalize(self, stepped: set[Tensor]) -> None:
        """Average those gradients of a plain optimizer that differ between the ranks.

        Clipping makes them differ, since the norm of the whole model is each rank's own.
        """
        if not self.is_synchronized or not (stepped := (stepped & self.params) - self._equalized):
            return
        self._equalized |= stepped
        params = [param for param in self._reduction.params if param in stepped]
        differing = _ranks.differing(self.comm, [*map(self._digest, params)], self._device)
        for param in itertools.compress(params, differing):
            self.comm.all_reduce(_gradient_or_zeros(param), op="avg")

    def _digest(self, param: Tensor) -> int:
        if param.grad is None or param.grad.is_sparse:
            return 0
        if param in self.claimed:  # It has not been averaged at all.
            return 1 + self.comm.rank
        # Scaling changes the sum of the bits, and the number of threads does not.
        return int(param.grad.flatten().view(torch.int16).sum(dtype=torch.int32))

    def _may_synchronize(self) -> bool:
        ddp = self._ddp()
        return ddp is not None and ddp.require_backward_grad_sync

    def _on_gradient(self, is_reduced: bool, *_: object) -> None:
        self.is_synchronized = False
        # Lightning's manual optimization decides on `no_sync` only after the forward pass.
        if self._expects_backward and self._may_synchronize():
            self._expects_backward = self._reducer_has_started = False
            self._queue_end_of_pass()
        self._reducer_has_started |= is_reduced

    def _queue_end_of_pass(self, *_: object) -> None:
        private.autograd_engine.queue_callback(self._end_pass)

    def _end_pass(self) -> None:
        # An inner pass, as in reentrant checkpointing, ends within a node of the outer one.
        if (outer := private.autograd_node()) is not None:

            def go_on(*_: object) -> None:
                hook.remove()
                self._queue_end_of_pass()

            hook = outer.register_hook(go_on)
            return
        if not self._reducer_has_started and (ddp := self._ddp()) is not None:
            self._reduction.report_none_used(ddp)
        self._share_overflows()
        self.is_synchronized, self._equalized = True, set()

    @torch.no_grad()
    def _share_overflows(self) -> None:
        """Give all ranks an inf or NaN that one has, so that they all skip the step or none."""
        params = [param for param in self._reduction.params if param in self.claimed]
        if not params:  # The DDP was made to ignore them.
            return
        zero = torch.zeros((), dtype=torch.float32, device=self._device)
        gradients = (zero if param.grad is None else param.grad for param in params)
        sums = torch.stack([each.sum(dtype=zero.dtype).to(zero) for each in gradients])
        self.comm.all_reduce(sums)
        for index in (~sums.isfinite()).nonzero().flatten().tolist():
            if not (gradient := _gradient_or_zeros(params[index])).is_sparse:
                gradient[(0,) * gradient.dim()] = sums[index]


def _gradient_or_zeros(param: Tensor) -> Tensor:
    if param.grad is None:
        param.grad = torch.zeros_like(param)
    return param.grad
