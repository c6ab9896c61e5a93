import os
import warnings
from pathlib import Path

import pytest

import mixcomm
from mixcomm.settings import VARIABLES, load_settings
from tests.support.scripts import run_script


def test_defaults():
    settings = load_settings({})
    assert (settings.backend, settings.timeout, settings.store) == ("auto", 600, None)


def test_a_keyword_wins_over_its_variable():
    environ = {"MIXCOMM_TIMEOUT": "2.5", "MIXCOMM_STORE": "/there", "MIXCOMM_BACKEND": "native"}
    settings = load_settings(environ, store=Path("/here"), timeout=None)
    assert (settings.backend, settings.timeout, settings.store) == ("native", 2.5, "/here")


def test_an_empty_variable_counts_as_unset():
    assert load_settings(dict.fromkeys(VARIABLES, "")) == load_settings({})


@pytest.mark.parametrize("value", ["soon", "0", "-1", "nan"])
def test_a_bad_timeout_names_its_source(value):
    with pytest.raises(ValueError, match=f"^MIXCOMM_TIMEOUT='{value}'"):
        load_settings({"MIXCOMM_TIMEOUT": value})
    with pytest.raises(ValueError, match=f"^timeout='{value}'"):
        load_settings({}, timeout=value)


@pytest.mark.parametrize("name", ["backend", "timeout", "store", "secret"])
def test_a_keyword_of_the_wrong_type_is_named(name):
    with pytest.raises(TypeError, match=name):
        load_settings({}, **{name: [1]})


@pytest.mark.parametrize(
    ("typo", "meant"), [("TIMOUT", "TIMEOUT"), ("BACKENDS", "BACKEND"), ("store", "STORE")]
)
def test_a_misspelt_variable_gets_the_nearest_match(typo, meant):
    with pytest.warns(UserWarning, match=f"MIXCOMM_{typo} .*MIXCOMM_{meant}$"):
        load_settings({f"MIXCOMM_{typo}": "1"})


def test_other_variables_get_no_warning():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        load_settings({"MIXCOMM_TIMEOUT": "1", "MIXCOMMON": "1", "TIMOUT": "1"})
    assert caught == []


def test_the_secret_is_not_shown():
    settings = load_settings({"MIXCOMM_SECRET": "hunter2"})
    assert settings.secret == "hunter2"
    assert "hunter2" not in repr(settings)


@pytest.fixture
def alone(monkeypatch):
    """`init` in this process makes a group of one."""
    for variable in ("RANK", "WORLD_SIZE", *VARIABLES):
        monkeypatch.delenv(variable, raising=False)


def test_the_warning_points_at_the_callers_line(alone, monkeypatch):
    monkeypatch.setenv("MIXCOMM_TIMOUT", "1")
    with pytest.warns(UserWarning, match="MIXCOMM_TIMEOUT") as caught:
        mixcomm.init().close()
    assert os.path.samefile(caught[0].filename, __file__)


@pytest.mark.parametrize("settings", [{"backend": "pigeon"}, {"backends": ["native", "pigeon"]}])
def test_init_refuses_an_unknown_backend(alone, settings):
    with pytest.raises(ValueError, match="pigeon"):
        mixcomm.init(**settings)


def test_init_refuses_an_unknown_keyword(alone):
    with pytest.raises(TypeError, match="timout"):
        mixcomm.init(timout=3)


def test_the_timeout_variable_reaches_the_calls():
    script = """
        import mixcomm

        with mixcomm.init(timeout=30) as patient:
            comm = mixcomm.init()
            if comm.rank == 0:
                try:
                    comm.barrier()
                except mixcomm.CommTimeoutError as error:
                    print(error.ranks)
            patient.barrier()
    """
    results = run_script(script, 2, env={"MIXCOMM_TIMEOUT": "1"})
    assert [(result.returncode, result.stdout) for result in results] == [(0, "[1]\n"), (0, "")]
