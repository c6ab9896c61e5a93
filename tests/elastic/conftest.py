import contextlib
import itertools
import os
import pickle
import signal
import time
import traceback

import pytest
import torch

from tests.support.pool import FORK_SERVER, RUN_TIMEOUT
from tests.support.scripts import rank_environment


class Process:
    """One that runs `function(*args)`, and that may be started at any time."""

    def __init__(self, path, environment, function, args):
        self._path = path
        self._process = FORK_SERVER.Process(target=_run, args=(path, environment, function, args))
        self._process.start()

    def signal(self, number):
        os.kill(self._process.pid, number)

    def outcome(self):
        """What it returned or raised, or else the signal that ended it."""
        self._process.join(RUN_TIMEOUT)
        assert self._process.exitcode is not None, "it did not end in time"
        if not self._path.exists():
            return signal.Signals(-self._process.exitcode)
        return pickle.loads(self._path.read_bytes())

    def result(self):
        outcome = self.outcome()
        assert not isinstance(outcome, BaseException | signal.Signals), outcome
        return outcome

    def close(self):
        self._process.kill()
        self._process.join()


def _run(path, environment, function, args):
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    try:
        outcome = function(*args)
    except BaseException as error:
        traceback.print_exc()
        outcome = error
    path.write_bytes(pickle.dumps(outcome))


class Processes:
    def __init__(self, folder, stack):
        self.folder, self._stack, self._numbers = folder, stack, itertools.count()

    def found(self, size, function, *args, **variables):
        return [self.start(function, *args, rank=r, size=size, **variables) for r in range(size)]

    def add(self, function, *args, **variables):
        """One that is started once the job runs."""
        self.wait_for("store/mixcomm-elastic")
        return self.start(function, *args, **variables)

    def start(self, function, *args, rank=0, size=1, **variables):
        environment = rank_environment(rank, size, self.folder / "store") | variables
        environment["TEST_FOLDER"] = str(self.folder)
        process = Process(self.folder / f"{next(self._numbers)}", environment, function, args)
        self._stack.callback(process.close)
        return process

    def wait_for(self, name):
        deadline = time.monotonic() + RUN_TIMEOUT
        while not (self.folder / name).exists():
            assert time.monotonic() < deadline, f"{name} did not appear"
            time.sleep(0.01)


@pytest.fixture
def processes(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Processes(tmp_path, stack)
