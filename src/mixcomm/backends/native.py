"""Starts the `native` backend, whose data path is in C++."""

import errno
import os
from contextlib import ExitStack

from mixcomm import _core
from mixcomm.control import Control


def start(control: Control, engine: _core.Engine) -> _core.Native:
    """Rank 0 makes anonymous memory and hands it round, so there is no name to leak."""
    group = control.group
    with ExitStack() as opened:

        def create() -> int | None:
            if group.rank != 0:
                return None
            fd = os.memfd_create("mixcomm")
            opened.callback(os.close, fd)
            os.ftruncate(fd, _core.Native.bytes_for(group.size))
            return fd

        def share_and_map(fd: int | None) -> _core.Native:
            if group.rank == 0:
                for peer in range(1, group.size):
                    group.send_note(peer, b"", fd)
            elif (fd := group.receive_note(0)[1]) is not None:
                opened.callback(os.close, fd)
            if fd is None:
                raise OSError(errno.EMFILE, "Too many open files: raise the limit (ulimit -n)")
            return _core.Native.map(engine, fd, control.crowded)

        created = control.together("creating shared memory", create)
        return control.together("mapping shared memory", lambda: share_and_map(created))
