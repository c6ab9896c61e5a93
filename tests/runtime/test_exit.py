"""A communicator stays open for as long as any part of the program can still use it."""

import inspect
import multiprocessing
import subprocess
import sys

import pytest

from tests.support.scripts import run_script

LATE_CALL = """
import atexit, multiprocessing, os, sys, threading, time
from concurrent.futures import ThreadPoolExecutor

def late():
    import numpy as np
    time.sleep(0.2)
    comm.all_reduce(x := np.ones(1))
    os.write(1, b"%d " % x[0])
"""
WAYS = {
    "thread": "threading.Thread(target=late).start()",
    "executor": "ThreadPoolExecutor().submit(late)",
}


@pytest.mark.parametrize("way", [*WAYS, "atexit"])
def test_a_call_after_the_script_has_ended(way):
    early = "atexit.register(late)" if way == "atexit" else ""
    script = f"{LATE_CALL}\n{early}\nimport mixcomm\ncomm = mixcomm.init()\n{WAYS.get(way, '')}"
    assert [(r.returncode, r.stdout, r.stderr) for r in run_script(script, 2)] == [
        (0, "2 ", "")
    ] * 2


def test_a_close_from_a_callback_is_finished_before_the_exit():
    script = """
        import time, mixcomm, numpy as np
        from mixcomm.work import request_of

        comm, x = mixcomm.init(), np.zeros(1 << 20)
        if comm.rank == 0:
            comm.send(x + 1, 1, async_op=True)
            request_of(comm.barrier(async_op=True)).on_done(comm.close).wait()
        else:
            time.sleep(0.2)
            comm.barrier()
            time.sleep(1.5)
            comm.recv(x, 0)
            assert x.all()
    """
    assert [(r.returncode, r.stderr) for r in run_script(script, 2)] == [(0, "")] * 2


def run_workers(folder, method, body):
    (folder / "job.py").write_text(f"""{LATE_CALL}
import mixcomm, numpy as np

def work(rank):
    global comm
    comm = mixcomm.init(rank=rank, size=2, store={str(folder / "store")!r}, timeout=20)
    {body}

if __name__ == "__main__":
    context = multiprocessing.get_context({method!r})
    workers = [context.Process(target=work, args=(rank,)) for rank in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    print([worker.exitcode for worker in workers])
""")
    command = [sys.executable, folder / "job.py"]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_call_after_a_workers_function_has_returned(tmp_path, method, way):
    done = run_workers(tmp_path, method, WAYS[way])
    assert (done.stdout, done.stderr) == ("2 2 [0, 0]\n", "")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_that_raises_does_not_finish_its_calls(tmp_path, method):
    body = "comm.recv(np.ones(1), 0) if rank else (comm.barrier(async_op=True), 1 / 0)"
    done = run_workers(tmp_path, method, body)
    assert done.stdout == "[1, 1]\n"
    # Newer Pythons run a worker's finalizers only once they have swallowed its error.
    if "_exit_function" in inspect.getsource(multiprocessing.Process._bootstrap):
        assert "rank 0 raised ZeroDivisionError with calls unfinished" in done.stderr
    else:
        assert "deadlock: rank 0 is closing the communicator with barrier()" in done.stderr


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_call_that_is_lost_at_a_workers_exit_fails_that_worker(tmp_path, method):
    done = run_workers(tmp_path, method, "rank or comm.all_reduce(np.ones(1), async_op=True)")
    assert done.stdout == "[1, 0]\n"
    assert "PeerLostError while closing" in done.stderr
