"""Files and layouts, pinned on a sample: other people's scripts read them."""

import io
import json
from pathlib import Path

from rich.console import Console

from mixcomm._tools.bench.formats.base import Style
from mixcomm._tools.bench.formats.ds_bench import DsBenchPrinter
from mixcomm._tools.bench.formats.nccl_tests import NcclTestsPrinter
from mixcomm._tools.bench.formats.table import TablePrinter
from mixcomm._tools.bench.results import Result, Skipped, Times, write_csv, write_json

SAMPLE = json.loads(Path(__file__).with_name("results-v1.json").read_text())
RESULTS = [Result(**row | {"time_us": Times(**row["time_us"])}) for row in SAMPLE["results"]]
SKIPPED = [Skipped(**row) for row in SAMPLE["skipped"]]
OURS, PEER, GATHER, BARRIER = RESULTS


def printed(printer_class, cases, **style):
    text = io.StringIO()
    printer = printer_class(
        Console(file=text, force_terminal=False), Style(**style), SAMPLE["meta"]
    )
    printer.start()
    for outcomes in cases:
        printer.show(outcomes)
    printer.finish()
    return text.getvalue().splitlines()


def test_version_1_only_gains_keys(tmp_path):
    write_json(tmp_path / "new.json", SAMPLE["meta"], RESULTS + SKIPPED)
    written = json.loads((tmp_path / "new.json").read_text())
    for key in "tcp_streams", "codec":
        assert {row.pop(key) for row in written["results"] + written["skipped"]} == {None}
    assert written == SAMPLE
    assert (SAMPLE["format"], SAMPLE["version"]) == ("mixcomm-bench", 1)


def test_csv(tmp_path):
    write_csv(tmp_path / "new.csv", [BARRIER, *SKIPPED])
    assert (tmp_path / "new.csv").read_text().splitlines() == [
        "op,dist,backend,dtype,ranks,bytes,in_place,reduction,root,async_op,device,mean_us,p50_us,"
        "p99_us,max_us,back_to_back_us,algbw_GBps,busbw_GBps,wrong,samples,back_to_back_calls,"
        "tcp_streams,codec",
        "barrier,mixcomm,auto,,2,0,False,,,False,cpu,0.5,0.4,0.9,2.0,0.3,,,0,20,20,,",
    ]


def test_table_shows_ratios_wrong_results_and_each_reason_once():
    lines = printed(TablePrinter, [[OURS, PEER], SKIPPED, SKIPPED], unit="Gbps", raw=True)
    assert [" ".join(line.split()) for line in lines[-4:]] == [
        "size mean p50 p99 max b2b algbw busbw p50 x b2b x check",
        "1048576 mixcomm/auto 64.00 60.00 90.00 95.00 50.00 131.1 131.1 ok",
        "1048576 mpi4py/mpi 160.0 150.0 200.0 210.0 1250 52.43 52.43 2.50x 25.00x 3 WRONG",
        "skipped mpi4py/mpi, all_reduce float32 avg from 1 MiB on: MPI has no avg",
    ]


def test_ds_bench_layout():
    lines = printed(DsBenchPrinter, [[OURS, PEER], [GATHER]], unit="Gbps")
    assert [line.rstrip() for line in lines[2:6]] == [
        "---- Performance of all_reduce on 2 devices " + "-" * 57,
        "Size (Bytes)         Description               Duration             "
        "Throughput (Gbps)    BusBW (Gbps)",
        "-" * 100,
        "1.0 MB               262144x4                  50.000 us            "
        "335.544              167.772",
    ]
    assert lines[11].split() == ["1.0", "MB", "262144x4", "1.250", "ms", "13.422", "6.711"]
    raw = printed(DsBenchPrinter, [[GATHER]], raw=True)
    assert "Duration (us)" in raw[-3]
    assert raw[-1].split() == ["2048", "512x4", "2.000", "2.048", "1.024"]


def test_nccl_tests_layout():
    lines = printed(NcclTestsPrinter, [[OURS, PEER], [GATHER]])
    assert lines[1] == "# Collective test starting: all_reduce_perf"
    assert [line for line in lines if not line.startswith("#")] == [
        "     1048576        262144     float     sum      -1"
        "    50.00   20.97   20.97     N/A    50.00   20.97   20.97       0",
        "     1048576        262144     float     sum      -1"
        "  1250.00    0.84    0.84     N/A  1250.00    0.84    0.84       3",
        "        4096           512     float    none      -1"
        "     2.00    2.05    1.02       0     2.00    2.05    1.02     N/A",
    ]
    footers = [line.partition(": ")[2] for line in lines if "Out of bounds" in line]
    assert footers == ["0 OK", "1 FAILED", "0 OK"]
    assert "# Avg bus bandwidth    : 20.9715 " in lines
