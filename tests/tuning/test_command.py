"""`mixcomm tune` on real ranks."""

import contextlib
import functools
import io
import json
import math
import os
import subprocess
import sys
import time
from unittest import mock

import pytest

import mixcomm
from mixcomm import Communicator
from mixcomm._runtime.routing import Table
from mixcomm._runtime.routing.table import SIZED_OPS, UNSIZED_OPS
from mixcomm._tools.cli import main
from mixcomm.communicator import context_of
from tests.bench.running import bench, environment
from tests.doctor.running import run_on
from tests.support.hosts import Cluster, unavailable
from tests.support.load import IGNORE_LOAD, busy_cores
from tests.support.pool import RankPool, own_hosts
from tests.tuning.tables import route, sample_with

TUNE = [sys.executable, "-m", "mixcomm", "tune"]


def test_from_tuning_to_using_the_table(tmp_path):
    (tmp_path / "my table.json").write_text("damaged")
    done = subprocess.run(
        [*TUNE, "-np", "2", "-e", "64", "-o", "my table.json"],
        env=environment(tmp_path, prelude=IGNORE_LOAD) | {"MIXCOMM_TUNING": "my table.json"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode == 0, done.stderr
    path = tmp_path / "my table.json"
    assert done.stdout.splitlines()[-1] == f"export MIXCOMM_TUNING='{path}'"
    assert "this job lacks gloo" in done.stderr
    table = Table.read(path)
    assert (table.layout, set(table.routes["cpu"])) == ((2,), {*SIZED_OPS, *UNSIZED_OPS})
    assert set(table.meta["cpu"]["time_us"]["all_reduce"]["64"]) == {"native", "mpi"}
    assert table.tcp_streams is None

    path = sample_with(tmp_path, routes={"cpu": {"all_reduce": route("mpi")}})
    prelude = f"import os; os.environ['MIXCOMM_TUNING'] = {str(path)!r}"
    flags = ["--all-reduce", "-e", 16, "-n", 3, "--backend", "native,auto"]
    done = bench(tmp_path, *flags, prelude=prelude)
    assert [(r["backend"], r["wrong"]) for r in done.results] == [("native", 0), ("auto", 0)]
    assert "not used" not in done.stderr  # It knew to start mpirun.


@pytest.mark.slow
def test_a_busy_machine_leaves_the_old_table(tmp_path):
    path = sample_with(tmp_path)
    before = path.read_text()
    with busy_cores():
        done = subprocess.run(
            [*TUNE, "--backend", "native,tcp", "--seconds", "1", "-o", path],
            env=environment(tmp_path),
            capture_output=True,
            text=True,
            timeout=60,
        )
    assert done.returncode == 1
    assert done.stderr.count("the machine is busy") == 1
    assert path.read_text() == before


@pytest.mark.slow
@pytest.mark.skipif(bool(unavailable()), reason="needs test hosts")
def test_the_limit_cuts_off_what_a_slow_link_has_no_time_for(tmp_path):
    path = tmp_path / "table.json"
    command = [*TUNE, "--backend", "native", "--seconds", "1", "-o", str(path)]
    with Cluster(2, rate="5mbit") as cluster:
        text = run_on(cluster.hosts, command, tmp_path, prelude=IGNORE_LOAD)
    assert "no time to compare counts of TCP streams" in text
    assert "sizes end at" in text
    assert Table.read(path).backends() == {"native"}


def tune(_world, fault, *flags, op="all_gather", **variables):
    """Run the command in this rank, with `fault` after every call of `op`."""
    method = getattr(Communicator, op)

    def faulty(comm, out, *rest):
        method(comm, out, *rest)
        fault(context_of(comm).settings, comm.rank, out)

    output = io.StringIO()
    with (
        mock.patch.object(Communicator, op, faulty),
        mock.patch.dict(os.environ, variables),
        mock.patch("mixcomm._tools.cli.prepare_to_fail"),
        # Other tests load the machine, which must neither stop this run nor cut it short.
        mock.patch("mixcomm._tools.bench.cores._LEAST_OTHER_LOAD", math.inf),
        mock.patch("mixcomm._tools.bench.tuner.budget._LEAST_LIMIT_SECONDS", 600),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
    ):
        return main(["tune", "--seconds", "1", *map(str, flags)]), output.getvalue()


def native_is_wrong_at_64_bytes(settings, rank, out):
    if settings.backend == "native" and rank == 1 and out.nbytes == 64:
        out[-1] += 1


def native_is_slow_from_64_bytes(settings, rank, out):
    if rank == 1 and (settings.backend == "native") == (out.nbytes >= 64):  # Gloo is, below.
        time.sleep(0.12)  # On a busy machine Gloo too takes tens of milliseconds.


def two_streams_are_best_of_those_that_work(settings, _rank, out):
    if out.nbytes >= 1 << 20 and settings.tcp_streams == 1:
        out[-1] += 1
    elif out.nbytes >= 1 << 20 and settings.tcp_streams != 2:
        time.sleep(0.05)


def test_a_wrong_candidate_is_dropped_from_every_route(ranks, tmp_path):
    path = tmp_path / "table.json"
    flags = ["--backend", "native,gloo", "-e", 64, "-o", path]
    (status, text), other = ranks(2).run(tune, native_is_wrong_at_64_bytes, *flags)
    assert (status, other) == (0, (0, ""))
    assert "native is dropped: it gave a WRONG result for all_gather 64 B" in text
    assert Table.read(path).backends() == {"gloo"}


def test_the_slowest_rank_decides_and_other_devices_routes_stay(ranks, tmp_path):
    path = sample_with(tmp_path, routes={"cuda": {"reduce": route("nccl")}})
    flags = ["--backend", "native,gloo", "-e", 64, "-o", path, "--seconds", 600]  # Never short.
    (status, text), _ = ranks(2).run(tune, native_is_slow_from_64_bytes, *flags)
    assert status == 0
    assert "all_gather         native up to 48 B, then gloo" in text
    routes = json.loads(path.read_text())["routes"]
    assert routes["cpu"]["all_gather"] == route("native", 48, "gloo")
    assert routes["cuda"] == {"reduce": route("nccl")}


@pytest.fixture(scope="module")
def two_hosts():
    with RankPool(2, launch=own_hosts((1, 1))) as pool:
        yield pool


def tune_streams(world, path, most_bytes, variables):
    flags = ["--backend", "native", "-e", most_bytes, "-o", path]
    fault = two_streams_are_best_of_those_that_work
    return tune(world, fault, *flags, op="all_reduce", **variables)


def streams_with(_world, path, **settings):
    with mixcomm.init(tuning=path, **settings) as comm:
        return len(comm.stats()["native"]["streams"])


def test_the_best_stream_count_is_found_and_then_used(two_hosts, tmp_path):
    path = sample_with(tmp_path, ranks_per_host=[1, 1], tcp_streams=3)
    (status, text), _ = two_hosts.run(tune_streams, path, "1M", {})
    assert status == 0
    assert "TCP streams        2" in text
    (times,) = Table.read(path).meta["cpu"]["time_us_by_tcp_streams"].values()
    assert list(times) == ["3", "8", "2", "4", "16", "32"]
    assert two_hosts.run(streams_with, path) == [2, 2]
    assert two_hosts.run(functools.partial(streams_with, tcp_streams=5), path) == [5, 5]


@pytest.mark.parametrize(("variables", "count"), [({}, 3), ({"MIXCOMM_TCP_STREAMS": "5"}, 5)])
def test_a_count_that_is_not_measured_is_the_users_or_stays(two_hosts, tmp_path, variables, count):
    path = sample_with(tmp_path, ranks_per_host=[1, 1], tcp_streams=3)
    two_hosts.run(tune_streams, path, 16, variables)
    assert Table.read(path).tcp_streams == count


@pytest.mark.parametrize(
    ("backend", "message"),
    [("native", "no candidate is left"), ("mpi", "'mpi' is not available")],
)
def test_a_failure_leaves_the_old_table(ranks, tmp_path, backend, message):
    path = sample_with(tmp_path)
    before = path.read_text()
    flags = ["--backend", backend, "-e", 64, "-o", path]
    for status, text in ranks(2).run(tune, native_is_wrong_at_64_bytes, *flags):
        assert status == 1
        assert message in text
    assert path.read_text() == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--backend", "auto"], "choose from native"),
        (["--backend", "nccl", "--device", "cpu"], "only GPU tensors"),
        (["--dtype", "all"], "one type"),
        (["-o", "."], "is a directory"),
        (["-o", "/dev/null"], "not a regular file"),
        (["-o", "no/such/folder.json"], "no directory no/such"),
    ],
)
def test_bad_arguments_are_refused_before_any_rank_starts(capsys, flags, message):
    assert main(["tune", *flags]) == 1
    assert message in capsys.readouterr().err
