"""The user's network settings reach NCCL, and never overrule NCCL's own."""

import os
from unittest import mock

import pytest

import mixcomm
from mixcomm.backends._common import nccl_sockets
from mixcomm.settings import MOST_TCP_STREAMS, Settings
from tests.gpu.jobs import NCCLS, gpu, take_gpu
from tests.support.pool import RankPool

INTERFACE, THREADS, SOCKETS = "NCCL_SOCKET_IFNAME", "NCCL_SOCKET_NTHREADS", "NCCL_NSOCKS_PERTHREAD"


@pytest.fixture
def configured(tmp_path, monkeypatch):
    """Returns the variables that NCCL then sees."""
    monkeypatch.setattr(nccl_sockets, "_SYSTEM_FILE", tmp_path / "system.conf")

    def configured(before=(), in_use="eth1", **settings):
        with mock.patch.dict(os.environ, {"HOME": str(tmp_path), **dict(before)}, clear=True):
            nccl_sockets.configure(Settings(**settings), in_use)
            return {n: os.environ[n] for n in (INTERFACE, THREADS, SOCKETS) if n in os.environ}

    return configured


def test_defaults_are_not_passed_on(configured):
    assert configured() == {}


def test_the_interface_is_named_exactly(configured):
    assert configured(interface="^docker") == {INTERFACE: "=eth1"}
    assert configured(interface="127.0.0.0/8", in_use=None) == {INTERFACE: "=lo"}


def test_every_stream_count_is_met_within_nccls_limits(configured):
    for count in range(1, MOST_TCP_STREAMS + 1):
        threads, sockets = map(int, configured(tcp_streams=count).values())
        assert threads * sockets == count
        assert threads <= 16


@pytest.mark.parametrize("own", [{THREADS: "3"}, {SOCKETS: "3"}])
def test_nccls_own_variables_win(configured, own):
    own = own | {INTERFACE: "ib"}
    assert configured(own, interface="eth1", tcp_streams=8) == own


@pytest.mark.parametrize("name", ["system.conf", ".nccl.conf", "named.conf"])
def test_nccls_own_files_win(configured, tmp_path, name):
    (tmp_path / name).write_text(f"#{INTERFACE}=ib\n{THREADS}=3\n")
    before = {"NCCL_CONF_FILE": str(tmp_path / name)} if name == "named.conf" else {}
    assert configured(before, interface="eth1", tcp_streams=8) == {INTERFACE: "=eth1"}


def start_with_settings(world, backend):
    take_gpu(world.rank, world.size)
    with mock.patch.dict(os.environ, MIXCOMM_TCP_STREAMS="6", MIXCOMM_INTERFACE="lo"):
        os.environ.pop(INTERFACE, None)
        mixcomm.init(backend=backend, device=gpu()).close()
        return [os.environ.get(name) for name in (INTERFACE, THREADS, SOCKETS)]


@pytest.mark.backends(*NCCLS)
def test_starting_nccl_passes_the_settings_on(job):
    with RankPool(2) as pool:  # NCCL keeps the settings for the rest of the process.
        assert pool.run(start_with_settings, job.setup.backend) == [["=lo", "3", "2"]] * 2
