"""Sample logs, and ways to read them. The samples' figures are invented, and the same in each."""

from pathlib import Path

from mixcomm._tools.report.findings import examine
from mixcomm._tools.report.readers import read_text

SAMPLES = Path(__file__).with_name("samples")
BENCH_JSON = Path(__file__).parents[1] / "bench" / "results-v1.json"
TEXT_LOGS = sorted(path.name for path in SAMPLES.glob("*.log"))
SIZES = [1 << 10, 1 << 16, 1 << 20, 1 << 24, 1 << 28]
TIMES = [21.5, 28.25, 61.75, 412.5, 5620.0]  # Out of place.


def sample(name):
    return (SAMPLES / name).read_text()


def runs(text, **given):
    return read_text(text, "log", **given).runs


def rows(text, **given):
    return [row for run in runs(text, **given) for row in run.rows]


def findings(text, kind=None, **given):
    return [each for each in examine(runs(text, **given)) if kind in (None, each.kind)]


def prefixed(text, prefix):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


def nccl_log(times, *, in_place=None, ranks=4, host="node1", pid=100, gpus=1, first=1024):
    """An all_reduce_perf log whose sizes double."""
    lines = [
        "# Collective test starting: all_reduce_perf",
        f"# nThread 1 nGpus {gpus} minBytes {first} maxBytes 1 step: 2(factor)",
        "# Using devices",
        *(
            f"#  Rank {rank} Group 0 Pid {pid + rank // gpus} on {host} device {rank} [0x1b] GPU"
            for rank in range(ranks)
        ),
        "# size count type redop root" + " time algbw busbw #wrong" * 2,
    ]
    for power, pair in enumerate(zip(times, in_place or times, strict=True)):
        size, factor = first << power, 2 * (ranks - 1) / ranks
        figures = (f"{t:.2f} {size / t / 1e3:.2f} {size / t / 1e3 * factor:.2f} 0" for t in pair)
        lines.append(f"{size} {size // 4} float sum -1 {' '.join(figures)}")
    return "\n".join([*lines, "# Out of bounds values : 0 OK", ""])
