"""The `mpi` backend: mpi4py, on whichever MPI the site has."""

import importlib.util
import os
import secrets
import sys
import time
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from mixcomm._bootstrap import mpi as launcher
from mixcomm._bootstrap.environment import Placement
from mixcomm._control import ControlPlane
from mixcomm.backends._common.memory import ITEMSIZES, Bytes
from mixcomm.backends._common.mpi_progress import keep_moving
from mixcomm.backends.base import Letter, Library, Parts, is_even, split
from mixcomm.errors import MismatchError, name_ranks

# Before MPI 4, counts and displacements are 32-bit.
_MOST_BYTES = 2**30
# Seconds that a transfer is polled without a pause, and the pause after that.
_SPIN_TIME, _PAUSE = 0.002, 0.0001

# Communicators of all ranks that the program cannot reach, by the tag that made them.
_PRIVATE_WORLDS: dict[int, Any] = {}


def why_missing() -> str | None:
    if not importlib.util.find_spec("mpi4py"):
        return "install mpi4py (pip install mpi4py), and Open MPI if the site has no MPI"
    if launcher.placement() is None:
        return "MPI did not start this job: start it with mpirun, or srun --mpi=pmix"
    return None


class Mpi(Library):
    name = "mpi"
    cancellable = False

    @classmethod
    def check(cls, control: ControlPlane) -> None:
        if _placement().size != control.group.size and "mpi4py.MPI" not in sys.modules:
            raise RuntimeError(
                "MPI must be initialised by all of the job's ranks, not by a subgroup: "
                'name it in init(backends=["mpi"])'
            )

    @classmethod
    def load(cls, control: ControlPlane) -> None:
        mpi = launcher.initialise(_placement(), control.timeout)
        if mpi.Query_thread() < mpi.THREAD_MULTIPLE:
            raise RuntimeError(
                "MPI was initialised without MPI_THREAD_MULTIPLE, which asynchronous calls need: "
                "leave mpi4py.rc.thread_level alone, or use an MPI that is built with threads"
            )

    def __init__(self, control: ControlPlane) -> None:
        super().__init__(control)
        self._mpi = mpi = importlib.import_module("mpi4py.MPI")
        self._types = {
            "float32": mpi.FLOAT,
            "float64": mpi.DOUBLE,
            "int32": mpi.INT32_T,
            "int64": mpi.INT64_T,
            "uint8": mpi.UINT8_T,
        }
        names = ("sum", "prod", "min", "max", "band", "bor", "bxor")
        self._ops = {name: getattr(mpi, name.upper()) for name in names}
        self._last_tag = mpi.COMM_WORLD.Get_attr(mpi.TAG_UB)
        self._comm = self._create_communicator(control)
        self._mail = self._comm.Dup()
        keep_moving(mpi)

    def barrier(self) -> None:
        self._comm.Barrier()

    def broadcast(self, x: Bytes, root: int) -> None:
        for piece in _pieces(x):
            self._comm.Bcast(piece, root)

    def all_reduce(self, x: Bytes, dtype: str, op: str) -> None:
        for piece in _pieces(x):
            self._comm.Allreduce(self._mpi.IN_PLACE, (piece, self._types[dtype]), self._ops[op])

    def reduce(self, x: Bytes, root: int, dtype: str, op: str) -> None:
        for piece in _pieces(x):
            typed = (piece, self._types[dtype])
            source, target = (self._mpi.IN_PLACE, typed) if self.rank == root else (typed, None)
            self._comm.Reduce(source, target, self._ops[op], root)

    def reduce_scatter(self, out: Bytes, x: Bytes, parts: Parts, dtype: str, op: str) -> None:
        if len(x) > _MOST_BYTES:
            return super().reduce_scatter(out, x, parts, dtype, op)
        kind, counts = self._types[dtype], [part // ITEMSIZES[dtype] for part in parts]
        self._comm.Reduce_scatter((x, kind), (out, kind), counts, self._ops[op])
        return None

    def all_gather(self, out: Bytes, x: Bytes, parts: Parts) -> None:
        if len(out) > _MOST_BYTES:
            super().all_gather(out, x, parts)
        elif is_even(parts):
            self._comm.Allgather(x, out)
        else:
            self._comm.Allgatherv(x, (out, parts, [0, *accumulate(parts[:-1])], self._mpi.BYTE))

    def gather(self, out: Bytes | None, x: Bytes, parts: Parts, root: int) -> None:
        if is_even(parts) and len(x) * self.size <= _MOST_BYTES:
            self._comm.Gather(x, out, root)
        else:
            super().gather(out, x, parts, root)

    def scatter(self, out: Bytes, x: Bytes | None, parts: Parts, root: int) -> None:
        if is_even(parts) and len(out) * self.size <= _MOST_BYTES:
            self._comm.Scatter(x, out, root)
        else:
            super().scatter(out, x, parts, root)

    def all_to_all(self, out: Bytes, x: Bytes, received: Parts, sent: Parts, even: bool) -> None:
        if even and len(x) <= _MOST_BYTES:
            self._comm.Alltoall(x, out)
            return
        # No rank knows whether another's displacements would overflow MPI_Alltoallv's.
        sends = [(part, peer, 0) for peer, part in enumerate(split(x, sent))]
        receives = [(part, peer, 0) for peer, part in enumerate(split(out, received))]
        _Requests(self, self._comm, sends, receives).wait_all()

    def check_letter(self, peer: int | None, tag: int) -> None:  # noqa: ARG002
        if tag > self._last_tag:
            raise ValueError(f"mpi: tag={tag} is above this MPI's highest, {self._last_tag}")

    def post(self, sends: Sequence[Letter], receives: Sequence[Letter]) -> "_Requests":
        return _Requests(self, self._mail, sends, receives)

    def close(self) -> None:
        if not self._mpi.Is_finalized():
            self._mail.Free()
            self._comm.Free()

    def _create_communicator(self, control: ControlPlane) -> Any:
        """Open MPI sends on the parent to do this, where the program's receives could match."""
        world = self._mpi.COMM_WORLD
        # The tag keeps apart groups that other threads are making at the same time.
        high_tag = self._last_tag // 2 + secrets.randbelow(self._last_tag // 4)
        cards = control.all_gather([world.rank, high_tag, list(_PRIVATE_WORLDS)])
        ranks, (tag, *_), private = zip(*cards, strict=True)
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


class _Requests:
    def __init__(
        self, library: Mpi, comm: Any, sends: Sequence[Letter], receives: Sequence[Letter]
    ) -> None:
        self.sender: int | None = None
        self._mpi = mpi = library._mpi
        self._group = library.group
        self._expected = [len(data) for data, _, _ in receives]
        self._statuses = [mpi.Status() for _ in range(len(receives) + len(sends))]
        self._requests = [
            self._begin(comm.Irecv, data, mpi.ANY_SOURCE if peer is None else peer, tag)
            for data, peer, tag in receives
        ] + [self._begin(comm.Isend, *letter) for letter in sends]

    def wait(self, seconds: float) -> bool:
        start = time.monotonic()
        while not self._conclude(self._mpi.Request.Testall):
            waited = time.monotonic() - start
            if waited >= seconds:
                return False
            if waited < _SPIN_TIME:
                os.sched_yield()
            else:
                time.sleep(_PAUSE)
        return True

    def wait_all(self) -> None:
        self._conclude(self._mpi.Request.Waitall)

    def cancel(self) -> None:
        for request in self._requests[: len(self._expected)]:
            if request and not self._mpi.Is_finalized():
                request.Cancel()
                request.Test()

    def _begin(self, start: Any, data: Bytes, peer: int | None, tag: int) -> Any:
        if len(data) <= _MOST_BYTES:
            return start(data, peer, tag)
        lengths = [len(piece) for piece in _pieces(data)]
        whole = self._mpi.BYTE.Create_hindexed(lengths, range(0, len(data), _MOST_BYTES)).Commit()
        try:
            return start((data, 1, whole), peer, tag)
        finally:
            whole.Free()

    def _conclude(self, complete: Any) -> bool:
        mpi = self._mpi
        try:
            if not complete(self._requests, self._statuses):
                return False
        except mpi.Exception:
            for status, expected in zip(self._statuses, self._expected, strict=False):
                if mpi.Get_error_class(status.error) == mpi.ERR_TRUNCATE:
                    raise self._mismatch(status.source, "more", expected) from None
            raise
        for status, expected in zip(self._statuses, self._expected, strict=False):
            if expected <= _MOST_BYTES and status.count != expected:
                raise self._mismatch(status.source, status.count, expected)
        if self._expected:
            self.sender = self._statuses[0].source
        return True

    def _mismatch(self, sender: int, sent: object, expected: int) -> MismatchError:
        them, me = (self._group.world_ranks[rank] for rank in (sender, self._group.rank))
        return MismatchError(
            f"{name_ranks([me])} expected {expected} bytes on mpi, but rank {them} sent {sent}",
            {me, them},
        )


def _placement() -> Placement:
    if (placement := launcher.placement()) is None:
        raise RuntimeError(why_missing())
    return placement


def _pieces(x: Bytes) -> Sequence[Bytes]:
    if len(x) <= _MOST_BYTES:
        return (x,)
    return [x[start : start + _MOST_BYTES] for start in range(0, len(x), _MOST_BYTES)]
