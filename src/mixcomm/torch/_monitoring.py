"""A barrier with a timeout of its own, which names the ranks that did not come."""

from datetime import timedelta

from torch._C._distributed_c10d import Store

from mixcomm.communicator import Communicator, context_of
from mixcomm.errors import CommTimeoutError, name_ranks


def monitored_barrier(comm: Communicator, store: Store, timeout: timedelta, name_all: bool) -> None:
    """Each rank leaves a mark in `store` for as long as it waits."""
    marks = [f"mixcomm/at-barrier-{rank}" for rank in comm.world_ranks]
    store.set(marks[comm.rank], "")
    barrier = comm.barrier(async_op=True)
    try:
        barrier.wait(seconds := timeout.total_seconds())
    except TimeoutError:
        present = [store.check([mark]) for mark in marks]
        absent = [rank for rank, came in zip(comm.world_ranks, present, strict=True) if not came]
        # A mark also goes when its rank has just passed the barrier.
        if absent and not barrier.is_completed():
            absent = absent if name_all else absent[:1]
            message = f"{name_ranks(absent)} did not reach monitored_barrier within {seconds:g} s"
            context_of(comm).fail(CommTimeoutError(message, absent))
        barrier.wait()
    store.delete_key(marks[comm.rank])
