"""Whatever happens to a trace's file or directory costs the trace at most, and never the job."""

import errno
import os
import signal
import subprocess
from pathlib import Path
from unittest import mock

import pytest

import mixcomm
from mixcomm._tracing.trace import read_trace
from tests.support.scripts import run_script


@pytest.mark.parametrize("calls", [0, 3000, 10_000])
def test_emptying_a_live_trace_ends_only_the_trace(ranks, tmp_path, calls):
    (warnings,) = ranks(1).run(with_stderr, tmp_path, truncate_after, calls)
    assert warnings.count("ends here, and the job goes on: the file was truncated") == 1
    assert [path.stat().st_size for path in (tmp_path / "traces").iterdir()] == [0]


def with_stderr(_world, folder, program, *arguments):
    with (folder / f"{os.getpid()}.err").open("w+") as file:
        before = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            program(folder / "traces", *arguments)
        finally:
            os.dup2(before, 2)
            os.close(before)
        file.seek(0)
        return file.read()


def truncate_after(folder, calls):
    with mixcomm.init(trace=folder) as comm:
        for _ in range(calls):
            comm.barrier()
        receive = comm.recv(bytearray(1), 0, async_op=True)  # Its record is completed later.
        os.truncate(*folder.iterdir(), 0)
        comm.send(bytearray(1), 0)
        receive.wait()
        for _ in range(5000):
            comm.barrier()


def test_a_later_handler_of_bus_errors_gets_all_but_the_traces(tmp_path):
    script = """
    import faulthandler, mmap, os, pathlib, time, mixcomm
    comm = mixcomm.init()
    faulthandler.enable()  # It takes over SIGBUS.
    time.sleep(0.001)
    (path,) = pathlib.Path(os.environ["MIXCOMM_TRACE"]).iterdir()
    os.truncate(path, 0)
    comm.barrier()
    print("survived", flush=True)
    with open(path.with_name("other"), "w+b") as file:
        file.truncate(1)
        mapped = mmap.mmap(file.fileno(), 1)
        file.truncate(0)
        mapped[0]
    """
    (result,) = run_script(script, 1, env={"MIXCOMM_TRACE": str(tmp_path)})
    assert (result.stdout, result.returncode) == ("survived\n", -signal.SIGBUS)
    assert result.stderr.count("Fatal Python error: Bus error") == 1


def without_room(folder, number):
    """On ranks 1 and 2."""
    opened = Path.open

    def open_or_fail(path, *arguments, **named):
        if path.suffixes in ([".rank1", ".trace"], [".rank2", ".trace"]):
            raise OSError(number, os.strerror(number))
        return opened(path, *arguments, **named)

    with mock.patch.object(Path, "open", open_or_fail), mixcomm.init(trace=folder) as comm:
        comm.barrier()


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EDQUOT])
def test_a_full_directory_gets_one_warning(ranks, tmp_path, number):
    (warning,) = "".join(ranks(3).run(with_stderr, tmp_path, without_room, number)).splitlines()
    assert "goes on without a trace of ranks 1, 2" in warning
    assert os.strerror(number) in warning
    assert list(read_trace(tmp_path / "traces").ranks) == [0]


@pytest.mark.slow
@pytest.mark.parametrize("options", ["size=4k", "size=8k", "nr_inodes=2"])
def test_a_full_file_system_costs_no_job(tmp_path, options):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("a file system of its own needs root")
    shell = f'mount -t tmpfs -o {options} none {tmp_path} && echo >{tmp_path}/other && exec "$@"'
    script = f"""
        import os, sys
        job = [sys.executable, "-W", "error", "-c", "import mixcomm; mixcomm.init().barrier()"]
        os.execvp("unshare", ["unshare", "--mount", "sh", "-c", {shell!r}, "sh", *job])
    """
    (result,) = run_script(script, 1, env={"MIXCOMM_TRACE": str(tmp_path)})
    (warning,) = result.stderr.splitlines()
    assert (result.returncode, "No space left" in warning) == (0, True)
