"""Drives tests/core/nccl_proxy.cpp, which loads the plugin and calls it as NCCL's proxy does."""

import contextlib
import enum
import os
import re
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
VERSIONS = (8, 10, 11, 12)
PATIENCE = 30  # seconds


class Result(enum.IntEnum):
    SYSTEM_ERROR = 2
    INTERNAL_ERROR = 3
    INVALID_ARGUMENT = 4
    INVALID_USAGE = 5
    REMOTE_ERROR = 6


class PluginError(Exception):
    """Its text is the name of NCCL's result, and the plugin's warning."""


def build(folder, optimisation="-O0"):
    program = Path(folder, "nccl_proxy")
    source = ROOT / "tests/core/nccl_proxy.cpp"
    flags = ["-std=c++20", optimisation, f"-I{ROOT}/csrc", source, "-o", program, "-ldl"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags], check=True, timeout=100)
    return program


def eventually(ask):
    """The first answer of `ask()` that is true."""
    deadline = time.monotonic() + PATIENCE
    while not (answer := ask()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.001)
    return answer


class Proxy:
    """One process with the plugin: on a test host, or else on this machine's loopback."""

    def __init__(self, program, library, *, host=None, version=VERSIONS[-1], **variables):
        command = [str(program), str(library), str(version)]
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("MIXCOMM_", "NCCL_"))}
        given = ({} if host else {"MIXCOMM_INTERFACE": "lo"}) | variables
        self.process = subprocess.Popen(
            host.command(command) if host else command,
            env=inherited | {name: str(value) for name, value in given.items()},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.log = []
        self._killed = False

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.kill() if kind else self.exit()

    def exit(self):
        """Return from `main`, whatever is still open. A sanitizer's finding fails here."""
        if self.process.returncode is None:
            try:
                output, _ = self.process.communicate(timeout=PATIENCE)
            finally:
                self.process.kill()
            self.log += [line.removeprefix("log ") for line in output.splitlines()]
        assert self._killed or self.process.returncode == 0

    def kill(self):
        if self.process.returncode is None:
            self._killed = True
            self.process.kill()
            self.process.communicate()

    def begin(self, *words):
        print(*words, file=self.process.stdin, flush=True)

    def answer(self):
        while (line := self.process.stdout.readline().rstrip()).startswith("log "):
            self.log.append(line.removeprefix("log "))
        assert line, f"the proxy ended with status {self.process.wait()}"
        status, *words = line.split()
        if status == "error":
            raise PluginError(f"{Result(int(words[0])).name}: {self.log[-1]}")
        return words

    def call(self, *words):
        self.begin(*words)
        return self.answer()

    def poll(self, *words):
        """Call `connect` or `accept` until it gives an end."""
        return End(self, *eventually(lambda: self.call(*words)))

    def in_flight_after(self, seconds):
        return int(self.call("progress", seconds)[1])

    def traffic(self):
        """The bytes sent and received on each stream, by the last report in the log."""
        found = re.findall(r"stream (\d+) sent (\d+) bytes and received (\d+)", "\n".join(self.log))
        return list({index: (int(sent), int(got)) for index, sent, got in found}.values())

    def workers(self):
        """A thread shows up a moment after it starts, and goes a moment after it is joined."""
        names = []
        for task in Path(f"/proc/{self.process.pid}/task").iterdir():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                names.append((task / "comm").read_text())
        return names.count("mixcomm-nccl\n")

    def sockets(self):
        files = Path(f"/proc/{self.process.pid}/fd").iterdir()
        return sum(int(fd.name) > 2 and str(fd.readlink()).startswith("socket:") for fd in files)


class End:
    """Of a connection."""

    def __init__(self, proxy, number):
        self.proxy, self.number = proxy, number

    def post(self, sizes, count=None, *, window=8, room=None):
        """Messages for the next `progress`. The receiver checks their sizes and contents."""
        room = max(sizes) if room is None else room
        self.proxy.call("post", self.number, count or len(sizes), window, room, *sizes)

    def close(self):
        self.proxy.call("close", self.number)


def connect(sender, receiver):
    listener, handle = receiver.call("listen")
    return sender.poll("connect", handle), receiver.poll("accept", listener)


def finish(*proxies):
    """Move all that has been posted. Return the seconds that the slowest took."""
    for proxy in proxies:
        proxy.begin("progress", PATIENCE)
    seconds = max(float(proxy.answer()[0]) for proxy in proxies)
    assert seconds < PATIENCE, "some messages never arrived"
    return seconds


def transfer(ends, sizes, count=None, **options):
    for end in ends:
        end.post(sizes, count, **options)
    return finish(*dict.fromkeys(end.proxy for end in ends))
