"""What compression costs in loss and gains in time, training examples/gpt.py on two ranks.

The runs of `losses` are kept in a file as they finish, and an interrupted command goes on from
there. Delete it after a change to the code.
"""

import argparse
import importlib
import itertools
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
from common import (
    Figures,
    check_target,
    import_example,
    main,
    new_parser,
    on_ranks,
    positive,
    several_hosts,
    stop_preempting,
    with_variables,
)
from runs import Curves, Method, add_run_arguments, check_losses, chosen, kept_run
from training import register_unconnected

import mixcomm.dist
import mixcomm.torch

MODEL = "--layers 2 --width 192 --context 32"
# A core is slow beside the link: only with the smallest batch is 70% of a step communication.
BATCH, TIMED_BATCH = 2, 1
# Each rate is the best of three for the uncompressed optimizer; see docs/performance.md.
ADAM_LR, LAMB_LR = "--lr 0.001", "--lr 0.004"
OPTIMIZERS = {
    "1bit-adam": Method(f"--optimizer 1bit-adam --warm-up 10 {ADAM_LR}", exact="adam"),
    "01-adam": Method(f"--optimizer 01-adam {ADAM_LR}", exact="adam", limit=2),
    "1bit-lamb": Method(f"--optimizer 1bit-lamb {LAMB_LR}", exact="lamb", limit=2),
}
REPLICATED = {
    "hook-int8": Method(f"--compress int8 {ADAM_LR}", exact="adam", limit=2),
    **{
        f"switch-{codec}": Method(ADAM_LR, f"MIXCOMM_COMPRESS={codec}", exact="adam")
        for codec in ("int8", "int4", "bf16", "fp16")
    },
}
SHARDED = {
    f"fsdp-{codec}-{weights}": Method(
        f"--shard --compress {codec} --compress-weights {weights} {ADAM_LR}", exact="fsdp"
    )
    for codec, weights in (("int8", "int8"), ("int4", "int8"), ("bf16", "bf16"), ("fp16", "fp16"))
}
EXACT = {
    "adam": Method(ADAM_LR),
    "lamb": Method(f"--optimizer lamb {LAMB_LR}"),
    "fsdp": Method(f"--shard {ADAM_LR}"),
}
METHODS = EXACT | OPTIMIZERS | REPLICATED | SHARDED
PANELS = {
    "Exact runs": EXACT,
    "1-bit optimizers": OPTIMIZERS,
    "DDP": REPLICATED,
    "FSDP2 (gradients, weights)": SHARDED,
}
SEEDS = range(3)
POINTS = 10


def flags_of(args: argparse.Namespace, method: str, seed: int, batch: int = BATCH) -> str:
    run = f"--batch {batch} {METHODS[method].flags} --steps {args.steps} --seed {seed}"
    return f"{MODEL} {run} {args.flags}".strip()


def new_job(flags: str, group: dist.ProcessGroup | None = None) -> Any:
    """The example, with the usual schedule of a GPT: a short linear rise, then a cosine to 10%."""
    example = import_example("gpt")
    options = example.new_parser().parse_args(flags.split())
    job = example.prepare(options, group)

    def factor(step: int) -> float:
        done: float = (step + 1) / options.steps
        return min(done / 0.05, 0.55 + 0.45 * math.cos(math.pi * done))

    scheduler = torch.optim.lr_scheduler.LambdaLR(job.optimizer, factor)
    job.optimizer.register_step_post_hook(lambda *_: scheduler.step())
    return job


def curve(args: argparse.Namespace) -> Figures:
    mixcomm.dist.init_process_group()
    job, marks = new_job(args.run), [args.steps * point // POINTS for point in range(POINTS + 1)]
    values = []
    for start, end in itertools.pairwise(marks):
        for _ in range(start, end):
            job.step()
        values.append(job.validate())
    return {"step": [*marks[1:]], "loss": values}


def losses(args: argparse.Namespace) -> Iterator[bool]:
    curves: Curves = {name: [] for name in chosen(METHODS, args.methods)}
    for seed, name in itertools.product(SEEDS, curves):
        flag = f"--run={flags_of(args, name, seed)}"
        curves[name].append(kept_run(args.runs, curve, METHODS[name].variables, flag))
    yield from check_losses(METHODS, curves)
    if args.plot:
        draw(curves, args.plot)


def draw(curves: Curves, path: Path) -> None:
    """The curves would hide each other, so a compressed run is drawn against its exact one."""

    def values(name: str, seed: int) -> list[float]:
        if (exact := METHODS[name].exact) is None:
            return curves[name][seed]["loss"]
        pairs = zip(curves[name][seed]["loss"], values(exact, seed), strict=True)
        return [100 * (loss / base - 1) for loss, base in pairs]

    figure = importlib.import_module("matplotlib.figure").Figure((9, 6.4), layout="constrained")
    for axes, (title, methods) in zip(figure.subplots(2, 2).flat, PANELS.items(), strict=True):
        for name in filter(curves.__contains__, methods):
            steps = curves[name][0]["step"]
            points = list(zip(*(values(name, seed) for seed in SEEDS), strict=True))
            (line,) = axes.plot(steps, [*map(mean, points)], label=name)
            band = [*map(min, points)], [*map(max, points)]
            axes.fill_between(steps, *band, color=line.get_color(), alpha=0.12, linewidth=0)
        label = "validation loss, nats a byte" if methods is EXACT else "above the exact run, %"
        axes.set(title=title, xlabel="step", ylabel=label)
        axes.grid(alpha=0.3)
        if axes.lines:
            axes.legend()
    figure.savefig(path, dpi=100)


def whole_runs(args: argparse.Namespace) -> Figures:
    stop_preempting()
    register_unconnected()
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
        "Adam, DDP on Gloo": timed("adam", "gloo", args.steps),
        "silent": timed("adam", "unconnected", math.ceil(args.steps / 5)),
        "1-bit Adam": timed("1bit-adam", None, args.steps),
    }


def times(args: argparse.Namespace) -> Iterator[bool]:
    with several_hosts(rate="1gbit") as launch:
        figures = on_ranks(whole_runs, with_variables(launch, ""))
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
    add("--steps", type=positive, default=1000, help="of each run (default: 1000)")
    add("--flags", default="", help='more for the example, as in --flags="--batch 8"')
    add_run_arguments(parser, METHODS, "convergence.json")
    add("--plot", type=Path, metavar="FILE", help="draw the loss curves; needs the plot extra")
    add("--run", help=argparse.SUPPRESS)
    sys.exit(main(parser.parse_args(), [curve, whole_runs]))
