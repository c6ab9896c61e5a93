"""Carrying errors from the ranks to the test."""

import os
import signal
import sys
import threading
import time
import traceback

import pytest

import mixcomm
from mixcomm.communicator import context_of


def error_of(comm, function, *args):
    """Run on a rank: the CommError that `function(comm, *args)` must raise."""
    with pytest.raises(mixcomm.CommError) as caught:
        function(comm, *args)
    return caught.value


def interrupt_next_call():
    """Send Ctrl-C once this thread has been within mixcomm for a while."""
    waiter = threading.get_ident()

    def is_within():
        top = sys._current_frames()[waiter]
        modules = (frame.f_globals["__name__"] for frame, _ in traceback.walk_stack(top))
        is_in_wait = ".wait()" in traceback.extract_stack(top, 1)[0].line  # It has no frame.
        return is_in_wait or any(name.startswith("mixcomm.") for name in modules)

    def watch():
        sightings = 0
        while sightings < 5:
            time.sleep(0.025)
            sightings = sightings + 1 if is_within() else 0
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=watch, daemon=True).start()


def assert_blame(errors, kind, ranks):
    assert errors
    assert [(type(error), error.ranks) for error in errors] == [(kind, ranks)] * len(errors), errors


def await_failure(comm):
    """It sends nothing meanwhile."""
    group = context_of(comm).group
    while not group.failed:
        time.sleep(0.01)
    return error_of(comm, mixcomm.Communicator.barrier)
