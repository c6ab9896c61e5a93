"""Jobs under a real Slurm, on two nodes that list an RDMA card."""

import json
import sys
from pathlib import Path

import pytest

from tests.launch.jobs import MIXCOMM, python
from tests.support import cards, hosts, slurm

pytestmark = pytest.mark.slow

MPICH = Path(sys.prefix, "mpi/mpich/lib/libmpi.so.12")
needs_mpich = pytest.mark.skipif(not MPICH.exists(), reason="needs scripts/install-mpis")

CHOOSES = """
    import numpy as np, mixcomm
    from mixcomm.communicator import context_of

    with mixcomm.init(timeout=30) as comm:
        x = np.ones(3)
        comm.all_reduce(x)
        used = [name for name in ("native", "mpi") if comm.stats().get(name, {}).get("calls")]
        try:
            comm.barrier(backend="mpi")
            refusal = None
        except mixcomm.CommError as error:
            refusal = str(error)
        why = context_of(comm).control.why_not_mpi
        say(rank=comm.rank, sum=x[0], used=used, why=why, refusal=refusal)
"""
MEETS = """
    import mixcomm.dist as dist

    join_and_say(timeout=30)
    join_and_say(timeout=30, secret=os.environ["SLURM_PROCID"])
    dist.init_process_group()
    dist.barrier()
    dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def site():
    if reason := slurm.unavailable():
        pytest.skip(reason)
    with hosts.Cluster(3) as cluster, slurm.Slurm(cluster) as site:
        for node in site.nodes:
            cards.set_rdma_card(node)
        yield site


@pytest.fixture
def srun(site, start):
    def srun(options, command, **variables):
        if "pmix" in options and "pmix" not in site.run(["srun", "--mpi=list"]).stdout:
            pytest.skip("Slurm has no PMIx (apt-get install libpmix-dev)")
        return start(site.command(["srun", *options.split(), *command]), **variables)

    yield srun
    site.cancel_jobs()


@pytest.fixture
def choose(srun, tmp_path):
    """Run a job that names no backend, and return what both of its ranks say."""

    def choose(plugin, prelude="pass", **variables):
        script = python(f"    {prelude}{CHOOSES}")
        first, second = srun(
            f"-N2 --mpi={plugin}", script, MIXCOMM_STORE=tmp_path, **variables
        ).said()
        assert first | {"rank": 1} == second
        assert first["sum"] == 2
        return first

    return choose


def test_auto_takes_an_mpi_that_starts_although_rank_is_set(choose):
    said = choose("pmix", "os.environ['RANK'] = os.environ['SLURM_PROCID']")
    assert (said["used"], said["why"], said["refusal"]) == (["mpi"], None, None)


@needs_mpich
def test_auto_takes_mpich_under_pmi2(choose):
    assert choose("pmi2", MPI4PY_LIBMPI=MPICH)["used"] == ["mpi"]


@pytest.mark.parametrize(
    ("plugin", "prelude", "cause"),
    [
        ("pmi2", "pass", "Open MPI, which lacks the PMI that the launcher offers"),
        ("pmix", "import mpi4py; mpi4py.rc.thread_level = 'funneled'", "MPI_THREAD_MULTIPLE"),
        (
            "pmix",
            "os.environ['SLURM_PROCID'] == '1' and os.environ.update(MPI4PY_LIBMPI='/absent')",
            "rank 1: mpi4py cannot load MPI",
        ),
        pytest.param(
            "pmix",
            f"os.environ['MPI4PY_LIBMPI'] = '{MPICH}'",
            "MPICH, which lacks the PMIx that the launcher offers",
            marks=needs_mpich,
        ),
        pytest.param(
            "pmi2",
            f"os.environ['MPI4PY_LIBMPI'] = '{MPICH}'; os.close(int(os.environ['PMI_FD']))",
            "PMI socket is closed",
            marks=needs_mpich,
        ),
    ],
    ids=["Open MPI on PMI", "funneled", "no library", "MPICH on PMIx", "closed socket"],
)
def test_an_mpi_that_cannot_start_fails_only_calls_that_name_it(choose, plugin, prelude, cause):
    said = choose(plugin, prelude)
    assert said["used"] == ["native"]
    assert cause in said["why"]
    assert cause in said["refusal"]


def test_info_says_that_mpi_cannot_open_its_network(srun, tmp_path):
    job = srun("-N2 --mpi=pmix", [*MIXCOMM, "info"], MIXCOMM_STORE=tmp_path, OMPI_MCA_pml="absent")
    assert job.finish() == 0, job.err
    assert "auto takes native, and not mpi: on ranks 0, 1: MPI_Init fails" in job.out


@pytest.mark.parametrize(
    ("options", "variables", "expected"),
    [
        ("-w host1 : -w host0", {}, [0, 1]),
        ("-O -n3 -m arbitrary -w host1,host0,host0", {}, [0, 1, 1]),
        ("-n2 -m arbitrary -w host1,host0", {"MASTER_ADDR": "host0"}, [0, 1]),
    ],
    ids=["heterogeneous", "arbitrary", "the first node as master"],
)
def test_rank_0_need_not_be_on_the_first_node(srun, site, options, variables, expected):
    lines = srun(options, python(MEETS), **variables).said()
    members = [line for line in lines if "rank" in line]
    assert [line["hosts"] for line in members] == [expected] * len(expected)
    assert members[0]["address"] == site.nodes[1].address
    errors = [line["error"] for line in lines if "error" in line]
    assert errors == ["MismatchError"] * len(expected)


def test_auto_starts_no_mpi_that_would_end_a_heterogeneous_job(srun):
    script = """
        import mixcomm
        from mixcomm.communicator import context_of

        with mixcomm.init(timeout=30) as comm:
            comm.barrier()
            why = context_of(comm).control.why_not_mpi
        say(why=why)
    """
    job = srun("--mpi=pmix -w host1 : -w host0", python(script))
    # srun's exit is not awaited: before Slurm 24.11, it may deadlock as such a job ends.
    for _ in range(2):
        line = job.process.stdout.readline()
        assert "PMIx may end a heterogeneous job" in line, line or job.process.stderr.read()


def test_an_elastic_job_has_rank_0_on_the_masters_node(srun, tmp_path):
    script = tmp_path / "where.py"
    script.write_text(
        "import os, socket\n"
        "print(os.environ['RANK'], socket.gethostname(), os.environ['MASTER_ADDR'])"
    )
    job = srun("-n2 -m arbitrary -w host1,host0", [*MIXCOMM, "run", "-np", 1, "--elastic", script])
    assert job.finish() == 0, job.err
    assert sorted(job.out.splitlines()) == ["0 host0 host0", "1 host1 host0"]


def test_np_starts_its_ranks_in_a_step_of_one_task(srun, tmp_path):
    saved = tmp_path / "results.json"
    flags = ["-np", 2, "--barrier", "--dist", "mpi4py", "-n", 3, "-w", 1, "--json", saved]
    job = srun("-n1 --mpi=pmix", [*MIXCOMM, "bench", *flags])
    assert job.finish() == 0, job.err
    assert [row["ranks"] for row in json.loads(saved.read_text())["results"]] == [2]
