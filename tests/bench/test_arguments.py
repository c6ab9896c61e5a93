import argparse

import pytest

from mixcomm._tools.bench.adapters import AdapterSpec, choose
from mixcomm._tools.cli import bench, main

K, M = 1 << 10, 1 << 20


def config(line):
    parser = argparse.ArgumentParser()
    bench.add_arguments(parser)
    return bench.make_config(parser.parse_args(line.split(), argparse.Namespace(argv=[])))


@pytest.mark.parametrize(
    ("line", "sizes"),
    [
        ("--all-reduce", [16 << 2 * power for power in range(11)]),
        ("--all-reduce -e 1k", [16, 64, 256, K]),
        ("--all-reduce -b 1.5K -e 6KiB -f 2", [1536, 3 * K, 6 * K]),
        ("--all-reduce -b 30M", [30 * M, 31 * M, 32 * M]),
        ("--all-reduce -b 64M", [64 * M]),
        ("--all-reduce -b 8 -e 30 -i 8 -f 1", [8, 16, 24]),
        ("--all-reduce -b 0 -e 8 -f 2", [0, 4, 8]),
        ("--all-to-all -b 4 -e 32 -f 2", [12, 24]),
        ("--all-reduce --scan --maxsize 4", [24, 48, 96]),
        ("--all-gather --maxsize 3 --dtype half", [36, 72]),
        ("--all-gather --mem-factor 0.1", [768 * M]),
        ("--barrier --scan -d all", [0]),
    ],
)
def test_sizes_on_three_ranks(line, sizes):
    assert [case.message_bytes for case in config(line).sweep.cases(3, memory=1 << 30)] == sizes


def test_np_is_not_n():
    assert config("-np 4").method.trials is None
    assert config("-np 4 -n5").method.trials == 5


def test_cycles_repeat_the_sweep():
    cases = config("--all-reduce -b 8 -e 16 -f 2 -N 2").sweep.cases(2, memory=M)
    assert [case.message_bytes for case in cases] == [8, 16, 8, 16]


# Each flag of nccl-tests 2.19: both its names, a value that works, and one that is refused.
NCCL_TESTS_FLAGS = """
    t nthreads 2, g ngpus 8, b minbytes 8, e maxbytes 1GB, i stepbytes 2M, f stepfactor 0,
    n iters 20, m agg_iters 1 4, w warmup_iters 0, N run_cycles 3 0, p parallel_init 1 2, c check 0,
    o op Sum, d datatype Float, r root all, z blocking 0 1, y stream_null 1 2, T timeout 60,
    G cudagraph 0 10, C report_cputime 0 1, S report_timestamps 0 1, J output_file out.json,
    a average 3 1, R local_register 0 2, x cta_policy 0 1, D device_implementation 0 1,
    V device_cta_count 16 32, M memory 0 1, u unalign 0 1, I per_iter_timing 1, K per_iter_skip 0 2
"""


@pytest.mark.parametrize("flag", [each.strip() for each in NCCL_TESTS_FLAGS.split(",")])
def test_a_flag_of_nccl_tests_works_or_says_what_to_use(flag):
    short, long, works, *refused = flag.split()
    assert config(f"--device cpu -{short} {works}") == config(f"--device cpu --{long}={works}")
    for value in refused:
        with pytest.raises(ValueError, match=rf"^-{short} {value} .*\buse "):
            config(f"--{long} {value}")


@pytest.mark.parametrize(("line", "ranks"), [("-g 8", 8), ("-g 1", 1), ("-np 2 -g 2 -t 3", 12)])
def test_ranks_are_counted_as_in_nccl_tests(line, ranks, monkeypatch):
    monkeypatch.setattr(bench, "start_ranks", lambda command, args, mpi: args.np)
    assert main(["bench", "--device", "cpu", *line.split()]) == ranks


def test_a_launched_process_cannot_be_several_ranks(monkeypatch, capsys):
    monkeypatch.setattr(bench, "launched_as", lambda *_: argparse.Namespace(rank=0, size=2))
    monkeypatch.setattr("mixcomm._tools.cli.prepare_to_fail", lambda error, status: None)
    assert main(["bench", "--device", "cpu", "-g", "8"]) == 1
    assert "16 in all, and use -g 1" in capsys.readouterr().err


def test_each_layout_has_its_own_default_unit():
    assert config("").style.unit == "GBps"
    assert config("--format ds_bench").style.unit == "Gbps"
    assert config("--format ds_bench --bw-unit GBps").style.unit == "GBps"


def test_each_library_runs_on_the_backends_it_has_or_on_its_default():
    assert choose(["mcr_dl", "torch", "mpi4py"], ["native", "auto"], "cpu") == [
        AdapterSpec("mixcomm", "native"),
        AdapterSpec("mixcomm", "auto"),
        AdapterSpec("torch", "gloo"),
        AdapterSpec("mpi4py", "mpi"),
    ]
    assert [each.backend for each in choose(["torch"], ["gloo", "mpi"], "cpu")] == ["gloo", "mpi"]


def test_stream_counts_multiply_only_what_has_streams():
    assert config("--tcp-streams 1,4 --backend tcp,gloo").choices == [
        AdapterSpec("mixcomm", "tcp", 1),
        AdapterSpec("mixcomm", "tcp", 4),
        AdapterSpec("mixcomm", "gloo"),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--dist horovod", "unknown --dist 'horovod'"),
        ("--dist torch --backend native", "--backend native is not a backend of torch"),
        ("--dtype float33", "unknown dtype 'float33'"),
        ("-o mulsum", "unknown reduction 'mulsum'"),
        ("-b 2M -e 1M", "is larger than -e"),
        ("-b 8 -e 1G -i 0", "raise -i, or give -f"),
        ("-b 8X", "'8X' is not a size"),
        ("--scan -b 8", "either --scan"),
        ("--trials 0", "must be at least 1"),
        ("-np 0", "must be at least 1"),
        ("--mem-factor 1.5", "at most 1"),
        ("--mem-factor nan", "at most 1"),
        ("-np 2 -r 2", "--root 2 is not a rank"),
        ("--tcp-streams 1,0", "--tcp-streams '0': expected a whole number from 1 to 64"),
        ("--tcp-streams 2 --backend gloo", "does not reach MPI, Gloo"),
        ("--tcp-streams 1,2 --backend nccl", "one count a run"),
        ("-T 5 --dist torch", "only mixcomm's calls"),
        ("-I 1 --format nccl-tests", "use --format table"),
        ("--debug -c 0", "-c 0 makes none"),
        ("--format nccl-tests --bw-unit Gbps", "always in GB/s"),
        ("--json no/such/folder.json", "there is no directory no/such"),
        ("--csv .", "it is a directory"),
        ("--json same --csv same", "both name same"),
    ],
)
def test_bad_input_is_refused_before_any_rank_starts(line, message, capsys):
    try:
        status = main(["bench", *line.split()])
    except SystemExit as exit:
        status = exit.code
    assert status != 0
    assert message in capsys.readouterr().err
