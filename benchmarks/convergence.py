"""What compression costs in loss and gains in time, training examples/gpt.py on two ranks.

The runs of `losses` are kept in a file as they finish, and an interrupted command goes on from
there. Delete it after a change to the code.
"""

import argparse
import importlib
import itertools
import json
import math
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from typing import Any

import torch
import torch.distributed as dist
from common import Figures, check_target, main, new_parser, on_ranks, one_host, several_hosts
from training import Unconnected

import mixcomm.dist
import mixcomm.torch

ROOT = Path(__file__).parents[1]
HEADER = {"format": "mixcomm-convergence", "version": 1}

MODEL = "--layers 2 --width 192 --context 32"
# A core is slow beside the link: only with the smallest batch is 70% of a step communication.
BATCH, TIMED_BATCH = 2, 1
# Each rate is the best of three for the uncompressed optimizer; see docs/performance.md.
ADAM_LR, LAMB_LR = 0.001, 0.004
METHODS = {
    "Adam": f"--optimizer adam --lr {ADAM_LR}",
    "1-bit Adam": f"--optimizer 1bit-adam --warm-up 10 --lr {ADAM_LR}",
    "0/1 Adam": f"--optimizer 01-adam --lr {ADAM_LR}",
    "Adam, int8 hook": f"--optimizer adam --compress int8 --lr {ADAM_LR}",
    "LAMB": f"--optimizer lamb --lr {LAMB_LR}",
    "1-bit LAMB": f"--optimizer 1bit-lamb --lr {LAMB_LR}",
}
COMPRESSED_VARIANTS = {
    "Adam": ["1-bit Adam", "0/1 Adam", "Adam, int8 hook"],
    "LAMB": ["1-bit LAMB"],
}
SEEDS = range(3)
POINTS = 10


def flags_of(args: argparse.Namespace, method: str, seed: int, batch: int = BATCH) -> str:
    run = f"--batch {batch} {METHODS[method]} --steps {args.steps} --seed {seed}"
    return f"{MODEL} {run} {args.flags}".strip()


def new_job(flags: str, group: dist.ProcessGroup | None = None) -> Any:
    """The example, with the usual schedule of a GPT: a short linear rise, then a cosine to 10%."""
    sys.path.append(str(ROOT / "examples"))
    example = importlib.import_module("gpt")
    options = example.new_parser().parse_args(flags.split())
    job = example.prepare(options, group)

    def factor(step: int) -> float:
        done: float = (step + 1) / options.steps
        return min(done / 0.05, 0.55 + 0.45 * math.cos(math.pi * done))

    scheduler = torch.optim.lr_scheduler.LambdaLR(job.optimizer, factor)
    job.optimizer.register_step_post_hook(lambda *_: scheduler.step())
    return job


def curve(flags: str, steps: int) -> Figures:
    job, marks = new_job(flags), [steps * point // POINTS for point in range(POINTS + 1)]
    values = []
    for start, end in itertools.pairwise(marks):
        for _ in range(start, end):
            job.step()
        values.append(job.validate())
    return {"step": [*marks[1:]], "loss": values}


def new_runs(args: argparse.Namespace) -> Figures:
    mixcomm.dist.init_process_group()
    for flags in args.run:
        figures = curve(flags, args.steps)
        if dist.get_rank() == 0:
            print(f"{flags}: {figures['loss'][-1]:.4f}", flush=True)
            args.runs.parent.mkdir(parents=True, exist_ok=True)
            draft = args.runs.with_suffix(".part")
            draft.write_text(json.dumps(HEADER | {"runs": read_runs(args.runs) | {flags: figures}}))
            draft.replace(args.runs)
    return {}


def read_runs(path: Path) -> dict[str, Figures]:
    if not path.exists():
        return {}
    kept = json.loads(path.read_text())
    if {key: kept.get(key) for key in HEADER} != HEADER:
        sys.exit(f"{path} is not a file of runs in this version: delete it, or name another")
    return dict(kept["runs"])


def losses(args: argparse.Namespace) -> Iterator[bool]:
    runs = read_runs(args.runs)
    wanted = [flags_of(args, method, seed) for seed in SEEDS for method in METHODS]
    if missing := [f"--run={flags}" for flags in wanted if flags not in runs]:
        on_ranks(new_runs, one_host(2, mpi=False), *missing)
        runs = read_runs(args.runs)
    curves = {method: [runs[flags_of(args, method, seed)] for seed in SEEDS] for method in METHODS}
    ends = {method: [run["loss"][-1] for run in curves[method]] for method in METHODS}
    print("Final validation loss for each seed, and their mean")
    for method, values in ends.items():
        print(f"  {method:<18}", *(f"{value:.4f}" for value in [*values, mean(values)]), sep="  ")
    for plain, methods in COMPRESSED_VARIANTS.items():
        for method in methods:
            excess = 100 * (mean(ends[method]) / mean(ends[plain]) - 1)
            yield check_target(f"{method}: loss above {plain}'s", excess, "%", "<=", 2)
    if args.plot:
        draw(curves, args.plot)


def draw(curves: dict[str, list[Figures]], path: Path) -> None:
    figure = importlib.import_module("matplotlib.figure").Figure((9, 3.4), layout="constrained")
    for axes, plain in zip(figure.subplots(1, 2, sharey=True), COMPRESSED_VARIANTS, strict=True):
        for method in [*COMPRESSED_VARIANTS[plain], plain]:
            steps = curves[method][0]["step"]
            points = list(zip(*(run["loss"] for run in curves[method]), strict=True))
            style = {"color": "black", "linestyle": "--"} if method == plain else {}
            (line,) = axes.plot(steps, [*map(mean, points)], label=method, **style)
            band = [*map(min, points)], [*map(max, points)]
            axes.fill_between(steps, *band, color=line.get_color(), alpha=0.12, linewidth=0)
        axes.set_xlabel("step")
        axes.grid(alpha=0.3)
        axes.legend()
    figure.axes[0].set_ylabel("validation loss, nats a byte")
    figure.savefig(path, dpi=100)


def whole_runs(args: argparse.Namespace) -> Figures:
    # Woken on a busy core, Gloo's socket thread preempts the holder of a lock and spins on it.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    dist.Backend.register_backend(
        "unconnected", lambda _store, rank, size, _timeout: Unconnected(rank, size), devices=["cpu"]
    )
    mixcomm.dist.init_process_group("native")
    comm = mixcomm.torch.communicator()

    def timed(method: str, backend: str | None, steps: int) -> list[float]:
        group = dist.new_group(backend=backend) if backend else None
        job = new_job(flags_of(args, method, 0, TIMED_BATCH), group)
        comm.barrier()
        start = time.perf_counter()
        for _ in range(steps):
            job.step()
        comm.barrier()
        return [(time.perf_counter() - start) * args.steps / steps, job.validate()]

    return {
        "Adam, DDP on Gloo": timed("Adam", "gloo", args.steps),
        "silent": timed("Adam", "unconnected", math.ceil(args.steps / 5)),
        "1-bit Adam": timed("1-bit Adam", None, args.steps),
    }


def times(args: argparse.Namespace) -> Iterator[bool]:
    with several_hosts(rate="1gbit") as launch:
        figures = on_ranks(whole_runs, launch)
    silent, _ = figures.pop("silent")
    print(f"{args.steps} steps on 1 Gbit/s; with no communication Adam would take {silent:.1f} s")
    for method, (seconds, loss) in figures.items():
        print(f"  {method:<20}{seconds:6.1f} s   validation loss {loss:.4f}")
    gloo, one_bit = figures["Adam, DDP on Gloo"][0], figures["1-bit Adam"][0]
    yield check_target("Gloo: communication in a step", 100 * (1 - silent / gloo), "%", ">=", 70)
    yield check_target("1-bit Adam: whole run against Gloo's", one_bit / gloo, "x", "<=", 0.5)


if __name__ == "__main__":
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    parser = new_parser(__doc__, [losses, times])
    add = parser.add_argument
    add("--steps", type=int, default=1000, help="of each run (default: 1000)")
    add("--flags", default="", help='more for the example, as in --flags="--batch 8"')
    add("--runs", type=Path, default=ROOT / "build/convergence.json", help="the file of runs")
    add("--plot", type=Path, metavar="FILE", help="draw the loss curves; needs the plot extra")
    add("--run", action="append", help=argparse.SUPPRESS)
    sys.exit(main(parser.parse_args(), [new_runs, whole_runs]))
