"""Compare benchmark logs, ours and other tools', or draw the run in a trace."""

import argparse
import math
import re
from functools import partial
from pathlib import Path

from mixcomm._files import replacing
from mixcomm._tools.cli.common import integer

_REGRESSED = 3  # 1 and 2 are for errors, so a script can tell a regression from a failure.
_TOLERANCE_PERCENT = 10.0
_TRACE_FILE = re.compile(r"\.rank[0-9]+\.trace$")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="+",
        type=Path,
        metavar="FILE",
        help="output of nccl-tests, ds_bench, OSU, IMB, DeepSpeed's comms logger, mixcomm bench or "
        "mixcomm doctor (- is stdin); or the directory of a trace",
    )
    add = parser.add_argument_group("what a log does not say").add_argument
    add("--op", type=_operation, help="the operation, such as all_reduce")
    add("--ranks", type=integer(1, 1 << 30), metavar="N", help="the number of ranks")
    add = parser.add_argument_group("regressions").add_argument
    add(
        "--baseline",
        type=Path,
        action="append",
        metavar="FILE",
        help=f"exit with {_REGRESSED} if slower than this beyond the noise, or wrong; may repeat",
    )
    add(
        "--tolerance",
        type=_percentage,
        metavar="PERCENT",
        help=f"the least noise to assume (default {_TOLERANCE_PERCENT:g})",
    )
    add = parser.add_argument_group("files to write").add_argument
    add(
        "--json",
        type=Path,
        metavar="FILE",
        help="the results, in the format of mixcomm bench; or a trace's timeline",
    )
    add("--csv", type=Path, metavar="FILE", help="the results, one a row")
    add(
        "--html",
        type=Path,
        metavar="FILE",
        help="one self-contained page with charts, of the logs or of a trace's run",
    )


def run(args: argparse.Namespace) -> int:
    if any(path.is_dir() or _TRACE_FILE.search(path.name) for path in args.files):
        return _draw_trace(args)
    return _compare(args)


def _draw_trace(args: argparse.Namespace) -> int:
    from mixcomm._tools.bench.output import open_console
    from mixcomm._tools.doctor.recordings import examine_trace
    from mixcomm._tools.report import export, timeline
    from mixcomm._tools.report.page.run import write_run_page
    from mixcomm._tracing.trace import read_trace

    if len(args.files) > 1:
        raise ValueError("name one trace, on its own; for logs, name the files and not a directory")
    path: Path = args.files[0]
    for flag in ("op", "ranks", "baseline", "tolerance", "csv"):
        if getattr(args, flag) is not None:
            raise ValueError(f"--{flag} is for logs, and {path} is a trace or a directory")
    directory = path if path.is_dir() else path.parent
    trace = read_trace(path)
    merged = args.json
    if not (merged or args.html):
        merged = directory / f"{re.sub(r'[^A-Za-z0-9-]', '_', trace.run)}.perfetto.json"
    export.check_outputs(list(filter(None, [merged, args.html])), list(directory.glob("*.trace")))
    say = partial(open_console(None).out, highlight=False)
    say(*timeline.summarise(trace), sep="\n")
    if args.html:
        facts = examine_trace(trace)
        with replacing(args.html) as file:
            write_run_page(trace.run, facts, file)
        say(f"Wrote {args.html}.")
    if merged:
        with replacing(merged) as file:
            timeline.write_timeline(trace, file)
        say(f"Wrote {merged}. Open it at https://ui.perfetto.dev.")
    return 0


def _compare(args: argparse.Namespace) -> int:
    from mixcomm._tools.bench.output import open_console
    from mixcomm._tools.report import baseline, export, findings, page, terminal
    from mixcomm._tools.report.readers import STANDARD_INPUT, read_files

    if args.tolerance is not None and not args.baseline:
        raise ValueError("--tolerance needs --baseline")
    writers = [
        (path, write)
        for path, write in (
            (args.json, export.write_json),
            (args.csv, export.write_csv),
            (args.html, page.write_page),
        )
        if path
    ]
    inputs = [*args.files, *(args.baseline or ())]
    if STANDARD_INPUT in inputs and (redirected := Path("/dev/stdin")).is_file():
        inputs.append(redirected)
    export.check_outputs([path for path, _ in writers], inputs)
    report = read_files(args.files, args.op, args.ranks)
    report.findings += findings.examine(report.runs)
    if args.baseline:
        percent = _TOLERANCE_PERCENT if args.tolerance is None else args.tolerance
        earlier = read_files(args.baseline, args.op, args.ranks).runs
        report.findings += baseline.find_regressions(report.runs, earlier, percent / 100)
    report.findings = findings.by_severity(report.findings)
    for path, write in writers:
        with replacing(path) as file:
            write(report, file)
    terminal.show(report, open_console(None))
    failed = any(each.kind in ("regression", "wrong-results") for each in report.findings)
    if args.baseline and failed:
        return _REGRESSED
    # A gate that could judge nothing must not pass.
    return int(any((f.kind, f.severity) == ("busy-machine", "error") for f in report.findings))


def _operation(text: str) -> str:
    from mixcomm._tools.report.normalize import OPS, find_op

    if op := find_op(text):
        return op
    raise argparse.ArgumentTypeError(f"unknown operation {text!r}; choose from {', '.join(OPS)}")


def _percentage(text: str) -> float:
    try:
        percent = float(text.removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not 0 <= percent < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage such as 10")
    return percent
