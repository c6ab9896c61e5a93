"""A log gives the same numbers however it was launched, interrupted, copied and saved."""

import html
import itertools
import re

import pytest

from mixcomm._tools.report.readers import read_files
from tests.report.logs import TEXT_LOGS, findings, prefixed, rows, runs, sample

NEW = sample("nccl-2025.log")
INFO = ":4100:4100 [0] NCCL INFO Channel 00/02 :    0   1   2   3"


def counted(form):
    def mangle(text):
        lines = enumerate(text.splitlines(keepends=True), 1)
        return "".join(form.format(number) + line for number, line in lines)

    return mangle


MANGLINGS = {
    **{
        prefix: lambda text, prefix=prefix: prefixed(text, prefix)
        for prefix in (
            *("[1,0]<stdout>:", "0: ", "[0] ", "host-0: ", "[default0]:", "> ", "> > ", "    "),
            *("[job-7] [1,0]<stdout>:", "10.0.0.7: 0: ", "worker-1  | ", "(task, pid=812) "),
        )
    },
    "timestamps": counted("2026-01-01T12:00:{:02}.123456Z "),
    "uptime": counted("[  {}.250] "),
    "grep -n": counted("{}:"),
    "cat -n": counted("{:6}\t"),
    "no hashes": lambda text: re.sub(r"(?m)^#", "", text),
    "fences": lambda text: (
        f"We see this on 2 nodes:\n```text\n{text}```\nIs 3.50 normal in-place\n"
    ),
    "colours": lambda text: re.sub(r"(\S+)", "\x1b[1;32m\\1\x1b[0m", text),
    "lost escapes": lambda text: re.sub(r"(?m)^(.+)$", r"^[[32m\1[0m", text),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "double spacing": lambda text: text.replace("\n", "\n\n"),
    "collapsed": lambda text: re.sub(r"(?m)^ +| +(?= )", "", text),
    "tabs": lambda text: re.sub("  +", "\t", text),
    "hard spaces": lambda text: text.replace(" ", "\xa0"),
    "markdown table": lambda text: re.sub("  +", " | ", text),
    "html": lambda text: html.escape(prefixed(text, "[1,0]<stdout>:")).replace("\n", "<br>\n"),
    "info between": lambda text: text.replace("\n", f"\nnode1{INFO}\n"),
}


@pytest.mark.parametrize("mangling", MANGLINGS)
def test_mangled_logs_read_like_clean_ones(mangling):
    for name in TEXT_LOGS:
        mangled = MANGLINGS[mangling](sample(name))
        assert runs(mangled) == runs(sample(name)), name


@pytest.mark.parametrize("name", [name for name in TEXT_LOGS if name.startswith("nccl")])
def test_nccl_output_inside_rows(name):
    """It follows the head, a placement or the whole row, with no space between."""
    head = r"^ +\d+ +\d+ +float(?: +sum)?(?: +(?:-1|0)(?= ))?"
    figures = r"(?: +\S+){4}"
    ends = [head] if "iteration" in name else [head, head + figures, head + figures * 2]
    for end, host, tag in itertools.product(
        ends, ["node1", "07f3a9"], ["", "[1,0]<stdout>:", "0: "]
    ):
        clean = sample(name).replace("node1", host)
        broken = re.sub(f"(?m){end}", rf"\g<0>{host}{INFO}\nnode2{INFO}\n", clean)
        assert rows(prefixed(broken, tag)) == rows(clean), (end, host, tag)
        assert not findings(prefixed(broken, tag), "damaged-rows")


def test_another_rank_breaks_into_a_row():
    tagged = prefixed(NEW, "[1,0]<stdout>:")
    broken = tagged.replace("      -1", f"      -1[1,3]<stdout>:other{INFO}\n[1,0]<stdout>:")
    assert rows(broken) == rows(NEW)


@pytest.mark.parametrize("name", [name for name in TEXT_LOGS if name.startswith("nccl")])
def test_bare_rows_keep_their_numbers_and_claim_nothing_else(name):
    bare = rows("".join(re.findall(r"(?m)^ +\d.*\n", sample(name))))
    assert [(row.bytes, row.root, row.time_us) for row in bare] == [
        (row.bytes, row.root, row.time_us) for row in rows(sample(name))
    ]
    assert {(row.op, row.ranks) for row in bare} == {(None, None)}


def test_several_runs_of_several_tools_in_one_file():
    together = "".join(map(sample, TEXT_LOGS))
    assert rows(together) == [row for name in TEXT_LOGS for row in rows(sample(name))]
    assert [run.name for run in runs(together)][:2] == ["log #1", "log #2"]
    assert not findings(together, "several-jobs")


def test_tools_whose_rows_look_alike_take_turns():
    names = ["osu.log", "imb.log", "comms-logger.log", "osu.log", "imb.log"]
    together = "".join(map(sample, names))
    assert rows(together) == [row for name in names for row in rows(sample(name))]
    assert not findings(together, "damaged-rows")


def test_a_run_that_crashed_at_the_start_does_not_colour_the_next():
    crashed = NEW.partition("#  Rank  2")[0].replace("Rank  1", "Rank 63") + "Segmentation fault\n"
    assert runs(crashed + NEW) == runs(NEW)


@pytest.mark.parametrize(
    ("name", "whole", "damaged", "lost"),
    [
        ("nccl-2025.log", "61.75   16.98", "16.98", 2),
        ("nccl-2025.log", "61.75", "61,75", 2),
        ("nccl-2025.log", "61.75", "61.75 61.75", 2),
        ("ds_bench.log", "61.750 us", "us", 2),
        ("imb.log", "60.75        63.75", "63.75", 2),
        ("comms-logger.log", "654.72", "", 1),
        ("osu.log", "61.75             60.75", "60.75", 1),
    ],
)
def test_a_damaged_row_is_left_out_and_named(name, whole, damaged, lost):
    clean = sample(name)
    text = clean.replace(whole, damaged)
    assert len(rows(text)) == len(rows(clean)) - lost
    assert all(row in rows(clean) for row in rows(text))
    line = clean[: clean.index(whole)].count("\n") + 1
    assert f"line {line}." in findings(text, "damaged-rows")[0].summary


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("name", ["nccl-2025.log", "nccl.json"])
def test_encodings(tmp_path, name, encoding):
    path = tmp_path / "saved"
    path.write_bytes(sample(name).replace("Example", "Éxample").encode(encoding))
    assert read_files([path]).runs[0].rows == rows(sample(name))


def test_json_in_a_quoted_fence():
    pasted = prefixed(f"My results:\n```json\n{sample('nccl.json')}```\n", "> ")
    assert rows(pasted) == rows(sample("nccl.json"))
