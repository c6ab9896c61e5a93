"""Training runs whose losses are compared with an exact run's, and the file that keeps them."""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

from common import ROOT, Figures, RankFunction, check_target, on_ranks, one_host, with_variables

HEADER = {"format": "mixcomm-convergence", "version": 1}

Curves = dict[str, list[Figures]]
"""Each method's run for each seed. A run has the validation "loss" at each "step"."""


@dataclass(frozen=True)
class Method:
    flags: str = ""
    variables: str = ""
    exact: str | None = None
    """The method that this one is compared with."""
    limit: float = 1
    """Per cent by which its loss may exceed that one's."""


def add_run_arguments(
    parser: argparse.ArgumentParser, methods: dict[str, Method], file: str
) -> None:
    add = parser.add_argument
    add("--runs", type=Path, default=ROOT / "build" / file, help="the file of runs")
    listed = f"of {', '.join(methods)}; the runs that they are compared with come along"
    add("--methods", nargs="+", choices=methods, metavar="NAME", help=listed)


def chosen(methods: dict[str, Method], names: Sequence[str] | None) -> list[str]:
    """Those of `methods` that are named, and their exact runs. No names mean all."""
    named = [name for name in methods if names is None or name in names]
    wanted = {*named, *(methods[name].exact for name in named)}
    return [name for name in methods if name in wanted]


def read_runs(path: Path) -> dict[str, Figures]:
    if not path.exists():
        return {}
    kept = json.loads(path.read_text())
    if {key: kept.get(key) for key in HEADER} != HEADER:
        sys.exit(f"{path} is not a file of runs in this version: delete it, or name another")
    return dict(kept["runs"])


def kept_run(path: Path, function: RankFunction, variables: str, *flags: str) -> Figures:
    """From the file, or else from a job of its own, since variables are read as a job starts."""
    key = " ".join([*variables.split(), *flags])
    if key not in read_runs(path):
        figures = on_ranks(function, with_variables(one_host(2, mpi=False), variables), *flags)
        print(f"{key}: {figures['loss'][-1]:.4f}", flush=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".part")
        draft.write_text(json.dumps(HEADER | {"runs": read_runs(path) | {key: figures}}))
        draft.replace(path)
    return read_runs(path)[key]


def check_losses(methods: dict[str, Method], curves: Curves) -> Iterator[bool]:
    ends = {name: [run["loss"][-1] for run in runs] for name, runs in curves.items()}
    print("Final validation loss for each seed, and their mean")
    for name, values in ends.items():
        print(f"  {name:<18}", *(f"{value:.4f}" for value in [*values, mean(values)]), sep="  ")
    for name in ends:
        if exact := methods[name].exact:
            if curves[name] == curves[exact]:
                sys.exit(f"{name} has the very losses of {exact}, so it compressed nothing")
            excess = 100 * (mean(ends[name]) / mean(ends[exact]) - 1)
            yield check_target(
                f"{name}: loss above {exact}'s", excess, "%", "<=", methods[name].limit
            )
