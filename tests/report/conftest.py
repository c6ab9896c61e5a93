import pytest

from mixcomm._tools.cli import main


@pytest.fixture
def report(capsys, tmp_path, monkeypatch):
    """Runs `mixcomm report` in an empty directory, and returns all that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    # A failing command would otherwise abort MPI, if an earlier test started it, as pytest exits.
    monkeypatch.setattr("mixcomm._tools.cli.prepare_to_fail", lambda error, status: None)

    def run(*arguments, status=0):
        found = main(["report", *map(str, arguments)])
        printed = "".join(capsys.readouterr())
        assert found == status, printed
        return printed

    return run
