"""A rank's own TCP sockets, for tests that disturb them."""

import contextlib
import ctypes
import os
import socket


@contextlib.contextmanager
def own_sockets():
    """Yields copies of this process's listeners, and of its connections."""
    with contextlib.ExitStack() as stack:
        listeners, connections = [], []
        for fd in sorted(map(int, os.listdir("/proc/self/fd"))):
            with contextlib.suppress(OSError):
                if not os.readlink(f"/proc/self/fd/{fd}").startswith("socket:"):
                    continue
                copy = stack.enter_context(socket.socket(fileno=os.dup(fd)))
                if copy.family != socket.AF_UNIX:
                    listens = copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                    (listeners if listens else connections).append(copy)
        yield listeners, connections


def reset(connection):
    """Connecting to no address at all makes the kernel send a reset."""
    assert ctypes.CDLL(None).connect(connection.fileno(), bytes(16), 16) == 0
