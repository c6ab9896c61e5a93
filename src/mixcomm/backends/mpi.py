"""The `mpi` backend: mpi4py, on whichever MPI the site has."""

import functools
import importlib
import secrets
import threading
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from mixcomm import _core
from mixcomm._bootstrap import mpi as launcher
from mixcomm._bootstrap.environment import Placement
from mixcomm._bootstrap.mpi_checks import loaded_mpi, why_cannot_join
from mixcomm._control import ControlPlane
from mixcomm.backends._common import cuda_mpi
from mixcomm.backends._common.memory import HOST, ITEMSIZES
from mixcomm.backends._common.polling import poll
from mixcomm.backends._common.probes import why_no_mpi
from mixcomm.backends.base import (
    Backend,
    Operation,
    Parts,
    Transfer,
    is_even,
    pieces,
    reduces_like_native,
    split,
)
from mixcomm.errors import MismatchError, name_ranks

# Before MPI 4, counts and displacements are 32-bit.
_MOST_BYTES = 2**30
# Seconds. MPI moves data only while somebody is in one of its calls, so pauses stay short.
_LONGEST_PAUSE = 0.0001
# Tests before a waiter yields: at 0.2 µs each, as long as shared memory spins.
_SPINS = 50
# Seconds between the calls that keep MPI moving while nothing of ours is in flight.
_IDLE_INTERVAL = 0.01

# Communicators of all ranks that the program cannot reach, by the tag that made them.
_PRIVATE_WORLDS: dict[int, Any] = {}


Transfers = Sequence[Transfer[memoryview]]


class Mpi(Backend[memoryview]):
    cancellable = False

    @classmethod
    def check(cls, control: ControlPlane) -> None:
        if _placement().size != control.group.size and not loaded_mpi():
            raise RuntimeError(
                "MPI must be initialised by all of the job's ranks, not by a subgroup: "
                'name it in init(backends=["mpi"])'
            )
        if reason := why_cannot_join():
            raise RuntimeError(reason)

    @classmethod
    def load(cls, control: ControlPlane) -> None:
        mpi = launcher.initialise(_placement(), control.settings.timeout)
        if mpi.Query_thread() < mpi.THREAD_MULTIPLE:
            raise RuntimeError(
                "MPI was initialised without MPI_THREAD_MULTIPLE, which asynchronous calls need: "
                "leave mpi4py.rc.thread_level alone, or use an MPI that is built with threads"
            )

    def __init__(self, control: ControlPlane) -> None:
        super().__init__(control, HOST)
        self.mpi = mpi = importlib.import_module("mpi4py.MPI")
        self._types = {
            "float32": mpi.FLOAT,
            "float64": mpi.DOUBLE,
            "int32": mpi.INT32_T,
            "int64": mpi.INT64_T,
            "uint8": mpi.UINT8_T,
        }
        names = ("sum", "prod", "min", "max", "band", "bor", "bxor")
        self._ops = {name: getattr(mpi, name.upper()) for name in names}
        self.max_tag = mpi.COMM_WORLD.Get_attr(mpi.TAG_UB)
        self._comm = self._create_communicator(control)
        self._p2p_comm = self._comm.Dup()
        self.spins = range(1 if control.oversubscribed else _SPINS)
        self.gpu_platforms = cuda_mpi.agree_on_platforms(control)
        _keep_moving(mpi)

    def can_reduce(self, dtype: str, op: str) -> bool:
        return reduces_like_native(dtype, op)

    def barrier(self) -> None:
        self._comm.Barrier()

    def broadcast(self, x: memoryview, root: int) -> None:
        for piece in pieces(x, _MOST_BYTES):
            self._comm.Bcast(piece, root)

    def all_reduce(self, x: memoryview, dtype: str, op: str) -> None:
        for piece in pieces(x, _MOST_BYTES):
            self._comm.Allreduce(self.mpi.IN_PLACE, (piece, self._types[dtype]), self._ops[op])

    def reduce(self, x: memoryview, root: int, dtype: str, op: str) -> None:
        for piece in pieces(x, _MOST_BYTES):
            typed = (piece, self._types[dtype])
            source, target = (self.mpi.IN_PLACE, typed) if self.rank == root else (typed, None)
            self._comm.Reduce(source, target, self._ops[op], root)

    def reduce_scatter(
        self, out: memoryview, x: memoryview, parts: Parts, dtype: str, op: str
    ) -> None:
        if len(x) > _MOST_BYTES:
            return super().reduce_scatter(out, x, parts, dtype, op)
        kind, counts = self._types[dtype], [part // ITEMSIZES[dtype] for part in parts]
        self._comm.Reduce_scatter((x, kind), (out, kind), counts, self._ops[op])
        return None

    def all_gather(self, out: memoryview, x: memoryview, parts: Parts) -> None:
        if len(out) > _MOST_BYTES:
            super().all_gather(out, x, parts)
        elif is_even(parts):
            self._comm.Allgather(x, out)
        else:
            self._comm.Allgatherv(x, (out, parts, [0, *accumulate(parts[:-1])], self.mpi.BYTE))

    def gather(self, out: memoryview | None, x: memoryview, parts: Parts, root: int) -> None:
        if is_even(parts) and len(x) * self.size <= _MOST_BYTES:
            self._comm.Gather(x, out, root)
        else:
            super().gather(out, x, parts, root)

    def scatter(self, out: memoryview, x: memoryview | None, parts: Parts, root: int) -> None:
        if is_even(parts) and len(out) * self.size <= _MOST_BYTES:
            self._comm.Scatter(x, out, root)
        else:
            super().scatter(out, x, parts, root)

    def all_to_all(
        self, out: memoryview, x: memoryview, received: Parts, sent: Parts, even: bool
    ) -> None:
        if even and len(x) <= _MOST_BYTES:
            self._comm.Alltoall(x, out)
            return
        # No rank knows whether another's displacements would overflow MPI_Alltoallv's.
        comm = self._comm
        incoming = [_Receive(self, comm, part, i, 0) for i, part in enumerate(split(out, received))]
        requests = [each.request for each in incoming]
        requests += [self.start(comm.Isend, part, i, 0) for i, part in enumerate(split(x, sent))]
        try:
            self.mpi.Request.Waitall(requests, [each.status for each in incoming])
        except self.mpi.Exception:
            for each in incoming:
                each.check_truncation(each.status.error)
            raise
        for each in incoming:
            each.wait(0)  # It checks the length.

    def post(self, sends: Transfers, receives: Transfers) -> Sequence[Operation]:
        operations = [self.post_receive(each.data, each.peer, each.tag) for each in receives]
        for each in sends:
            send = self._p2p_comm.Isend if each.eager else self._p2p_comm.Issend
            operations.append(_Send(self.start(send, each.data, each.peer, each.tag), self.spins))
        return operations

    def post_send(self, data: memoryview, peer: int, tag: int, eager: bool) -> Operation | None:
        send = self._p2p_comm.Isend if eager else self._p2p_comm.Issend
        # `start` would cost a frame before the message is on its way.
        short = len(data) <= _MOST_BYTES
        request = send(data, peer, tag) if short else self.start(send, data, peer, tag)
        return None if request.Test() else _Send(request, self.spins)

    def post_receive(self, data: memoryview, peer: int | None, tag: int) -> Operation:
        return _Receive(self, self._p2p_comm, data, peer, tag)

    def close(self) -> None:
        if not self.mpi.Is_finalized():
            self._p2p_comm.Free()
            self._comm.Free()

    def start(self, call: Any, data: memoryview, peer: int | None, tag: int) -> Any:
        """MPI's request for a send or receive. A long one is one element of a type of its own."""
        if len(data) <= _MOST_BYTES:
            return call(data, peer, tag)
        lengths = [len(piece) for piece in pieces(data, _MOST_BYTES)]
        whole = self.mpi.BYTE.Create_hindexed(lengths, range(0, len(data), _MOST_BYTES)).Commit()
        try:
            return call((data, 1, whole), peer, tag)
        finally:
            whole.Free()

    def _create_communicator(self, control: ControlPlane) -> Any:
        """Open MPI sends on the parent to do this, where the program's receives could match."""
        world = self.mpi.COMM_WORLD
        # The tag keeps apart groups that other threads are making at the same time.
        high_tag = self.max_tag // 2 + secrets.randbelow(self.max_tag // 4)
        infos = control.all_gather([world.rank, high_tag, list(_PRIVATE_WORLDS)])
        ranks, (tag, *_), private = zip(*infos, strict=True)
        common = set(private[0]).intersection(*private)
        parent = _PRIVATE_WORLDS[min(common)] if common else world
        everyone = world.Get_group()
        members = everyone.Incl(ranks)
        comm = parent.Create_group(members, tag)
        members.Free()
        everyone.Free()
        if not common and comm.size == world.size:
            _PRIVATE_WORLDS[tag] = comm.Dup()
        return comm


class _Send(Operation):
    def __init__(self, request: Any, spins: range) -> None:
        self._request = request
        self._spins = spins

    def wait(self, timeout: float) -> bool:
        for _ in self._spins if timeout else ():
            if self._request.Test():
                return True
        return poll(self._request.Test, timeout, _LONGEST_PAUSE)

    def cancel(self) -> None:
        """MPI cannot take back a send."""


class _Receive(Operation):
    def __init__(
        self, backend: Mpi, comm: Any, data: memoryview, peer: int | None, tag: int
    ) -> None:
        self._backend = backend
        self._mpi = mpi = backend.mpi
        self._expected = len(data)
        self.source = peer
        self.request = backend.start(
            comm.Irecv, data, mpi.ANY_SOURCE if peer is None else peer, tag
        )
        self.status = mpi.Status()

    def wait(self, timeout: float) -> bool:
        request, status = self.request, self.status
        try:
            # A signal handler may have seen it end, and another test would clear the status.
            for _ in self._backend.spins if timeout else ():
                if not request or request.Test(status):
                    break
            else:
                if not poll(lambda: not request or request.Test(status), timeout, _LONGEST_PAUSE):
                    return False
        except self._mpi.Exception as error:
            self.check_truncation(error.error_code)
            raise
        if self._expected <= _MOST_BYTES and status.Get_count() != self._expected:
            raise self._mismatch(status.count)
        if self.source is None:
            self.source = status.source
        return True

    def cancel(self) -> None:
        if self.request and not self._mpi.Is_finalized():
            self.request.Cancel()
            self.request.Test()

    def check_truncation(self, error_code: int) -> None:
        if self._mpi.Get_error_class(error_code) == self._mpi.ERR_TRUNCATE:
            raise self._mismatch("more") from None

    def _mismatch(self, sent: object) -> MismatchError:
        group = self._backend.group
        sender = self.status.source if self.source is None else self.source
        them, me = (group.world_ranks[rank] for rank in (sender, group.rank))
        text = f"expected {self._expected} bytes on mpi, but rank {them} sent {sent}"
        return MismatchError(f"{name_ranks([me])} {text}", {me, them})


@functools.cache
def _keep_moving(mpi: Any) -> None:
    """From now until MPI is finalised, since a peer may still wait after we have closed.

    A call may complete on this rank while MPI still holds a packet that a peer waits for, such as
    MPICH's acknowledgement of a long message. It goes out during the next MPI call, which never
    comes if this rank now waits for that peer on another backend.
    """
    world, running, in_mpi = mpi.COMM_WORLD, True, threading.RLock()

    def probe() -> float | None:
        with in_mpi:
            if not running:
                return None
            world.Iprobe(world.rank, launcher.STORE_TAG)  # It never matches, so MPI looks for work.
        return _IDLE_INTERVAL

    def stop(*_: object) -> None:
        nonlocal running
        with in_mpi:
            running = False

    _core.add_poll(probe)
    # If the program calls MPI_Finalize itself, that begins by deleting these attributes.
    mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=stop), None)


def _placement() -> Placement:
    if (placement := launcher.placement()) is None:
        raise RuntimeError(why_no_mpi())
    return placement
