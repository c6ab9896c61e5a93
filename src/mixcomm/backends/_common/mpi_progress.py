"""Keeps MPI moving while the program is elsewhere.

A call may complete on this rank while MPI still holds a packet that a peer waits for, such as
MPICH's acknowledgement of a long message. It goes out during the next MPI call, which never comes
if this rank now waits for that peer on another backend.
"""

import atexit
import functools
import threading
import time
from typing import Any

from mixcomm._bootstrap.mpi import STORE_TAG
from mixcomm.backends._common import gpu_context

# Seconds. This is a safety net: transfers in flight are polled far more often.
_INTERVAL = 0.01


@functools.cache
def keep_moving(mpi: Any) -> None:
    """From now until MPI is finalised, since a peer may still wait after we have closed."""
    running = True

    def poke() -> None:
        world = mpi.COMM_WORLD
        while running:
            gpu_context.adopt()
            world.Iprobe(world.rank, STORE_TAG)  # It never matches, so MPI looks for work.
            time.sleep(_INTERVAL)

    def stop(*_: object) -> None:
        nonlocal running
        running = False
        thread.join()

    thread = threading.Thread(target=poke, name="mixcomm-mpi", daemon=True)
    thread.start()
    atexit.register(stop)
    # If the program calls MPI_Finalize itself, that begins by deleting these attributes.
    mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=stop), None)
