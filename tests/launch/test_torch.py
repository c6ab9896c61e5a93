"""Meeting through torch's stores, with torchrun and without."""

import socket
import sys

import pytest

from mixcomm.errors import CommTimeoutError
from mixcomm.launch.local import free_port
from tests.launch.jobs import all_said, attempt, in_threads, python

dist = pytest.importorskip("torch.distributed")


@pytest.fixture
def port(monkeypatch):
    port = free_port()
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(port))
    return port


@pytest.mark.parametrize("kind", ["hash", "file", "prefix"])
def test_a_store_that_is_given(tmp_path, kind):
    store = dist.FileStore(str(tmp_path / "store")) if kind == "file" else dist.HashStore()
    store = dist.PrefixStore("group", store) if kind == "prefix" else store
    keys = store.num_keys()
    members = in_threads(lambda rank: attempt(store, rank=rank, size=3), range(3))
    assert [member.rank for member in members] == [0, 1, 2]
    assert store.num_keys() == keys


def test_master_addr_and_port_serve_many_joins_and_are_then_free(port, capfd):
    ranks = in_threads(lambda r: [attempt(rank=r, size=3).rank for _ in range(3)], range(3))
    assert ranks == [[0] * 3, [1] * 3, [2] * 3]
    assert capfd.readouterr().err == ""
    socket.create_server(("", port)).close()


@pytest.mark.parametrize(("present", "absent"), [([0, 1], [2]), ([1, 2], [0])])
def test_an_absent_rank_is_named(port, capfd, present, absent):
    for error in in_threads(lambda rank: attempt(rank=rank, size=3, timeout=1), present):
        assert (type(error), error.ranks) == (CommTimeoutError, absent)
        assert str(port) in str(error)
    assert capfd.readouterr().err == ""


def test_a_busy_port(port, start):
    with socket.create_server(("127.0.0.1", port)):
        assert f"port {port}: it is in use" in str(attempt(rank=0, size=2))
        (line,) = start(python("join_and_say(rank=1, size=2, timeout=0.5)")).said()
    assert (line["error"], line["ranks"]) == ("CommTimeoutError", [0])
    assert "is the port in use?" in line["message"]


def test_a_process_group_on_the_same_port_before_and_after(port, start):
    script = python("""
        import torch, torch.distributed as dist
        join_and_say()
        dist.init_process_group("gloo")
        join_and_say()
        total = torch.ones(1)
        dist.all_reduce(total)
        assert total == 2
        dist.new_group()  # Needs the store still.
        dist.destroy_process_group()
        join_and_say()
    """)
    jobs = [start(script, RANK=r, WORLD_SIZE=2, GLOO_SOCKET_IFNAME="lo") for r in (0, 1)]
    assert [line["rank"] for line in all_said(jobs)] == [0, 0, 0, 1, 1, 1]


def test_srun_meets_at_the_first_node(start):
    step = {"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NODELIST": "127.0.0.[1-2]"}
    command = python("join_and_say()")
    port = free_port()
    jobs = [start(command, SLURM_PROCID=rank, MASTER_PORT=port, **step) for rank in (0, 1)]
    assert [(line["rank"], line["launcher"]) for line in all_said(jobs)] == [
        (0, "srun"),
        (1, "srun"),
    ]


def test_torchrun_restarts_a_job_that_died_in_init(start):
    script = python("""
        from mixcomm.launch import mesh
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            mesh.Mesh.connect = lambda *_: os._exit(1)
        join_and_say()
        join_and_say()
    """)
    options = ["--nproc-per-node=2", "--max-restarts=1", f"--master-port={free_port()}"]
    job = start([sys.executable, "-m", "torch.distributed.run", *options, "--no-python", *script])
    found = [(line["rank"], line["local_rank_hint"], line["launcher"]) for line in job.said()]
    assert found == [(0, 0, "torchrun")] * 2 + [(1, 1, "torchrun")] * 2
