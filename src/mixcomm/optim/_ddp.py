"""Taking the averaging over from DDP, wherever the program or its framework has put one.

Neither knows of the other, and either may be made first, so they meet in DDP's forward pass.
"""

import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from mixcomm import _torch_private as private
from mixcomm.communicator import Communicator
from mixcomm.optim import _ranks, _reducer
from mixcomm.optim._local_gradients import LocalGradients
from mixcomm.torch._ddp_models import Claim, claims, parameters_of
from mixcomm.torch._dynamo import uncompiled

_reductions: weakref.WeakKeyDictionary[DistributedDataParallel, _reducer.Reduction]
_reductions = weakref.WeakKeyDictionary()
_taken_over: weakref.WeakKeyDictionary[DistributedDataParallel, LocalGradients]
_taken_over = weakref.WeakKeyDictionary()


def claim(optimizer: Optimizer, comm: Communicator, device: torch.device) -> None:
    """From now on no DDP over the same ranks sends the gradients of `optimizer`."""
    _watch_torch()
    claims[optimizer] = Claim(comm, _ranks.in_default_group(comm, device))


def renew_claim(optimizer: Optimizer) -> None:
    if optimizer in claims:  # A framework's wrapper may be running the optimizer's methods.
        claims[optimizer].waived.clear()
        claims[optimizer].models.clear()


def other_replicas(optimizer: Optimizer) -> list[Tensor]:
    """The parameters that DDP should keep equal, unless the optimizer's local gradients leak."""
    claim = claims.get(optimizer)
    if claim is None or not any(ddp in _taken_over for ddp in claim.models):
        return []
    claimed = set().union(*map(parameters_of, claims))
    return [
        param
        for ddp in claim.models
        if _has_ranks(ddp, claim) and not _reducer.obstacle(ddp)
        for name, param in ddp.module.named_parameters()
        if param.requires_grad and param not in claimed and name not in ddp.parameters_to_ignore
    ]


def has_shared_overflows(optimizer: Optimizer) -> bool:
    """Whether an inf or NaN in one rank's gradients for `optimizer` is now in every rank's."""
    shared = set().union(*(each.params for each in _taken_over.values() if each.is_synchronized))
    return bool(shared) and all(
        param in shared for param in parameters_of(optimizer) if param.requires_grad
    )


@functools.cache
def _watch_torch() -> None:
    if private.has(*_reducer.PRIVATE_NAMES, "autograd_node", "autograd_engine"):
        private.wrap("ddp_pre_forward", _before_forward, uncompiled)
        private.wrap("ddp_getstate", _copy_as_it_was)
        register_optimizer_step_pre_hook(uncompiled(_before_step))


def _before_forward(proceed: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    if torch.is_grad_enabled():
        ddp = arguments["self"]
        _take_over(ddp)
        if ddp in _taken_over:
            _taken_over[ddp].expect_backward()
        for each in claims.values():
            each.models[ddp] = None
    return proceed()


def _copy_as_it_was(proceed: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    reduction = _reductions.get(arguments["self"])
    return proceed() | reduction.options if reduction else proceed()


def _take_over(ddp: DistributedDataParallel) -> None:
    """Bring `ddp` up to date with the optimizers, which may also mean giving parameters back."""
    (claimed, comm), current = _claimed(ddp), _taken_over.get(ddp)
    if claimed and (obstacle := _reducer.obstacle(ddp)):
        claimed, comm = set(), None
        warnings.warn(
            f"this DistributedDataParallel {obstacle}, so it still sends the gradients that a "
            "1-bit optimizer then averages again: no traffic is saved",
            stacklevel=1,
        )
    if (claimed, comm) == ((current.claimed, current.comm) if current else (set(), None)):
        return
    if ddp not in _reductions:
        _reductions[ddp] = _reducer.Reduction(ddp)
    reduction = _reductions[ddp]
    reduction.restrict(ddp, [param for param in reduction.params if param not in claimed])
    if current:
        _taken_over.pop(ddp).remove_hooks()
    if comm is not None:
        _taken_over[ddp] = LocalGradients(ddp, reduction, claimed, comm)


def _claimed(ddp: DistributedDataParallel) -> tuple[set[Tensor], Communicator | None]:
    """The parameters that `ddp` can leave to optimizers, and the newest one's communicator."""
    claimed: set[Tensor] = set()
    comm = None
    for optimizer, claim in claims.items():
        params = parameters_of(optimizer).intersection(ddp.parameters()) - claim.waived
        # An optimizer over other ranks cannot do this DDP's work.
        if params and _has_ranks(ddp, claim):
            claimed, comm = claimed | params, claim.comm
    return claimed, comm


def _has_ranks(ddp: DistributedDataParallel, claim: Claim) -> bool:
    return claim.ranks == set(dist.get_process_group_ranks(ddp.process_group))


def _before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """A plain optimizer must get the same gradients on all ranks, as it would from DDP."""
    # A wrapper such as Lookahead shares the groups of the optimizer that it steps.
    if not claims or any(optimizer.param_groups is own.param_groups for own in claims):
        return None
    params = parameters_of(optimizer)
    for own, claim in claims.items():
        claim.waived |= params & parameters_of(own)
    if not (concerned := [each for each in _taken_over.values() if each.params & params]):
        return None

    def equalize_after(closure: Callable[[], Any]) -> Any:
        loss = closure()
        for gradients in concerned:
            gradients.equalize(params)
        return loss

    if callable(kwargs.get("closure")):
        return args, kwargs | {"closure": functools.partial(equalize_after, kwargs["closure"])}
    if len(args) > 1 and callable(args[1]):
        return (args[0], functools.partial(equalize_after, args[1]), *args[2:]), kwargs
    equalize_after(lambda: None)
    return None
