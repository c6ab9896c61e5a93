"""A barrier with a timeout of its own, which names the ranks that did not come."""

from mixcomm.communicator import Communicator, context_of
from mixcomm.errors import CommTimeoutError, name_ranks
from mixcomm.work import request_of

# Seconds that a barrier gets to end, once its time is up and all ranks are known to be in it.
_GRACE = 1.0


def monitored_barrier(
    comm: Communicator, seconds: float, name_all: bool, backend: str | None
) -> None:
    """Each rank shows a mark for as long as it waits.

    Marks go over the control mesh, which needs no tag, and which a restart does not outlive.
    """
    context = context_of(comm)
    group, marks = context.group, [f"monitored_barrier/{rank}" for rank in range(comm.size)]
    barrier = request_of(comm.barrier(backend=backend, async_op=True))
    barrier.set_deadline(seconds + _GRACE)
    group.set_value(marks[comm.rank], b"here")
    if not barrier.wait(seconds):
        absent = [
            rank
            for rank, mark in zip(comm.world_ranks, marks, strict=True)
            if not group.get_value(mark, False)
        ]
        # A mark also goes when its rank has just passed the barrier.
        if absent and not barrier.test():
            absent = absent if name_all else absent[:1]
            message = f"{name_ranks(absent)} did not reach monitored_barrier within {seconds:g} s"
            context.fail(CommTimeoutError(message, absent))
        barrier.wait()
    group.set_value(marks[comm.rank], b"")
