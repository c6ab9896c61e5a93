"""examples/gpt.py --elastic learns on through the death and the return of a rank."""

import os
import signal
import subprocess
import sys

import pytest

from tests.examples.test_training import EXAMPLES, SMALL_GPT, load

# Runs the example, once it has said which process it is.
RANK_PROGRAM = """
import os, sys
print("pid", os.environ["RANK"], os.getpid(), flush=True)
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""


def test_the_first_rank_is_killed_and_returns(tmp_path):
    (tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog\n" * 50)
    (tmp_path / "rank.py").write_text(RANK_PROGRAM)
    launcher = [sys.executable, "-m", "mixcomm", "run", "-np", "2", "--elastic"]
    # With --min-size 2 the job cannot end before the rank is back.
    flags = f"{SMALL_GPT} --elastic --min-size 2 --compress int8 --steps 205 --report-every 10"
    example = [EXAMPLES / "gpt.py", *flags.split(), "--text", tmp_path / "text"]
    pids, reports = {}, []
    with subprocess.Popen(
        [*launcher, tmp_path / "rank.py", *example],
        env={name: value for name, value in os.environ.items() if not name.startswith("MIXCOMM_")},
        stdout=subprocess.PIPE,
        text=True,
    ) as job:
        try:
            for words in map(str.split, job.stdout):
                if words[0] == "pid":
                    pids.setdefault(words[1], []).append(int(words[2]))
                    continue
                reports.append(dict(zip(words[::2], map(float, words[1::2]), strict=True)))
                if len(reports) == 1:
                    os.kill(pids["0"][0], signal.SIGKILL)
            assert job.wait() == 0
        finally:
            job.kill()
    assert (len(pids["0"]), len(pids["1"])) == (2, 1)
    steps = [report["step"] for report in reports]
    assert steps == sorted(set(steps))
    assert (steps[-1], reports[-1]["size"]) == (205, 2)
    assert reports[-1]["validation"] < reports[0]["validation"] / 4


@pytest.mark.parametrize(
    "flags", ["--shard", "--compress-weights int8", "--optimizer lamb", "--backend gloo"]
)
def test_flags_that_do_not_go_with_it_are_refused(flags):
    gpt = load("gpt")
    with pytest.raises(SystemExit, match=f"--elastic takes no .*{flags.split()[0]}"):
        gpt.train_elastically(gpt.new_parser().parse_args(["--elastic", *flags.split()]))


def test_a_least_size_needs_an_elastic_job():
    gpt = load("gpt")
    with pytest.raises(SystemExit, match="--min-size needs --elastic"):
        gpt.prepare(gpt.new_parser().parse_args(["--min-size", "2"]))
