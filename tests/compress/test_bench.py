"""`mixcomm bench --compress`."""

import csv

import pytest

from tests.bench.running import QUICK, bench


def test_it_gives_bytes_error_and_break_even(tmp_path):
    flags = ["--compress", "none,1bit,int8,fp16", "-b", 4, "-e", "64K", "-f", 16384]
    done = bench(tmp_path, *QUICK, *flags, "--csv", tmp_path / "rows.csv")
    assert {row["wrong"] for row in done.results} == {0}
    tiny, large = done.results[:4], done.results[4:]
    assert [row["codec"] for row in large] == [None, "1bit", "int8", "fp16"]
    assert [row["wire_bytes"] for row in large] == [65536, 2304, 16896, 32768]
    errors = [row["relative_error"] for row in large[1:]]
    assert errors == pytest.approx([0.9, 0.008, 0.0003], rel=0.3)
    assert all(row["wins_below_Gbps"] > 0 for row in large[1:])
    assert [row["wins_below_Gbps"] for row in tiny] == [None, 0, 0, 0]
    assert all(word in done.stdout for word in ("+1bit", "never", "wins below"))
    with (tmp_path / "rows.csv").open() as file:
        assert list(csv.DictReader(file))[-1]["wire_bytes"] == "32768"


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["2bit"], "one or more of 1bit"), (["int8", "--barrier"], "--all-reduce alone")],
)
def test_what_it_cannot_do_is_refused(tmp_path, flags, message):
    assert message in bench(tmp_path, "--compress", *flags, status=1).stderr
