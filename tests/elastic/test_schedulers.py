"""An elastic job on three test hosts loses the first, which has rank 0 and any TCPStore."""

import contextlib
import json
import os
import re
import signal
import sys
import time
from pathlib import Path

import pytest

from mixcomm._bootstrap.environment import without_launchers
from tests.launch.jobs import MIXCOMM, SECONDS, starter
from tests.support import hosts, slurm

SCRIPT = Path(__file__).with_name("scheduled_training.py")
STEPS = 300

pytestmark = pytest.mark.slow


class Training:
    """The commands of one job, which all write to one log."""

    def __init__(self, cluster, folder, start):
        self.cluster, self._folder, self._start = cluster, folder, start
        self._log = folder / "log"
        self._log.touch()

    def arguments(self, *options):
        """What follows `mixcomm`."""
        return ["run", "-np", 1, "--elastic", *options, SCRIPT, self._folder, STEPS]

    def start(self, command, **variables):
        logged = ["sh", "-c", 'exec "$@" >>"$0" 2>&1', self._log, *command]
        return self._start(logged, MIXCOMM_HEARTBEAT_TIMEOUT=2, **variables)

    def wait_for_step(self, host, size):
        marker = self._folder / f"host{host} stepped among {size}"
        deadline = time.monotonic() + SECONDS
        marker.unlink(missing_ok=True)
        while not marker.exists():
            assert time.monotonic() < deadline, self._log.read_text()
            time.sleep(0.05)

    def lose_first_host(self):
        """Its peers hear nothing of it, as after a power cut."""
        self.wait_for_step(0, size=3)
        self.cluster.cut_off(0)
        holder = self.cluster[0].pid
        namespace = os.readlink(f"/proc/{holder}/ns/net")
        for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
            with contextlib.suppress(OSError):
                if pid != holder and os.readlink(f"/proc/{pid}/ns/net") == namespace:
                    os.kill(pid, signal.SIGKILL)
        self.wait_for_step(1, size=2)

    def member_address(self):
        return re.findall(r"join at (\S+)$", self._log.read_text(), re.MULTILINE)[-1]

    def finish(self, commands, newcomer):
        self.wait_for_step(newcomer, size=3)
        (self._folder / "hurry").touch()
        assert [command.finish() for command in commands] == [0] * len(commands), (
            self._log.read_text()
        )
        assert "starting it again" not in self._log.read_text()
        results = [
            json.loads((self._folder / f"host{host}.json").read_text()) for host in (1, 2, newcomer)
        ]
        assert [result["first"] > 0 for result in results] == [False, False, True]
        assert {result["steps"] for result in results} == {STEPS}
        assert len({result["weights"] for result in results}) == 1


@pytest.fixture
def training(request, tmp_path, monkeypatch):
    if reason := hosts.unavailable():
        pytest.skip(reason)
    for name in list(os.environ):
        if name not in without_launchers(os.environ) or name.startswith(("MIXCOMM_", "SLURM_")):
            monkeypatch.delenv(name)
    with hosts.Cluster(getattr(request, "param", 3)) as cluster, starter() as start:
        yield Training(cluster, tmp_path, start)


@pytest.mark.parametrize("training", [5], indirect=True)
def test_srun_and_a_spare_node_that_finds_the_shared_directory(training, tmp_path):
    if reason := slurm.unavailable():
        pytest.skip(reason)
    with slurm.Slurm(training.cluster) as site:

        def srun(nodes):
            options = [f"--nodes={nodes}", "--ntasks-per-node=1", "--no-kill"]
            command = site.command(["srun", *options, *MIXCOMM, *training.arguments()])
            return training.start(command, MIXCOMM_STORE=tmp_path / "store")

        job = srun(3)
        training.lose_first_host()
        site.mark_down(training.cluster[0])
        training.finish([job, srun(1)], newcomer=3)


def test_torchrun_and_a_host_that_joins_through_a_member(training):
    def start_on(host, command):
        return training.start(training.cluster[host].command(command), MIXCOMM_SECRET="sesame")

    def torchrun(host):
        options = ["--nnodes=3", "--nproc-per-node=1", f"--node-rank={host}", "--master-addr=host0"]
        program = ["-m", "mixcomm", "--", *training.arguments()]
        return start_on(host, [sys.executable, "-m", "torch.distributed.run", *options, *program])

    _, *survivors = map(torchrun, range(3))
    training.lose_first_host()
    training.cluster.reconnect(0)
    newcomer = start_on(0, [*MIXCOMM, *training.arguments("--join", training.member_address())])
    training.finish([*survivors, newcomer], newcomer=0)


def test_the_same_command_again_finds_the_job_through_a_new_tcp_store(training):
    def start_on(host):
        command = training.cluster[host].command([*MIXCOMM, *training.arguments()])
        return training.start(
            command, RANK=host, WORLD_SIZE=3, MASTER_ADDR="host0", MASTER_PORT=29500
        )

    _, *survivors = map(start_on, range(3))
    training.lose_first_host()
    training.cluster.reconnect(0)
    training.finish([*survivors, start_on(0)], newcomer=0)
