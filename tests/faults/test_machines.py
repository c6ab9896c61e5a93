"""Machines that are hostile but ordinary. A job works there, or all its ranks say why not."""

import os
import platform
import subprocess
import sys
import textwrap

import pytest

from tests.support.kernel import CLOSE_RANGE
from tests.support.scripts import run_script

JOB = """
import numpy as np, mixcomm
with mixcomm.init(timeout=25) as comm, comm.split(0) as group:
    x, peer = np.ones(1_000_000), (comm.rank + 1) % comm.size
    group.all_reduce(x, async_op=True).wait()
    comm.exchange([(x, peer)], [(x, None)])
    print(set(x.tolist()))
"""
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="it takes root to set this up")


def run_job(set_up, **variables):
    return run_script(textwrap.dedent(set_up) + JOB, 3, env=variables)


def assert_works(results):
    assert [(r.returncode, r.stdout, r.stderr) for r in results] == [(0, "{3.0}\n", "")] * 3


@as_root
@pytest.mark.parametrize(
    "mount",
    [
        "mount -t tmpfs -o size=4k tmpfs /dev/shm",
        "mount -t tmpfs -o size=4k tmpfs /dev/shm && head -c 4096 /dev/zero >/dev/shm/full",
        "mount -t tmpfs -o ro tmpfs /dev/shm",
    ],
    ids=["tiny", "full", "read-only"],
)
def test_dev_shm_is_not_needed(mount, tmp_path):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("mount namespaces are not allowed here")
    (tmp_path / "job.py").write_text(JOB)
    run = [sys.executable, "-m", "mixcomm", "run", "-np", "3", tmp_path / "job.py"]
    command = ["unshare", "--mount", "sh", "-c", f'{mount} && exec "$@"', "sh", *run]
    job = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (job.returncode, job.stdout, job.stderr) == (0, "{3.0}\n" * 3, "")


def denying(*calls):
    """Set-up for a seccomp filter that answers these system calls with EPERM."""
    numbers = {
        "x86_64": {"memfd_create": 319, "process_vm_readv": 310, "process_vm_writev": 311},
        "aarch64": {"memfd_create": 279, "process_vm_readv": 270, "process_vm_writev": 271},
    }[platform.machine()] | {"close_range": CLOSE_RANGE}
    return f"""
        import ctypes, struct
        LOAD_NUMBER, IF_EQUAL, RETURN, EPERM, ALLOW = 0x20, 0x15, 6, 0x50001, 0x7FFF0000
        steps = [(LOAD_NUMBER, 0, 0, 0)]
        for number in {[numbers[call] for call in calls]}:
            steps += [(IF_EQUAL, 0, 1, number), (RETURN, 0, 0, EPERM)]
        steps += [(RETURN, 0, 0, ALLOW)]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
        NO_NEW_PRIVILEGES, SECCOMP, FILTER = 38, 22, 2
        prctl = ctypes.CDLL(None).prctl
        program = struct.pack("HP", len(steps), ctypes.addressof(code))
        assert prctl(NO_NEW_PRIVILEGES, 1, 0, 0, 0) == prctl(SECCOMP, FILTER, program, 0, 0) == 0
    """


def test_without_memfd_all_ranks_name_a_remedy_that_works():
    for result in run_job(denying("memfd_create")):
        assert result.returncode == 1
        assert "memfd_create is denied" in result.stderr
        assert "MIXCOMM_BACKEND=tcp" in result.stderr
    assert_works(run_job(denying("memfd_create"), MIXCOMM_BACKEND="tcp"))


def test_without_close_range_a_death_is_still_noticed():
    job = """
        import contextlib, os, mixcomm
        comm = mixcomm.init(timeout=25)
        with contextlib.suppress(mixcomm.PeerLostError):
            comm.barrier()
        if comm.rank == 0:
            os._exit(0)
        with comm.shrink() as rest:
            print(rest.world_ranks)
    """
    results = run_script(textwrap.dedent(denying("close_range") + job), 3)
    assert [result.stdout for result in results] == ["", "(1, 2)\n", "(1, 2)\n"]


def test_no_rank_reads_anothers_memory():
    assert_works(run_job(denying("process_vm_readv", "process_vm_writev")))


@as_root
@pytest.mark.parametrize("backend", ["native", "tcp"])
def test_a_user_who_is_not_root(backend):
    # The interpreter's files may be root's alone, so all is loaded before the user changes.
    set_up = """
        import encodings.idna, os, tempfile, mixcomm
        mixcomm.init(rank=0, size=1, backends=["tcp"]).close()
        store = os.environ["MIXCOMM_STORE"]
        os.chmod(os.path.dirname(store), 0o755)
        os.chown(store, 65534, 65534)
        os.setgid(65534)
        os.setuid(65534)
    """
    assert_works(run_job(set_up, MIXCOMM_BACKEND=backend))


@pytest.mark.parametrize("backend", ["native", "tcp"])
def test_one_core(backend):
    set_up = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    assert_works(run_job(set_up, MIXCOMM_BACKEND=backend))


@pytest.mark.parametrize("backend", ["native", "tcp"])
def test_a_low_limit_on_open_files_that_may_be_raised(backend):
    set_up = """
        import resource
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (12, hard))
    """
    assert_works(run_job(set_up, MIXCOMM_BACKEND=backend))


@pytest.mark.parametrize(
    ("backend", "path_changes"), [("native", False), ("tcp", False), ("tcp", True)]
)
def test_running_out_of_open_files_later(backend, path_changes):
    script = f"""
        import contextlib, importlib, os, resource, numpy as np, mixcomm
        with mixcomm.init(timeout=25) as comm:
            if comm.rank == 1:
                if {path_changes}:
                    importlib.invalidate_caches()
                resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
                with contextlib.suppress(OSError):
                    while True:
                        os.dup(0)
            comm.split(0).all_reduce(np.ones(1_000_000))
            comm.all_reduce(np.ones(1_000_000))
    """
    for result in run_script(script, 3, env={"MIXCOMM_BACKEND": backend}):
        assert result.returncode == 1
        assert "ulimit -n" in result.stderr
        assert "Timeout" not in result.stderr
