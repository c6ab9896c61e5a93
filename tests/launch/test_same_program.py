"""One script, and `mixcomm bench`, unchanged under each launcher."""

import contextlib
import json
import sys

import pytest

from mixcomm._launcher.local import free_port
from tests.launch.jobs import MIXCOMM, all_said, starter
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


def mixcomm_run(program, _):
    return [[*MIXCOMM, "run", "-np", 2, *program]]


def open_mpi(program, cluster):
    command = [sys.executable, *program]
    return [cluster.mpirun(command) if cluster else [*mpirun(2), *command]]


def torchrun(program, cluster):
    if not cluster:
        return [[*TORCHRUN, "--nproc-per-node=2", f"--master-port={free_port()}", "--", *program]]
    # As Debian has it: to itself, the first host's name is a loopback address.
    cluster[0].hosts_file.write_text("127.0.0.1 localhost\n127.0.1.1 host0\n")
    options = ["--nnodes=2", "--master-addr=host0"]
    return [
        host.command([*TORCHRUN, *options, f"--node-rank={index}", "--", *program])
        for index, host in enumerate(cluster)
    ]


# A launcher's commands, where the ranks are, and a backend that they must have.
LAUNCHES = {
    "mixcomm-run": (mixcomm_run, ONE_HOST, "native"),
    "mpirun": (open_mpi, ONE_HOST, "mpi"),
    "mpirun-across-hosts": (open_mpi, TWO_HOSTS, "mpi"),
    "torchrun": (torchrun, ONE_HOST, "gloo"),
    "torchrun-across-hosts": (torchrun, TWO_HOSTS, "gloo"),
}


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    """All start at once, since a launcher alone leaves a core idle."""
    directory = tmp_path_factory.mktemp("launchers")
    script = directory / "program.py"
    script.write_text(PROGRAM)
    bench = [script, "bench", "-b", "1K", "-e", "1K", "-n", "3", "-w", "1", "--json"]
    launched = {}
    with contextlib.ExitStack() as clusters, starter() as start:
        for name, (commands, places, _) in LAUNCHES.items():
            if places is ONE_HOST or not hosts.unavailable():
                cluster = None if places is ONE_HOST else clusters.enter_context(hosts.Cluster(2))
                saved = directory / f"{name}.json"
                launched[name] = list(map(start, commands([*bench, saved], cluster))), saved
        yield launched


@pytest.mark.parametrize("name", LAUNCHES)
def test_the_script_and_the_benchmark_run(launched, name):
    if name not in launched:
        pytest.skip(hosts.unavailable())
    (jobs, saved), (_, places, backend) = launched[name], LAUNCHES[name]
    lines = all_said(jobs)
    assert [line["place"] for line in lines] == places
    for line in lines:
        assert {"auto", backend} <= set(line["sums"])
        assert all(x == [3] * 5 for x in line["sums"].values())
    results = json.loads(saved.read_text())["results"]
    assert {(row["ranks"], row["wrong"]) for row in results} == {(2, 0)}
    assert {"all_reduce", "pt2pt"} <= {row["op"] for row in results}
