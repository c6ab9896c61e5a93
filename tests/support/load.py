"""Other work on the machine: real, or as the tools' meter would see it."""

import contextlib
import os
import subprocess

# A prelude for tools whose test is about something else, since other tests load the machine.
IGNORE_LOAD = """
import math, mixcomm._tools.bench.cores
mixcomm._tools.bench.cores._LEAST_OTHER_LOAD = math.inf
"""


@contextlib.contextmanager
def busy_cores(each=2):
    """`each` spinning processes on each of up to two cores, to which this process is bound too."""
    before = os.sched_getaffinity(0)
    cores = sorted(before)[:2]
    with contextlib.ExitStack() as stack:
        stack.callback(os.sched_setaffinity, 0, before)
        for core in cores * each:
            os.sched_setaffinity(0, {core})
            spin = ["timeout", "60", "sh", "-c", "while :; do :; done"]
            stack.callback(stack.enter_context(subprocess.Popen(spin)).terminate)
        os.sched_setaffinity(0, cores)
        yield
