"""One script, and `mixcomm bench`, unchanged under each launcher."""

import json
import sys

import pytest

from mixcomm.launch.local import free_port
from tests.launch.jobs import MIXCOMM, all_said
from tests.support import hosts
from tests.support.scripts import mpirun

# The benchmark follows in the same process, to save starting the job twice.
PROGRAM = """
import json, os, runpy, sys
if "TORCHELASTIC_RUN_ID" not in os.environ:
    sys.modules["torch"] = None  # It takes seconds to import.
import numpy as np
import mixcomm

with mixcomm.init() as comm:
    backends = [name for name in ("auto", *comm.backends) if "nccl" not in name]
    sums = {backend: np.full(5, comm.rank + 1) for backend in backends}
    for backend, x in sums.items():
        comm.all_reduce(x, backend=backend)
    facts = {"rank": comm.rank, "place": [comm.host_index, comm.local_rank, comm.local_size]}
    facts["sums"] = {backend: x.tolist() for backend, x in sums.items()}
    os.write(1, f"{json.dumps(facts)}\\n".encode())
    comm.barrier()
runpy.run_module("mixcomm", run_name="__main__")
"""
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
ONE_HOST, TWO_HOSTS = [[0, 0, 2], [0, 1, 2]], [[0, 0, 1], [1, 0, 1]]


@pytest.fixture
def program(tmp_path):
    script = tmp_path / "program.py"
    script.write_text(PROGRAM)
    sweep = ["-b", "1K", "-e", "1K", "-n", "3", "-w", "1"]
    return [script, "bench", *sweep, "--json", tmp_path / "results.json"]


@pytest.fixture
def cluster():
    if reason := hosts.unavailable():
        pytest.skip(reason)
    with hosts.Cluster(2) as cluster:
        yield cluster


def assert_ran(jobs, program, places, backend):
    lines = all_said(jobs)
    assert [line["place"] for line in lines] == places
    for line in lines:
        assert {"auto", backend} <= set(line["sums"])
        assert all(x == [3] * 5 for x in line["sums"].values())
    results = json.loads(program[-1].read_text())["results"]
    assert {(row["ranks"], row["wrong"]) for row in results} == {(2, 0)}
    assert {"all_reduce", "pt2pt"} <= {row["op"] for row in results}


def test_mixcomm_run(start, program):
    assert_ran([start([*MIXCOMM, "run", "-np", 2, *program])], program, ONE_HOST, "native")


def test_mpirun(start, program):
    assert_ran([start([*mpirun(2), sys.executable, *program])], program, ONE_HOST, "mpi")


def test_mpirun_across_hosts(start, program, cluster):
    assert_ran([start(cluster.mpirun([sys.executable, *program]))], program, TWO_HOSTS, "mpi")


def test_torchrun(start, program):
    options = ["--nproc-per-node=2", f"--master-port={free_port()}"]
    assert_ran([start([*TORCHRUN, *options, "--", *program])], program, ONE_HOST, "gloo")


def test_torchrun_across_hosts(start, program, cluster):
    # As Debian has it: to itself, the first host's name is a loopback address.
    cluster[0].hosts_file.write_text("127.0.0.1 localhost\n127.0.1.1 host0\n")
    options = ["--nnodes=2", "--master-addr=host0"]
    jobs = [
        start(host.command([*TORCHRUN, *options, f"--node-rank={index}", "--", *program]))
        for index, host in enumerate(cluster)
    ]
    assert_ran(jobs, program, TWO_HOSTS, "gloo")
