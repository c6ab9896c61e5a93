"""Checks `mixcomm doctor` on test hosts, where that takes a quiet machine. It needs root.

healthy      ten probes and ten traces of sound jobs blame no rank and no link
wait         the wait for a rank that is 20 ms late is found within 10%
streams, compression, tuning, fusion
             the predicted gain is within 25% of the gain that new jobs then measure
duration     a probe takes under 30 s on a very slow link, and on many hosts
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from common import (
    Figures,
    Launch,
    check_target,
    main,
    new_parser,
    on_ranks,
    several_hosts,
    time_interleaved,
)

import mixcomm
from mixcomm._tools.doctor.probes import FUSED_TENSORS, SMALL_BYTES
from mixcomm.compress import CompressedAllReduce

DOCTOR = [sys.executable, "-m", "mixcomm", "doctor"]
JOBS, ROUNDS, STEPS, DELAY_US = 5, 3, 100, 20_000

Findings = dict[str, dict[str, Any]]


def report_of(launch: Launch, *flags: object) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "doctor.json")
        command = [*DOCTOR, "--json", str(output), *map(str, flags)]
        if status := launch(["sh", "-c", '"$@" > /dev/null', "sh", *command]):
            sys.exit(status)
        return json.loads(output.read_text())


def findings_of(launch: Launch, *flags: object) -> Findings:
    return {each["kind"]: each for each in report_of(launch, *flags)["findings"]}


def traced(launch: Launch, *flags: object) -> tuple[Findings, float]:
    """The findings in the trace of `training`, and the microseconds that it took."""
    with tempfile.TemporaryDirectory() as folder:
        (took,) = on_ranks(training, launch, "--trace", folder, *flags)["us"]
        return findings_of(subprocess.call, folder), took


def training(args: argparse.Namespace) -> Figures:
    """Each step has some work, and then one all-reduce or a burst of small ones."""
    with mixcomm.init(backend="native", trace=args.trace) as comm:
        tensors = [zeros(args.bytes) for _ in range(args.tensors)]
        comm.barrier()
        started = time.perf_counter()
        for _ in range(STEPS):
            time.sleep(0.002 + (args.delay_us / 1e6 if comm.rank == 1 else 0))
            if args.fused:
                comm.all_reduce_many(tensors)
            else:
                for tensor in tensors:
                    comm.all_reduce(tensor)
        return {"us": [(time.perf_counter() - started) * 1e6]}


def before_and_after(args: argparse.Namespace) -> Figures:
    """Times a call as it is, and with the change that `--evidence` proposes."""
    evidence = json.loads(args.evidence)
    x = zeros(evidence["bytes"])
    backend, count = evidence.get("backend", "native"), evidence.get("current")
    before = mixcomm.init(backend=backend, tcp_streams=count)
    after = mixcomm.init(
        backend=evidence.get("faster_backend", backend), tcp_streams=evidence.get("streams")
    )
    steps = [partial(before.all_reduce, x), partial(after.all_reduce, x)]
    if "codec" in evidence:
        noise = np.random.default_rng(after.rank).standard_normal(x.size, np.float32)
        steps[1] = partial(CompressedAllReduce(after, evidence["codec"], "avg"), noise)
    elif args.fused:
        small = [zeros(SMALL_BYTES) for _ in range(FUSED_TENSORS)]
        one_by_one: Any = lambda: [before.all_reduce(each) for each in small]  # noqa: E731
        steps = [one_by_one, partial(after.all_reduce_many, small)]
    with before, after:
        return {"us": time_interleaved(before, steps, ROUNDS)}


def zeros(nbytes: int) -> Any:
    return np.zeros(nbytes // 4, np.float32)


def within(label: str, found: float, true: float, percent: float) -> bool:
    error = 100 * abs(found / true - 1)
    return check_target(f"{label}: {found:.3g} against {true:.3g}", error, "%", "<=", percent)


def prediction_holds(label: str, launch: Launch, finding: dict[str, Any], *flags: str) -> bool:
    evidence = finding["evidence"]
    # A job's ports decide which of its flows share a cap, so one job is not enough.
    run = partial(on_ranks, before_and_after, launch, "--evidence", json.dumps(evidence), *flags)
    before, after = np.mean([run()["us"] for _ in range(JOBS)], axis=0)
    return within(label, evidence["predicted_gain"], before / after, 25)


def healthy(_args: argparse.Namespace) -> Iterator[bool]:
    layouts: list[dict[str, Any]] = [
        {"count": 1, "ranks_per_host": 2},
        {"count": 2},
        {"count": 3},
        {"count": 3, "rate": "1gbit"},
        {"count": 2, "ranks_per_host": 2},
    ]
    blamed = 0
    for layout in layouts * 2:
        with several_hosts(**layout) as launch:
            probed = findings_of(launch, "--backend", "native")
            for findings in (probed, traced(launch, "--bytes", 1 << 18)[0]):
                for kind in findings.keys() & {"straggler", "slow-link", "stuck"}:
                    print(f"  {layout}: {findings[kind]['summary']}")
                    blamed += 1
    yield check_target("ranks and links blamed in 10 probes and 10 traces", blamed, "", "<=", 0)


def wait(_args: argparse.Namespace) -> Iterator[bool]:
    with several_hosts(3) as launch:
        finding = traced(launch, "--delay-us", DELAY_US)[0]["straggler"]
    found_us = finding["evidence"]["wait_us"] if finding["ranks"] == [1] else 0
    yield within("wait for rank 1, ms", found_us / 1e3, DELAY_US / 1e3, 10)


def streams(_args: argparse.Namespace) -> Iterator[bool]:
    with several_hosts(flow_rate="500mbit") as launch:
        one_stream = ["env", "MIXCOMM_TCP_STREAMS=1"]
        findings = findings_of(lambda command: launch(one_stream + command), "--backend", "native")
        count = findings["flow-limited"]["evidence"]["streams"]
        yield prediction_holds(f"gain of {count} streams", launch, findings["flow-limited"])


def compression(_args: argparse.Namespace) -> Iterator[bool]:
    with several_hosts(rate="1gbit") as launch:
        finding = findings_of(launch, "--backend", "native")["compression-pays"]
        yield prediction_holds(f"gain of {finding['evidence']['codec']}", launch, finding)


def tuning(_args: argparse.Namespace) -> Iterator[bool]:
    with several_hosts(flow_rate="500mbit") as launch:
        finding = findings_of(launch, "--backend", "mpi")["wrong-backend"]
        label = f"gain of {finding['evidence']['faster_backend']} over mpi"
        yield prediction_holds(label, launch, finding)


def fusion(_args: argparse.Namespace) -> Iterator[bool]:
    with several_hosts() as launch:
        finding = findings_of(launch, "--backend", "native")["small-messages"]
        yield prediction_holds("gain of fusing", launch, finding, "--fused")
        findings, separate = traced(launch, "--tensors", 200)
        fused = traced(launch, "--tensors", 200, "--fused")[1]
    predicted = separate - findings["small-messages"]["evidence"]["predicted_saving_us"]
    yield within("gain of fusing, from a trace", separate / predicted, separate / fused, 25)


def duration(_args: argparse.Namespace) -> Iterator[bool]:
    for count, rate in ((2, "2mbit"), (12, "100mbit")):
        with several_hosts(count, rate=rate) as launch:
            started = time.monotonic()
            findings_of(launch, "--backend", "native")
            took = time.monotonic() - started
        yield check_target(f"probe of {count} hosts at {rate}, with start-up", took, " s", "<=", 30)


if __name__ == "__main__":
    parts = [healthy, wait, streams, compression, tuning, fusion, duration]
    parser = new_parser(__doc__, parts)
    for_ranks = partial(parser.add_argument, help=argparse.SUPPRESS)
    for_ranks("--trace")
    for_ranks("--evidence")
    for_ranks("--fused", action="store_true")
    for_ranks("--bytes", type=int, default=SMALL_BYTES)
    for_ranks("--tensors", type=int, default=1)
    for_ranks("--delay-us", type=int, default=0)
    sys.exit(main(parser.parse_args(), [training, before_and_after]))
