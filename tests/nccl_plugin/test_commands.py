"""The plugin is off unless `mixcomm run --nccl-plugin`, or the path from `info`, turns it on."""

import ctypes
import json
import os
from pathlib import Path

import pytest

from mixcomm import _core
from mixcomm._launcher.nccl_plugin import library_path
from mixcomm._tools.cli import main

SHOW = "import json, os; print(json.dumps({k: v for k, v in os.environ.items() if 'NCCL_' in k}))"


@pytest.fixture
def run(tmp_path, capfd, monkeypatch):
    """Returns NCCL's variables in a rank, and what the launcher has remarked."""
    script = tmp_path / "show.py"
    script.write_text(SHOW)
    for name in [name for name in os.environ if "NCCL_" in name]:
        monkeypatch.delenv(name)

    def run(*flags):
        status = main(["run", "-np", "1", *flags, str(script)])
        out, err = capfd.readouterr()
        return json.loads(out) if status == 0 else None, err

    return run


def test_info_prints_only_the_path(capfd, monkeypatch):
    monkeypatch.setenv("RANK", "1")  # Under a launcher too, and with no wait for other ranks.
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert main(["info", "--nccl-plugin"]) == 0
    assert capfd.readouterr() == (f"{library_path()}\n", "")
    assert library_path().is_absolute()


def test_run_leaves_nccl_alone_without_the_flag(run):
    assert run() == ({}, "")


def test_run_makes_the_plugin_mandatory(run):
    variables, remarks = run("--nccl-plugin")
    name = ctypes.c_char_p.in_dll(ctypes.CDLL(variables["NCCL_NET_PLUGIN"]), "ncclNetPlugin_v8")
    assert variables == {"NCCL_NET_PLUGIN": str(library_path()), "NCCL_NET": name.value.decode()}
    assert remarks == ""


def test_run_says_what_it_overrides(run, monkeypatch):
    monkeypatch.setenv("NCCL_NET", "IB")
    monkeypatch.setenv("NCCL_NET_PLUGIN", str(library_path()))
    variables, remarks = run("--nccl-plugin")
    assert variables["NCCL_NET"] == "mixcomm"
    assert remarks == "mixcomm run: --nccl-plugin overrides NCCL_NET=IB\n"


def test_run_refuses_a_setting_that_the_plugin_would(run, monkeypatch):
    monkeypatch.setenv("MIXCOMM_TCP_STREAMS", "0")
    variables, remarks = run("--nccl-plugin")
    assert variables is None
    assert "MIXCOMM_TCP_STREAMS='0'" in remarks


@pytest.mark.parametrize("folder", ["a,b", "a" * 250])
def test_a_path_that_nccl_would_pass_over(tmp_path, monkeypatch, folder):
    library = tmp_path / folder / library_path().name
    library.parent.mkdir()
    monkeypatch.setattr(_core, "__file__", str(library.with_name(Path(_core.__file__).name)))
    with pytest.raises(FileNotFoundError, match="reinstall"):
        library_path()
    library.touch()
    with pytest.raises(ValueError, match="NCCL cannot load"):
        library_path()
