"""Bootstrap through torch's stores. test_same_program.py has torchrun."""

import os
import socket
from unittest import mock

import pytest

from mixcomm._bootstrap import mesh, store_gather
from mixcomm._launcher.local import free_port
from mixcomm.errors import CommError, CommTimeoutError
from tests.launch.jobs import attempt, in_threads

torch = pytest.importorskip("torch")
dist = torch.distributed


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


def test_a_restart_ignores_what_the_dead_ranks_left_with_torchruns_agent(port, monkeypatch):
    agent = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)
    variables = {"TORCHELASTIC_RUN_ID": "job", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    for name, value in (variables | {"RANK": "0", "WORLD_SIZE": "2"}).items():
        monkeypatch.setenv(name, value)
    keys = agent.num_keys()
    with (
        mock.patch.object(mesh.Mesh, "connect", side_effect=CommError("died")),
        mock.patch.object(store_gather.StoreAllGather, "close"),
    ):
        in_threads(lambda rank: attempt(rank=rank, size=2), range(2))
    assert agent.num_keys() > keys
    members = in_threads(lambda rank: attempt(rank=rank, size=2), range(2))
    assert [member.rank for member in members] == [0, 1]
    assert (members[0].launcher, agent.num_keys()) == ("torchrun", keys)


def attempt_with(_, variables, settings=None):
    """In a pool's process, which has paid for importing torch."""
    with mock.patch.dict(os.environ, {k: str(v) for k, v in variables.items()}, clear=True):
        return attempt(**settings or {})


def test_a_busy_port(port, own_ranks):
    variables = {"RANK": 1, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    with socket.create_server(("127.0.0.1", port)):
        assert f"port {port}: it is in use" in str(attempt(rank=0, size=2))
        (error,) = own_ranks(1).run(attempt_with, variables, {"timeout": 0.5})
    assert (type(error), error.ranks) == (CommTimeoutError, [0])
    assert "is the port in use?" in str(error)


def join_around_a_process_group(comm, port):
    del os.environ["MIXCOMM_STORE"]
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    members = [attempt()]
    dist.init_process_group("gloo")
    members.append(attempt())
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total == 2
    group = dist.new_group()  # Needs the store still.
    dist.barrier(group)  # Gloo fails if a peer closes while this rank is still connecting.
    dist.destroy_process_group()
    return [(member.rank, member.launcher) for member in (*members, attempt())]


def test_a_process_group_on_the_same_port_before_and_after(own_ranks):
    found = own_ranks(2).run(join_around_a_process_group, free_port())
    assert found == [[(rank, "environment")] * 3 for rank in (0, 1)]


def join_as_a_task(comm, port):
    step = {"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NODELIST": "127.0.0.[1-2]"}
    member = attempt_with(comm, step | {"SLURM_PROCID": comm.rank, "MASTER_PORT": port})
    return member.rank, member.launcher


def test_srun_has_its_store_on_the_first_node(own_ranks):
    assert own_ranks(2).run(join_as_a_task, free_port()) == [(0, "srun"), (1, "srun")]
