"""The supervisor's children: starting them, signalling them and seeing them exit."""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import time
from collections.abc import Container
from typing import NamedTuple

from .output import OutputForwarder

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
PASSING_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP, signal.SIGCONT, signal.SIGWINCH)

# How long the ranks get to report a failure, or to act on a signal, before SIGTERM.
REPORT_SECONDS = 3.0
# From SIGTERM to SIGKILL.
_TERMINATE_SECONDS = 1.0
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def shell_status(returncode: int) -> int:
    return 128 - returncode if returncode < 0 else returncode


class Exit(NamedTuple):
    name: str
    pid: int
    code: int
    lost_peer: bool

    def __str__(self) -> str:
        if self.code < 0:
            return f"{self.name} was killed by signal {-self.code} ({signal.strsignal(-self.code)})"
        return f"{self.name} exited with status {self.code}"


def blame(failures: list[Exit]) -> Exit:
    """The first rank that failed, other than for having lost a peer."""
    return min(failures, key=lambda failure: failure.lost_peer)


class Ranks:
    """Each leads a session of its own. The files in `directory` are described in exits.py."""

    def __init__(
        self,
        command: list[str],
        variables: dict[str, dict[str, str]],
        signal_pipe: int,
        directory: str,
    ) -> None:
        self.output = OutputForwarder()
        self.running: dict[int, str] = {}  # Names, by pid.
        self.endings: list[int] = []  # The signals so far that asked for the job to end.
        self.failures: list[Exit] = []  # In order, up to the first of those signals.
        self.only_for_ranks: set[int] = set()  # Signals that their children do not get.
        self._command = command
        self._variables = variables
        self._signal_pipe = signal_pipe
        self._directory = directory
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._prctl = ctypes.CDLL(None).prctl
        self._prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
        # Our own signals arrive as bytes too.
        self._signals, sink = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(sink, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, *ENDING_SIGNALS):
            signal.signal(number, lambda *_: None)

    def start(self, name: str, **variables: str) -> None:
        # A terminal is left to the ranks: Python writes whole lines to it, and they may draw on it.
        stdout = None if os.isatty(1) else self.output.pipe_to(1)
        stderr = stdout
        if not os.path.sameopenfile(1, 2):
            stderr = None if os.isatty(2) else self.output.pipe_to(2)
        defaults = {} if stdout is None else {"PYTHONUNBUFFERED": "1"}
        try:
            process = subprocess.Popen(
                self._command,
                env={**defaults, **os.environ, **self._variables[name], **variables},
                stdin=None if name == next(iter(self._variables)) else subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
                preexec_fn=lambda: self._prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)),
            )
        finally:
            for sink in {stdout, stderr}:
                if sink is not None:
                    os.close(sink)
        self.running[process.pid], self._processes[process.pid] = name, process

    def wait(self, seconds: float | None) -> list[Exit]:
        """Wait for signals or exits. Pass the signals on, and return the exits."""
        poll = select.poll()
        for source in (self._signals, self._signal_pipe):
            if source >= 0:
                poll.register(source, select.POLLIN)
        for source, _ in poll.poll(None if seconds is None else seconds * 1000):
            numbers = os.read(source, 4096)
            if not numbers:
                self._signal_pipe, numbers = -1, bytes([signal.SIGTERM])
            for number in numbers:
                if number in ENDING_SIGNALS:
                    self.endings.append(number)
                if number != signal.SIGCHLD:
                    # The kernel discards SIGTSTP for a process with no terminal to return to.
                    self._signal(signal.SIGSTOP if number == signal.SIGTSTP else number)
        return self._reap()

    def wait_for_all(self, seconds: float, unless: Container[int] = ENDING_SIGNALS) -> None:
        """Return when all have exited, the time is up, or one of the signals `unless` comes."""
        deadline, earlier = time.monotonic() + seconds, len(self.endings)
        while self.running and (left := deadline - time.monotonic()) > 0:
            self.wait(left)
            if any(number in unless for number in self.endings[earlier:]):
                return

    def terminate(self) -> None:
        self._signal(signal.SIGTERM)
        self._signal(signal.SIGCONT)
        self.wait_for_all(_TERMINATE_SECONDS)

    def mark(self, name: str, state: str) -> None:
        """Tell the peers that would wait for it in `init` that a rank will not come."""
        with contextlib.suppress(OSError):
            open(f"{self._directory}/{name} has {state}", "x").close()

    def members(self) -> set[int] | None:
        """The pids of an elastic job's members on this host, if it has ever listed them."""
        try:
            with open(f"{self._directory}/members") as file:
                return set(map(int, file.read().split()))
        except (OSError, ValueError):
            return None

    def is_needed(self, pid: int, name: str) -> bool:
        """Whether the job has not gone on without that process."""
        if (members := self.members()) is not None:
            return pid in members
        return not os.path.exists(f"{self._directory}/{name} was left out")

    def is_awaited(self) -> bool:
        """Whether any process that is running may still have work to do."""
        return any(
            self.is_needed(pid, name) or os.path.exists(f"{self._directory}/{name} has closed")
            for pid, name in self.running.items()
        )

    def _reap(self) -> list[Exit]:
        exits = []
        while self.running and (child := os.waitpid(-1, os.WNOHANG))[0]:
            pid, code = child[0], os.waitstatus_to_exitcode(child[1])
            if name := self.running.pop(pid, None):
                self._processes.pop(pid).returncode = code
                exits.append(Exit(name, pid, code, self._take_marker(f"{name} lost a peer")))
                self._take_marker(f"{name} has closed")
                if not code:
                    self.mark(name, "finished")
                elif not self.endings:
                    self.failures.append(exits[-1])
        return exits

    def _take_marker(self, marker: str) -> bool:
        try:
            os.unlink(f"{self._directory}/{marker}")
        except OSError:
            return False
        return True

    def _signal(self, number: int) -> None:
        for pid in self.running:
            (os.kill if number in self.only_for_ranks else signal_group)(pid, number)


def signal_group(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, number)


def kill_descendants() -> None:
    """Kill our children. Theirs then become ours, so repeat until there are none."""
    beyond_reach: set[int] = set()
    while children := _children() - beyond_reach:
        for pid in children:
            try:
                os.kill(pid, signal.SIGKILL)
            except PermissionError:
                beyond_reach.add(pid)
        for pid in children - beyond_reach:
            os.waitpid(pid, 0)


def _children() -> set[int]:
    children = set()
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                children.add(int(pid))
    return children
