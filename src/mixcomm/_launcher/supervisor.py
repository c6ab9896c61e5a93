"""The process between the local launcher and its ranks, which sees that nothing outlives the job.

It runs as a script, in a session of its own, so it survives whatever kills the launcher. The
launcher holds one end of the *signal pipe*: a byte is a signal that it received, and the end
of the pipe is its death. Orphans of the ranks become our children, so we can find them all.
"""

import contextlib
import ctypes
import json
import os
import select
import selectors
import shutil
import signal
import subprocess
import sys
import threading
import time

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
PASSING_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP, signal.SIGCONT, signal.SIGWINCH)

# How long the ranks get to report a failure, or to act on a signal, before SIGTERM.
_REPORT_SECONDS = 3.0
# From SIGTERM to SIGKILL.
_TERMINATE_SECONDS = 1.0
# An unfinished line is held back for this long, and up to this length.
_LINE_SECONDS, _LINE_BYTES = 0.25, 1 << 20
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def shell_status(returncode: int) -> int:
    return 128 - returncode if returncode < 0 else returncode


class _OutputForwarder(threading.Thread):
    """Copies the ranks' output in whole lines, so that they need not buffer it and lose it."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self._selector = selectors.DefaultSelector()
        self._unfinished: dict[int, tuple[bytes, float]] = {}

    def pipe_to(self, target: int) -> int:
        source, sink = os.pipe()
        self._selector.register(source, selectors.EVENT_READ, target)
        return sink

    def run(self) -> None:
        while sources := self._selector.get_map():
            events = self._selector.select(_LINE_SECONDS if self._unfinished else None)
            ready = [key.fd for key, _ in events]
            for source in {*ready, *self._unfinished}:
                try:
                    more = self._copy(source, sources[source].data, source in ready)
                except OSError:  # Our reader has gone; closing the pipe tells the rank.
                    more = False
                if not more:
                    self._unfinished.pop(source, None)
                    self._selector.unregister(source)
                    os.close(source)

    def _copy(self, source: int, target: int, readable: bool) -> bool:
        now = time.monotonic()
        text, since = self._unfinished.pop(source, (b"", now))
        fresh = os.read(source, _LINE_BYTES) if readable else b""
        ended = readable and not fresh
        text += fresh
        cut = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        if ended or (not cut and (now - since > _LINE_SECONDS or len(text) > _LINE_BYTES)):
            cut = len(text)
        if text[cut:]:
            self._unfinished[source] = text[cut:], now if cut else since
        lines = text[:cut]
        while lines:
            select.select([], [target], [])  # Whoever shares it may have made it non-blocking.
            lines = lines[os.write(target, lines) :]
        return not ended


class _Supervisor:
    def __init__(self, signal_pipe: int, directory: str) -> None:
        self.status = 0
        self.message = ""
        self.forwarder = _OutputForwarder()
        self._signal_pipe = signal_pipe
        self._directory = directory
        self._failures: list[tuple[str, int]] = []  # In order, up to any signal to end the job.
        self._running: dict[int, tuple[str, subprocess.Popen[bytes]]] = {}
        self._prctl = ctypes.CDLL(None).prctl
        self._prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
        # Our own signals arrive as bytes too.
        self._signals, sink = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(sink, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, *ENDING_SIGNALS):
            signal.signal(number, lambda *_: None)

    def start(self, name: str, command: list[str], variables: dict[str, str]) -> None:
        # A terminal is left to the ranks: Python writes whole lines to it, and they may draw on it.
        stdout = None if os.isatty(1) else self.forwarder.pipe_to(1)
        stderr = stdout
        if not os.path.sameopenfile(1, 2):
            stderr = None if os.isatty(2) else self.forwarder.pipe_to(2)
        defaults = {} if stdout is None else {"PYTHONUNBUFFERED": "1"}
        try:
            process = subprocess.Popen(
                command,
                env={**defaults, **os.environ, **variables},
                stdin=subprocess.DEVNULL if self._running else None,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
                preexec_fn=lambda: self._prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)),
            )
        finally:
            for sink in {stdout, stderr}:
                if sink is not None:
                    os.close(sink)
        self._running[process.pid] = name, process

    def supervise(self) -> None:
        """Return when all ranks have exited, or have had their time."""
        while self._running and not self._failures and not self.status:
            self._wait(None)
        self._wait_for_ranks(_REPORT_SECONDS)
        if self._failures:
            self._blame()
        self._signal_ranks(signal.SIGTERM)
        self._signal_ranks(signal.SIGCONT)
        self._wait_for_ranks(_TERMINATE_SECONDS)

    def _wait_for_ranks(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._running and (left := deadline - time.monotonic()) > 0:
            if self._wait(left):
                return

    def _wait(self, seconds: float | None) -> bool:
        """Handle the next events. Return whether somebody asked for the job to end."""
        poll = select.poll()
        for source in (self._signals, self._signal_pipe):
            if source >= 0:
                poll.register(source, select.POLLIN)
        ending = False
        for source, _ in poll.poll(None if seconds is None else seconds * 1000):
            numbers = os.read(source, 4096)
            if not numbers:
                self._signal_pipe, numbers = -1, bytes([signal.SIGTERM])
            for number in numbers:
                if number in ENDING_SIGNALS:
                    ending = True
                    self.status = self.status or 128 + number
                if number != signal.SIGCHLD:
                    # The kernel discards SIGTSTP for a process with no terminal to return to.
                    self._signal_ranks(signal.SIGSTOP if number == signal.SIGTSTP else number)
        self._reap()
        return ending

    def _reap(self) -> None:
        while self._running and (child := os.waitpid(-1, os.WNOHANG))[0]:
            if child[0] in self._running:
                name, process = self._running.pop(child[0])
                process.returncode = os.waitstatus_to_exitcode(child[1])
                if process.returncode and not self.status:
                    self._failures.append((name, process.returncode))
                elif not process.returncode:
                    # For peers that would wait for it in `init` (see exits.py).
                    with contextlib.suppress(OSError):
                        open(f"{self._directory}/{name} has finished", "x").close()

    def _blame(self) -> None:
        """Blame the first rank that failed, other than for having lost a peer (see exits.py)."""
        name, code = min(
            self._failures,
            key=lambda failure: os.path.exists(f"{self._directory}/{failure[0]} lost a peer"),
        )
        self.status = shell_status(code)
        self.message = f"{name} exited with status {code}"
        if code < 0:
            self.message = f"{name} was killed by signal {-code} ({signal.strsignal(-code)})"
        if self._running:
            self.message += "; stopped " + ", ".join(name for name, _ in self._running.values())

    def _signal_ranks(self, number: int) -> None:
        for pid in self._running:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, number)


def _kill_descendants() -> None:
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


def _main(description: str, *command: str) -> int:
    spec = json.loads(description)
    job = _Supervisor(spec["signal_pipe"], spec["directory"])
    try:
        os.mkdir(spec["directory"], 0o700)
        for name, variables in spec["ranks"].items():
            job.start(name, list(command), variables)
    except OSError as error:
        job.status, job.message = 1, f"cannot start the ranks: {error}"
    try:
        job.forwarder.start()
        job.supervise()
    finally:
        _kill_descendants()
        shutil.rmtree(spec["directory"], ignore_errors=True)
    job.forwarder.join()
    if job.message:
        print(f"mixcomm: {job.message}", file=sys.stderr)
    return job.status


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
