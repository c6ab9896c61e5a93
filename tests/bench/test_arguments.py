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
