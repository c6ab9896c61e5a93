"""The whole command, on real ranks."""

import csv
import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from mixcomm._tools.bench.operations import OPERATIONS
from tests.bench.running import COMMAND, QUICK, bench, environment

SAMPLE = json.loads(Path(__file__).with_name("results-v1.json").read_text())


def test_every_operation_is_checked_and_timed_with_numpy_alone(tmp_path):
    done = bench(tmp_path, *QUICK, "-e", "64K", "-f", 64, "--csv", tmp_path / "results.csv")

    assert done.stderr == ""
    assert "2 ranks on 1 host" in done.stdout
    assert "NumPy arrays" in done.stdout
    assert "28 measurements, all checked and right" in done.stdout
    assert list(dict.fromkeys(result["op"] for result in done.results)) == list(OPERATIONS)
    for result in done.results:
        time = result["time_us"]
        assert (result["wrong"], result["samples"], result["back_to_back_calls"]) == (0, 3, 3)
        assert 0 < time["p50"] <= time["p99"] <= time["max"]
        if result["op"] != "barrier":
            assert result["algbw_GBps"] == pytest.approx(result["bytes"] / time["mean"] / 1e3)
    with (tmp_path / "results.csv").open() as file:
        means = [float(row["mean_us"]) for row in csv.DictReader(file)]
    assert means == [result["time_us"]["mean"] for result in done.results]
    assert done.document["meta"]["complete"]
    assert done.document["meta"].keys() >= SAMPLE["meta"].keys()


@pytest.mark.parametrize("flags", [[], pytest.param(["--async-op"], marks=pytest.mark.slow)])
def test_three_libraries_side_by_side(tmp_path, flags):
    done = bench(
        tmp_path,
        *("--dist", "mcr_dl,torch,mpi4py", "-d", "float,bfloat16", "-b", "4K", "-e", "4K"),
        *("-r", 1, "-n", 1, "-w", 0, "--reuse-buffers", *flags),
        torch=True,
    )

    assert "\x1b" not in done.stdout  # Though mpirun gives its ranks a terminal.
    assert "Ratios: time over that of mixcomm/auto" in done.stdout
    for dist in ("mixcomm", "torch", "mpi4py"):
        results = [result for result in done.results if result["dist"] == dist]
        assert {result["op"] for result in results} == set(OPERATIONS)
        assert {(result["wrong"], result["async_op"]) for result in results} == {(0, bool(flags))}
    for skipped in done.document["skipped"]:
        assert (skipped["dist"], skipped["dtype"]) == ("mpi4py", "bfloat16")
        assert skipped["reason"] in done.stdout


def test_types_reductions_and_roots_on_three_ranks(tmp_path):
    done = bench(
        tmp_path,
        *("-np", 3, "-b", "40K", "-e", "40K", "-n", 1, "-w", 0, "--reuse-buffers"),
        *("--reduce", "--reduce-scatter", "-d", "int8,half,cfloat,bool,bfloat16"),
        *("-o", "all,bxor", "-r", "all"),
    )

    assert {result["wrong"] for result in done.results} == {0}
    assert {result["root"] for result in done.results} == {0, 1, 2, None}
    assert len(done.results) == 4 * (5 + 5 + 3 + 5)
    assert "avg is not defined for int8" in done.stdout
    assert "bfloat16 needs torch or ml_dtypes" in done.stdout


@pytest.mark.parametrize("dist", ["mixcomm", "mpi4py"])
def test_nccl_tests_layout_measures_both_placements(tmp_path, dist):
    flags = ("-b", "0", "-e", "4K", "-i", "4K", "--format", "nccl-tests", "--dist", dist)
    done = bench(tmp_path, *QUICK, *flags)

    rows = [line.split() for line in done.stdout.splitlines() if not line.startswith("#")]
    assert [len(row) for row in rows] == [13] * 19
    assert rows[1][:5] == ["4096", "1024", "float", "sum", "-1"]
    assert "pt2pt_perf" in done.stdout
    assert "sendrecv" not in done.stdout  # That one is a ring.
    assert {result["wrong"] for result in done.results} == {0}
    for op in ("all_reduce", "all_gather", "broadcast", "reduce", "gather", "scatter"):
        assert {each["in_place"] for each in done.results if each["op"] == op} == {False, True}


def test_a_command_line_of_nccl_tests(tmp_path):
    flags = "--all-reduce -b 1K -e 1K -f 2 -g 3 -N 2 -T 60 -z 0 --format nccl-tests"
    prelude = "import os; os.environ['NCCL_TESTS_SPLIT'] = 'MOD 2'"
    done = bench(tmp_path, *flags.split(), *QUICK, prelude=prelude)
    assert [(each["ranks"], each["in_place"]) for each in done.results] == [
        (3, False),
        (3, True),
    ] * 2
    assert done.stdout.count(" float ") == 2
    assert done.stderr.count("run on the CPU") == done.stderr.count("SPLIT has no effect") == 1


def test_ds_bench_command_line_under_a_launcher(tmp_path):
    done = bench(
        tmp_path,
        *("--scan", "--maxsize", 4, "--trials", 2, "--warmups", 1, "--all-reduce", "--raw"),
        *("--backend", "native", "auto", "--dtype", "double", "--device", "cpu", "--local_rank", 0),
        *("--format", "ds_bench", "--debug"),
        launcher=[sys.executable, "-m", "mixcomm", "run", "-np", "3", *COMMAND[1:]],
    )

    assert done.stdout.count("---- Performance of all_reduce on 3 devices") == 2
    assert [(result["bytes"], result["backend"]) for result in done.results] == [
        (size, backend) for size in (48, 96, 192) for backend in ("native", "auto")
    ]
    assert "--local_rank picks an accelerator, so it has no effect" in done.stderr
    dumps = [line for line in done.stderr.splitlines() if line.startswith("rank")]
    for rank in "012":  # The launcher relays the ranks' lines in any order.
        moments = [line.split()[2] for line in dumps if line.split()[1] == rank]
        assert moments[:2] == ["before", "after"]


FAULTY = """
    from mixcomm.communicator import Communicator
    all_reduce = Communicator.all_reduce
    def faulty(self, x):
        all_reduce(self, x)
        if self.rank == 1 and x.size > 100:
            x[-1] += 1
    Communicator.all_reduce = faulty
"""


def test_one_wrong_element_on_one_rank_fails_the_run(tmp_path):
    flags = ("--all-reduce", "--broadcast", "-e", "4K", "-f", 256, "-c", 2)
    done = bench(tmp_path, *QUICK, *flags, prelude=FAULTY, status=1)

    assert [result["wrong"] for result in done.results] == [0, 2, 0, 0]
    assert "2 WRONG" in done.stdout
    assert "WRONG results from mixcomm/auto, all_reduce float32 sum, at 4 KiB" in done.stderr


def test_a_faulty_all_gather_cannot_hide_by_garbling_the_reports(tmp_path):
    prelude = """
        from mixcomm.communicator import Communicator
        all_gather = Communicator.all_gather
        def faulty(self, out, x):
            all_gather(self, out, x)
            out[-1] ^= len(out) > 16
        Communicator.all_gather = faulty
    """
    done = bench(tmp_path, *QUICK, "--all-gather", prelude=prelude, status=1)

    assert "all_gather of mixcomm/auto garbled" in done.stderr


def test_a_barrier_that_does_not_wait_is_wrong(tmp_path):
    prelude = """
        from mixcomm._tools.bench.adapters.mpi import Mpi4pyAdapter
        Mpi4pyAdapter.bind_collective = lambda *_: lambda: None
    """
    flags = ("--barrier", "--dist", "mixcomm,mpi4py", "-c", 10)
    done = bench(tmp_path, *QUICK, *flags, prelude=prelude, status=1)

    assert [bool(result["wrong"]) for result in done.results] == [False, True]


def test_the_slowest_rank_counts(tmp_path):
    prelude = """
        import time
        from mixcomm.communicator import Communicator
        broadcast = Communicator.broadcast
        def slow_to_receive(self, x, root):
            broadcast(self, x, root)
            time.sleep(0.02 * self.rank)
        Communicator.broadcast = slow_to_receive
    """
    done = bench(tmp_path, *QUICK, "--broadcast", "-e", 16, "-c", 0, prelude=prelude)

    (result,) = done.results
    assert min(result["time_us"].values()) >= 20_000
    assert result["wrong"] is None
    assert "not checked" in done.stdout


def test_a_request_that_nothing_can_run_is_an_error(tmp_path):
    done = bench(tmp_path, "--all-reduce", "-d", "int32", "-o", "avg", status=1)

    assert "nothing could be measured: avg is not defined for int32" in done.stderr
    assert done.document is None


SMALL_HOST = """
    from mixcomm._tools.bench import devices
    devices.available_memory = lambda sharers: (8 << 20) // sharers
"""


@pytest.mark.parametrize(("factor", "share"), [(0.25, 0.25), (1, 0.8)])
def test_mem_factor_shares_what_is_available(tmp_path, factor, share):
    flags = ("--mem-factor", factor, "--all-reduce", "--all-to-all")
    done = bench(tmp_path, *QUICK, *flags, prelude=SMALL_HOST)

    room = share * (4 << 20)
    assert [each["bytes"] for each in done.results] == pytest.approx([room, room / 2], abs=16)
    assert ("--mem-factor is lowered" in done.stdout) == (share < factor)


def test_a_sweep_ends_where_memory_does(tmp_path):
    flags = ("-b", "1M", "-e", "1024G", "-f", 2, "--all-reduce", "--barrier")
    done = bench(tmp_path, *QUICK, *flags, prelude=SMALL_HOST)

    assert [result["bytes"] for result in done.results] == [1 << 20, 2 << 20, 0]
    assert [skipped["bytes"] for skipped in done.document["skipped"]] == [4 << 20]


def test_ranks_give_up_a_size_together_when_one_cannot_allocate(tmp_path):
    prelude = """
        import os
        from mixcomm._tools.bench.devices import Host
        allocate = Host.allocate
        def refuse_much(self, size):
            if size >= 1 << 20 and os.environ["RANK"] == "1":
                raise MemoryError
            return allocate(self, size)
        Host.allocate = refuse_much
    """
    flags = ("-e", "1M", "-f", 65536, "--all-reduce", "--pt2pt", "--reuse-buffers")
    done = bench(tmp_path, *QUICK, *flags, prelude=prelude)

    assert [result["bytes"] for result in done.results] == [16, 16]
    assert {each["reason"] for each in done.document["skipped"]} == {"rank 1 is out of memory"}


def test_a_terminal_gets_a_progress_bar_and_ctrl_c_keeps_the_results_so_far(tmp_path):
    output = tmp_path / "results.json"
    screen, terminal = pty.openpty()
    env = environment(tmp_path) | {"TERM": "xterm"}
    with subprocess.Popen([*COMMAND, "--json", output], env=env, stdout=terminal) as process:
        os.close(terminal)
        shown = b""
        try:
            while b" ok" not in shown:
                shown += os.read(screen, 4096)
        finally:
            process.send_signal(signal.SIGINT)
        assert process.wait(30) != 0
    os.close(screen)

    assert b"0/100" in shown
    document = json.loads(output.read_text())
    assert document["results"]
    assert not document["meta"]["complete"]


@pytest.mark.parametrize("backend", ["native", "mpi"])
def test_sigterm_keeps_the_results_so_far(tmp_path, backend):
    output = tmp_path / "results.json"
    command = [*COMMAND, "--backend", backend, "--json", output]
    with subprocess.Popen(command, env=environment(tmp_path), stdout=subprocess.PIPE) as process:
        try:
            next(line for line in process.stdout if line.rstrip().endswith(b" ok"))
        finally:
            process.terminate()
        process.communicate(timeout=30)

    document = json.loads(output.read_text())
    assert document["results"]
    assert not document["meta"]["complete"]


@pytest.mark.parametrize("saving", [False, True])
def test_a_reader_that_leaves_ends_the_run_quietly_unless_a_file_is_wanted(tmp_path, saving):
    output = tmp_path / "results.json"
    minutes = ["-b", "4", "-e", "40K", "-i", "4"]
    flags = [*QUICK, "-e", "4K", "--json", output] if saving else minutes
    with subprocess.Popen(
        [*COMMAND, "--all-reduce", *flags],
        env=environment(tmp_path),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        process.stdout.close()
        try:
            assert process.wait(60) == 0
        finally:
            process.terminate()
        assert process.stderr.read() == b""

    assert not saving or json.loads(output.read_text())["meta"]["complete"]
