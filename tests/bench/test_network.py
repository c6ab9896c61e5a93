"""--tcp-streams, and what `bench` and `info` say of the network."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from mixcomm._tools.cli import main
from tests.bench.running import COMMAND, QUICK, bench, environment
from tests.support.hosts import Cluster, unavailable

INFO = [sys.executable, "-m", "mixcomm", "info"]
SCRIPT = Path(__file__).parents[2] / "benchmarks" / "network.py"


@pytest.fixture(scope="module")
def cluster():
    if reason := unavailable():
        pytest.skip(reason)
    with Cluster(2) as cluster:
        yield cluster


def test_stream_counts_take_turns_in_one_run(cluster, tmp_path):
    flags = ("--all-reduce", "-b", "1M", "-e", "2M", "--tcp-streams", "1,4", "--reuse-buffers")
    done = bench(tmp_path, *QUICK, *flags, launcher=cluster.mpirun(COMMAND))

    assert [(each["backend"], each["tcp_streams"]) for each in done.results] == [
        ("native", 1),
        ("native", 4),
    ] * 2
    assert "native: TCP on eth0, 1 stream\n" in done.stdout
    assert "native: TCP on eth0, 4 streams\n" in done.stdout
    assert "on each TCP stream of rank 0:\n  mixcomm/native:1: " in done.stdout
    for adapter in done.document["meta"]["contenders"]:
        streams = adapter["transports"]["native"]["streams"]
        assert len(streams) == adapter["tcp_streams"]
        assert sum(stream["sent_bytes"] for stream in streams) > 3 << 20


@pytest.mark.parametrize("dist", ["mixcomm", pytest.param("mpi4py", marks=pytest.mark.slow)])
def test_hosts_are_counted_as_init_does_whatever_their_names(cluster, tmp_path, capsys, dist):
    flags = ("--barrier", "--dist", dist, *QUICK)
    one_name = "import socket; socket.gethostname = lambda: 'node'"
    done = bench(tmp_path, *flags, launcher=cluster.mpirun(COMMAND), prelude=one_name)

    assert "2 ranks on 2 hosts" in done.stdout
    assert main(["report", str(tmp_path / "results.json")]) == 0
    assert "2 ranks on 2 hosts" in capsys.readouterr().out


def test_ranks_of_one_host_may_differ_in_name(tmp_path):
    own_names = "import os, socket; socket.gethostname = lambda: f'pod{os.getpid()}'"
    assert "2 ranks on 1 host" in bench(tmp_path, "--barrier", *QUICK, prelude=own_names).stdout


def test_streams_on_one_host_are_said_not_to_matter(tmp_path):
    flags = ("--barrier", "--backend", "native,tcp", "--tcp-streams", 2)
    done = bench(tmp_path, *QUICK, *flags)

    assert "native: shared memory, no network link" in done.stdout
    assert "--tcp-streams has no effect on native" in done.stdout
    assert "tcp: TCP on lo, 2 streams" in done.stdout


def test_info_probes_the_other_hosts(cluster, tmp_path):
    command = cluster.mpirun([*INFO, "--json", tmp_path / "info.json"], ranks_per_host=2)
    env = environment(tmp_path) | {"MIXCOMM_TCP_STREAMS": "3"}
    text = subprocess.check_output(command, env=env, text=True, timeout=90)

    assert text.count("network of native") == 1
    assert "host1: shared memory and TCP on eth0, 3 streams" in text
    assert "no network link" not in text
    for host in json.loads((tmp_path / "info.json").read_text())["network"]["hosts"]:
        assert sum(stream["sent_bytes"] for stream in host["streams"]) > 0


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")  # For its reason to skip.
def test_the_script_compares_three_calls_with_open_mpi(tmp_path):
    command = [sys.executable, SCRIPT, "pinned", "--size", "4K", "--rounds", "1", "--runs", "2"]
    done = subprocess.run(
        command, env=environment(tmp_path), capture_output=True, text=True, timeout=120
    )
    assert done.stdout.endswith("of 3 targets met\n"), done.stdout + done.stderr
    assert len(re.findall(r"4 KiB +[\d.]+ / [\d.]+ = ", done.stdout)) == 3


def test_info_alone_has_no_network_link(capsys):
    assert main(["info"]) == 0
    assert "this job has no network link" in capsys.readouterr().out


@pytest.mark.parametrize("command", ["info", "bench"])
def test_a_bad_backend_variable_is_an_error(command, capsys, monkeypatch):
    monkeypatch.setenv("MIXCOMM_BACKEND", "glooo")
    assert main([command]) == 1
    assert "MIXCOMM_BACKEND='glooo' is not one of auto, native" in capsys.readouterr().err
