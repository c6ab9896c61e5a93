"""Every tool's output arrives in the same units, with None for what it does not say."""

import json
import re
from dataclasses import replace

import pytest

from mixcomm._tools.bench.formats.compression import CompressionPrinter
from mixcomm._tools.bench.formats.ds_bench import DsBenchPrinter
from mixcomm._tools.bench.formats.nccl_tests import NcclTestsPrinter
from mixcomm._tools.bench.formats.table import TablePrinter
from mixcomm._tools.bench.results import CompressionResult, write_csv
from mixcomm._tools.report.series import series_of
from tests.bench.test_formats import BARRIER, GATHER, OURS, PEER, RESULTS, printed
from tests.report.logs import BENCH_JSON, SIZES, TIMES, findings, rows, runs, sample

NEW = sample("nccl-2025.log")


@pytest.mark.parametrize(
    ("name", "op", "factor"),
    [
        ("nccl-2017.log", "all_reduce", 1.5),
        ("nccl-2019.log", "all_reduce", 1.5),
        ("nccl-2019-broadcast.log", "broadcast", 1),
        ("nccl-2019-all-gather.log", "all_gather", 0.75),
        ("nccl-2022.log", "all_reduce", 1.5),
        ("nccl-2025.log", "all_reduce", 1.5),
        ("nccl-2026-per-iteration.log", "all_reduce", 1.5),
        ("nccl.json", "all_reduce", 1.5),
        ("ds_bench.log", "all_reduce", 1.5),
        ("ds_bench.log", "all_gather", 0.75),
        ("osu.log", "all_reduce", 1.5),
        ("osu.log", "all_to_all", 0.75),
        ("osu.log", "pt2pt", 1),
        ("imb.log", "all_reduce", 1.5),
        ("imb.log", "reduce_scatter", 0.75),
        ("imb.log", "pt2pt", 1),
    ],
)
def test_one_measurement_reads_the_same_from_every_tool(name, op, factor):
    given = {"ranks": 4} if name == "osu.log" else {"op": op}
    found = [row for row in rows(sample(name), **given) if row.op == op and not row.in_place]
    close = {"rel": 0.03 if "2017" in name else 1e-3}  # That era rounds to microseconds.
    rates = [size / time / 1e3 for size, time in zip(SIZES, TIMES, strict=True)]
    ranks = 2 if op == "pt2pt" else 4
    assert [(row.bytes, row.ranks) for row in found] == [(size, ranks) for size in SIZES]
    assert [row.time_us["mean"] for row in found] == pytest.approx(TIMES, **close)
    assert [row.algbw_GBps for row in found] == pytest.approx(rates, **close)
    assert [row.busbw_GBps for row in found] == pytest.approx([factor * r for r in rates], **close)
    assert {each.severity for each in findings(sample(name), **given)} <= {"note"}


def test_an_unnamed_operation_stays_unknown_with_a_hint():
    last = rows(sample("nccl-2022.log"))[-1]
    assert (last.op, last.in_place, last.busbw_GBps, last.wrong) == (None, True, 71.77, 0)
    (finding,) = findings(sample("nccl-2022.log"))
    assert finding.advice == "Give it with --op. Its busbw fits all_reduce."


def test_osu_without_a_rank_count_derives_only_what_needs_none():
    reduce, exchange, barrier, stream = (run.rows[-1] for run in runs(sample("osu.log")))
    assert (reduce.ranks, reduce.bytes, reduce.busbw_GBps) == (None, 1 << 28, None)
    assert (reduce.dtype, reduce.device, reduce.wrong, reduce.samples) == (
        "float32",
        "cuda",
        0,
        100,
    )
    assert reduce.time_us == {"mean": 5620, "fastest_rank": 5619, "slowest_rank": 5622}
    assert (exchange.bytes, exchange.listed_bytes, exchange.algbw_GBps) == (None, 1 << 26, None)
    assert (barrier.op, barrier.time_us, barrier.algbw_GBps) == ("barrier", {"mean": 8.25}, None)
    assert stream.busbw_GBps == pytest.approx(47.764, rel=1e-4)


def test_the_file_wins_over_flags_and_says_so():
    assert rows(NEW, op="broadcast", ranks=8) == rows(NEW)
    assert [each.summary.split()[0] for each in findings(NEW, op="broadcast", ranks=8)] == [
        "--op",
        "--ranks",
    ]


def test_a_wrong_op_is_noticed_by_its_bus_bandwidth():
    old = sample("nccl-2022.log")
    assert rows(old, op="broadcast")[-1].busbw_GBps == 71.77
    assert "does not fit" in findings(old, op="broadcast")[0].summary


@pytest.mark.parametrize(
    ("title", "heading", "row", "op", "times"),
    [
        ("Latency", "Latency (us)", "1.50", "pt2pt", {"mean": 1.5}),
        ("Bi-Directional Bandwidth", "Bandwidth (MB/s)", "512.00", "exchange", {"mean": 4}),
        (
            "Multiple Bandwidth / Message Rate",
            "MB/s   Messages/s",
            "1024.00  1000000.00",
            "pt2pt",
            {"mean": 3},
        ),
        (
            "Non-blocking Allreduce Latency",
            "Overall(us)  Compute(us)  Pure Comm.(us)  Overlap(%)",
            "11.00 6.00 5.00 3.00",
            "all_reduce",
            {"mean": 5},
        ),
        (
            "Reduce_scatter Latency",
            "Avg Latency(us) Iterations P50 Tail Lat(us) P90 Tail Lat(us) P99 Tail Lat(us)",
            "5.00 1000 4.00 6.00 9.00",
            "reduce_scatter",
            {"mean": 5, "p50": 4, "p99": 9},
        ),
    ],
)
def test_kinds_of_osu_test(title, heading, row, op, times):
    pairs = "# [ pairs: 3 ] [ window size: 64 ]\n" * ("Multiple" in title)
    (found,) = rows(f"# OSU MPI {title} Test v7.5\n{pairs}# Size  {heading}\n1024  {row}\n")
    assert (found.op, found.bytes) == (op, 1024)
    assert times.items() <= found.time_us.items()


def test_a_one_sided_osu_test_is_not_taken_for_a_send():
    with pytest.raises(ValueError, match=r"MPI_Put Latency Test has no counterpart"):
        runs("# OSU MPI_Put Latency Test v5.6\n# Size  Latency (us)\n8  1.50\n")


RANGE = "t_min[usec] t_max[usec] t_avg[usec]"


@pytest.mark.parametrize(
    ("title", "columns", "figures", "op", "size", "mean"),
    [
        ("Allgatherv", RANGE, "1.00 3.00 2.00", "all_gather", 4096, 2),
        ("Bcast", RANGE, "1.00 3.00 2.00", "broadcast", 1024, 2),
        ("Exchange", f"{RANGE} Mbytes/sec", "1.00 3.00 2.00 1365.33", "exchange", 2048, 2),
        ("Uniband", "Mbytes/sec Msg/sec", "512.00 500000", "pt2pt", 1024, 4),
        ("Biband", "Mbytes/sec Msg/sec", "512.00 500000", "exchange", 1024, 8),
        ("Ireduce", "t_ovrl[usec] t_pure[usec] overlap[%]", "9.00 5.00 20.00", "reduce", 1024, 5),
    ],
)
def test_kinds_of_imb_test(title, columns, figures, op, size, mean):
    heading = f"# Benchmarking {title}\n# #processes = 4\n#bytes #repetitions {columns}\n"
    (found,) = rows(f"{heading}1024 100 {figures}\n")
    assert (found.op, found.ranks, found.bytes, found.time_us["mean"]) == (op, 4, size, mean)
    assert found.async_op == (title == "Ireduce")


def test_imb_with_groups_defects_and_a_size_that_it_gave_up():
    text = (
        "# Benchmarking Multi-Bcast\n# ( 2 groups of 3 processes each running simultaneous )\n"
        f"# Group 0: 0 1 2\n Group #bytes #repetitions {RANGE} defects\n"
        "0 8 100 1.00 3.00 2.00 0.00\n1 8 100 1.00 3.00 2.00 1.00\n0 16 time-out.; too slow\n"
    )
    assert [(row.ranks, row.bytes, row.wrong) for row in rows(text)] == [(3, 8, 0), (3, 8, 1)]
    assert runs(text)[0].notes == ["IMB did not measure 16 bytes: time-out."]


def test_an_old_imb_lists_the_whole_of_a_reduce_scatter():
    old = runs(sample("imb.log").replace("2021.7", "2018"))[2]
    assert [row.bytes for row in old.rows] == [size // 4 for size in SIZES]


def test_an_imb_test_without_a_counterpart_is_named():
    text = sample("imb.log").replace("Allreduce", "Reduce_local")
    assert [run.test for run in runs(text)] == ["PingPong", "Reduce_scatter", "Barrier"]
    assert "Reduce_local has no counterpart" in findings(text)[0].summary


def test_the_summary_of_deepspeeds_comms_logger():
    text = sample("comms-logger.log") + "step 7 holds 1.5 GB 3 1.00 2.00 3.00 4.00\n"
    assert [(row.op, row.bytes, row.samples, row.time_us) for row in rows(text, ranks=4)] == [
        ("all_reduce", 1536, 40, {"mean": 60, "fastest_rank": 50}),
        ("all_reduce", 1 << 24, 20, {"mean": 410, "fastest_rank": 300}),
        ("all_gather", 1 << 24, 10, {"mean": 410}),
        ("reduce_scatter", 1 << 24, 10, {"mean": 410}),
        ("barrier", 0, 4, {"mean": 2.5}),
    ]
    assert runs(text)[1].test == "all_gather_into_tensor in forward"
    assert runs(text * 2)[4].rows == runs(text)[0].rows


@pytest.mark.parametrize("name", ["nccl-2019.log", "nccl-2025.log", "nccl-2026-per-iteration.log"])
@pytest.mark.parametrize(
    ("title", "in_place"),
    [("in-place", True), ("out-of-place", False), ("out-of-place in-place", False), ("", None)],
)
def test_nccl_tests_with_one_placement(name, title, in_place):
    width = 8 if "iteration" in name else 4
    whole = re.sub(r" +\d{4}-\d\d-\d\d \S+", "", sample(name))
    text = re.sub(rf"(?m)^( +\d.*?)(?: +\S+){{{width}}} *$", r"\1", whole)
    text = re.sub("out-of-place.*", title, text)
    expected = [replace(row, in_place=in_place) for row in rows(whole) if not row.in_place]
    assert [run.rows for run in runs(text * 2)] == [expected] * 2
    assert not findings(text, "damaged-rows")


def test_a_row_with_one_placement_among_rows_with_two_is_damaged():
    text = re.sub(r"(?m)(61\.75(?: +\S+){3}).*", r"\1", NEW)
    assert (len(rows(text)), len(findings(text, "damaged-rows"))) == (8, 1)


def test_ds_bench_raw_and_with_its_oldest_names():
    raw = re.sub(r"(?m)^\S+ .?B (.*\d) us", r"1 \1", sample("ds_bench.log"))
    assert rows(raw.replace("all_reduce", "allreduce")) == rows(sample("ds_bench.log"))


def test_spread_of_single_iterations():
    assert rows(sample("nccl-2026-per-iteration.log"))[0].time_us == {
        "mean": 21.5,
        "back_to_back": 21.5,
        "min": 20.5,
        "max": 29.5,
        "p99": 25.5,
    }
    first = rows(sample("nccl.json"))[0]
    assert (first.time_us["p50"], first.samples, first.root) == (21, 18, None)


def test_the_time_to_issue_a_call_is_not_taken_for_its_duration():
    text = NEW.replace("   time ", "cputime ").replace("5620.00", "   7.00")
    document = sample("nccl.json").replace('"time": 5620.0', '"cpu_time": 7.0')
    for log in (text, document):
        assert rows(log)[-2].time_us["mean"] == pytest.approx(5620, rel=1e-3)
        assert rows(log)[-2].time_us["host_issue"] == 7
    assert rows(text)[0].time_us == {"host_issue": 21.5}


def test_unchecked_blank_and_exponent_cells():
    row = "8589934592 536870912 half        -1 1.2e+07 0.72 0.54 2e+06 12000 715.8 536.9 N/A\n"
    text = NEW.replace("all_reduce", "hypercube").partition("        1024")[0] + row
    found = [(r.op, r.dtype, r.reduction, r.time_us["mean"], r.wrong) for r in rows(text)]
    assert found == [
        ("all_gather", "float16", None, 1.2e7, 2_000_000),
        ("all_gather", "float16", None, 12000, None),
    ]


def test_split_communicators_count_one_group():
    split = re.sub(r"(Rank  [13] Group)  0", r"\1  1", NEW)
    assert {row.ranks for row in rows(split)} == {2}


def test_nccl_json_that_lists_every_device_or_holds_nan():
    document = json.loads(sample("nccl.json"))
    document["config"]["devices"] = [{"rank": rank} for rank in range(4)]
    document["results"][0]["in_place"] = {"time": "nan", "alg_bw": "nan", "nwrong": None}
    document["results"][0]["out_of_place"] = None
    first = rows(json.dumps(document))[0]
    assert (first.ranks, first.in_place, first.algbw_GBps, first.wrong) == (4, True, None, None)


def essentials(results, time):
    return [
        (each.op, each.dist, each.backend, each.ranks, each.bytes, time(each)) for each in results
    ]


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("printer", [TablePrinter, DsBenchPrinter, NcclTestsPrinter])
def test_what_our_benchmark_prints_reads_back(printer, raw):
    text = "\n".join(printed(printer, [[OURS, PEER], [GATHER], [BARRIER]], raw=raw))
    found = rows(text)
    assert essentials(found, lambda row: row.time_us["back_to_back"]) == essentials(
        RESULTS, lambda result: result.time_us.back_to_back
    )
    assert [row.wrong for row in found] == (
        [None] * 4 if printer is DsBenchPrinter else [0, 3, 0, 0]
    )
    assert not findings(text, "several-jobs")


def test_what_our_benchmark_writes_reads_back(tmp_path):
    write_csv(tmp_path / "results.csv", RESULTS)
    from_json = rows(BENCH_JSON.read_text())
    assert rows((tmp_path / "results.csv").read_text()) == from_json
    assert [row.time_us for row in from_json] == [vars(result.time_us) for result in RESULTS]
    assert [row.busbw_GBps for row in from_json] == [result.busbw_GBps for result in RESULTS]


@pytest.mark.parametrize(
    "printer", [TablePrinter, CompressionPrinter, DsBenchPrinter, NcclTestsPrinter]
)
def test_streams_and_codecs_stay_apart(printer):
    measured = [
        CompressionResult(
            **vars(OURS) | {"tcp_streams": streams, "codec": codec},
            wire_bytes=4096,
            relative_error=codec and 0.0071,
            wins_below_Gbps=codec and 12.5,
        )
        for streams, codec in [(None, None), (4, None), (4, "1bit")]
    ]
    found = rows("\n".join(printed(printer, [measured])))
    assert [(row.tcp_streams, row.codec, row.time_us["back_to_back"]) for row in found] == [
        (each.tcp_streams, each.codec, 50) for each in measured
    ]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace(",", ";"),
        lambda text: text.replace(",", "\t"),
        lambda text: "sep=;\n" + text.replace(",", ";").replace(".", ","),
        lambda text: re.sub(r"(\d+)\.(\d+)", r'"\1,\2"', text),
        lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text),
        str.upper,
        str.title,
        lambda text: text.replace(",", ", ").replace("in_place", "In Place"),
        lambda text: f"My results\n\n```\n{text}  \n```\n".replace("\n", "\r\n"),
        lambda text: "\n".join(",".join(line.split(",")[::-1]) for line in text.splitlines()),
    ],
)
def test_our_csv_after_a_spreadsheet(tmp_path, save):
    write_csv(tmp_path / "results.csv", RESULTS)
    assert rows(save((tmp_path / "results.csv").read_text())) == rows(BENCH_JSON.read_text())


@pytest.mark.parametrize(
    "cells", ["1.024;2,5", "1,024;2.5", "8;1.234,5", "8;2,5\nreduce;x;8;1.234"]
)
def test_a_number_that_may_have_a_thousands_separator_is_refused(cells):
    with pytest.raises(ValueError, match=r"line \d: .* no thousands separator.* not '1[.,]"):
        runs(f"op;dist;bytes;mean_us\nreduce;x;{cells}\n")


def test_letter_case_does_not_split_a_series():
    (run,) = runs(
        "op,dist,backend,dtype,reduction,bytes,mean_us,run\n"
        "all_reduce,mixcomm,auto,float32,sum,8,1.5,a\n"
        "AllReduce,MixComm,Auto,Float32,SUM,16,1.5,A\n"
    )
    assert [list(series.points) for series in series_of(run)] == [[8, 16]]


def test_a_csv_that_lacks_a_column_names_it():
    with pytest.raises(ValueError, match="line 1 lacks the column mean_us"):
        runs("op,dist,bytes\nreduce,x,8\n")
