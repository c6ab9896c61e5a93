"""Sends and receives."""

from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from mixcomm.dist._groups import AnyGroup, joined, or_world, peer_in
from mixcomm.torch._collectives import is_on_gpu
from mixcomm.torch._dispatcher import dispatch, may_bypass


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
    if (calls := joined(group)) is None:
        return
    peer = peer_in(group, "dst", dst, group_dst)
    if _is_for_communicator(tensor):
        calls.comm.send(tensor, peer, tag=tag, backend=backend)
    else:
        dispatch(calls.on(backend).send, [tensor], peer, tag).wait()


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
    if (calls := joined(group)) is None:
        return -1
    peer = None if src is None and group_src is None else peer_in(group, "src", src, group_src)
    if _is_for_communicator(tensor):
        sender = calls.comm.recv(tensor, peer, tag=tag, backend=backend)
    else:
        (work := dispatch(calls.on(backend).recv, [tensor], peer, tag)).wait()
        sender = work.source_rank() if peer is None else peer
    return dist.get_global_rank(or_world(group), sender) if src is None else src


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
    if (calls := joined(group)) is None:
        return None
    return dispatch(calls.on(backend).send, [tensor], peer_in(group, "dst", dst, group_dst), tag)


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
    if (calls := joined(group)) is None:
        return None
    peer = None if src is None and group_src is None else peer_in(group, "src", src, group_src)
    return dispatch(calls.on(backend).recv, [tensor], peer, tag)


def _is_for_communicator(tensor: Tensor) -> bool:
    """One on a GPU may belong on a pair's communicator, which the backend knows."""
    return may_bypass(tensor) and not is_on_gpu(tensor)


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
        if joined(group) is None:
            raise ValueError("this rank is not in the group")
        self.op, self.tensor, self.group, self.tag = op, tensor, or_world(group), tag
        self.group_peer = peer_in(group, "peer", peer, group_peer)
        self.peer = dist.get_global_rank(self.group, self.group_peer)


def batch_isend_irecv(p2p_op_list: Sequence[P2POp], *, backend: str | None = None) -> list[Any]:
    """Start all, and return a Work for each. As with torch's NCCL, GPU tensors share one."""
    if not p2p_op_list or not all(isinstance(op, P2POp | dist.P2POp) for op in p2p_op_list):
        raise ValueError("p2p_op_list must be a list of one or more P2POp")
    if any(op.group is not p2p_op_list[0].group for op in p2p_op_list):
        raise ValueError("all of a batch must be on the same group")
    if (calls := joined(p2p_op_list[0].group)) is None:
        return []
    # A send in NCCL would hold up the receive behind it, unless they start together.
    together = all(op.tensor.is_cuda for op in p2p_op_list)
    if together:
        calls.on(backend).start_coalescing()
    try:
        works = [
            _STARTERS[op.op](op.tensor, op.peer, op.group, op.tag, backend=backend)
            for op in p2p_op_list
        ]
    finally:
        if together:
            works = [calls.on(backend).end_coalescing()]
    return works
