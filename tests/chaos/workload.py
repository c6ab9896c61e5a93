"""What each rank does: checked random calls, on all backends and two communicators, for ever."""

import itertools
import json
import os
import random
import threading
import time
import traceback

import numpy as np
import numpy.random  # NumPy would import it at first use, and drop a Ctrl-C that came meanwhile.

import mixcomm
from tests.backends.test_mixing import Routed, draw_case
from tests.conformance.cases import Call
from tests.network.sockets import own_sockets, reset

MOST_IN_FLIGHT = 6


def work(comm, scenario, folder):
    """Leaves its report in `folder`, where its stderr goes too."""
    rank, raised = comm.rank, None
    os.dup2(os.open(folder / f"{rank}.stderr", os.O_WRONLY | os.O_CREAT), 2)
    try:
        with comm:
            (folder / f"{rank}.started").touch()
            with comm.split(0, key=-rank) as second:
                try:
                    _call_for_ever(comm, second, scenario, folder)
                finally:
                    raised = time.monotonic()
    except BaseException as error:
        report = {"error": type(error).__name__, "ranks": getattr(error, "ranks", [])}
        report |= {"text": traceback.format_exc(), "time": raised or time.monotonic()}
    (folder / f"{rank}.new").write_text(json.dumps(report))
    (folder / f"{rank}.new").rename(folder / f"{rank}.json")


def note_planted(folder):
    (folder / "planted").write_text(str(time.monotonic()))


def _call_for_ever(first, second, scenario, folder):
    shared, own = random.Random(scenario.seed), random.Random(f"{scenario.seed}/{first.rank}")
    is_victim = first.rank == scenario.victim
    if is_victim and scenario.fault in ("abort", "reset"):
        threading.Thread(target=_interfere, args=(first, scenario, folder)).start()
    in_flight = []
    try:
        for step in itertools.count():
            comm, backend = shared.choice((first, second)), shared.choice(scenario.backends)
            if step == scenario.step and is_victim and scenario.fault in ("skip", "mismatch"):
                note_planted(folder)
                time.sleep(3600 * (scenario.fault == "skip"))
            if step == scenario.step and scenario.fault == "mismatch":
                _disagree(comm, backend, scenario.difference if is_victim else None)
            in_flight.append(Call(Routed(comm, backend), draw_case(shared, own, comm.size)))
            while in_flight and (own.random() < 0.5 or len(in_flight) > MOST_IN_FLIGHT):
                in_flight.pop(own.randrange(len(in_flight))).check()
    except AssertionError as error:  # `Call` wraps every error in one.
        if isinstance(error.__cause__, mixcomm.CommError):
            raise error.__cause__ from None
        raise


def _disagree(comm, backend, difference):
    x = np.ones(7 if difference == "count" else 6, "int32" if difference == "dtype" else "float32")
    if difference == "backend":
        backend = "tcp" if backend == "native" else "native"
    if difference == "op":
        comm.barrier(backend=backend)
    else:
        comm.all_reduce(x, op="max" if difference == "reduction" else "sum", backend=backend)
    raise AssertionError(f"a mismatched call returned {x}")


def _interfere(comm, scenario, folder):
    time.sleep(scenario.delay)
    while scenario.fault == "reset":
        with own_sockets() as (_, streams):
            if streams and comm.stats()["tcp"]["calls"]:
                note_planted(folder)
                return reset(random.Random(scenario.seed).choice(streams))
        time.sleep(0.01)
    note_planted(folder)
    return comm.abort()
