import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import mixcomm
from mixcomm._tracing.arrivals import compare_arrivals
from mixcomm._tracing.records import DONE, FAILED, READING, REJECTED, UNFINISHED, Clock
from mixcomm._tracing.trace import read_trace
from tests.support.scripts import run_script

SAMPLE = Path(__file__).parent / "trace-v1"


def story(trace, rank):
    calls = trace.ranks[rank].find()
    return [(trace.names["op"][call["op"]], call["outcome"]) for call in calls]


def topics(trace, rank):
    return {note.topic: note.text for note in trace.ranks[rank].notes}


def trace_alone(directory, calls=1):
    with mixcomm.init(rank=0, size=1, trace=directory) as comm:
        for _ in range(calls):
            comm.barrier()


def test_a_trace_outlives_a_kill(tmp_path):
    script = """
        import os, signal, numpy as np, mixcomm
        comm, x = mixcomm.init(), np.ones(4, np.float32)
        for _ in range(10_000):
            comm.all_reduce(x, op="max")
        if comm.rank == 0:
            comm.recv(x, 1, tag=7, async_op=True)
            os.kill(os.getpid(), signal.SIGKILL)
        comm.recv(x, 0)
    """
    results = run_script(script, 2, env={"MIXCOMM_TRACE": str(tmp_path / "new" / "dir")})
    assert [result.returncode for result in results] == [-signal.SIGKILL, 1]
    trace = read_trace(tmp_path / "new" / "dir")
    assert story(trace, 0) == [("all_reduce", DONE)] * 10_000 + [("recv", UNFINISHED)]
    assert trace.ranks[0].find()[["peer", "tag", "bytes"]][-1].tolist() == (1, 7, 16)
    assert "closed" not in topics(trace, 0)
    assert topics(trace, 1)["failure"].startswith("PeerLostError: rank 0 died")


def test_clocks_are_aligned(tmp_path):
    shift = ["unshare", "--time", "--monotonic=5000"]
    if subprocess.run([*shift, "true"], capture_output=True).returncode:
        pytest.skip("a clock of its own needs root and a time namespace")
    job = "import mixcomm\nwith mixcomm.init() as c: [c.barrier() for _ in range(20)]"
    script = f"""
        import os, sys
        command = {shift} * int(os.environ["RANK"]) + [sys.executable, "-c", {job!r}]
        os.execvp(command[0], command)
    """
    results = run_script(script, 2, env={"MIXCOMM_TRACE": str(tmp_path)})
    assert [result.stderr for result in results] == ["", ""]
    trace = read_trace(tmp_path)
    first, second = (trace.ranks[rank].find() for rank in (0, 1))
    error = trace.ranks[1].clock_error + 1
    assert 0 < error < 10**9
    assert (first["entered"] <= second["ended"] + error).all()
    assert (second["entered"] <= first["ended"] + error).all()


def test_drift_is_followed_and_a_reading_from_a_queue_is_not():
    readings = [(0, 10**15, 40), (5000, 10**15 + 9000, 20_000), (10_000, 10**15 + 100, 50)]
    clock = Clock(np.array(readings, READING))
    assert clock.align(np.array([0, 5000, 20_000])).tolist() == [
        10**15,
        10**15 + 5050,
        10**15 + 20_100,
    ]
    assert clock.error == 25


def test_one_rank_turns_the_trace_on_for_all(tmp_path):
    script = f"""
        import os, mixcomm
        mixcomm.init(trace={str(tmp_path)!r} if os.environ["RANK"] == "1" else None).barrier()
    """
    assert [result.stderr for result in run_script(script, 2)] == ["", ""]
    assert list(read_trace(tmp_path).ranks) == [0, 1]


def test_a_directory_that_cannot_be_written_fails_init(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(mixcomm.CommError, match=r"cannot write to .*file.*MIXCOMM_TRACE"):
        trace_alone(tmp_path / "file")


def test_a_full_disk_ends_the_trace_and_not_the_job(tmp_path):
    script = """
        import resource, mixcomm
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))
        with mixcomm.init() as comm:
            for _ in range(10_000):
                comm.barrier()
    """
    (result,) = run_script(script, 1, env={"MIXCOMM_TRACE": str(tmp_path)})
    assert result.returncode == 0
    assert result.stderr.count("ends here, and the job goes on") == 1
    assert 4000 < len(read_trace(tmp_path).ranks[0].find()) < 4096


def test_a_forked_child_leaves_the_trace_alone(tmp_path):
    script = """
        import os, sys, mixcomm
        comm = mixcomm.init()
        if os.fork() == 0:
            sys.exit()
        os.wait()
        for _ in range(1000):
            comm.barrier()
    """
    (result,) = run_script(script, 1, env={"MIXCOMM_TRACE": str(tmp_path)})
    assert (result.returncode, result.stderr) == (0, "")
    assert len(read_trace(tmp_path).ranks[0].find()) == 1000


def test_runs_do_not_overwrite_each_other(tmp_path):
    trace_alone(tmp_path, calls=1)
    (older,) = tmp_path.iterdir()
    trace_alone(tmp_path, calls=2)
    latest = read_trace(tmp_path)
    assert (len(latest.ranks[0].find()), latest.other_runs) == (2, [read_trace(older).run])
    assert len(read_trace(older).ranks[0].find()) == 1


def test_a_named_run_opens_beside_a_damaged_one(tmp_path):
    trace_alone(tmp_path)
    (good,) = tmp_path.iterdir()
    (tmp_path / "old.rank0.trace").write_text("{")
    assert read_trace(good).other_runs == ["old"]


def test_version_1_opens():
    trace = read_trace(SAMPLE)
    assert (trace.size, sorted(trace.communicators.values())) == (2, [(0,), (0, 1), (1,)])
    assert story(trace, 0) == [
        *[("all_reduce", DONE)] * 3,
        ("split", DONE),
        ("init", DONE),
        ("barrier", DONE),
        ("send", DONE),
        ("broadcast", REJECTED),
        ("all_reduce", FAILED),
    ]
    call = trace.ranks[1].find()[0]
    fields = ("backend", "dtype", "reduction")
    assert [trace.names[field][call[field]] for field in fields] == ["native", "float32", "max"]
    assert (call["number"], call["ranks"], call["bytes"], call["site"]) == (1, 2, 4096, 0)
    assert [(each.cause, each.ranks) for each in trace.ranks[1].failures] == [("mismatch", [])]
    assert topics(trace, 1)["failure"].startswith("MismatchError: ranks disagree on call 6")
    calls_of = {rank: own.find() for rank, own in trace.ranks.items()}
    assert compare_arrivals(calls_of, trace.names["op"]).latest_rank()[0] == 1


def test_a_file_cut_short_anywhere_opens_or_says_why(tmp_path):
    source = min(SAMPLE.iterdir())
    data, whole = source.read_bytes(), story(read_trace(SAMPLE), 0)
    header_length = len(data.partition(b"}  ")[0]) + 1
    for length in range(1, len(data), 23):
        (tmp_path / source.name).write_bytes(data[:length])
        if length < header_length:
            with pytest.raises(ValueError, match="not a mixcomm trace"):
                read_trace(tmp_path)
        else:
            part = story(read_trace(tmp_path), 0)
            assert part == whole[: len(part)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "version 3.*upgrade"),
        ({"version": "\x1b[31m"}, "damaged.*version"),
        ({"torch_threads": float("inf")}, "damaged.*torch_threads"),
        ({"rank": None}, "damaged"),
        ({"size": 10**12}, "damaged.*size"),
        ({"names": {"op": 3}}, "damaged.*names"),
        ({"format": 1}, "not a"),
    ],
)
def test_a_bad_header_is_refused_by_name(tmp_path, change, message):
    path = Path(shutil.copy(min(SAMPLE.iterdir()), tmp_path))
    header, _, records = path.read_bytes().partition(b"\n")
    path.write_bytes(json.dumps(json.loads(header) | change).encode() + b"\n" + records)
    with pytest.raises(ValueError, match=f"{path.name}.*{message}"):
        read_trace(tmp_path)


def test_a_path_without_a_trace(tmp_path):
    with pytest.raises(ValueError, match="MIXCOMM_TRACE"):
        read_trace(tmp_path)
    with pytest.raises(ValueError, match=r"missing.*No such file"):
        read_trace(tmp_path / "missing")
    with pytest.raises(ValueError, match="not a mixcomm trace"):
        read_trace(sys.executable)
