"""The calls that are compared with MPI, their targets, and the table that shows both."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import geometric_mean

from common import Figures, check_target

from mixcomm._tools.bench.sizes import format_size


@dataclass(frozen=True)
class Row:
    """The least speed-ups over the best MPI. None sets no target."""

    each: float | None  # At every size.
    mean: float | None = None  # For the geometric mean over the sizes.
    shared: bool = False  # On tensors from `comm.empty`.
    # If given, `each` is for these sizes, and the others must be no slower than ordinary tensors.
    only_at: tuple[int, ...] = ()


SIZES = (16, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 128 << 20)
_COLLECTIVE = Row(each=1.0, mean=1.3)
_SHARED = Row(each=2.0, shared=True, only_at=(64 << 10, 1 << 20))
ROWS = {
    "all_reduce": Row(each=1.25, mean=2.0),
    "all_gather": _COLLECTIVE,
    "reduce_scatter": _COLLECTIVE,
    "all_to_all": _COLLECTIVE,
    "broadcast": _COLLECTIVE,
    "all_to_all_counts": _COLLECTIVE,
    "all_reduce_async": _COLLECTIVE,
    "round_trip": Row(each=1.0, mean=1.1),
    "all_reduce_shared": _SHARED,
    "all_to_all_shared": _SHARED,
}
TCP_ROWS = dict.fromkeys(("broadcast", "round_trip", "all_to_all_counts"), Row(each=1.0))
_SIZE_WIDTH, _COLUMN_WIDTH = 8, 27


def better_for_mpi(figures: Figures, others: Figures) -> Figures:
    """Those of a job's `figures` where mixcomm's lead is smaller than in the `others`."""
    return {key: figures[key] for key in figures if _lead(key, figures) < _lead(key, others)}


def median_runs(runs: Sequence[Figures]) -> Figures:
    """Each call's figures from the run where mixcomm's lead is the median, or just below it."""
    return {
        key: sorted(runs, key=partial(_lead, key))[(len(runs) - 1) // 2][key] for key in runs[0]
    }


def _lead(key: str, job: Figures) -> float:
    call = key.rpartition(" ")[0]
    return job[f"{call} mpi"][0] / job.get(f"{call} shared", job[f"{call} ordinary"])[0]


def print_table(
    rows: dict[str, Row], sizes: Sequence[int], jobs: dict[str, Figures], *, whole: bool
) -> Iterator[bool]:
    """Yields whether each target is met. Only the `whole` set of sizes has a mean.

    `jobs` has each MPI's figures by its title, or those of mixcomm alone under an empty title.
    """
    peers = [title for title in jobs if title]
    print(
        "Microseconds for mixcomm / the other = the speed-up; then the least speed-up over an MPI"
        if peers
        else "Microseconds for mixcomm"
    )
    for op, row in rows.items():
        kinds = {key.split()[2] for job in jobs.values() for key in job if key.split()[0] == op}
        ours = "shared" if "shared" in kinds else "ordinary"
        if row.shared and ours != "shared":
            print(f"{op}: this build has no comm.empty, so these are ORDINARY tensors")
            yield from [False] * bool(row.only_at)
            row = Row(each=None)
        else:
            print(op)
        yield from _print_row(op, row, ours, sizes, jobs, whole)


def _print_row(
    op: str, row: Row, ours: str, sizes: Sequence[int], jobs: dict[str, Figures], whole: bool
) -> Iterator[bool]:
    titles = [title or "mixcomm" for title in jobs] + ["ordinary tensors"] * (ours == "shared")
    heading = _line("", titles)
    print(f"  {heading}")
    speed_ups = []
    for size in sizes:
        pairs = {
            other: [
                (job[f"{op} {size} {ours}"][0], job[key][0])
                for job in jobs.values()
                if (key := f"{op} {size} {other}") in job
            ]
            for other in ("mpi", "ordinary")
        }
        cells = [_cell(*pair) for pair in pairs["mpi"]] or [f"{pairs['ordinary'][0][0]:.2f}"]
        # Every job compares the two kinds of tensor. The one with the median ratio is shown.
        by_ratio = sorted(pairs["ordinary"], key=lambda pair: pair[1] / pair[0])
        shared, ordinary = by_ratio[(len(by_ratio) - 1) // 2]
        line = _line(format_size(size), cells + [_cell(shared, ordinary)] * (ours == "shared"))
        if pairs["mpi"]:
            speed_ups.append(min(theirs / own for own, theirs in pairs["mpi"]))
        if row.only_at and size not in row.only_at:
            yield check_target(line, ordinary / shared, "x ord", ">=", 1.0)
        elif speed_ups and row.each is not None:
            yield check_target(line, speed_ups[-1], "x", ">=", row.each)
        else:
            print(f"  {line}{speed_ups[-1]:7.2f}x" if speed_ups else f"  {line}")
    if whole and speed_ups and row.mean is not None:
        label = "geometric mean".ljust(len(heading))
        yield check_target(label, geometric_mean(speed_ups), "x", ">=", row.mean)


def _cell(own: float, other: float) -> str:
    digits = 2 if own < 100 else 0
    return f"{own:.{digits}f} / {other:.{digits}f} = {other / own:5.2f}"


def _line(first: str, cells: Sequence[str]) -> str:
    return f"{first:>{_SIZE_WIDTH}}" + "".join(f"{cell:>{_COLUMN_WIDTH}}" for cell in cells)
