"""Sends and receives, and the barrier that is made of them."""

import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mixcomm.communicator import context_of
from mixcomm.backends.base import MAX_TAG
from mixcomm.communicator import Communicator
from mixcomm.dist._groups import AnyGroup
from mixcomm.dist._groups import joined
from mixcomm.dist._groups import peer_in
from mixcomm.dist._groups import routed
from mixcomm.errors import CommTimeoutError, name_ranks
from mixcomm.torch._work import TorchWork
from mixcomm.work import Work, request_of

_BARRIER_TAG = MAX_TAG


def send(
    tensor: Tensor,
    dst: int | None = None,
    group: AnyGroup = None,
    tag: int = 0,
    group_dst: int | None = None,
    *,
    backend: str | None = None,
) -> None:
    """Send `tensor` to `dst`. It may block until a receive with the same tag matches it."""
    if (group := joined(group)) is not None:
        group.comm.send(tensor, peer_in(group, "dst", dst, group_dst), tag=tag, backend=backend)


def recv(
    tensor: Tensor,
    src: int | None = None,
    group: AnyGroup = None,
    tag: int = 0,
    group_src: int | None = None,
    *,
    backend: str | None = None,
) -> int:
    """Receive from `src`, by default any rank, and return the sender's global rank."""
    if (group := joined(group)) is None:
        return -1
    peer = None if src is None and group_src is None else peer_in(group, "src", src, group_src)
    sender = group.comm.recv(tensor, peer, tag=tag, backend=backend)
    return dist.get_global_rank(group, sender) if src is None else src


def isend(
    tensor: Tensor,
    dst: int | None = None,
    group: AnyGroup = None,
    tag: int = 0,
    group_dst: int | None = None,
    *,
    backend: str | None = None,
) -> Any:
    """Start a `send`, and return its Work."""
    if (group := joined(group)) is None:
        return None
    return routed(group, backend).send([tensor], peer_in(group, "dst", dst, group_dst), tag)


def irecv(
    tensor: Tensor,
    src: int | None = None,
    group: AnyGroup = None,
    tag: int = 0,
    group_src: int | None = None,
    *,
    backend: str | None = None,
) -> Any:
    """Start a `recv`, and return its Work."""
    if (group := joined(group)) is None:
        return None
    if src is None and group_src is None:
        return routed(group, backend).recv_anysource([tensor], tag)
    return routed(group, backend).recv([tensor], peer_in(group, "src", src, group_src), tag)


_STARTERS: dict[Any, Callable[..., Any]] = {
    isend: isend,
    irecv: irecv,
    dist.isend: isend,
    dist.irecv: irecv,
}


class P2POp:
    """An `isend` or `irecv`, this module's or torch's, for `batch_isend_irecv` to start."""

    def __init__(
        self,
        op: Callable[..., Any],
        tensor: Tensor,
        peer: int | None = None,
        group: AnyGroup = None,
        tag: int = 0,
        group_peer: int | None = None,
    ) -> None:
        if op not in _STARTERS:
            raise ValueError(f"op must be isend or irecv, not {op!r}")
        if (group := joined(group)) is None:
            raise ValueError("this rank is not in the group")
        self.op, self.tensor, self.group, self.tag = op, tensor, group, tag
        self.group_peer = peer_in(group, "peer", peer, group_peer)
        self.peer = dist.get_global_rank(group, self.group_peer)


def batch_isend_irecv(p2p_op_list: Sequence[P2POp], *, backend: str | None = None) -> list[Any]:
    """Start all, and return a Work for each. As with torch's NCCL, GPU tensors share one."""
    if not p2p_op_list or not all(isinstance(op, P2POp | dist.P2POp) for op in p2p_op_list):
        raise ValueError("p2p_op_list must be a list of one or more P2POp")
    if any(op.group is not p2p_op_list[0].group for op in p2p_op_list):
        raise ValueError("all of a batch must be on the same group")
    if (group := joined(p2p_op_list[0].group)) is None:
        return []
    if not all(op.tensor.is_cuda and op.tag == 0 for op in p2p_op_list):
        return [
            _STARTERS[op.op](op.tensor, op.peer, group, op.tag, backend=backend)
            for op in p2p_op_list
        ]
    # Started one by one, a send in NCCL would hold up the receive behind it.
    pairs: dict[Any, list[tuple[Tensor, int]]] = {isend: [], irecv: []}
    for op in p2p_op_list:
        pairs[_STARTERS[op.op]].append((op.tensor, dist.get_group_rank(group, op.peer)))
    work = group.comm.exchange(pairs[isend], pairs[irecv], backend=backend, async_op=True)
    return [TorchWork(request_of(work), [op.tensor for op in p2p_op_list], group.comm)]


def monitored_barrier(
    group: AnyGroup = None,
    timeout: timedelta | float | None = None,
    wait_all_ranks: bool = False,
    *,
    backend: str | None = None,
) -> None:
    """A barrier that fails the group after `timeout`, naming the first absent rank, or all."""
    if (group := joined(group)) is None:
        return
    comm = group.comm
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    seconds = context_of(comm).settings.timeout if seconds is None else seconds
    if not seconds > 0:
        raise ValueError(f"timeout={timeout!r} must be positive")
    options: dict[str, Any] = {"tag": _BARRIER_TAG, "backend": backend, "async_op": True}
    if comm.rank == 0:
        deadline = time.monotonic() + seconds
        answers = {r: comm.recv(torch.empty(1), r, **options) for r in range(1, comm.size)}
        if absent := [rank for rank, work in answers.items() if not _ends_by(work, deadline)]:
            _blame(comm, absent if wait_all_ranks else absent[:1], seconds)
        comm.barrier(backend=backend)
    else:
        # Rank 0 may come `seconds` after this rank, and then wait as long for another.
        deadline = time.monotonic() + 2 * seconds
        answer = comm.send(torch.zeros(1), 0, **options)
        release = comm.barrier(backend=backend, async_op=True)
        if not (_ends_by(release, deadline) and _ends_by(answer, deadline)):
            _blame(comm, [0], seconds)


def _ends_by(work: Work, deadline: float) -> bool:
    try:
        work.wait(max(0.0, deadline - time.monotonic()))
    except TimeoutError:
        return False
    return True


def _blame(comm: Communicator, absent: list[int], seconds: float) -> None:
    ranks = [comm.world_ranks[rank] for rank in absent]
    message = f"{name_ranks(ranks)} did not reach monitored_barrier within {seconds:g} s"
    context = context_of(comm)
    context.fail(CommTimeoutError(message, ranks))
    context.group.check()
