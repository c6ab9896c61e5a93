"""Each planted fault is named, and healthy logs are left alone."""

from itertools import chain

import pytest

from mixcomm._tools.report.text import describe_network
from tests.report.logs import findings, nccl_log, prefixed, rows, runs, sample

NEW = sample("nccl-2025.log")
HEALTHY = [20, 20.5, 21, 23, 30, 45, 80, 150]


def interleaved(*logs):
    lines = (log.splitlines(keepends=True) for log in logs)
    return "".join(chain.from_iterable(zip(*lines, strict=True)))


def test_a_healthy_log_has_no_findings():
    assert findings(NEW) == findings(nccl_log(HEALTHY)) == []


def test_a_cliff_is_named_once_with_both_sizes():
    (cliff,) = findings(nccl_log([*HEALTHY[:5], 300, 600, 1200], in_place=HEALTHY))
    assert cliff.kind == "cliff"
    assert "0.546 GB/s at 16 KiB to 0.109 GB/s at 32 KiB (" in cliff.summary


def test_one_slow_size_is_told_from_a_lasting_fall():
    (dip,) = findings(nccl_log([20, 20.5, 200, *HEALTHY[3:]], in_place=HEALTHY))
    (spike,) = findings(nccl_log([20, 20.5, 50, *HEALTHY[3:]], in_place=HEALTHY))
    assert (dip.kind, "then recovers" in dip.summary, spike.kind) == ("cliff", True, "spike")


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("nccl-2025.log", "25.47       0", "25.47     512"),
        ("nccl-2019.log", "25.47  2e-07", "25.47  3e+00"),
        ("nccl.json", '25.471482, "nwrong": 0.0', '25.471482, "nwrong": 512.0'),
        ("osu.log", "63.75         100              Pass", "63.75 100 Fail"),
    ],
)
def test_wrong_results(name, right, wrong):
    text = sample(name).replace(right, wrong).replace("0 OK", "1 FAILED")
    (finding,) = findings(text, "wrong-results")
    assert finding.summary.startswith("Wrong results at 1 MiB (")


def test_a_failed_footer_is_enough():
    (finding,) = findings(NEW.replace("0 OK", "2 FAILED"))
    assert (finding.kind, finding.severity) == ("wrong-results", "error")


def old_row(out_of_place, in_place, call="float sum"):
    return f"1048576 262144 {call} 61.75 16.98 25.47 {out_of_place} 61.25 17.12 25.68 {in_place}\n"


def devices(ranks):
    return "".join(f"# Rank {n} Pid 7 on node1 device 0 [0x1b] GPU\n" for n in range(ranks))


SOUND, FAILED = "# Out of bounds values : 0 OK\n", "# Out of bounds values : 1 FAILED\n"


@pytest.mark.parametrize(
    ("text", "op", "wrong"),
    [
        # sendrecv and alltoall have no in-place form.
        (old_row("0e+00", "3e+02", "uint8"), None, [0, None]),
        (old_row("0e+00", "nan", "float"), None, [0, None]),
        (old_row("0e+00", "3e+02", "uint8"), "all_to_all", [0, None]),
        (old_row("0", "512", "float none -1") + SOUND, None, [0, None]),
        (old_row("1e+00", "1e+00", "float") + FAILED, "pt2pt", [1, None]),
        (old_row("0e+00", "3e+02", "uint8"), "all_gather", [0, 1]),
        (old_row("0e+00", "3e+02", "uint8") + FAILED, None, [0, 1]),
        (old_row("0", "512", "float none -1"), None, [0, 512]),
        # Rounding grows with the ranks, of which a paste may list only the first.
        (old_row("1e+00", "2e+00", "half sum"), None, [None, None]),
        (devices(1) + old_row("2e-07", "3e+00"), None, [None, 1]),
        (devices(2) + old_row("2e-02", "2e-02", "half sum"), None, [None, None]),
        (devices(4) + old_row("3e-05", "4e-05"), None, [0, 1]),
        (devices(4) + old_row("4e-05", "0e+00") + SOUND, None, [0, 0]),
        # The paste ends within a figure.
        (old_row("2e-07", "2e-07") + old_row("2e-07", "2"), None, [None, None]),
    ],
)
def test_only_what_nccl_tests_would_count_is_a_wrong_result(text, op, wrong):
    assert [row.wrong for row in rows(text, op=op)] == wrong
    assert bool(findings(text, "wrong-results", op=op)) == any(wrong)


def test_an_in_place_deviation_that_cannot_be_judged_is_still_mentioned():
    (note,) = findings(old_row("0e+00", "3e+02", "uint8"), "note")
    assert "Give --op to have it judged" in note.summary


ALONE = [nccl_log(HEALTHY, ranks=1, pid=pid) for pid in (1, 2, 3)]
PER_HOST = [nccl_log(HEALTHY, ranks=8, gpus=8, host=host) for host in "abc"]
TAGGED = [prefixed(nccl_log(HEALTHY), f"[1,{rank}]<stdout>:") for rank in range(3)]


@pytest.mark.parametrize("arrange", [interleaved, lambda *logs: "".join(logs)])
@pytest.mark.parametrize("logs", [ALONE, PER_HOST, TAGGED], ids=["alone", "per host", "tagged"])
def test_several_jobs_posing_as_one(logs, arrange):
    text = arrange(*logs)
    (finding,) = findings(text)
    assert (finding.kind, finding.evidence) == ("several-jobs", {"jobs": 3})
    assert "MPI=1" in finding.advice
    assert sorted(map(repr, rows(text))) == sorted(repr(row) for log in logs for row in rows(log))


def test_a_job_that_starts_while_another_prints():
    first, second = (log.splitlines(keepends=True) for log in PER_HOST[:2])
    text = "".join([*first[:-4], *second[:-4], *first[-4:], *second[-4:]])
    assert findings(text, "several-jobs")[0].evidence == {"jobs": 2}


@pytest.mark.parametrize("name", ["ds_bench.log", "osu.log", "imb.log"])
def test_several_jobs_of_other_tools(name):
    doubled = interleaved(sample(name), sample(name))
    assert findings(doubled, "several-jobs")[0].evidence == {"jobs": 2}
    assert len(rows(doubled)) == 2 * len(rows(sample(name)))


def test_runs_and_cycles_one_after_another_are_not_several_jobs():
    lines = NEW.splitlines(keepends=True)
    cycles = "".join([*lines[:-5], *lines[-10:]])
    assert len(rows(cycles)) == 20
    assert findings(cycles) == findings(prefixed(NEW * 3, "[1,0]<stdout>:")) == []


def test_one_rank_and_a_cut_log():
    assert [each.kind for each in findings(ALONE[0])] == ["one-rank"]
    (cut,) = findings(NEW.partition("    16777216")[0])
    assert (cut.kind, cut.summary) == ("incomplete", "The results break off after 1 MiB.")


def test_bare_rows_without_bus_bandwidth_are_of_one_rank():
    bare = "".join(ALONE[0].splitlines(keepends=True)[5:-1])
    assert [each.kind for each in findings(bare, op="all_reduce")] == ["one-rank"]


def test_a_file_is_asked_for_its_ranks_once_and_never_for_those_of_a_pair():
    (asked,) = findings(sample("comms-logger.log"))
    assert (asked.source, asked.advice) == ("log", "Give it with --ranks.")
    assert findings("# OSU MPI Latency Test v7.5\n# Size Latency (us)\n8 1.50\n") == []


def test_a_training_job_that_waits_for_its_ranks_has_no_cliff():
    waiting = sample("comms-logger.log").replace("0.41      ", "950.00    ")
    assert findings(waiting, ranks=4) == []


def with_debug(*messages, log=NEW):
    return "".join(f"node1:7:7 [0] NCCL INFO {message}\n" for message in messages) + log


@pytest.mark.parametrize(
    ("messages", "described", "kinds"),
    [
        (
            [
                "NCCL version 2.27.3+cuda12.9",
                "NET/Plugin: Failed to find ncclNetPlugin_v10 symbol.",
                "NET/Plugin: Loaded net plugin Fabric Plugin (v8)",
                "NET/IB : Using [0]mlx5_0:1/RoCE [1]mlx5_1:1/RoCE [RO]; OOB eth0:192.0.2.1<0>",
                "Using network IBext",
                "Channel 00/0 : 1[1] -> 2[0] [send] via NET/IBext/1/GDRDMA",
            ],
            "NCCL 2.27.3+cuda12.9: network IBext; plugin Fabric Plugin (v8); "
            "interfaces mlx5_0, mlx5_1; via NET/IBext/GDRDMA",
            [],
        ),
        (
            [
                "NET/OFI Selected Provider is efa (found 4 nics)",
                "NET/Plugin: Failed to find ncclCollNetPlugin_v4 symbol.",
                "Using network AWS Libfabric",
            ],
            "NCCL: network AWS Libfabric; plugin aws-ofi-nccl; provider efa",
            [],
        ),
        (
            [
                "NET/Plugin : No plugin found (libnccl-net.so), using internal implementation",
                "NET/IB : No device found.",
                "NET/Socket : Using [0]eth0:192.0.2.1<0>",
            ],
            "NCCL: network Socket; plugin none; interfaces eth0; did not start: IB",
            ["tcp-sockets"],
        ),
        (
            ["Using network IB", "Using network Socket"],
            "NCCL: network IB, Socket",
            ["mixed-networks"],
        ),
    ],
)
def test_network_and_plugin(messages, described, kinds):
    text = with_debug(*messages)
    assert describe_network(runs(text)[0].network) == described
    assert [each.kind for each in findings(text)] == kinds


def test_each_run_has_its_own_network():
    text = with_debug("Using network IB") + with_debug("Using network Socket") + NEW
    assert [run.network and run.network.networks for run in runs(text)] == [
        ["IB"],
        ["Socket"],
        None,
    ]
    tables = runs(with_debug("Using network IB", log=sample("ds_bench.log")))
    assert [run.network.networks for run in tables] == [["IB"], ["IB"]]


def test_sockets_that_one_host_never_uses_are_no_finding():
    assert findings(with_debug("Using network Socket", log=nccl_log(HEALTHY))) == []
