"""Ranks on one host bootstrap through a directory."""

import contextlib
import json
import os
import signal
import socket
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from mixcomm._bootstrap import BootstrapResult, join
from mixcomm._bootstrap.links import MAX_PENDING_CONNECTIONS
from mixcomm._bootstrap.stores import DirectoryStore
from mixcomm.errors import CommError, CommTimeoutError, MismatchError
from mixcomm.settings import Settings
from tests.launch.jobs import MEMBER, SECONDS, all_said, attempt, in_threads, python, wait_until
from tests.launch.member import check_links, close_links


@pytest.fixture
def join_ranks(tmp_path):
    """Join from a thread per rank. `changes` gives some of the threads other settings."""

    def join_ranks(ranks, size, changes=None, **settings):
        common = {"size": size, "store": str(tmp_path), **settings}
        each = [common | {"rank": r} | (changes or {}).get(i, {}) for i, r in enumerate(ranks)]
        return in_threads(lambda own: attempt(**own), each)

    return join_ranks


@pytest.fixture
def posted(monkeypatch):
    """All that the ranks in this process put in their stores."""
    values, put = [], DirectoryStore.put

    def record(store, key, value):
        values.append((key, value))
        put(store, key, value)

    monkeypatch.setattr(DirectoryStore, "put", record)
    return values


def assert_joined(members):
    assert [type(member) for member in members] == [BootstrapResult] * len(members), members
    assert [member.rank for member in members] == list(range(len(members)))


def assert_raised(errors, kind, ranks, text):
    for error in errors:
        assert (type(error), error.ranks) == (kind, ranks), error
        assert text in str(error)


def test_alone_it_is_a_group_of_one_and_touches_nothing(tmp_path):
    member = join(Settings(store=str(tmp_path / "unused")))
    assert member == BootstrapResult(0, 1, {}, (0,), False, "none", None)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("size", [2, 3, 8])
def test_a_full_mesh_and_nothing_left_behind(join_ranks, tmp_path, size):
    descriptors = os.listdir("/proc/self/fd")
    members = join_ranks(range(size), size)
    assert_joined(members)
    assert {(m.hosts, m.address, m.interface) for m in members} == {((0,) * size, None, None)}
    assert not os.listdir(tmp_path)
    assert len(os.listdir("/proc/self/fd")) <= len(descriptors)


def test_many_joins_with_the_earlier_ones_open(tmp_path):
    def join_often(rank):
        settings = Settings(rank=rank, size=3, store=str(tmp_path), timeout=SECONDS)
        members = [join(settings) for _ in range(20)]
        for member in members:
            check_links(member)
            close_links(member)
        return len(members)

    assert in_threads(join_often, range(3)) == [20] * 3


def test_one_host_needs_no_network_socket_and_no_heavy_import(start_rank):
    script = python("""
        bound = set()
        sys.addaudithook(lambda event, args: event == "socket.bind" and bound.add(args[0].family))
        join_and_say()
        assert bound == {socket.AF_UNIX}
        assert not {"torch", "rich", "mpi4py"} & set(sys.modules)
    """)
    assert [line["rank"] for line in all_said([start_rank(script, r, 2) for r in (0, 1)])] == [0, 1]


@pytest.mark.parametrize("absent", [[0], [2], [1, 3]])
def test_absent_ranks_are_named_and_all_can_then_join(join_ranks, tmp_path, absent):
    present = [rank for rank in range(4) if rank not in absent]
    errors = join_ranks(present, 4, timeout=0.5)
    assert_raised(
        errors, CommTimeoutError, absent, f"within 0.5 s, meeting in the directory {tmp_path}"
    )
    assert not os.listdir(tmp_path)
    assert_joined(join_ranks(range(4), 4))


def test_a_rank_that_gives_up_first_is_not_blamed(join_ranks):
    errors = join_ranks([0, 1, 2], 4, {1: {"timeout": 0.5}, 2: {"timeout": SECONDS}}, timeout=1)
    assert_raised(errors, CommTimeoutError, [3], "rank 3 of 4 did not come")


@pytest.mark.parametrize(
    "moment",
    ["joining._is_reachable", "mesh.Mesh.connect", "mesh.Mesh._add_link", "mesh.Mesh._report"],
)
def test_a_rank_that_dies_in_init_is_named(start_rank, join_ranks, tmp_path, moment):
    script = python(f"""
        from mixcomm._bootstrap import joining
        from mixcomm._bootstrap import mesh
        {moment} = lambda *_: os._exit(9)
        print(flush=True)
        join_and_say(store=sys.argv[1])
    """)
    stores = {victim: str(tmp_path / str(victim)) for victim in (0, 1, 3)}
    dying = {victim: start_rank([*script, store], victim, 4) for victim, store in stores.items()}
    for job in dying.values():
        job.process.stdout.readline()

    def survive(victim):
        return join_ranks(sorted({*range(4)} - {victim}), 4, store=stores[victim], timeout=1)

    for victim, errors in zip(stores, in_threads(survive, stores), strict=True):
        assert dying[victim].finish() == 9
        for error in errors:
            assert error.ranks == [victim], errors
            assert f"rank {victim} " in str(error)


def test_records_of_an_earlier_job_are_ignored_and_removed(join_ranks, posted, tmp_path):
    join_ranks(range(3), 3)
    for key, value in dict(posted).items():
        (tmp_path / f"mixcomm-{key}").write_bytes(value)
    assert_raised(join_ranks([0], 3, timeout=0.1), CommTimeoutError, [1, 2], "did not come")
    for key, value in dict(posted[:-2]).items():
        (tmp_path / f"mixcomm-{key}").write_bytes(value)
    assert_raised(join_ranks([1, 2], 3, timeout=0.1), CommTimeoutError, [0], "did not come")
    assert_joined(join_ranks(range(3), 3))
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("junk", [b"", b"\xff\x00", b"[1]", b'{"nonce": 3}', b"[" * 10**5], ids=len)
def test_damaged_records_are_ignored(join_ranks, tmp_path, junk):
    for rank in (0, 1):
        (tmp_path / f"mixcomm-round1-rank{rank}").write_bytes(junk)
    (tmp_path / "somebody-elses").touch()
    assert_joined(join_ranks(range(2), 2))
    assert os.listdir(tmp_path) == ["somebody-elses"]


def test_junk_and_silent_clients_do_not_disturb_the_job(join_ranks, posted, tmp_path):
    def peer_infos():
        return [record["value"] for _, v in posted if "value" in (record := json.loads(v))]

    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as clients:
        early = pool.submit(join_ranks, [0, 1], 3)
        address = "\0" + wait_until(peer_infos)[0]["socket"]
        assert stat.S_IMODE((tmp_path / "mixcomm-round1-rank0").stat().st_mode) == 0o600
        # The last has the form of rank 2's hello, without the key.
        first_messages = [b""] * 2 * MAX_PENDING_CONNECTIONS + [
            b"GET /",
            b"\xff" * 4096,
            b"\0\0\0\2" + bytes(48),
        ]
        for first_message in first_messages:
            client = clients.enter_context(socket.socket(socket.AF_UNIX))
            client.connect(address)
            client.sendall(first_message)
        late = join_ranks([2], 3)
        assert_joined(early.result() + late)
        assert client.recv(1) == b""
    with socket.socket(socket.AF_UNIX) as client, pytest.raises(ConnectionRefusedError):
        client.connect(address)


def test_the_secret_never_enters_the_store(join_ranks, posted):
    assert_joined(join_ranks(range(2), 2, secret="open sesame"))
    assert posted
    assert not any(b"sesame" in value for _, value in posted)


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"secret": "other"}, "different secrets"),
        ({"secret": None}, "different secrets"),
        ({"size": 4}, "size 3 on ranks 0, 2; size 4 on rank 1"),
    ],
)
def test_disagreement_is_named_on_all_ranks(join_ranks, tmp_path, change, text):
    assert_raised(join_ranks(range(3), 3, {1: change}, secret="ours"), MismatchError, [1], text)
    assert not os.listdir(tmp_path)


def test_another_wire_version(start_rank, join_ranks):
    script = python("from mixcomm._bootstrap import wire; wire.WIRE_VERSION = 999; join_and_say()")
    other = start_rank(script, 1, 2)
    assert_raised(join_ranks([0], 2), MismatchError, [0, 1], "wire version 999 on rank 1")
    assert "different versions of mixcomm" in other.said()[0]["message"]


@pytest.mark.parametrize("twice", [0, 1])
def test_two_ranks_with_one_number(join_ranks, tmp_path, twice):
    errors = join_ranks([0, 1, twice], 3, timeout=1)
    assert_raised(errors, MismatchError, [twice], f"two processes claim rank {twice}")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(("hard", "enough"), [(16, False), (256, True)])
def test_few_file_descriptors(start_rank, join_ranks, hard, enough):
    script = f"import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (10, {hard}))"
    limited = start_rank(python(f"{script}; join_and_say()"), 7, 8)
    others = join_ranks(range(7), 8)
    if enough:
        assert_joined(others)
    else:
        assert_raised(others, CommError, [7], "init failed on rank 7: it needs about")
        assert "ulimit -n" in limited.said()[0]["message"]


def test_an_interface_that_does_not_exist(join_ranks):
    errors = join_ranks(range(2), 2, {1: {"interface": "nosuch0"}})
    assert_raised(errors, CommError, [1], "interface='nosuch0' matches no network interface")
    assert "lo (127.0.0.1/8)" in str(errors[0])


def test_ctrl_c_while_waiting(start_rank, tmp_path):
    waiting = start_rank(MEMBER, 0, 2)
    wait_until((tmp_path / "mixcomm-round1-rank0").exists)
    waiting.process.send_signal(signal.SIGINT)
    assert waiting.finish() == -signal.SIGINT
    assert not os.listdir(tmp_path)


def test_a_store_that_is_no_directory(tmp_path):
    (tmp_path / "file").touch()
    error = attempt(rank=0, size=2, store=str(tmp_path / "file"))
    assert f"cannot meet in the directory {tmp_path}/file" in str(error)


@pytest.mark.parametrize(
    ("settings", "kind", "text"),
    [
        ({"rank": 0}, ValueError, "both rank and size"),
        ({"rank": 2, "size": 2}, ValueError, "rank=2, size=2"),
        ({"rank": "0", "size": 2}, TypeError, "expected integers"),
        (
            {"rank": 0, "size": 2},
            ValueError,
            "set MASTER_ADDR and MASTER_PORT, or name a directory",
        ),
    ],
)
def test_bad_arguments(settings, kind, text):
    with pytest.raises(kind, match=text):
        join(Settings(**settings))
