"""Starting processes and threads for the tests here, and reading what they say."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mixcomm._bootstrap import join
from mixcomm.errors import CommError
from mixcomm.settings import Settings
from tests.launch.member import check_links, close_links

MEMBER = [sys.executable, str(Path(__file__).with_name("member.py"))]
MIXCOMM = [sys.executable, "-m", "mixcomm"]
SECONDS = 60


def python(source):
    """The command for a script, which has what member.py defines in scope."""
    prelude = f"import runpy; globals().update(runpy.run_path({MEMBER[1]!r}))\n"
    return [sys.executable, "-c", prelude + textwrap.dedent(source)]


class Job:
    def __init__(self, command, stdin=subprocess.DEVNULL, **variables):
        self.process = subprocess.Popen(
            list(map(str, command)),
            env=os.environ | {name: str(value) for name, value in variables.items()},
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def finish(self, text=None):
        self.out, self.err = self.process.communicate(text, timeout=SECONDS)
        return self.process.returncode

    def said(self):
        """Wait for success, and return the JSON lines in rank order."""
        assert self.finish() == 0, self.err
        lines = [json.loads(line) for line in self.out.splitlines() if line.startswith("{")]
        return sorted(lines, key=lambda line: line.get("rank", 0))

    def stop(self):
        # Gently first, so that a launcher takes its ranks along.
        for number in (signal.SIGTERM, signal.SIGKILL):
            if self.process.poll() is None:
                os.killpg(self.process.pid, number)
            with contextlib.suppress(subprocess.TimeoutExpired, ValueError):
                self.process.communicate(timeout=10)


@contextlib.contextmanager
def starter():
    """Yields `start(command, NAME=value)`, which gives a Job that ends with the block."""
    with contextlib.ExitStack() as stack:
        # Its path is short enough to hold Unix sockets.
        directory = stack.enter_context(tempfile.TemporaryDirectory())

        def start(command, **options):
            job = Job(command, **{"TMPDIR": directory} | options)
            stack.callback(job.stop)
            return job

        yield start


def add_cable(cluster, name, addresses):
    """Join two hosts directly, by an interface called `name` on each."""
    cluster[0].configure(f"ip link add {name} type veth peer name {name} netns {cluster[1].pid}")
    for host, address in zip(cluster, addresses, strict=True):
        host.configure(f"ip address add {address} dev {name}", f"ip link set {name} up")
    for host in cluster:
        host.await_carrier(name)


def all_said(jobs):
    return [line for job in jobs for line in job.said()]


def attempt(store=None, /, **settings):
    """Join, and return the result with its links checked and closed, or else the error."""
    try:
        member = join(Settings(**{"timeout": SECONDS} | settings), store)
    except CommError as error:
        return error
    check_links(member)
    close_links(member)
    return member


def in_threads(function, arguments):
    with ThreadPoolExecutor(len(arguments)) as pool:
        return list(pool.map(function, arguments))


def wait_until(condition):
    deadline = time.monotonic() + SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result
