"""A barrier with a timeout of its own, which names the ranks that did not come."""

from functools import partial

from mixcomm.communicator import Communicator, context_of
from mixcomm.errors import CommTimeoutError, name_ranks

# Seconds that a barrier gets to end, once its time is up and all ranks are known to be in it.
_GRACE = 1.0


def monitored_barrier(
    comm: Communicator, seconds: float, name_all: bool, backend: str | None
) -> None:
    """Each rank shows a mark for as long as it waits.

    The ranks wait for each other on the control mesh. It needs no tag, a restart does not outlive
    it, and unlike MPI it lets a rank that gives up go on.
    """
    context = context_of(comm)
    group, marks = context.group, [f"monitored_barrier/{rank}" for rank in range(comm.size)]
    context.engine.refuse_if_unusable()
    arrival = context.queue.submit(partial(context.all_gather, None))
    arrival.set_deadline(seconds + _GRACE)
    group.set_value(marks[comm.rank], b"here")
    if not arrival.wait(seconds):
        pairs = zip(comm.world_ranks, marks, strict=True)
        if absent := [rank for rank, mark in pairs if not group.get_value(mark, False)]:
            absent = absent if name_all else absent[:1]
            message = f"{name_ranks(absent)} did not reach monitored_barrier within {seconds:g} s"
            context.fail(CommTimeoutError(message, absent))
        arrival.wait()
    comm.barrier(backend=backend)  # No mark may go while a rank is still reading them.
    group.set_value(marks[comm.rank], b"")
