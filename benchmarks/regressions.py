"""Checks `mixcomm report --baseline` on fresh runs of `mixcomm bench -np 2`.

verdicts     each run is judged against every other: as it is, and with its times raised
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from io import StringIO
from itertools import cycle, permutations, repeat
from pathlib import Path

from common import check_target, main, new_parser, positive

from mixcomm._tools import cli
from mixcomm._tools.bench.operations import OPERATIONS

BENCH = [sys.executable, "-m", "mixcomm", "bench", "-np", "2"]
SIZED_OPS = [name for name, operation in OPERATIONS.items() if operation.moves_data]
REGRESSED = 3

Trial = tuple[Path, Sequence[Path]]
"""A run and its baselines, which never include it."""


def is_reported(trial: Trial, factor: float, op: str | None, least_bytes: int) -> bool:
    """With the run's times for `op`, or for all operations, multiplied by `factor`."""
    run, baselines = trial
    document = json.loads(run.read_text())
    for result in document["results"]:
        if op in (None, result["op"]) and (result["bytes"] or 0) >= least_bytes:
            result["time_us"] = {name: us * factor for name, us in result["time_us"].items()}
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file, redirect_stdout(StringIO()):
        json.dump(document, file)
        file.flush()
        status = cli.main(["report", file.name, *(f"--baseline={path}" for path in baselines)])
    if status not in (0, REGRESSED):
        sys.exit(status)
    return status == REGRESSED


def percent_reported(
    label: str,
    trials: Sequence[Trial],
    factor: float = 1,
    *,
    one_op: bool = False,
    least_bytes: int = 0,
) -> float:
    ops = cycle(SIZED_OPS) if one_op else repeat(None)
    reported = sum(
        is_reported(trial, factor, op, least_bytes) for trial, op in zip(trials, ops, strict=False)
    )
    print(f"  {label:<52}{reported:4} of {len(trials)}", flush=True)
    return 100 * reported / len(trials)


def verdicts(args: argparse.Namespace) -> Iterator[bool]:
    with tempfile.TemporaryDirectory() as temporary:
        runs = [Path(args.keep or temporary, f"{index}.json") for index in range(args.runs)]
        for run in runs:
            if not run.exists():
                subprocess.run([*BENCH, "--json", run], check=True, stdout=subprocess.DEVNULL)
        busy = sum(json.loads(run.read_text())["meta"]["busy_machine"] for run in runs)
        print(f"Reported as a regression. The machine was busy in {busy} of {len(runs)} runs.")
        pairs = [(run, [baseline]) for run, baseline in permutations(runs, 2)]
        threes = [(run, (runs * 2)[at + 1 : at + 4]) for at, run in enumerate(runs)]
        false_alarms = percent_reported("an identical run", pairs)
        caught = percent_reported("all times raised by 30%", pairs, 1.3)
        percent_reported("times from 64 KiB up raised by 30%", pairs, 1.3, least_bytes=64 << 10)
        percent_reported("one operation's times raised by 30%", pairs, 1.3, one_op=True)
        percent_reported("one operation's times doubled", pairs, 2, one_op=True)
        percent_reported("an identical run, three baselines", threes)
        percent_reported("all times raised by 30%, three baselines", threes, 1.3)
    yield check_target("false alarms", false_alarms, "%", "<=", 5)
    yield check_target("slowdowns of 30% caught", caught, "%", ">=", 90)


if __name__ == "__main__":
    parser = new_parser(__doc__, [verdicts])
    parser.add_argument("--runs", type=positive, default=12, help="at least 4 (default: 12)")
    parser.add_argument("--keep", metavar="DIR", help="keep the runs there, and reuse those in it")
    arguments = parser.parse_args()
    if arguments.runs < 4:
        parser.error("--runs must be at least 4")
    sys.exit(main(arguments, []))
