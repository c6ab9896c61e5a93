"""A real Slurm on test hosts: the last host is the controller, and the others are its nodes.

    with Cluster(3) as cluster, Slurm(cluster) as slurm:
        subprocess.run(slurm.command(["srun", "--nodes=2", "hostname"]))

The daemons run inside the test hosts, and keep their settings, key and state in a temporary folder.
"""

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from tests.support import hosts

_PROGRAMS = ("munged", "slurmctld", "slurmd", "srun", "sinfo", "scontrol", "scancel")
_SEARCH_PATH = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
_START_SECONDS = 30

_CONFIGURATION = """
ClusterName=test
SlurmctldHost={controller}
SlurmUser=root
AuthInfo=socket={directory}/munge.socket
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/%n.spool
TmpFS={directory}/%n.spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/%n.pid
ProctrackType=proctrack/linuxproc
MailProg=/bin/true
# Only the backfill scheduler starts a heterogeneous job.
SchedulerParameters=bf_interval=1
NodeName={nodes} CPUs=1
PartitionName=all Nodes=ALL Default=YES
"""


def unavailable():
    """Why this machine cannot have a Slurm, or None if it can: a reason to skip with."""
    if not all(shutil.which(program, path=_SEARCH_PATH) for program in _PROGRAMS):
        return "Slurm is not installed (apt-get install slurmctld slurmd slurm-client munge)"
    return hosts.unavailable()


class Slurm:
    def __init__(self, cluster):
        *self.nodes, self.controller = cluster

    def __enter__(self):
        with contextlib.ExitStack() as self._stack:
            # Its path is short enough to hold Unix sockets.
            self._directory = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
            self._configuration = self._directory / "slurm.conf"
            self._configuration.write_text(
                _CONFIGURATION.format(
                    controller=self.controller.name,
                    nodes=",".join(node.name for node in self.nodes),
                    directory=self._directory,
                )
            )
            # Nothing here uses cgroups, but slurmd would look for them to learn their version.
            (self._directory / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
            self._start_munge()
            self._start(self.controller, ["slurmctld", "-D"])
            self._wait_until(lambda: self.run(["scontrol", "ping"]).returncode == 0)
            for node in self.nodes:
                (self._directory / f"{node.name}.spool").mkdir()
                self._start(node, ["slurmd", "-D"])
            self._wait_until(lambda: self.run(["sinfo", "-h", "-o", "%T"]).stdout == "idle\n")
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def command(self, command):
        """The command line that runs one of Slurm's commands on the controller."""
        return self.controller.command(["env", f"SLURM_CONF={self._configuration}", *command])

    def run(self, command):
        return subprocess.run(
            self.command(command), capture_output=True, text=True, timeout=_START_SECONDS
        )

    def cancel_jobs(self):
        """An srun that is killed leaves its nodes allocated, and later jobs would wait for them."""
        self.run(["scancel", "--partition=all"]).check_returncode()

    def mark_down(self, node):
        """What the controller does by itself, once a node has been silent for `SlurmdTimeout`."""
        update = ["scontrol", "update", f"NodeName={node.name}", "State=DOWN", "Reason=lost"]
        self.run(update).check_returncode()

    def _start_munge(self):
        """One daemon serves all hosts, as they share the file system that has its socket."""
        files = {name: self._directory / f"munge.{name}" for name in ("key", "pid", "seed")}
        files["key"].touch(0o600)
        files["key"].write_bytes(os.urandom(128))
        socket = self._directory / "munge.socket"
        options = [f"--{name}-file={path}" for name, path in files.items()]
        self._directory.chmod(0o711)  # munged insists that all users can reach its socket.
        self._start(self.controller, ["munged", "--foreground", f"--socket={socket}", *options])
        self._wait_until(socket.exists)

    def _start(self, host, command):
        with (self._directory / f"{host.name}-{command[0]}.log").open("w") as log:
            daemon = subprocess.Popen(
                host.command(command),
                env={"PATH": _SEARCH_PATH, "SLURM_CONF": str(self._configuration)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._stack.callback(daemon.wait)
        self._stack.callback(daemon.kill)

    def _wait_until(self, condition):
        deadline = time.monotonic() + _START_SECONDS
        while not condition():
            if time.monotonic() > deadline:
                logs = (f"{log.name}:\n{log.read_text()}" for log in self._directory.glob("*.log"))
                raise RuntimeError("Slurm did not start.\n" + "\n".join(logs))
            time.sleep(0.05)
