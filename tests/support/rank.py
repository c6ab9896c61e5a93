"""One rank of a RankPool. Any launcher can start it: `python -m tests.support.rank ADDRESS`."""

import contextlib
import ctypes
import importlib
import os
import reprlib
import signal
import sys
import traceback
from multiprocessing.connection import Client

import torch

import mixcomm


def serve(address, environment=None, host=None):
    """Join the job, then run the functions that the pool sends until it hangs up."""
    if environment is not None:
        os.environ.clear()
        os.environ.update(environment)
    if host is not None:
        _move_to_network_of(host)
    # A shell starts its background jobs with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)

    with Client(address) as pool, contextlib.suppress(EOFError, ConnectionError):
        pool.send(os.getpid())
        settings = pool.recv()
        if "gloo" in (settings.get("backend"), *settings.get("backends", ())):
            # Woken on a busy core, Gloo's socket thread preempts the holder of a lock and then
            # spins on it for a time slice. Without preemption on wake-up it is 3 to 4x as fast.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        if "files" in (settings.get("backend"), *settings.get("backends", ())):
            importlib.import_module("tests.support.file_backend")
        try:
            comm = mixcomm.init(**settings)
        except Exception as error:
            pool.send((False, _describe(error)))
            return
        pool.send((True, comm.rank))
        while True:
            pool.poll(None)
            try:
                function, args = pool.recv()
                pool.send((True, function(comm, *args)))
            except BaseException as error:  # pytest's own failures are not Exceptions.
                pool.send((False, _describe(error)))


def _move_to_network_of(pid):
    for kind in ("net", "uts"):
        with open(f"/proc/{pid}/ns/{kind}") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0) != 0:
                raise OSError(ctypes.get_errno(), "cannot enter a test host")


def _describe(error):
    """The traceback and the last frame's variables, since pytest cannot explain asserts here."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    short = reprlib.Repr()
    short.maxother = short.maxstring = 200
    variables = [f"    {name} = {short.repr(value)}\n" for name, value in frame.f_locals.items()]
    return "".join(traceback.format_exception(error) + variables)


if __name__ == "__main__":
    serve(sys.argv[1])
