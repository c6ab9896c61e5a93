"""Runs a job of two ranks under a launcher, and leaves no process or shared memory behind."""

import contextlib
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

from mixcomm._bootstrap.environment import without_launchers
from mixcomm._launcher.local import free_port
from mixcomm._tracing.trace import read_trace

RANKS = 2
LOOPBACK = "127.0.0.1"
# The first DeepSpeed job also compiles a kernel.
TIMEOUT = 240


@dataclass
class Job:
    folder: Path
    stderr: str

    def notices(self):
        return self.stderr.count("mixcomm: carrying torch's gloo groups\n")

    def carried(self):
        """The operations that every rank's trace has."""
        trace = read_trace(self.folder / "trace")
        assert (len(trace.ranks), trace.other_runs) == (RANKS, [])
        by_rank = (set(own.find()["op"]) for own in trace.ranks.values())
        return {trace.names["op"][op] for op in set.intersection(*by_rank)}


def run_job(command, folder, **variables):
    """Runs `command` in the new `folder`. "{port}" in it stands for a free port."""
    folder.mkdir()
    port = str(free_port())
    inherited = without_launchers(os.environ).items()
    environ = {name: value for name, value in inherited if not name.startswith("MIXCOMM_")} | {
        # The launchers are there, and the ninja that DeepSpeed needs.
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": port,
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "DS_ACCELERATOR": "cpu",
        "HF_HUB_OFFLINE": "1",
        "MIXCOMM_TRACE": str(folder / "trace"),
    }
    words = [str(word).replace("{port}", port) for word in command]
    # Files rather than pipes, which a rank's orphan could hold open.
    out, err = folder / "stdout", folder / "stderr"
    with out.open("w") as stdout, err.open("w") as stderr:
        streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
        launcher = subprocess.Popen(words, cwd=folder, env=environ | variables, **streams)
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            launcher.wait(TIMEOUT)
        status = launcher.returncode
    finally:
        _kill_tree(launcher)
        # DeepSpeed's kernel never removes these, on Gloo either.
        for file in Path("/dev/shm").glob(f"deepspeed_allreduce_buffer_*_{LOOPBACK}_{port}_*"):
            file.unlink()
    ending = f"ran over {TIMEOUT} s" if status is None else f"ended with status {status}"
    assert status == 0, f"{' '.join(words)} {ending}:\n{out.read_text()}\n{err.read_text()}"
    return Job(folder, err.read_text())


def _kill_tree(launcher):
    """Not by process group: some launchers give each rank a session of its own."""
    if launcher.poll() is None:
        root = psutil.Process(launcher.pid)
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        launcher.wait()
