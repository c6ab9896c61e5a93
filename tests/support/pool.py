"""A pool of real rank processes that many tests can share."""

import contextlib
import functools
import importlib.util
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection, wait
from pathlib import Path

import pytest

from tests.support.hosts import Cluster, unavailable
from tests.support.rank import serve
from tests.support.scripts import mpirun, rank_environment

# Seconds. The ranks' own timeout is the longer, so that it never passes for the error under test.
RUN_TIMEOUT = 45
COMM_TIMEOUT = 90
# How long the other ranks get to report once one has failed.
GRACE = 1

# Ranks are forked from one process that has paid for these imports, seconds each time otherwise.
PRELOADED = ["torch", "torch.distributed.fsdp", "ml_dtypes", "hypothesis", "pytest", "mixcomm"]
# Every optimizer imports this one. It would import Triton, whose tests must set it up first.
PRELOADED += [] if importlib.util.find_spec("triton") else ["torch._dynamo"]
FORK_SERVER = multiprocessing.get_context("forkserver")
FORK_SERVER.set_forkserver_preload([*PRELOADED, "tests.support.freeze"])


@contextlib.contextmanager
def fork_ranks(size, address, store, hosts=None):
    """Keep `size` ranks running on this host, or each beside the process that `hosts` gives it.

    This is the default `launch` of a pool. Another one, for mpirun or for several hosts, runs
    `python -m tests.support.rank ADDRESS` for each rank and reaps what it started on the way out.
    """
    with contextlib.ExitStack() as stack:
        for rank in range(size):
            environment = rank_environment(rank, size, store)
            process = FORK_SERVER.Process(
                target=serve, args=(address, environment, hosts and hosts[rank])
            )
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        yield


@contextlib.contextmanager
def mpirun_ranks(size, address, store, launcher=None):
    """The same, started by MPI. `launcher` is another mpirun's command line than the local one."""
    with _running([*(launcher or mpirun(size)), *_rank_command(address)]):
        yield


def ranks_on(cluster, ranks_per_host):
    """A `launch` that puts `ranks_per_host[i]` ranks on the cluster's host i."""
    hosts = [
        h for h, count in zip(cluster.hosts, ranks_per_host, strict=False) for _ in range(count)
    ]
    return functools.partial(fork_ranks, hosts=[host.pid for host in hosts])


def own_hosts(ranks_per_host, **options):
    """The same on a `Cluster(**options)` of its own. Skips the test if there can be none."""
    if reason := unavailable():
        pytest.skip(reason)

    @contextlib.contextmanager
    def launch(*arguments):
        cluster = Cluster(len(ranks_per_host), **options)
        with cluster, ranks_on(cluster, ranks_per_host)(*arguments):
            yield

    return launch


def _rank_command(address):
    return [sys.executable, "-m", "tests.support.rank", address]


@contextlib.contextmanager
def _running(command):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("MIXCOMM_")}
    process = subprocess.Popen(command, env=environment, cwd=Path(__file__).parents[2])
    try:
        yield
    finally:
        process.terminate()  # mpirun passes it on to the ranks.
        process.wait()


class RankPool:
    """`size` ranks, each holding a communicator made with `mixcomm.init(**settings)`.

    The ranks start at first use, and afresh after a function has failed on any of them.
    """

    def __init__(self, size, *, launch=fork_ranks, **settings):
        self.size = size
        self._launch = launch
        self._settings = {"timeout": COMM_TIMEOUT} | settings
        self._cleanup = contextlib.ExitStack()
        self._connections = {}
        self._pids = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def run(self, function, *args, on=None, timeout=RUN_TIMEOUT):
        """Call the module-level `function(comm, *args)` on the ranks `on`, by default all."""
        self.start(function, *args, on=on)
        return self.results(on=on, timeout=timeout)

    def start(self, function, *args, on=None):
        with self._closed_on_failure():
            for connection in self._select(on).values():
                connection.send((function, args))

    def results(self, *, on=None, timeout=RUN_TIMEOUT):
        """Wait for what `start` began. Raises AssertionError with the ranks' tracebacks."""
        with self._closed_on_failure():
            return _collect(self._select(on), timeout)

    def signal(self, rank, number):
        self._ensure_started()
        os.kill(self._pids[rank], number)

    def close(self):
        self._connections, self._pids = {}, {}
        self._cleanup.close()

    def _select(self, ranks):
        self._ensure_started()
        ranks = range(self.size) if ranks is None else ranks
        return {f"rank {rank}": self._connections[rank] for rank in ranks}

    def _ensure_started(self):
        if self._connections:
            return
        with self._closed_on_failure():
            arrivals = self._start_processes()
            for connection in arrivals.values():
                connection.send(self._settings)
            # Only now does a process know its rank, whichever launcher started it.
            ranks = _collect({f"process {pid}": c for pid, c in arrivals.items()}, RUN_TIMEOUT)
            assert sorted(ranks) == list(range(self.size))
            self._pids = dict(zip(ranks, arrivals, strict=True))
            self._connections = dict(zip(ranks, arrivals.values(), strict=True))

    def _start_processes(self):
        keep = self._cleanup.enter_context
        directory = Path(keep(tempfile.TemporaryDirectory()))
        store = directory / "store"
        store.mkdir()
        # A socket with a path can be reached from every network namespace.
        address = str(directory / "pool")
        listener = keep(socket.create_server(address, family=socket.AF_UNIX, backlog=self.size))
        listener.settimeout(RUN_TIMEOUT)
        keep(self._launch(self.size, address, store))
        arrivals = {}
        for _ in range(self.size):
            connection = keep(Connection(listener.accept()[0].detach()))
            arrivals[connection.recv()] = connection
        return arrivals

    @contextlib.contextmanager
    def _closed_on_failure(self):
        try:
            yield
        except BaseException:
            self.close()
            raise


def _collect(connections, timeout):
    deadline = time.monotonic() + timeout
    pending = {connection: name for name, connection in connections.items()}
    results, failures = {}, []
    while pending and (ready := wait(pending, max(0, deadline - time.monotonic()))):
        for connection in ready:
            name = pending.pop(connection)
            try:
                succeeded, results[name] = connection.recv()
            except (EOFError, ConnectionError):
                succeeded, results[name] = False, "the process died"
            if not succeeded:
                failures.append(f"{name}: {results[name]}")
                deadline = min(deadline, time.monotonic() + GRACE)
    failures += [f"{name}: no answer in time" for name in pending.values()]
    if failures:
        raise AssertionError("\n".join(failures))
    return [results[name] for name in connections]
