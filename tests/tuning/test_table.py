"""The table's file, and what `mixcomm info` makes of it."""

import json
import os
import resource
import subprocess
import sys

import pytest

from mixcomm._runtime.routing import Table
from mixcomm._tools.bench.adapters import AdapterSpec
from mixcomm._tools.cli import main
from tests.tuning.tables import SAMPLE, route, sample_with


def test_the_sample_survives_reading_and_writing(tmp_path):
    Table.read(SAMPLE).write(tmp_path / "copy.json")
    assert json.loads((tmp_path / "copy.json").read_text()) == json.loads(SAMPLE.read_text())


def routes(**ops):
    return {"routes": {"cpu": ops}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": "mixcomm-bench"}, '"format"'),
        ({"version": "1"}, "version '1'"),
        ({"ranks_per_host": "2"}, "ranks_per_host"),
        ({"ranks_per_host": [2, 0]}, "ranks_per_host"),
        ({"routes": None}, '"routes"'),
        ({"routes": {"tpu": {}}}, "'tpu'"),
        (routes(allreduce=route("gloo")), "'allreduce'"),
        (routes(reduce=[]), "no list of ranges"),
        (routes(reduce=route("ucx")), "'ucx'"),
        (routes(reduce=route(["gloo"])), "unknown backend"),
        (routes(reduce=route("nccl")), "host tensors"),
        (routes(reduce=route("gloo", 8, "mpi", 8, "gloo")), "must rise"),
        (routes(reduce=route("gloo", 8, "mpi")[:1]), "end with null"),
        (routes(pt2pt=route("gloo", 8, "mpi")), "by size"),
    ],
)
def test_damage_is_named(tmp_path, changes, message):
    path = sample_with(tmp_path, **changes)
    with pytest.raises(ValueError, match=f"{path} is damaged: .*{message}"):
        Table.read(path)


@pytest.mark.parametrize(
    ("key", "misspelt"),
    [
        ("format", "fromat"),
        ("version", "Version"),
        ("ranks_per_host", "ranks_per_node"),
        ("routes", "route"),
        ("tcp_streams", "tcp-streams"),
        ("cpu", "CPU"),
        ("all_reduce", "allreduce"),
        ("up_to_bytes", "upto_bytes"),
        ("backend", "backends"),
    ],
)
def test_a_misspelt_key_is_named_at_every_level(tmp_path, key, misspelt):
    path = sample_with(tmp_path, tcp_streams=4)
    path.write_text(path.read_text().replace(f'"{key}"', f'"{misspelt}"'))
    with pytest.raises(ValueError, match=rf"'{misspelt}' \(did you mean '{key}'\?\)"):
        Table.read(path)


def test_a_key_like_no_other_is_named_and_the_table_still_serves(tmp_path):
    with pytest.warns(UserWarning, match="'comment' has no effect"):
        assert Table.read(sample_with(tmp_path, comment="rack 7")) == Table.read(SAMPLE)


def test_a_newer_version_is_refused(tmp_path):
    path = sample_with(tmp_path, version=2)
    with pytest.raises(ValueError, match=f"{path}: it has version 2, .* Upgrade mixcomm"):
        Table.read(path)


@pytest.mark.parametrize(
    "text", [b"", SAMPLE.read_bytes()[:99], b"\xff\x00\x80", b"[]", b"[" * 99_999], ids=len
)
def test_what_is_no_table_is_named(tmp_path, text):
    (path := tmp_path / "table.json").write_bytes(text)
    with pytest.raises(ValueError, match=f"{path} is damaged"):
        Table.read(path)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (path := tmp_path / "table.json").write_text("old")
    table, limits = Table.read(SAMPLE), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(ValueError, match=f"{path}: File too large"):
            table.write(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (path.read_text(), os.listdir(tmp_path)) == ("old", [path.name])


def test_a_write_keeps_links_and_permissions(tmp_path):
    (real := tmp_path / "real").touch(mode=0o640)
    (link := tmp_path / "link").symlink_to(real)
    Table.read(SAMPLE).write(link)
    assert link.is_symlink()
    assert (Table.read(real), real.stat().st_mode & 0o777) == (Table.read(SAMPLE), 0o640)


def test_a_bind_mounted_file_is_written_in_place(tmp_path):
    (tmp_path / "outside").write_text("old" * 1000)
    (tmp_path / "inside").touch()
    mounted = ["unshare", "-rm", "sh", "-c", 'mount --bind outside inside && exec "$@"', "sh"]
    if subprocess.run([*mounted, "true"], cwd=tmp_path, timeout=60).returncode:
        pytest.skip("needs a mount namespace")
    script = "import pathlib, mixcomm._files as f; f.replace_file(pathlib.Path('inside'), 'new')"
    subprocess.run([*mounted, sys.executable, "-c", script], cwd=tmp_path, timeout=60, check=True)
    assert (tmp_path / "outside").read_text() == "new"
    assert sorted(os.listdir(tmp_path)) == ["inside", "outside"]


def test_info_shows_the_routes(capsys, monkeypatch, tmp_path):
    monkeypatch.delenv("MIXCOMM_TUNING", raising=False)
    assert main(["info"]) == 0
    assert "cpu   every call         native" in capsys.readouterr().out

    monkeypatch.setenv("MIXCOMM_TUNING", str(SAMPLE))
    assert main(["info", "--json", str(tmp_path / "info.json")]) == 0
    text = capsys.readouterr().out
    assert f"for 2 ranks on one host (from {SAMPLE})" in text
    assert "all_reduce         native up to 1 KiB, then gloo" in text
    routing = json.loads((tmp_path / "info.json").read_text())["routing"]
    assert routing["routes"]["cpu"]["all_reduce"] == route("native", 1024, "gloo")


def test_info_says_why_a_table_would_not_serve(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("MIXCOMM_TUNING", str(sample_with(tmp_path, **routes(reduce=route("mpi")))))
    assert main(["info"]) == 0
    assert "a job that lacks mpi sets the table aside" in capsys.readouterr().out
    assert AdapterSpec("mixcomm", "auto").needs_mpi

    for name, value in {"RANK": "0", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    assert main(["info"]) == 0
    assert "this job has 4 ranks on 2 hosts (2 on each)" in capsys.readouterr().out

    path = sample_with(tmp_path, version=None)
    assert main(["info"]) == 1
    out, err = capsys.readouterr()
    assert "backends" in out
    assert f"{path} is damaged" in err
